"""A warpgroup's half of every tile: the online softmax, with the products running beside it.

A step starts two products: the scores of a block, and the values of the block before. It takes the
softmax while the second runs, and while the other consumer's do. The block before may be the last
of the tile before, so the tensor cores also stay busy from tile to tile.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import Outputs
from pallas_kernels.attention.hopper import bias
from pallas_kernels.attention.hopper.softmax import Softmax
from pallas_kernels.attention.hopper.tiling import (
    AttentionSmem,
    HopperTiling,
    KeyNotes,
    TileNotes,
    ValueNotes,
)
from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch, nan_if
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.maths import LOG2_E
from pallas_kernels.mosaic_lib.fragments import ROWS, across, column_numbers, filled, row_numbers
from pallas_kernels.mosaic_lib.gmem import store_global_column, store_global_rows
from pallas_kernels.mosaic_lib.smem import load_tile, zero_outside
from pallas_kernels.mosaic_lib.sync import await_turn, pass_turn, proxy_fence
from pallas_kernels.mosaic_lib.wgmma import wgmma, wgmma_wait


class _State(NamedTuple):
    block: Array  # Blocks so far, over all tiles.
    weights: Array  # Of the last block, whose values are still to be added.
    output: Array
    softmax: Softmax


def consume(tiling: HopperTiling, smem: AttentionSmem, outputs: Outputs, consumer: Array) -> None:
    call, size = tiling.call, tiling.keys
    scale = call.scale * LOG2_E

    def own_rows() -> tuple[Array, Array]:
        """Each row's token and head within the tile."""
        return divide(consumer * ROWS + row_numbers(), tiling.heads)

    def await_tile(number: Array) -> Array:
        slot = smem.tiles.slot(number)
        smem.tiles.wait(slot)
        return smem.read(slot, TileNotes).blocks

    def bias_of(position: Array, q: list[Array]) -> Array:
        """Divided by the scale, as the product is added to it."""
        assert smem.bias is not None
        ring = smem.bias
        if call.features:
            row = tiling.table.row(position + consumer * tiling.tokens)
            return bias.projected(ring.buffers, q[-1], row, tiling.heads, size) * (1 / call.scale)
        ring.wait(consumer)
        entry = position + own_rows()[0] - tiling.nearest(position, consumer)
        logits = bias.stored(ring.buffers.at[consumer], entry, size)
        proxy_fence()
        ring.release(consumer)
        return logits * (1 / call.scale)

    def add_values(state: _State) -> tuple[Array, Array]:
        """The kernel's first step has no block before. It multiplies anything, for no row."""
        slot = smem.v.slot(state.block + (smem.v.size - 1))
        return wgmma(state.output, [(state.weights, smem.v.buffers.at[slot])]), slot

    def fold(state: _State, q: list[Array], ended: Callable[[_State], None] | None) -> _State:
        """`ended` takes the finished state of the tile before, in a tile's first step."""
        slot = smem.k.slot(state.block)
        smem.k.wait(slot)
        notes, zeros = smem.read(slot, KeyNotes), functools.partial(filled, 0, size)
        if call.extent:
            scores = lax.cond(
                tiling.is_near(notes.position), lambda: bias_of(notes.position, q), zeros
            )
        else:
            scores = None

        await_turn(consumer)
        pairs = [(x, k.at[slot]) for x, k in zip(q, smem.k.buffers, strict=False)]
        scores = wgmma(scores, pairs, transposed=True)
        output, before = add_values(state)
        pass_turn(consumer)
        (scores,) = wgmma_wait(1, scores)
        smem.k.release(slot)

        scores = lax.cond(
            notes.is_edge > 0, lambda x: _hide(tiling, notes, own_rows()[0], x), lambda x: x, scores
        )
        if tiling.paged:
            hide = functools.partial(_hide_holes, tiling, notes.holes)
            scores = lax.cond(notes.holes != 0, hide, lambda x: x, scores)
        if ended:
            softmax, scores, _ = Softmax.empty().raised(scores, scale)
        else:
            raises = state.softmax.is_exceeded_by(scores)
            softmax, scores, shrink = lax.cond(
                raises,
                lambda scores: state.softmax.raised(scores, scale),
                lambda scores: (state.softmax, scores, filled(1)),
                scores,
            )
        softmax, weights = lax.optimization_barrier(softmax.weigh(scores, scale))

        # This wait is a loop, which also keeps ptxas from moving the next one above the softmax.
        smem.v.wait(slot)
        (output,) = wgmma_wait(0, output)
        if ended:
            pl.when(state.block > 0)(lambda: smem.v.release(before))
            ended(state._replace(output=output))
            output = filled(0, call.v_dim)
        else:
            smem.v.release(before)
            output = lax.cond(raises, lambda x: x * across(shrink, call.v_dim), lambda x: x, output)
        state = _State(state.block + 1, weights.astype(call.dtype), output, softmax)
        # A zero weight would not hide a NaN in a row that is not the request's.
        low, high = smem.read(slot, ValueNotes)
        pl.when((low > 0) | (high < size))(
            lambda: zero_outside((smem.v.buffers.at[slot], low, high))
        )
        return state

    def write(number: Array, state: _State) -> None:
        @pl.when(number >= 0)
        def _() -> None:
            slot, (step, member) = smem.tiles.slot(number), own_rows()
            tile = smem.read(slot, TileNotes)
            token, head = tile.token + step, tile.head + member
            total = state.softmax.total
            if tiling.paged:
                total += nan_if(tile.failed != 0)
            gain, real = 1 / jnp.where(total == 0, 1, total), token < tile.end
            out = (state.output * across(gain, call.v_dim)).astype(call.dtype)
            store_global_rows(outputs.out, jnp.where(real, token * call.heads + head, -1), out)
            if outputs.lse is not None:
                lse = state.softmax.maximum * call.scale + jnp.log(total)
                store_global_column(
                    outputs.lse, jnp.where(real, head * call.tokens + token, -1), lse
                )
            smem.tiles.release(slot)

    def run(carry: tuple[Array, Array, _State]) -> tuple[Array, Array, _State]:
        number, blocks, state = carry
        parts, features = smem.q.buffers
        smem.q.wait(consumer)
        q = [load_tile(part.at[consumer]) for part in parts]
        q += [] if features is None else [bias.load_features(features.at[consumer])]
        q = lax.optimization_barrier(q)
        proxy_fence()
        smem.q.release(consumer)
        end = state.block + blocks
        state = fold(state, q, functools.partial(write, number - 1))
        state = lax.while_loop(
            lambda state: state.block < end, lambda state: fold(state, q, None), state
        )
        return number + 1, await_tile(number + 1), state

    zero = jnp.int32(0)
    state = _State(zero, filled(0, size, call.dtype), filled(0, call.v_dim), Softmax.empty())
    pl.when(consumer == 1)(lambda: pass_turn(consumer))
    if smem.bias and call.features:
        smem.bias.wait(0)
    tiles, _, state = lax.while_loop(
        lambda carry: carry[1] > 0, run, (zero, await_tile(zero), state)
    )

    @pl.when(tiles > 0)
    def _drain() -> None:
        output, slot = add_values(state)
        (output,) = wgmma_wait(0, output)
        smem.v.release(slot)
        write(tiles - 1, state._replace(output=output))

    smem.tiles.release(smem.tiles.slot(tiles))


def _hide(tiling: HopperTiling, notes: KeyNotes, step: Array, scores: Array) -> Array:
    mask, size = tiling.call.mask, tiling.keys
    (column, offset), position = column_numbers(size), notes.position + step
    low, high = mask.reach(position, position, notes.keys)
    visible = column < across(high - offset, size)
    if mask.behind is not None:
        visible &= column >= across(low - offset, size)
    return jnp.where(visible, scores, -jnp.inf)


def _hide_holes(tiling: HopperTiling, holes: Array, scores: Array) -> Array:
    page = column_numbers(tiling.keys)[0] >> (tiling.run.bit_length() - 1)
    return jnp.where((holes >> page) & 1 == 0, scores, -jnp.inf)


def write_padding(
    tiling: HopperTiling, outputs: Outputs, batch: Batch, worker: Array, workers: int
) -> None:
    """Rows past the batch's end see no key: their output is 0, and their LSE −∞."""
    call, first = tiling.call, batch.tokens * tiling.call.heads
    end = call.tokens * call.heads

    def fill(tile: Array) -> None:
        row = first + tile * ROWS + row_numbers()
        store_global_rows(
            outputs.out, jnp.where(row < end, row, -1), filled(0, call.v_dim, call.dtype)
        )
        if outputs.lse is not None:
            token, head = divide(row, call.heads)
            index = jnp.where(row < end, head * call.tokens + token, -1)
            store_global_column(outputs.lse, index, filled(-jnp.inf))

    for_each(worker, workers, cdiv(end - first, ROWS), fill)
