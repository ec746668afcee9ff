"""The consumers of the Hopper backward kernel, in the terms of `delta.backward.blocks`.

Each takes 64 of the keys' channels, in tiles of `[tokens, channels]`. A token has three operands:
its query q̂, its reader k̂, and its writer β·k̂. With the decays left to `gates`, their gradients are:

    dQK = scale·tril(dO Eᵀ)            dKK = −tril(dV Eᵀ), without its diagonal
    d_query  = scale·dO S + dQK·writer
    d_reader = −dV S + dKK·writer
    d_writer = E D + dQKᵀ·query + dKKᵀ·reader

    dq̂ = d_query        dk̂ = d_reader + β·d_writer        dβ = ⟨k̂, d_writer⟩

The gradient of gⱼ gathers every path that it decays: from S or a write before j, to a read from j
on or to the state that leaves. A pair of tokens counts for its reader, and against its writer.
Both sides multiply the same rounded operands, so they cancel outside the tokens between the two.
A token's read of its own write has no decay, and would swamp the rest, so it is left out.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import Index
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.backward.gates import (
    BoundedGate,
    ScalarGate,
    Targets,
    UnboundedGate,
    sum_paths,
)
from pallas_kernels.delta.hopper.backward.schedule import Unit, each_unit
from pallas_kernels.delta.hopper.backward.smem import (
    ALONG_K,
    ALONG_Q,
    BETA,
    D_OUTPUT,
    DIAGONAL,
    DIM,
    ONES,
    QUERY,
    RAW_GATE,
    RAW_K,
    RAW_Q,
    READER,
    SLOT,
    WRITER,
    BackwardSmem,
)
from pallas_kernels.delta.hopper.backward.within import ChunkScores, add_pairs
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    broadcast_column,
    column_numbers,
    filled,
    no_hoist,
    optimization_barrier,
    row_numbers,
    widen,
)
from pallas_kernels.mosaic_lib.gmem import store_gmem_column, store_gmem_rows
from pallas_kernels.mosaic_lib.mma import BLOCK, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_column, zero_outside
from pallas_kernels.mosaic_lib.sync import proxy_fence
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait

_STRIPS = DIM // STRIP
_Gate: TypeAlias = ScalarGate | BoundedGate | UnboundedGate


class _QK(NamedTuple):
    """An array for the queries, and one for the keys."""

    q: Array
    k: Array


def consume(
    rule: Rule,
    per_channel: bool,
    smem: BackwardSmem,
    consumer: Array,
    program: Array,
    programs: int,
    inputs: DeltaInputs,
    batch: Batch,
    out: DeltaInputs,
) -> None:
    """Runs one consumer warpgroup over every stage of its program's units."""
    tokens, heads = inputs.beta.shape
    key_heads = inputs.k.shape[1] // DIM
    heads_per_key = heads // key_heads
    mma.store_row(smem.by_chunk.at[consumer], ONES, filled(1, STRIP), 0)

    def run_unit(unit: Unit, _: Array) -> None:
        def run_head(i: Index, earlier: _QK | None) -> _QK:
            head = unit.key_head * heads_per_key + i
            # Addresses that were hoisted out of the loops would hold registers throughout.
            number = no_hoist(consumer)
            stage = _Stage(rule, per_channel, smem, number, unit, head, tokens, heads, out)
            return stage.run(earlier, is_last=i == heads_per_key - 1)

        if heads_per_key == 1:
            run_head(0, None)
        else:
            zeros = filled(0, STRIP, jnp.bfloat16)
            lax.fori_loop(jnp.int32(0), jnp.int32(heads_per_key), run_head, _QK(zeros, zeros))

    each_unit(batch, key_heads, program, programs, run_unit)


@dataclasses.dataclass(frozen=True)
class _Stage:
    """One consumer's work on one head of a block."""

    rule: Rule
    per_channel: bool
    smem: BackwardSmem
    consumer: Array  # 0 or 1, which is also the strip of channels that it takes.
    unit: Unit
    head: Array
    total_tokens: int
    heads: int
    out: DeltaInputs

    def run(self, earlier: _QK | None, is_last: Array | bool) -> _QK:
        """Stores the gradients of β and the gate, and adds dq̂ and dk̂ to the earlier heads'.

        The last head of a key head stores those sums. Registers are short, so each step pins its
        results with an `optimization_barrier`, in 16 bits where that is enough.
        """
        earlier_q, earlier_k = earlier or (None, None)
        gate, norms, beta = self._make_operands()

        # The two reads. `reads` gathers the terms of g's gradient that count from their token on.
        d_query, d_reader, carried = self._read_state(gate)
        d_query, d_reader = self._read_writes(gate, d_query, d_reader)
        d_own_score = load_column(self.smem.by_token.at[DIAGONAL + QUERY])
        # Every g decays the path from S to the state that leaves, so that path is added to
        # both `reads` and `writes`.
        carried = widen(carried) * gate.block_decay()
        reads = carried + gate.per_gate(self._operand(READER) * d_reader)
        reads, carried = optimization_barrier(reads, _narrow(carried))
        d_k = _accumulate(earlier_k, d_reader * gate.read_factor)
        (reads,) = optimization_barrier(reads + gate.per_gate(self._operand(QUERY) * d_query))
        if gate.has_own_span:
            d_query += broadcast_column(d_own_score, STRIP) * self._operand(WRITER)
        d_q = _accumulate(earlier_q, d_query * gate.read_factor)

        # The write. `writes` gathers the terms that count after their token.
        via_state = self._write_to_state(gate)
        writes = _narrow(carried + gate.per_gate(self._operand(WRITER) * via_state))
        writes, via_state = optimization_barrier(writes, _narrow(via_state))
        d_scores = None if gate.has_own_span else ChunkScores.load(self.smem.d_scores)
        via_reads = self._write_to_reads(gate)
        (reads,) = optimization_barrier(reads - gate.per_gate(self._operand(WRITER) * via_reads))
        d_writer = via_reads + widen(via_state)

        if not gate.has_own_span:  # The operands are spent, and gradients take their place.
            for role, tile in enumerate((d_q, d_k, d_writer * gate.write_factor())):
                mma.store(self.smem.operands.at[role, self.consumer], Place(), tile)
        else:
            d_writer += broadcast_column(d_own_score, STRIP) * self._operand(QUERY)
        d_g = sum_paths(self.smem.by_chunk.at[self.consumer], reads, writes)
        if isinstance(gate, UnboundedGate) and d_scores is not None:
            d_g = add_pairs(self.smem, self.consumer, d_scores, (*norms, beta), gate.g, d_g)
        targets = self._targets(self.head)
        gate.store_gradient(self.out, targets, d_g)

        unit_vector: Callable[[int], Array]
        if gate.has_own_span:  # The write factor is then the read factor's inverse.
            write_factor = gate.write_factor()
            d_writer *= write_factor
            unit_vector = lambda role: self._operand(role) * write_factor  # noqa: E731
        else:
            d_q, d_k, d_writer = (
                _narrow(self._operand(QUERY)),
                _narrow(self._operand(READER)),
                self._operand(WRITER),
            )
            kept = list(map(self._raw_unit, (RAW_Q, RAW_K), norms))
            unit_vector = kept.__getitem__
            proxy_fence()
            self.smem.input_ring.release(SLOT)
        d_beta = jnp.sum(unit_vector(READER) * d_writer, axis=1)
        store_gmem_column(self.out.beta, targets.partial_sums, d_beta)
        d_units = _QK(d_q, _accumulate(d_k, broadcast_column(beta, STRIP) * d_writer))
        pl.when(is_last)(lambda: self._store_qk(d_units, unit_vector, norms))
        return d_units

    def _make_operands(self) -> tuple[_Gate, _QK, Array]:
        """Turns the raw inputs into `smem.operands`. Returns the gate, the inverse norms and β."""
        smem, consumer = self.smem, self.consumer
        smem.input_ring.wait(SLOT)
        fetched = (RAW_Q, RAW_K, RAW_GATE) if self.per_channel else (RAW_Q, RAW_K)
        self._zero_absent_rows(*(smem.raw.at[tile] for tile in fetched))

        q_norm = self.rule.inverse_norm(_row_squares(smem.raw.at[RAW_Q]))
        k_norm = self.rule.inverse_norm(_row_squares(smem.raw.at[RAW_K]))
        gate: _Gate
        if self.per_channel:
            kind = UnboundedGate if self.rule.lower_bound is None else BoundedGate
            gate = kind(smem, consumer, row_numbers() < self.unit.tokens, self.rule)
        else:
            gate = ScalarGate(smem)
        beta = load_column(smem.by_token.at[BETA])
        q, k = self._raw_unit(RAW_Q, q_norm), self._raw_unit(RAW_K, k_norm)

        query = q * gate.read_factor
        reader = k * gate.read_factor
        writer = k * broadcast_column(beta, STRIP) * gate.write_factor()
        mma.store(smem.operands.at[QUERY, consumer], Place(), query)
        mma.store(smem.operands.at[READER, consumer], Place(), reader)
        mma.store(smem.operands.at[WRITER, consumer], Place(), writer)
        proxy_fence()
        if gate.has_own_span:
            smem.input_ring.release(SLOT)
        return gate, _QK(q_norm, k_norm), beta

    def _read_state(self, gate: _Gate) -> tuple[Array, Array, Array]:
        """Returns scale·dO S, −dV S and the terms of ⟨S, D⟩, and leaves `smem.d_scores`.

        Consumer 0 makes dQK and consumer 1 makes dKK. Each wgmma runs behind other work.
        """
        smem, consumer = self.smem, self.consumer
        smem.state_ring.wait(SLOT)
        smem.d_state_ring.wait(SLOT)
        self._zero_absent_rows(smem.d_output, smem.d_v, smem.error)

        cotangent = smem.cotangents.at[consumer]
        terms = [(_left_operand(cotangent, i), _strip(smem.error, i)) for i in range(_STRIPS)]
        d_scores = wgmma(None, terms, transposed=True)
        products = (
            _load_f32(smem.state.at[consumer], row) * _load_f32(smem.d_state.at[consumer], row)
            for row in range(0, DIM, ROWS)
        )
        carried = gate.per_gate(functools.reduce(jnp.add, products))
        (carried,) = optimization_barrier(_narrow(carried))
        (d_scores,) = wgmma_wait(0, d_scores)

        d_query = self._start_state_product(smem.d_output, smem.state)
        d_reader = self._start_state_product(smem.d_v, smem.state)
        d_scores *= jnp.where(consumer == D_OUTPUT, jnp.float32(self.rule.scale), -1)
        s, offset = column_numbers(ROWS)
        t = broadcast_column(row_numbers() - offset, ROWS)
        smem.by_token[DIAGONAL + consumer] = jnp.sum(jnp.where(s == t, d_scores, 0), axis=1)
        d_scores = jnp.where(s < t, gate.decay_scores(d_scores), 0)
        (d_scores,) = optimization_barrier(_narrow(d_scores))
        d_query, d_reader = wgmma_wait(0, d_query, d_reader)
        proxy_fence()
        smem.state_ring.release(SLOT)

        smem.sync_consumers()  # Both have now read dO, whose place the matrices take.
        mma.store(smem.d_scores.at[consumer], Place(), d_scores)
        proxy_fence()
        smem.sync_consumers()
        d_query *= self.rule.scale * gate.from_start
        d_reader *= -gate.from_start
        return d_query, d_reader, carried

    def _read_writes(self, gate: _Gate, d_query: Array, d_reader: Array) -> tuple[Array, Array]:
        """Adds dQK·writer and dKK·writer a span at a time, decaying the sums between spans."""

        def d_scores(role: int, span: int) -> Array | Columns:
            if gate.has_own_span:
                return Columns(_strip(self.smem.d_scores, role), span * gate.span, gate.span)
            tile = mma.load(self.smem.d_scores.at[role], Place(column=span * BLOCK), BLOCK)
            return _off_span(gate, tile, span)

        for span in range(ROWS // gate.span - (not gate.has_own_span)):
            if (passed := span - gate.has_own_span) >= 0:
                decay = gate.span_decay(passed, operator.gt)
                d_query *= decay
                d_reader *= decay
            writer = self._operand_rows(WRITER, span * gate.span, gate.span)
            d_qk, d_kk = d_scores(QUERY, span), d_scores(READER, span)
            d_query, d_reader = optimization_barrier(d_query, d_reader)
            d_query = wgmma(d_query, [(d_qk, writer)])
            d_reader = wgmma(d_reader, [(d_kk, writer)])
            d_query, d_reader = wgmma_wait(0, d_query, d_reader)
        return d_query, d_reader

    def _write_to_state(self, gate: _Gate) -> Array:
        """Returns E D, the writers' gradient through the state that leaves."""
        (total,) = wgmma_wait(0, self._start_state_product(self.smem.error, self.smem.d_state))
        total *= gate.to_end
        for span in range(not gate.has_own_span, ROWS // gate.span):
            (total,) = optimization_barrier(total * gate.span_decay(span, _precedes(gate)))
        return total

    def _write_to_reads(self, gate: _Gate) -> Array:
        """Returns dQKᵀ·query + dKKᵀ·reader, summed from the last span to the first."""
        total, spans = None, range(not gate.has_own_span, ROWS // gate.span)
        for span in reversed(spans):
            first = span * gate.span
            terms = []
            for role in (QUERY, READER):
                d_scores = mma.load(self.smem.d_scores.at[role], Place.transpose(first), gate.span)
                terms.append(
                    (_off_span(gate, d_scores, span), self._operand_rows(role, first, gate.span))
                )
            if total is not None:
                (total,) = optimization_barrier(total * gate.span_decay(span, _precedes(gate)))
            if span == spans[0]:
                # The last of `d_scores` is in registers, so the next dO may replace it.
                proxy_fence()
                self.smem.d_state_ring.release(SLOT)
            (total,) = wgmma_wait(0, wgmma(total, terms))
        return jnp.asarray(total)

    def _store_qk(self, d_units: _QK, unit_vector: Callable[[int], Array], norms: _QK) -> None:
        """Stores dx = (dx̂ − x̂·⟨x̂, dx̂⟩) / |x| for q and k, as `backward.key_gradient` does.

        The inner product spans both consumers' channels, so they exchange their halves of it.
        """
        by_token = self.smem.by_token
        targets = self._targets(self.unit.key_head)

        def share(role: int, row: int, d_unit: Array) -> None:
            terms = unit_vector(role) * widen(d_unit)
            by_token[row + self.consumer] = jnp.sum(terms, axis=1)

        def store(role: int, row: int, d_unit: Array, norm: Array, gmem: Ref) -> None:
            along = load_column(by_token.at[row]) + load_column(by_token.at[row + 1])
            d = widen(d_unit) - unit_vector(role) * broadcast_column(along, STRIP)
            d *= broadcast_column(norm, STRIP)
            store_gmem_rows(gmem, targets.rows, d.astype(gmem.dtype), targets.column)

        share(QUERY, ALONG_Q, d_units.q)
        share(READER, ALONG_K, d_units.k)
        self.smem.sync_consumers()
        store(QUERY, ALONG_Q, d_units.q, norms.q, self.out.q)
        store(READER, ALONG_K, d_units.k, norms.k, self.out.k)

    def _zero_absent_rows(self, *tiles: Ref) -> None:
        """Clears what TMA fetched past a short block's end, which may be NaN.

        Each consumer clears its own strip, and then both read all of them.
        """

        @pl.when(self.unit.tokens < ROWS)
        def _() -> None:
            own = pl.ds(self.consumer, 1)
            zero_outside(*((tile.at[own], 0, self.unit.tokens) for tile in tiles))
            self.smem.sync_consumers()

    def _start_state_product(self, values: Ref, state: Ref) -> Array:
        """Starts the wgmma of `[tokens, value_dim]` values by this consumer's strip of S or D."""
        strip = _strip(state, self.consumer)
        terms = [
            (_left_operand(values, i), strip.at[:, pl.ds(i * STRIP, STRIP)]) for i in range(_STRIPS)
        ]
        return wgmma(None, terms)

    def _raw_unit(self, tile: int, norm: Array) -> Array:
        """Loads this consumer's strip of q̂ or k̂, while it holds the input ring."""
        return _load_f32(self.smem.raw.at[tile, self.consumer]) * broadcast_column(norm, STRIP)

    def _operand(self, role: int) -> Array:
        """Loads this consumer's strip of an operand again, which is cheaper than holding it."""
        return _load_f32(self.smem.operands.at[role, self.consumer])

    def _operand_rows(self, role: int, first: int, count: int) -> Ref:
        return self.smem.operands.at[role, pl.ds(self.consumer, 1), pl.ds(first, count)]

    def _targets(self, head: Array) -> Targets:
        real = row_numbers() < self.unit.tokens
        rows = self.unit.row + row_numbers()
        partial_sums = (self.consumer * self.total_tokens + rows) * self.heads + head
        column = head * DIM + self.consumer * STRIP
        return Targets(
            rows=jnp.where(real, rows, -1),
            column=column,
            partial_sums=jnp.where(real, partial_sums, -1),
        )


def _precedes(gate: _Gate) -> Callable[[Index, int], Any]:
    """Returns the test for whether the writes of one span take the decay of another."""
    return operator.le if gate.has_own_span else operator.lt


def _off_span(gate: _Gate, d_scores: Array, span: int) -> Array:
    """Drops a span's own rows from its columns of `d_scores`, unless the gate serves those."""
    if gate.has_own_span:
        return d_scores
    return jnp.where(broadcast_column(row_numbers() & -BLOCK, BLOCK) == span * BLOCK, 0, d_scores)


def _narrow(tile: Array) -> Array:
    return tile.astype(jnp.bfloat16)


def _accumulate(total: Array | None, tile: Array) -> Array:
    """Adds a float32 tile to a bfloat16 total, where None stands for zero."""
    if total is not None:
        tile += widen(total)
    (total,) = optimization_barrier(_narrow(tile))
    return total


def _strip(tile: Ref, number: Index) -> Ref:
    return tile.at[pl.ds(number, 1)]


def _left_operand(tile: Ref, strip: int) -> Columns:
    return Columns(_strip(tile, strip), 0, STRIP)


def _load_f32(strip: Ref, row: int = 0) -> Array:
    return widen(mma.load(strip, Place(row), STRIP))


def _row_squares(tile: Ref) -> Array:
    """Returns each row's sum of squares, as the diagonal of a product on the tensor cores."""
    strips = (mma.load(tile.at[strip], Place(), STRIP) for strip in range(_STRIPS))
    return mma.row_products((x, x) for x in strips)
