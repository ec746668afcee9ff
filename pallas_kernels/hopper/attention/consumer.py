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
from pallas_kernels.batch import Batch, nan_if
from pallas_kernels.hopper import instructions as tc
from pallas_kernels.hopper.attention import bias
from pallas_kernels.hopper.attention.layout import KeyNotes, Layout, Shared, Tile, ValueNotes
from pallas_kernels.hopper.instructions import ROWS, across
from pallas_kernels.hopper.softmax import Softmax
from pallas_kernels.maths import LOG2_E
from pallas_kernels.schedule import for_each
from pallas_kernels.tiles import cdiv, divide


class _State(NamedTuple):
    block: Array  # Blocks so far, over all tiles.
    weights: Array  # Of the last block, whose values are still to be added.
    output: Array
    softmax: Softmax


def consume(layout: Layout, shared: Shared, outputs: Outputs, consumer: Array) -> None:
    call, size = layout.call, layout.keys
    scale = call.scale * LOG2_E

    def own_rows() -> tuple[Array, Array]:
        """Each row's token and head within the tile."""
        return divide(consumer * ROWS + tc.row_numbers(), layout.heads)

    def await_tile(number: Array) -> Array:
        slot = shared.tiles.slot(number)
        shared.tiles.wait(slot)
        return shared.read(slot, Tile).blocks

    def bias_of(position: Array, q: list[Array]) -> Array:
        """Divided by the scale, as the product is added to it."""
        assert shared.bias is not None
        ring = shared.bias
        if call.features:
            row = layout.table.row(position + consumer * layout.tokens)
            return bias.projected(ring.buffers, q[-1], row, layout.heads, size) * (1 / call.scale)
        ring.wait(consumer)
        entry = position + own_rows()[0] - layout.nearest(position, consumer)
        logits = bias.stored(ring.buffers.at[consumer], entry, size)
        tc.fence()
        ring.release(consumer)
        return logits * (1 / call.scale)

    def add_values(state: _State) -> tuple[Array, Array]:
        """The kernel's first step has no block before. It multiplies anything, for no row."""
        slot = shared.v.slot(state.block + (shared.v.size - 1))
        return tc.multiply(state.output, [(state.weights, shared.v.buffers.at[slot])]), slot

    def fold(state: _State, q: list[Array], ended: Callable[[_State], None] | None) -> _State:
        """`ended` takes the finished state of the tile before, in a tile's first step."""
        slot = shared.k.slot(state.block)
        shared.k.wait(slot)
        notes, zeros = shared.read(slot, KeyNotes), functools.partial(tc.filled, 0, size)
        if call.extent:
            scores = lax.cond(
                layout.is_near(notes.position), lambda: bias_of(notes.position, q), zeros
            )
        else:
            scores = None

        tc.await_turn(consumer)
        pairs = [(x, k.at[slot]) for x, k in zip(q, shared.k.buffers, strict=False)]
        scores = tc.multiply(scores, pairs, transposed=True)
        output, before = add_values(state)
        tc.pass_turn(consumer)
        (scores,) = tc.finish(1, scores)
        shared.k.release(slot)

        scores = lax.cond(
            notes.is_edge > 0, lambda x: _hide(layout, notes, own_rows()[0], x), lambda x: x, scores
        )
        if layout.paged:
            hide = functools.partial(_hide_holes, layout, notes.holes)
            scores = lax.cond(notes.holes != 0, hide, lambda x: x, scores)
        if ended:
            softmax, scores, _ = Softmax.empty().raised(scores, scale)
        else:
            raises = state.softmax.is_exceeded_by(scores)
            softmax, scores, shrink = lax.cond(
                raises,
                lambda scores: state.softmax.raised(scores, scale),
                lambda scores: (state.softmax, scores, tc.filled(1)),
                scores,
            )
        softmax, weights = lax.optimization_barrier(softmax.weigh(scores, scale))

        # This wait is a loop, which also keeps ptxas from moving the next one above the softmax.
        shared.v.wait(slot)
        (output,) = tc.finish(0, output)
        if ended:
            pl.when(state.block > 0)(lambda: shared.v.release(before))
            ended(state._replace(output=output))
            output = tc.filled(0, call.v_dim)
        else:
            shared.v.release(before)
            output = lax.cond(raises, lambda x: x * across(shrink, call.v_dim), lambda x: x, output)
        state = _State(state.block + 1, weights.astype(call.dtype), output, softmax)
        # A zero weight would not hide a NaN in a row that is not the request's.
        low, high = shared.read(slot, ValueNotes)
        pl.when((low > 0) | (high < size))(
            lambda: tc.keep_rows((shared.v.buffers.at[slot], low, high))
        )
        return state

    def write(number: Array, state: _State) -> None:
        @pl.when(number >= 0)
        def _() -> None:
            slot, (step, member) = shared.tiles.slot(number), own_rows()
            tile = shared.read(slot, Tile)
            token, head = tile.token + step, tile.head + member
            total = state.softmax.total
            if layout.paged:
                total += nan_if(tile.failed != 0)
            gain, real = 1 / jnp.where(total == 0, 1, total), token < tile.end
            out = (state.output * across(gain, call.v_dim)).astype(call.dtype)
            tc.store_rows(outputs.out, jnp.where(real, token * call.heads + head, -1), out)
            if outputs.lse is not None:
                lse = state.softmax.maximum * call.scale + jnp.log(total)
                tc.store_each(outputs.lse, jnp.where(real, head * call.tokens + token, -1), lse)
            shared.tiles.release(slot)

    def run(carry: tuple[Array, Array, _State]) -> tuple[Array, Array, _State]:
        number, blocks, state = carry
        parts, features = shared.q.buffers
        shared.q.wait(consumer)
        q = [tc.load_tile(part.at[consumer]) for part in parts]
        q += [] if features is None else [bias.load_features(features.at[consumer])]
        q = lax.optimization_barrier(q)
        tc.fence()
        shared.q.release(consumer)
        end = state.block + blocks
        state = fold(state, q, functools.partial(write, number - 1))
        state = lax.while_loop(
            lambda state: state.block < end, lambda state: fold(state, q, None), state
        )
        return number + 1, await_tile(number + 1), state

    zero = jnp.int32(0)
    state = _State(zero, tc.filled(0, size, call.dtype), tc.filled(0, call.v_dim), Softmax.empty())
    pl.when(consumer == 1)(lambda: tc.pass_turn(consumer))
    if shared.bias and call.features:
        shared.bias.wait(0)
    tiles, _, state = lax.while_loop(
        lambda carry: carry[1] > 0, run, (zero, await_tile(zero), state)
    )

    @pl.when(tiles > 0)
    def _drain() -> None:
        output, slot = add_values(state)
        (output,) = tc.finish(0, output)
        shared.v.release(slot)
        write(tiles - 1, state._replace(output=output))

    shared.tiles.release(shared.tiles.slot(tiles))


def _hide(layout: Layout, notes: KeyNotes, step: Array, scores: Array) -> Array:
    mask, size = layout.call.mask, layout.keys
    (column, offset), position = tc.column_numbers(size), notes.position + step
    low, high = mask.reach(position, position, notes.keys)
    visible = column < across(high - offset, size)
    if mask.behind is not None:
        visible &= column >= across(low - offset, size)
    return jnp.where(visible, scores, -jnp.inf)


def _hide_holes(layout: Layout, holes: Array, scores: Array) -> Array:
    page = tc.column_numbers(layout.keys)[0] >> (layout.run.bit_length() - 1)
    return jnp.where((holes >> page) & 1 == 0, scores, -jnp.inf)


def write_padding(layout: Layout, outputs: Outputs, batch: Batch, lane: Array, lanes: int) -> None:
    """Rows past the batch's end see no key: their output is 0, and their LSE −∞."""
    call, first = layout.call, batch.tokens * layout.call.heads
    end = call.tokens * call.heads

    def fill(tile: Array) -> None:
        row = first + tile * ROWS + tc.row_numbers()
        tc.store_rows(
            outputs.out, jnp.where(row < end, row, -1), tc.filled(0, call.v_dim, call.dtype)
        )
        if outputs.lse is not None:
            token, head = divide(row, call.heads)
            index = jnp.where(row < end, head * call.tokens + token, -1)
            tc.store_each(outputs.lse, index, tc.filled(-jnp.inf))

    for_each(lane, lanes, cdiv(end - first, ROWS), fill)
