"""A consumer: the warpgroup that takes 64 rows of every tile through the online softmax.

Step j issues two wgmmas, and takes the softmax of the first while the second runs:

    Sⱼ = bias + Q·Kⱼᵀ        O += Pⱼ₋₁·Vⱼ₋₁        Pⱼ = exp(scale·(Sⱼ − maximum))

The other consumer's wgmmas also run meanwhile. Block j − 1 may be the last of the previous tile, so
the tensor cores stay busy from tile to tile, and a tile is stored in the next one's first step.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import Outputs
from pallas_kernels.attention.hopper.bias import load_features, projected_bias, stored_bias
from pallas_kernels.attention.hopper.smem import AttentionSmem, KeyNotes, TileNotes, ValueNotes
from pallas_kernels.attention.hopper.softmax import Softmax
from pallas_kernels.attention.hopper.tiling import HopperTiling
from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch, nan_if
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.maths import LOG2_E, fma
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    broadcast_column,
    column_numbers,
    filled,
    row_numbers,
)
from pallas_kernels.mosaic_lib.gmem import store_gmem_column, store_gmem_rows
from pallas_kernels.mosaic_lib.smem import load_tile, zero_outside
from pallas_kernels.mosaic_lib.sync import await_turn, pass_turn, proxy_fence
from pallas_kernels.mosaic_lib.wgmma import wgmma, wgmma_wait


class _Queries(NamedTuple):
    """A consumer's rows of a tile, in registers."""

    parts: list[Array]  # One for each of `HopperTiling.key_parts`.
    features: Array | None


class _State(NamedTuple):
    """What one step hands to the next."""

    block: Array  # The number of blocks so far, over all tiles.
    weights: Array  # P of the last block, whose values are still to be added.
    output: Array  # O, not yet divided by the sum of the weights.
    softmax: Softmax


class _Step(NamedTuple):
    """A step that has its scores, while its wgmma into the output still runs."""

    scores: Array
    output: Array
    slot: Array  # This block's slot in the rings of keys and values.
    previous_slot: Array  # The slot of the values that the wgmma reads.


class _Progress(NamedTuple):
    """What one tile hands to the next."""

    tile: Array  # The next tile's number, among this program's.
    blocks: Array  # Its `TileNotes.blocks`.
    state: _State


def consume(tiling: HopperTiling, smem: AttentionSmem, outputs: Outputs, consumer: Array) -> None:
    """Attends and stores this consumer's rows of every tile that the producer announces."""
    call, own = tiling.call, _Consumer(tiling, smem, outputs, consumer)

    def attend_tile(progress: _Progress) -> _Progress:
        tile, blocks, state = progress
        q = own.load_queries()
        end = state.block + blocks
        state = own.first_step(state, q, previous_tile=tile - 1)
        state = lax.while_loop(lambda s: s.block < end, lambda s: own.later_step(s, q), state)
        return _Progress(tile + 1, own.await_tile(tile + 1), state)

    zero = jnp.int32(0)
    state = _State(
        block=zero,
        weights=filled(0, tiling.keys, call.dtype),
        output=filled(0, call.v_dim),
        softmax=Softmax.empty(),
    )
    pl.when(consumer == 1)(lambda: pass_turn(consumer))  # Consumer 0 has the first turn.
    if smem.bias_ring and call.features:
        smem.bias_ring.wait(0)
    start = _Progress(zero, own.await_tile(zero), state)
    tiles, _, state = lax.while_loop(lambda progress: progress.blocks > 0, attend_tile, start)

    @pl.when(tiles > 0)
    def finish_last_tile() -> None:
        output, slot = own.add_values(state)
        (output,) = wgmma_wait(0, output)
        smem.v_ring.release(slot)
        own.store(tiles - 1, state._replace(output=output))

    smem.tile_ring.release(smem.tile_ring.slot(tiles))  # This slot held the signal to stop.


@dataclasses.dataclass(frozen=True, eq=False)
class _Consumer:
    """The steps of consumer `number`, which is 0 or 1."""

    tiling: HopperTiling
    smem: AttentionSmem
    outputs: Outputs
    number: Array

    @property
    def log2_scale(self) -> float:
        return self.tiling.call.scale * LOG2_E

    def await_tile(self, tile: Array) -> Array:
        """Waits for a tile's notes, and returns its number of blocks."""
        slot = self.smem.tile_ring.slot(tile)
        self.smem.tile_ring.wait(slot)
        return self.smem.read_notes(slot, TileNotes).blocks

    def load_queries(self) -> _Queries:
        """Moves the next tile's queries into registers, and frees their slot."""
        ring, slot = self.smem.q_ring, self.number
        ring.wait(slot)
        parts = [load_tile(q_smem.at[slot]) for q_smem in ring.buffers.parts]
        features_smem = ring.buffers.features
        features = None if features_smem is None else load_features(features_smem.at[slot])
        q: _Queries = lax.optimization_barrier(_Queries(parts, features))
        proxy_fence()
        ring.release(slot)
        return q

    def first_step(self, state: _State, q: _Queries, previous_tile: Array) -> _State:
        """Starts a new softmax with a tile's first block, and stores the previous tile."""
        step = self._start_step(state, q)
        softmax, scores, _ = Softmax.empty().raise_maximum(step.scores, self.log2_scale)
        softmax, weights = lax.optimization_barrier(softmax.weigh(scores, self.log2_scale))

        output = self._await_output(step)
        pl.when(state.block > 0)(lambda: self.smem.v_ring.release(step.previous_slot))
        self.store(previous_tile, state._replace(output=output))
        output = filled(0, self.tiling.call.v_dim)
        return self._end_step(state, step, weights, output, softmax)

    def later_step(self, state: _State, q: _Queries) -> _State:
        """Adds a block to the softmax, and rescales the output if that raised its maximum."""
        step = self._start_step(state, q)
        raises = state.softmax.is_exceeded_by(step.scores)
        softmax, scores, shrink = lax.cond(
            raises,
            lambda scores: state.softmax.raise_maximum(scores, self.log2_scale),
            lambda scores: (state.softmax, scores, filled(1)),
            step.scores,
        )
        softmax, weights = lax.optimization_barrier(softmax.weigh(scores, self.log2_scale))

        output = self._await_output(step)
        self.smem.v_ring.release(step.previous_slot)
        width = self.tiling.call.v_dim
        output = lax.cond(
            raises, lambda x: x * broadcast_column(shrink, width), lambda x: x, output
        )
        return self._end_step(state, step, weights, output, softmax)

    def add_values(self, state: _State) -> tuple[Array, Array]:
        """Issues O += P·V for the previous block. Returns the pending O, and the slot of V.

        The kernel's first step has no previous block. It multiplies whatever the slot holds, and
        that result is never stored.
        """
        ring = self.smem.v_ring
        slot = ring.slot(state.block + (ring.size - 1))
        return wgmma(state.output, [(state.weights, ring.buffers.at[slot])]), slot

    def store(self, tile: Array, state: _State) -> None:
        """Normalises and stores a finished tile, and frees its notes. Tile −1 is skipped."""
        call, smem, outputs = self.tiling.call, self.smem, self.outputs

        @pl.when(tile >= 0)
        def _() -> None:
            slot = smem.tile_ring.slot(tile)
            row_token, row_head = self._rows()
            notes = smem.read_notes(slot, TileNotes)
            token, head = notes.token + row_token, notes.head + row_head
            total = state.softmax.total
            if self.tiling.paged:
                total += nan_if(notes.failed != 0)
            gain = 1 / jnp.where(total == 0, 1, total)  # A row that sees no key gives 0.
            valid = token < notes.end
            out = (state.output * broadcast_column(gain, call.v_dim)).astype(call.dtype)
            store_gmem_rows(outputs.out, jnp.where(valid, token * call.heads + head, -1), out)
            if outputs.lse is not None:
                # Left to itself, ptxas fuses this sum in only one of the two copies of this code,
                # and the last bit then depends on which tile a program takes last.
                scale = filled(self.log2_scale)
                lse = fma(state.softmax.maximum, scale, jnp.log2(total)) / LOG2_E
                index = jnp.where(valid, head * call.tokens + token, -1)
                store_gmem_column(outputs.lse, index, lse)
            smem.tile_ring.release(slot)

    def _start_step(self, state: _State, q: _Queries) -> _Step:
        """Issues both wgmmas in this consumer's turn, waits for the scores, and masks them."""
        tiling, ring = self.tiling, self.smem.k_ring
        slot = ring.slot(state.block)
        ring.wait(slot)
        notes = self.smem.read_notes(slot, KeyNotes)
        bias = None
        if tiling.call.extent:
            bias = lax.cond(
                tiling.has_bias(notes.position),
                lambda: self._bias(notes.position, q),
                lambda: filled(0, tiling.keys),
            )

        await_turn(self.number)
        pairs = [(x, k_smem.at[slot]) for x, k_smem in zip(q.parts, ring.buffers, strict=True)]
        scores = wgmma(bias, pairs, transposed=True)
        output, previous_slot = self.add_values(state)
        pass_turn(self.number)
        (scores,) = wgmma_wait(1, scores)
        ring.release(slot)

        scores = lax.cond(notes.is_edge > 0, lambda x: self._mask(notes, x), lambda x: x, scores)
        if tiling.paged:
            has_holes = notes.holes != 0
            scores = lax.cond(has_holes, lambda x: self._mask_holes(notes, x), lambda x: x, scores)
        return _Step(scores, output, slot, previous_slot)

    def _await_output(self, step: _Step) -> Array:
        """Waits for this block's values to arrive, and for the previous block's to be added."""
        # The mbarrier's wait is a loop, which also keeps ptxas from moving the wgmma's wait above
        # the softmax.
        self.smem.v_ring.wait(step.slot)
        (output,) = wgmma_wait(0, step.output)
        return output

    def _end_step(
        self, state: _State, step: _Step, weights: Array, output: Array, softmax: Softmax
    ) -> _State:
        """Readies P and V as the operands of the next step's wgmma."""
        state = _State(state.block + 1, weights.astype(self.tiling.call.dtype), output, softmax)
        low, high = self.smem.read_notes(step.slot, ValueNotes)

        # A zero weight would not hide a NaN in a row that is not the request's.
        @pl.when((low > 0) | (high < self.tiling.keys))
        def _() -> None:
            zero_outside((self.smem.v_ring.buffers.at[step.slot], low, high))

        return state

    def _rows(self) -> tuple[Array, Array]:
        """The token and the head of each of this consumer's rows, counted within the tile."""
        return divide(self.number * ROWS + row_numbers(), self.tiling.heads)

    def _bias(self, position: Array, q: _Queries) -> Array:
        """A block's bias, divided by the scale, since it is the accumulator of the unscaled S."""
        tiling, call, ring = self.tiling, self.tiling.call, self.smem.bias_ring
        assert ring is not None
        if q.features is not None:
            row = tiling.projection.row(position + self.number * tiling.consumer_tokens)
            bias = projected_bias(ring.buffers, q.features, row, tiling.heads, tiling.keys)
        else:
            ring.wait(self.number)
            row_token, _ = self._rows()
            entry = position + row_token - tiling.first_distance(position, self.number)
            bias = stored_bias(ring.buffers.at[self.number], entry, tiling.keys)
            proxy_fence()
            ring.release(self.number)
        return bias * (1 / call.scale)

    def _mask(self, notes: KeyNotes, scores: Array) -> Array:
        """Sets the scores of the keys that a row does not see to −∞."""
        mask, size = self.tiling.call.mask, self.tiling.keys
        row_token, _ = self._rows()
        column, lane_offset = column_numbers(size)
        position = notes.position + row_token
        low, high = mask.visible_range(position, position, notes.end)
        visible = column < broadcast_column(high - lane_offset, size)
        if mask.behind is not None:
            visible &= column >= broadcast_column(low - lane_offset, size)
        return jnp.where(visible, scores, -jnp.inf)

    def _mask_holes(self, notes: KeyNotes, scores: Array) -> Array:
        """Sets the scores of the keys on missing pages to −∞."""
        # `holes` has a bit for each TMA copy, of at least 8 keys. A lane's own offset is less than
        # 8, so it does not change which copy a column is in.
        column, _ = column_numbers(self.tiling.keys)
        copy = column >> (self.tiling.copy_keys.bit_length() - 1)
        return jnp.where((notes.holes >> copy) & 1 == 0, scores, -jnp.inf)


def write_padding(
    tiling: HopperTiling, outputs: Outputs, batch: Batch, worker: Array, workers: int
) -> None:
    """Writes this worker's share of the rows past the batch's end: an output of 0, an LSE of −∞."""
    call = tiling.call
    first, end = batch.tokens * call.heads, call.tokens * call.heads

    def fill(tile: Array) -> None:
        row = first + tile * ROWS + row_numbers()
        target = jnp.where(row < end, row, -1)
        store_gmem_rows(outputs.out, target, filled(0, call.v_dim, call.dtype))
        if outputs.lse is not None:
            token, head = divide(row, call.heads)
            index = jnp.where(row < end, head * call.tokens + token, -1)
            store_gmem_column(outputs.lse, index, filled(-jnp.inf))

    for_each(worker, workers, cdiv(end - first, ROWS), fill)
