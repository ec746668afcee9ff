"""A consumer: the warpgroup that takes 64 rows of every tile through the online softmax.

Step j issues two wgmmas, and takes the softmax of the first while the second runs:

    Sⱼ = bias + Q·Kⱼᵀ        O += Pⱼ₋₁·Vⱼ₋₁        Pⱼ = exp(scale·(Sⱼ − maximum))

The other consumer's wgmmas also run meanwhile. Block j − 1 may be the last of the previous tile, so
the tensor cores stay busy from tile to tile, and a tile is stored in the next one's first step.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import logits
from pallas_kernels.attention.call import Outputs
from pallas_kernels.attention.hopper.bias import projected_bias, stored_bias
from pallas_kernels.attention.hopper.queries import Queries, await_queries, load_queries
from pallas_kernels.attention.hopper.results import Rows, write_partials, write_rows
from pallas_kernels.attention.hopper.smem import (
    AttentionSmem,
    KeyNotes,
    OperandRing,
    TileNotes,
    ValueNotes,
)
from pallas_kernels.attention.hopper.softmax import Softmax, fold_maximum, log2_gain, spread
from pallas_kernels.attention.hopper.tiling import HopperTiling
from pallas_kernels.attention.schedule import Partials
from pallas_kernels.batch.table import nan_if
from pallas_kernels.common.indexing import divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib import sync
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    broadcast_column,
    column_numbers,
    filled,
    row_numbers,
)
from pallas_kernels.mosaic_lib.gmem import load_gmem_column
from pallas_kernels.mosaic_lib.smem import zero_outside
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait


class _State(NamedTuple):
    """What one step hands to the next."""

    block: Array  # The number of blocks so far, over all tiles.
    weights: Array  # P of the last block, whose values are still to be added.
    output: Array  # O, not yet divided by the sum of the weights.
    softmax: Softmax
    unit: Array | None  # The tile's `Queries.unit`.
    sink: Array | None  # Each row's sink.


class _Step(NamedTuple):
    """A step that has its scores, while its wgmma into the output still runs."""

    scores: Array
    peaks: Array  # Their `fold_maximum`.
    output: Array
    previous_slot: Array  # The slot of the values that the wgmma reads.


class _Tile(NamedTuple):
    """The next tile."""

    number: Array  # Its number among this program's.
    blocks: Array  # Its `TileNotes.blocks`.
    has_rows: Array  # Whether any of this consumer's rows is valid.


@dataclasses.dataclass(frozen=True, eq=False)
class Consumer:
    """The steps of consumer `number`, which is 0 or 1."""

    tiling: HopperTiling
    smem: AttentionSmem
    inputs: Ref  # `AttentionInputs`, of refs in gmem.
    outputs: Outputs
    partials: Partials | None
    number: Array
    product_scale: Array | float  # See `logits`.
    log2_scale: Array | float
    v_scale: Array | float

    def run(self) -> None:
        """Attends and stores this consumer's rows of every tile that the dispatcher announces."""
        pl.when(self.number == 1)(self._pass_turn)  # Consumer 0 has the first turn.
        if self.smem.bias_ring and self.tiling.call.features:
            self.smem.bias_ring.wait(0)

        def is_skipped(carry: tuple[_Tile, Array]) -> Array:
            return (carry[0].blocks > 0) & ~carry[0].has_rows

        def attend_and_skip(carry: tuple[_Tile, Array]) -> tuple[_Tile, Array]:
            carry = lax.while_loop(is_skipped, lambda x: self._skip_tile(*x), carry)
            return self._attend_tiles(*carry)

        zero = jnp.int32(0)
        start = self._await_tile(zero), zero
        if self.tiling.consumers == 1:
            tile, _ = self._attend_tiles(*start)
        else:
            tile, _ = lax.while_loop(lambda carry: carry[0].blocks > 0, attend_and_skip, start)
        self.smem.release_tile(tile.number)  # It was the signal to stop.

    def _attend_tiles(self, first: _Tile, block: Array) -> tuple[_Tile, Array]:
        """Attends tiles for as long as they have rows for it. Returns the next tile and block."""
        tiling, call = self.tiling, self.tiling.call

        def attend_tile(carry: tuple[_Tile, _State]) -> tuple[_Tile, _State]:
            tile, state = carry
            q = load_queries(tiling, self.smem, self.number, tile.number)
            end = state.block + tile.blocks
            state = self._first_step(state, q, tile.number, follows=tile.number > first.number)
            state = lax.while_loop(lambda s: s.block < end, lambda s: self._later_step(s, q), state)
            return self._await_tile(tile.number + 1), state

        state = _State(
            block=block,
            weights=filled(0, tiling.keys, tiling.dtype),
            output=filled(0, call.v_dim),
            softmax=Softmax.empty(),
            unit=None if tiling.dtype == call.dtype else filled(1),
            sink=None if self.inputs.sinks is None else filled(0),
        )
        tile, state = lax.while_loop(lambda carry: carry[0].has_rows, attend_tile, (first, state))

        @pl.when(tile.number > first.number)
        def finish_last_tile() -> None:
            output, slot = self._add_values(state)
            (output,) = wgmma_wait(0, output)
            self.smem.v.ring.release(slot)
            self._store(tile.number - 1, state._replace(output=output))

        return tile, state.block

    def _skip_tile(self, tile: _Tile, first_block: Array) -> tuple[_Tile, Array]:
        """Keeps the rings and the turns going through a tile that only the other consumer needs."""
        tiling, smem = self.tiling, self.smem
        await_queries(smem, tile.number)
        smem.q.ring.release(0)

        def skip_block(block: Array, _: None) -> None:
            slot = self._await_block(smem.k, block)
            if (ring := smem.bias_ring) and not tiling.call.features:

                @pl.when(tiling.has_bias(smem.read_notes(slot, KeyNotes).position))
                def skip_logits() -> None:
                    ring.wait(self.number)
                    ring.release(self.number)

            smem.k.ring.release(slot)
            self._await_turn()
            self._pass_turn()
            smem.v.ring.release(self._await_block(smem.v, block))

        lax.fori_loop(first_block, first_block + tile.blocks, skip_block, None)
        smem.release_tile(tile.number)
        return self._await_tile(tile.number + 1), first_block + tile.blocks

    def _await_tile(self, number: Array) -> _Tile:
        notes = self.smem.await_tile(number)
        rows = (notes.end - notes.token) * self.tiling.heads
        return _Tile(number, notes.blocks, has_rows=rows > self.number * ROWS)

    def _await_block(self, operands: OperandRing, block: Array) -> Array:
        """Waits for a block of keys or values, and returns its slot."""
        slot = operands.ring.slot(block)
        if self.tiling.widens:
            operands.ring.wait(slot)
        else:
            operands.landing.wait(block)
        return slot

    def _await_turn(self) -> None:
        if self.tiling.consumers > 1:
            sync.await_turn(self.number)

    def _pass_turn(self) -> None:
        if self.tiling.consumers > 1:
            sync.pass_turn(self.number)

    def _first_step(self, state: _State, q: Queries, tile: Array, follows: Array) -> _State:
        """Starts a new softmax with a tile's first block, and stores any tile that it `follows`."""
        sink = None
        if self.inputs.sinks is not None:
            notes = self.smem.read_notes(self.smem.tile_ring.slot(tile), TileNotes)
            sink = load_gmem_column(self.inputs.sinks, notes.head + self._rows()[1])
        step = self._start_step(state, q)
        softmax, scores, _ = Softmax.empty().raise_maximum(step.scores, self._exponent_scale(q))
        softmax, weights = self._weigh(softmax, scores, q)

        output, slot = self._await_output(state, step)
        weights = lax.optimization_barrier(weights.astype(self.tiling.dtype))  # It frees registers.

        @pl.when(follows)
        def store_previous_tile() -> None:
            self.smem.v.ring.release(step.previous_slot)
            self._store(tile - 1, state._replace(output=output))

        zeros = filled(0, self.tiling.call.v_dim)
        return self._end_step(_State(state.block, weights, zeros, softmax, q.unit, sink), slot)

    def _later_step(self, state: _State, q: Queries) -> _State:
        """Adds a block to the softmax, and rescales the output if that raised its maximum."""
        step = self._start_step(state, q)
        raises = state.softmax.is_exceeded_by(step.peaks)
        softmax, scores, shrink = lax.cond(
            raises,
            lambda scores: state.softmax.raise_maximum(scores, self._exponent_scale(q)),
            lambda scores: (state.softmax, scores, filled(1)),
            step.scores,
        )
        softmax, weights = self._weigh(softmax, scores, q)

        output, slot = self._await_output(state, step)
        self.smem.v.ring.release(step.previous_slot)
        output = lax.cond(raises, lambda x: x * spread(shrink, x), lambda x: x, output)
        return self._end_step(state._replace(weights=weights, output=output, softmax=softmax), slot)

    def _start_step(self, state: _State, q: Queries) -> _Step:
        """Issues both wgmmas in this consumer's turn, waits for the scores, and masks them."""
        tiling, ring = self.tiling, self.smem.k.ring
        slot = self._await_block(self.smem.k, state.block)
        notes = self.smem.read_notes(slot, KeyNotes)
        scale = self.product_scale if q.unit is None else q.unit * self.product_scale
        bias = None
        if tiling.call.extent:
            bias = lax.cond(
                tiling.has_bias(notes.position),
                lambda: self._bias(notes.position, q, scale),
                lambda: filled(0, tiling.keys),
            )

        self._await_turn()
        widths = enumerate(tiling.key_widths)
        keys = [Columns(ring.buffers.at[slot, i : i + 1], 0, width) for i, width in widths]
        pairs = list(zip(q.strips(tiling, self.smem, self.number), keys, strict=True))
        scores = wgmma(bias, pairs, transposed=True)
        output, previous_slot = self._add_values(state)
        self._pass_turn()
        (scores,) = wgmma_wait(1, scores)
        ring.release(slot)

        scores = logits.capped(tiling.call, scores, spread(scale, scores))

        def masked(scores: Array) -> Array:
            scores = self._mask(notes, scores)
            if not tiling.paged:
                return scores
            hide = functools.partial(self._mask_holes, notes)
            return jnp.asarray(lax.cond(notes.holes != 0, hide, lambda x: x, scores))

        def with_peaks(scores: Array) -> tuple[Array, Array]:
            return scores, fold_maximum(scores)

        is_masked = (notes.is_edge | notes.holes) != 0
        if tiling.call.soft_cap:  # Before the branch, the maxima are found while tanh still runs.
            found = lax.optimization_barrier(with_peaks(scores))
            found = lax.cond(is_masked, lambda *x: with_peaks(masked(x[0])), lambda *x: x, *found)
        else:
            found = with_peaks(lax.cond(is_masked, masked, lambda x: x, scores))
        return _Step(found[0], found[1], output, previous_slot)

    def _add_values(self, state: _State) -> tuple[Array, Array]:
        """Issues O += P·V for the previous block. Returns the pending O, and the slot of V.

        A step that follows no block multiplies whatever the slot holds, and never stores that.
        """
        ring = self.smem.v.ring
        slot = ring.slot(state.block + (ring.size - 1))
        values = Columns(ring.buffers.at[slot], 0, self.tiling.call.v_dim)
        most_width = 128 if self.tiling.widens and self.tiling.consumers > 1 else 256
        return wgmma(state.output, [(state.weights, values)], most_width=most_width), slot

    def _exponent_scale(self, q: Queries) -> Array | float:
        """The factor that takes each row's scores to the log₂ of their weights."""
        is_common = q.unit is None or self.tiling.call.soft_cap
        return self.log2_scale if is_common else jnp.asarray(q.unit) * self.log2_scale

    def _weigh(self, softmax: Softmax, scores: Array, q: Queries) -> tuple[Softmax, Array]:
        weighed = softmax.weigh(scores, self._exponent_scale(q), log2_gain(self.tiling.dtype))
        softmax, weights = lax.optimization_barrier(weighed)
        return softmax, weights

    def _await_output(self, state: _State, step: _Step) -> tuple[Array, Array]:
        """Waits for this block's values, and for the previous block's to be added to the output.

        It returns the output, and the slot of this block's values.
        """
        # The mbarrier's wait is a loop, which also keeps ptxas from moving the wgmma's wait above
        # the softmax.
        slot = self._await_block(self.smem.v, state.block)
        (output,) = wgmma_wait(0, step.output)
        return output, slot

    def _end_step(self, state: _State, slot: Array) -> _State:
        """Readies P, and V in this slot, as the operands of the next step's wgmma."""
        weights = state.weights.astype(self.tiling.dtype)
        low, high = self.smem.read_notes(slot, ValueNotes)

        # A zero weight would not hide a NaN in a row that is not the request's.
        @pl.when((low > 0) | (high < self.tiling.keys))
        def _() -> None:
            zero_outside((self.smem.v.ring.buffers.at[slot], low, high))

        return state._replace(block=state.block + 1, weights=weights)

    def _store(self, tile: Array, state: _State) -> None:
        """Stores a finished tile, and frees its notes."""
        call, smem, partials = self.tiling.call, self.smem, self.partials
        notes = smem.read_notes(smem.tile_ring.slot(tile), TileNotes)
        row_token, row_head = self._rows()
        token, total, maximum = notes.token + row_token, state.softmax.total, state.softmax.maximum
        if self.tiling.paged:
            total += nan_if(notes.failed != 0)
        if state.unit is not None and not call.soft_cap:
            maximum = jnp.where(total == 0, maximum, maximum * state.unit)
        rows = Rows(
            output=state.output,
            gain=self.v_scale / jnp.where(total == 0, 1, total),  # A row that sees no key gives 0.
            maximum=maximum,
            total=total * 2.0 ** -log2_gain(self.tiling.dtype),
            token=token,
            head=notes.head + row_head,
            valid=token < notes.end,
        )
        finish = functools.partial(
            write_rows, call, self.outputs, rows, self.log2_scale, state.sink
        )
        if partials is None:
            finish()
        else:
            shift = notes.partial_token - notes.token
            is_final = notes.partial_token < 0
            lax.cond(is_final, finish, lambda: write_partials(call, partials, rows, shift))
        smem.release_tile(tile)

    def _rows(self) -> tuple[Array, Array]:
        """The token and the head of each of this consumer's rows, counted within the tile."""
        return divide(self.number * ROWS + row_numbers(), self.tiling.heads)

    def _bias(self, position: Array, q: Queries, scale: Array | float) -> Array:
        """A block's bias, divided by the scale, since it is the accumulator of the unscaled S."""
        tiling, ring = self.tiling, self.smem.bias_ring
        assert ring is not None
        if q.features is not None:
            row = tiling.projection.row(position + self.number * tiling.consumer_tokens)
            bias = projected_bias(ring.buffers, q.features, row, tiling.heads, tiling.keys)
        else:
            ring.wait(self.number)
            row_token, _ = self._rows()
            entry = position + row_token - tiling.first_distance(position, self.number)
            bias = stored_bias(ring.buffers.at[self.number], entry, tiling.keys)
            sync.proxy_fence()
            ring.release(self.number)
        return bias * spread(1 / scale, bias)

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
