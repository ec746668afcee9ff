"""The consumers' work, in the terms of `delta.blocks`. Tiles are `[tokens, channels]`.

The gradient of gⱼ gathers every path that it decays: from S or a write before j, to a read from j
on or to the state that leaves. A pair of tokens counts for its reader, and against its writer.
Both sides multiply the same rounded operands, so they cancel outside the tokens between the two.
A token's read of its own write has no decay, and would swamp the rest, so it is left out.
"""

import dataclasses
import functools
import operator
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import Index
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.backward.gates import Channels, Scalar, Targets
from pallas_kernels.delta.hopper.backward.smem import (
    ALONG_K,
    ALONG_Q,
    BETA,
    DIAGONAL,
    DIM,
    ONES,
    TO_EARLIER,
    TO_LATER,
    BackwardSmem,
    Unit,
    each_unit,
)
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    across,
    column_numbers,
    filled,
    no_hoist,
    optimization_barrier,
    row_numbers,
    widen,
)
from pallas_kernels.mosaic_lib.gmem import store_global_column, store_global_rows
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.ring import CONSUMERS
from pallas_kernels.mosaic_lib.smem import load_column, zero_outside
from pallas_kernels.mosaic_lib.sync import proxy_fence, sync_warpgroup
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait

_Q, _READER, _WRITER = range(3)  # `BackwardSmem.operands`.
_Gate: TypeAlias = Scalar | Channels


def consume(
    rule: Rule,
    per_channel: bool,
    smem: BackwardSmem,
    half: Array,
    program: Array,
    programs: int,
    inputs: DeltaInputs,
    batch: Batch,
    out: DeltaInputs,
) -> None:
    (tokens, heads), key_heads = inputs.beta.shape, inputs.k.shape[1] // DIM
    group = heads // key_heads
    mma.store_row(smem.chunks.at[half], ONES, filled(1, STRIP), 0)

    def run(unit: Unit, _: Array) -> None:
        def member(i: Index, sums: list[Array]) -> list[Array]:
            head = unit.key_head * group + i
            stage = _Stage(rule, per_channel, smem, no_hoist(half), unit, head, tokens, heads, out)
            return stage.run(sums, i == group - 1)

        if group == 1:
            member(0, [])
        else:
            zeros = filled(0, STRIP, jnp.bfloat16)
            lax.fori_loop(jnp.int32(0), jnp.int32(group), member, [zeros, zeros])

    each_unit(batch, key_heads, program, programs, run)


@dataclasses.dataclass(frozen=True)
class _Stage:
    rule: Rule
    per_channel: bool
    smem: BackwardSmem
    half: Array
    unit: Unit
    head: Array
    tokens: int
    heads: int
    out: DeltaInputs

    def run(self, earlier: list[Array], is_last: Array | bool) -> list[Array]:
        """Adds this head's gradients of q̂ and k̂ to the earlier heads', if there are any.

        Registers are short. So each step settles its results, in 16 bits where that is enough.
        """
        gate, norms, beta = self._make_operands()
        of_q, of_reader, carried = self._read_state(gate)
        of_q, of_reader = self._read_pairs(gate, of_q, of_reader)

        own = across(load_column(self.smem.columns.at[DIAGONAL]), STRIP)
        carried = widen(carried) * gate.whole()
        # Every g decays the path from S to the state that leaves, so it counts on both sides.
        reads = carried + gate.gather(self._load(_READER) * of_reader)
        reads, carried = optimization_barrier(reads, _narrow(carried))
        d_k = _add(earlier[1:], of_reader * gate.rise)
        (reads,) = optimization_barrier(reads + gate.gather(self._load(_Q) * of_q))
        d_q = _add(earlier[:1], (of_q + own * self._load(_WRITER)) * gate.rise)

        of_state = self._write_state(gate)
        writes = _narrow(carried + gate.gather(self._load(_WRITER) * of_state))
        writes, of_state = optimization_barrier(writes, _narrow(of_state))
        of_pairs = self._write_pairs(gate)
        (reads,) = optimization_barrier(reads - gate.gather(self._load(_WRITER) * of_pairs))
        d_writer = of_pairs + widen(of_state) + own * self._load(_Q)
        d_g = self._sum_paths(reads, writes)
        targets = self._targets(self.head)
        gate.store(self.out, targets, d_g)

        fall = gate.fall()
        d_writer *= fall
        d_beta = jnp.sum(self._load(_READER) * fall * d_writer, axis=1)
        store_global_column(self.out.beta, targets.parts, d_beta)
        sums = [d_q, _add([d_k], across(beta, STRIP) * d_writer)]
        pl.when(is_last)(lambda: self._store_keys(sums, fall, norms))
        return sums

    def _make_operands(self) -> tuple[_Gate, list[Array], Array]:
        smem, ring = self.smem, self.smem.first
        ring.wait(0)
        self._clear(*(ring.buffers.at[i] for i in range(2 + self.per_channel)))
        norms = [self.rule.inverse_norm(_squares(ring.buffers.at[i])) for i in (_Q, _READER)]
        gate: _Gate = Scalar(smem)
        if self.per_channel:
            gate = Channels(smem, self.half, row_numbers() < self.unit.tokens, self.rule)
        beta = load_column(smem.columns.at[BETA])
        q, k = (_wide(ring.buffers.at[i, self.half]) * across(norms[i], STRIP) for i in range(2))
        tiles = q * gate.rise, k * gate.rise, k * across(beta, STRIP) * gate.fall()
        for role, tile in enumerate(tiles):
            mma.store(smem.operands.at[role, self.half], Place(), tile)
        proxy_fence()
        ring.release(0)
        return gate, norms, beta

    def _read_state(self, gate: _Gate) -> tuple[Array, Array, Array]:
        """The gradients of the two reads from S, and the terms of ⟨S, D⟩. It also makes `pairs`."""
        smem, half = self.smem, self.half
        state, (d_state, error) = smem.second.buffers.at[0], self._written
        smem.second.wait(0)
        smem.third.wait(0)
        self._clear(smem.cotangents.at[0], smem.cotangents.at[1], error)
        terms = [(_left(smem.cotangents.at[half], i), _strip(error, i)) for i in range(CONSUMERS)]
        pairs = wgmma(None, terms, transposed=True)
        halves = (
            _wide(state.at[half], row) * _wide(d_state.at[half], row) for row in range(0, DIM, ROWS)
        )
        carried = gate.gather(functools.reduce(jnp.add, halves))
        (carried,) = optimization_barrier(_narrow(carried))
        (pairs,) = wgmma_wait(0, pairs)
        of_q, of_reader = (self._times_state(smem.cotangents.at[i], state) for i in range(2))

        pairs *= jnp.where(half == 0, jnp.float32(self.rule.scale), -1)
        column, offset = column_numbers(ROWS)
        row = across(row_numbers() - offset, ROWS)
        smem.columns[DIAGONAL + half] = jnp.sum(jnp.where(column == row, pairs, 0), axis=1)
        (pairs,) = optimization_barrier(_narrow(jnp.where(column < row, gate.weigh(pairs), 0)))
        of_q, of_reader = wgmma_wait(0, of_q, of_reader)
        proxy_fence()
        smem.second.release(0)
        smem.sync_consumers()
        mma.store(smem.pairs.at[half], Place(), pairs)
        proxy_fence()
        smem.sync_consumers()
        return of_q * (self.rule.scale * gate.entering), of_reader * -gate.entering, carried

    def _read_pairs(self, gate: _Gate, *sums: Array) -> tuple[Array, ...]:
        """Adds the reads of each span's writes, and decays them on to the later spans."""
        for span, first in enumerate(range(0, ROWS, gate.span)):
            if span:
                decay = gate.decay(span - 1, operator.gt)
                sums = tuple(x * decay for x in sums)
            writes = self._rows(_WRITER, first, gate.span)
            matrices = (Columns(_strip(self.smem.pairs, i), first, gate.span) for i in range(2))
            each = zip(optimization_barrier(*sums), matrices, strict=True)
            sums = wgmma_wait(0, *[wgmma(x, [(matrix, writes)]) for x, matrix in each])
        return sums

    def _write_state(self, gate: _Gate) -> Array:
        """The gradient of the writes to the state that leaves."""
        d_state, error = self._written
        (total,) = wgmma_wait(0, self._times_state(error, d_state))
        total *= gate.leaving
        for span in range(ROWS // gate.span):
            (total,) = optimization_barrier(total * gate.decay(span, operator.le))
        return total

    def _write_pairs(self, gate: _Gate) -> Array:
        """That of the writes which the block itself reads, from its last span to its first."""
        total = None
        for span in reversed(range(ROWS // gate.span)):
            first = span * gate.span
            terms = [
                (
                    mma.load(self.smem.pairs.at[role], Place.transpose(first), gate.span),
                    self._rows(role, first, gate.span),
                )
                for role in (_Q, _READER)
            ]
            if total is not None:
                (total,) = optimization_barrier(total * gate.decay(span, operator.le))
            if span == 0:
                proxy_fence()
                self.smem.third.release(0)
            (total,) = wgmma_wait(0, wgmma(total, terms))
        return jnp.asarray(total)

    def _store_keys(self, d_units: list[Array], fall: Array | float, norms: list[Array]) -> None:
        """Through the norms, as in `delta.key_gradient`."""
        columns, targets = self.smem.columns, self._targets(self.unit.key_head)
        for role, along in enumerate((ALONG_Q, ALONG_K)):
            terms = self._load(role) * fall * widen(d_units[role])
            columns[along + self.half] = jnp.sum(terms, axis=1)
        self.smem.sync_consumers()
        for role, (along, ref) in enumerate(((ALONG_Q, self.out.q), (ALONG_K, self.out.k))):
            total = load_column(columns.at[along]) + load_column(columns.at[along + 1])
            d = widen(d_units[role]) - self._load(role) * fall * across(total, STRIP)
            d *= across(norms[role], STRIP)
            store_global_rows(ref, targets.rows, d.astype(ref.dtype), targets.column)

    def _sum_paths(self, reads: Array, writes: Array) -> Array:
        """For each token j, the sum of `reads` from j on and of `writes` before j."""
        chunks, (t, s) = self.smem.chunks.at[self.half], mma.pairs()
        later, earlier = (
            jnp.where(x, jnp.float32(1), 0).astype(writes.dtype) for x in (s >= t, s < t)
        )
        high = reads.astype(writes.dtype)
        low = (reads - high.astype(jnp.float32)).astype(writes.dtype)
        after = mma.product(later, high) + mma.product(later, low)
        before = mma.product(earlier, writes)
        mma.store_row(chunks, TO_EARLIER, after, 0)
        mma.store_row(chunks, TO_LATER, before + writes.astype(jnp.float32), BLOCK - 1)
        sync_warpgroup()
        total = after + before
        for step in range(1, BLOCKS):

            def locate(own: Index, step: int = step) -> tuple[Index, Index]:
                other = (own + step) & (BLOCKS - 1)
                return other, jnp.where(other > own, jnp.int32(TO_EARLIER), TO_LATER)

            total += mma.load_rows(chunks, locate, reads.shape[1])
        return total

    @property
    def _written(self) -> list[Ref]:
        """D and E."""
        return [ref.at[0] for ref in self.smem.third.buffers]

    def _clear(self, *tiles: Ref) -> None:
        tokens = self.unit.tokens
        pl.when(tokens < ROWS)(lambda: zero_outside(*((tile, 0, tokens) for tile in tiles)))

    def _times_state(self, values: Ref, state: Ref) -> Array:
        own = _strip(state, self.half)
        terms = [(_left(values, i), own.at[:, pl.ds(i * STRIP, STRIP)]) for i in range(CONSUMERS)]
        return wgmma(None, terms)

    def _load(self, role: int) -> Array:
        return _wide(self.smem.operands.at[role, self.half])

    def _rows(self, role: int, first: int, count: int) -> Ref:
        return self.smem.operands.at[role, pl.ds(self.half, 1), pl.ds(first, count)]

    def _targets(self, head: Array) -> Targets:
        real, rows = row_numbers() < self.unit.tokens, self.unit.row + row_numbers()
        parts = (self.half * self.tokens + rows) * self.heads + head
        column = head * DIM + self.half * STRIP
        return Targets(jnp.where(real, rows, -1), column, jnp.where(real, parts, -1))


def _narrow(tile: Array) -> Array:
    return tile.astype(jnp.bfloat16)


def _add(earlier: list[Array], tile: Array) -> Array:
    return optimization_barrier(_narrow(sum(map(widen, earlier), tile)))[0]


def _strip(tile: Ref, number: Index) -> Ref:
    return tile.at[pl.ds(number, 1)]


def _left(tile: Ref, number: int) -> Columns:
    return Columns(_strip(tile, number), 0, STRIP)


def _wide(strip: Ref, row: int = 0) -> Array:
    return widen(mma.load(strip, Place(row), STRIP))


def _squares(tile: Ref) -> Array:
    """Each row's sum of squares."""
    (t, s), total = mma.pairs(), filled(0, BLOCK)
    for strip in range(CONSUMERS):
        x = mma.load(tile.at[strip], Place(), STRIP)
        total = mma.inner(x, x, total)
    return jnp.sum(jnp.where(t == s, total, 0), axis=1)
