"""A consumer of the backward kernel: a warpgroup that takes 64 rows of a tile through its blocks.

A step waits for its own last wgmma. Meanwhile, the other consumer keeps the tensor cores busy.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import logits
from pallas_kernels.attention.backward import residue
from pallas_kernels.attention.backward.weights import SoftmaxBlock, with_gain
from pallas_kernels.attention.hopper.backward.results import Results, Totals
from pallas_kernels.attention.hopper.backward.smem import LOG2_SUM, MEAN, Notes, PassGmem, PassSmem
from pallas_kernels.attention.hopper.backward.tiling import Pass
from pallas_kernels.attention.hopper.softmax import FOLDED_COLUMNS, fold
from pallas_kernels.common.indexing import Index, cdiv, div, divide
from pallas_kernels.common.maths import exp2
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import (
    broadcast_column,
    column_numbers,
    filled,
    optimization_barrier,
    row_numbers,
    widen,
)
from pallas_kernels.mosaic_lib.gmem import load_gmem_column, load_gmem_row
from pallas_kernels.mosaic_lib.mma import BLOCK, Place
from pallas_kernels.mosaic_lib.ring import CONSUMERS
from pallas_kernels.mosaic_lib.smem import load_column, load_row, zero_outside
from pallas_kernels.mosaic_lib.sync import end_basic_block, proxy_fence
from pallas_kernels.mosaic_lib.wgmma import Columns, by_strips, wgmma, wgmma_wait

_Strips = list[Array | Columns]  # A left operand, in registers or in smem.


class _Tile(NamedTuple):
    """What stays the same through a consumer's steps in one tile."""

    slot: Array
    held: list[_Strips]
    log2_sum: Array | None  # Columns, if the queries are held.
    mean: Array | None


class _Block(NamedTuple):
    """One step's streamed pair."""

    pair: Array  # Its number among the program's.
    first: Array  # Its first position.
    member: Array  # Which of `Pass.members` it is.
    wanted: Array  # How many of its rows are wanted, if that is not all.
    is_edge: Array  # Whether it needs a mask or a shift.


@dataclasses.dataclass(frozen=True, eq=False)
class PassConsumer:
    """The steps of consumer `number`, which is 0 or 1."""

    tiling: Pass
    smem: PassSmem
    gmem: PassGmem
    number: Array

    def run(self) -> None:
        """Finds and stores this consumer's rows of every tile that the producer sends."""
        ring = self.smem.held

        def await_tile(tile: Array) -> tuple[Array, Array]:
            slot = ring.slot(CONSUMERS * tile + self.number)
            ring.wait(slot)
            return slot, self.smem.read_notes(slot).blocks

        def step(carry: Any) -> Any:
            slot, _, tile, pair = carry
            pair = self._run_tile(slot, pair)
            return *await_tile(tile + 1), tile + 1, pair

        zero = jnp.int32(0)
        slot, *_ = lax.while_loop(lambda x: x[1] >= 0, step, (*await_tile(zero), zero, zero))
        ring.release(slot)

    def _run_tile(self, slot: Array, pair: Array) -> Array:
        """Takes a tile whose streamed operands begin at this `pair`. Returns the next tile's."""
        tiling, notes = self.tiling, self.smem.read_notes(slot)
        log2_sum = mean = None
        if tiling.holds_queries:
            log2_sum = load_column(self.smem.statistics.at[slot, LOG2_SUM])
            mean = self._results(slot).store_mean(self._multiply_outputs(slot, pair))
            pair += 1
        tile = _Tile(slot, self._held_operands(slot), log2_sum, mean)

        # The tile's blocks come from the last. This consumer's rows meet those in [early, late).
        oldest, newest = notes.position, notes.position + notes.end - notes.row - 1
        low, high = tiling.mask.visible_range(oldest, newest, notes.high)
        has_work = (notes.row < notes.end) & (low < high)
        early = jnp.where(has_work, div(low - notes.low, tiling.block), 0)
        late = jnp.where(has_work, cdiv(high - notes.low, tiling.block), 0)
        begin, end, stop = (pair + (notes.blocks - x) * tiling.members for x in (late, early, 0))
        inner_low, inner_high = tiling.mask.visible_range(newest, oldest, notes.high)
        if (has_shifts := self.gmem.normalisers.has_shifts) is not None:
            inner_high = jnp.where(has_shifts[0] != 0, -1, inner_high)

        def step(own: Array, totals: Totals) -> Totals:
            turn, member = divide(own - begin, tiling.members)
            first = notes.low + (late - 1 - turn) * tiling.block
            is_edge = (first < inner_low) | (first + tiling.block > inner_high)
            return self._step(tile, _Block(own, first, member, notes.high - first, is_edge), totals)

        sums = 1 + residue.count_summands(tiling.call) if tiling.holds_queries else 0
        gradients = {name: filled(0, dim) for name, dim in tiling.gradient_dims.items()}
        lax.fori_loop(2 * pair, 2 * begin, self._skip, None)
        totals = lax.fori_loop(
            begin, end, step, Totals(gradients, [filled(0, FOLDED_COLUMNS)] * sums)
        )
        lax.fori_loop(2 * end, 2 * stop, self._skip, None)

        results = self._results(slot)
        proxy_fence()
        self.smem.held.release(slot)
        results.store(totals, mean)
        return stop

    def _results(self, slot: Array) -> Results:
        return Results(self.tiling, self.gmem, self.smem.read_notes(slot))

    def _skip(self, number: Array, _: None) -> None:
        self.smem.streamed.release(self._await(number))

    def _await(self, number: Array) -> Array:
        slot = self.smem.streamed.slot(number)
        self.smem.streamed.wait(slot)
        return slot

    def _held_operands(self, slot: Array) -> list[_Strips]:
        operands: list[_Strips] = []
        for i, dim in enumerate(self.tiling.held_dims):
            columns = by_strips(self.smem.held.buffers[i].at[slot], dim)
            operands.append([_load(x) if i < self.tiling.in_registers else x for x in columns])
        return operands

    def _multiply_outputs(self, slot: Array, pair: Array) -> Array:
        """Returns each row's Σ O ⊙ dO, as the diagonal of a product on the tensor cores."""
        ring, dim = self.smem.streamed, self.tiling.call.v_dim
        slots = [self._await(2 * pair + i) for i in range(CONSUMERS)]
        out = ring.buffers.at[jnp.where(self.number == 0, *slots)]
        d_out = self.smem.held.buffers[1].at[slot]
        total = filled(0, BLOCK)
        for x, y in zip(by_strips(out, dim), by_strips(d_out, dim), strict=True):
            total = mma.matmul_transposed(_load(x), _load(y), total)
        proxy_fence()
        for used in slots:
            ring.release(used)
        return mma.diagonal(total)

    def _step(self, tile: _Tile, block: _Block, totals: Totals) -> Totals:
        """Adds a block to the gradients."""
        tiling, ring, dtype = self.tiling, self.smem.streamed, self.tiling.call.dtype
        slots = [ring.slot(2 * block.pair + 1 - i) for i in range(2)]
        streamed = [ring.buffers.at[slot] for slot in slots]

        def await_operand(i: int) -> None:
            # A weight of zero would not hide a NaN in a row that is not the request's.
            ring.wait(slots[i])
            pl.when(block.wanted < tiling.block)(
                lambda: zero_outside((streamed[i], 0, block.wanted))
            )

        def start_product(i: int) -> Array:
            pairs = zip(tile.held[i], by_strips(streamed[i], tiling.dims[i]), strict=True)
            return wgmma(None, list(pairs), transposed=True)

        def start_gradient(name: str, left: Array) -> Array:
            i = int(name == "v")
            return wgmma(totals.gradients[name], [(left, Columns(streamed[i], 0, tiling.dims[i]))])

        def release_second() -> None:
            if "v" not in tiling.wanted:
                ring.release(slots[1])

        d_p = None
        if not tiling.has_d_scores:
            await_operand(0)
            scores = start_product(0)
            await_operand(1)
            softmax = self._rebuild(tile, block, *wgmma_wait(0, scores))
        elif tiling.overlaps:
            await_operand(0)
            await_operand(1)
            scores, d_p = start_product(0), start_product(1)
            softmax = self._rebuild(tile, block, *wgmma_wait(1, scores))
            softmax = softmax._replace(p=optimization_barrier(softmax.p)[0])
            if tiling.holds_queries:  # With two gradients to add, it measured slower.
                end_basic_block(block.pair)
            (d_p,) = wgmma_wait(0, d_p)
            release_second()
        else:
            await_operand(1)
            d_p = start_product(1)
            await_operand(0)
            scores = start_product(0)
            (d_p,) = wgmma_wait(1, d_p)
            release_second()
            softmax = self._rebuild(tile, block, *wgmma_wait(0, scores))

        lefts, sums = {}, totals.sums
        if "v" in tiling.wanted:
            lefts["v"] = softmax.p.astype(dtype)
        if d_p is not None:
            excess = with_gain(self.gmem.gain, d_p - self._statistic(tile.mean, block, MEAN))
            d_scores = lefts[tiling.wanted[0]] = softmax.d_scores(excess).astype(dtype)
            if sums:
                terms = [widen(d_scores), *residue.summands(softmax, excess)]
                sums = [total + fold(jnp.add, x) for total, x in zip(sums, terms, strict=True)]
        lefts = lax.optimization_barrier(lefts)
        gradients = wgmma_wait(0, *map(start_gradient, lefts, lefts.values()))
        ring.release(slots[0])
        if "v" in tiling.wanted:
            ring.release(slots[1])
        return Totals(dict(zip(lefts, gradients, strict=True)), sums)

    def _statistic(self, held: Array | None, block: _Block, kind: int) -> Array:
        """Spreads a number for each query over a tile of scores."""
        if held is not None:
            return broadcast_column(held, self.tiling.block)
        return load_row(self.smem.statistics_of(block.pair).at[kind])

    def _rebuild(self, tile: _Tile, block: _Block, products: Array) -> SoftmaxBlock:
        """Returns P, and the slope of any cap."""
        call = self.tiling.call
        scores = logits.capped(call, products, call.scale)
        scores = lax.cond(
            block.is_edge, functools.partial(self._at_edge, tile, block), _same, scores
        )
        log2_sum = self._statistic(tile.log2_sum, block, LOG2_SUM)
        p = exp2(scores * logits.log2_scale(call, k_scale=None) - log2_sum)
        # A hidden score is −∞ by now, and its slope must not be.
        return SoftmaxBlock(p, jnp.maximum(1 - scores * scores, 0) if call.soft_cap else None)

    def _at_edge(self, tile: _Tile, block: _Block, scores: Array) -> Array:
        """Subtracts any shifts, and sets the scores that the mask hides to −∞."""
        tiling, size, normalisers = self.tiling, self.tiling.block, self.gmem.normalisers
        notes = self.smem.read_notes(tile.slot)
        if normalisers.has_shifts is not None:
            subtract: Callable[[Array], Array] = lambda x: x - self._shifts(notes, block)  # noqa: E731
            scores = lax.cond(normalisers.has_shifts[0] != 0, subtract, _same, scores)
        column, lane_offset = column_numbers(size)
        position = notes.position - block.first + row_numbers()
        low, high = tiling.mask.visible_range(position, position, block.wanted)
        visible = column < broadcast_column(high - lane_offset, size)
        if tiling.mask.behind is not None:
            visible &= column >= broadcast_column(low - lane_offset, size)
        return jnp.where(visible, scores, -jnp.inf)

    def _shifts(self, notes: Notes, block: _Block) -> Array:
        tiling, shift, tokens = self.tiling, self.gmem.normalisers.shift, self.tiling.call.tokens
        if tiling.holds_queries:
            rows = jnp.minimum(notes.row + row_numbers(), tokens - 1)
            return broadcast_column(
                load_gmem_column(shift, notes.head * tokens + rows), tiling.block
            )
        head: Index = notes.head * tiling.members + block.member
        return load_gmem_row(shift, head * tokens + notes.origin + block.first, tiling.block)


def _same(scores: Array) -> Array:
    return scores


def _load(columns: Columns) -> Array:
    """Loads the first 64 rows of a strip's columns."""
    return mma.load(columns.operand.at[0], Place(), columns.width)
