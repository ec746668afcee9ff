"""The gradients of q, k, β and a per-channel gate, for one block and head in each program.

The formulas are those of `scalar_gate`, but a decay now differs between channels, so it must go
into the operands of each product.

Every decay that the block uses is the exponential of a plain sum of g's, over a *span*: from its
start, to its end, or to the middle of the half, quarter, … that parts two tokens. None overflows.
The gradient of each sum goes to just the g's in it, so no terms have to cancel, however fast the
decay. A bounded gate stops halving early, and splits the decays within each short *run* at one
anchor, the run's middle.

Tiles are `[channels, tokens]`. They are left operands, and stay in registers.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import dot, exp2, fma, reciprocal, rounded, sigmoid
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.backward.blocks import Block, OverStates, column_products, diagonal
from pallas_kernels.delta.inputs import RawGate, Rule, gate_rate
from pallas_kernels.delta.within import apart, halves, to_middle
from pallas_kernels.triton_lib.tiles import Axis, all_of, block, load, store

# In such a run a bounded gate's factors are within e⁴⁰ of 1, which leaves room for the cotangents.
_RUN_TOKENS = 16


class _Roles(NamedTuple):
    """A tile for each use of a token's query and key."""

    q: Array
    reader: Array  # k̂, where it reads the state.
    writer: Array  # β·k̂, where it writes.


def _anchored_tokens(rule: Rule) -> int:
    """Returns the length of the runs that need no halving: one anchor serves all their pairs."""
    return _RUN_TOKENS if rule.bounds_decay else 1


def _long_halves(size: int, run: int) -> list[int]:
    return [half for half in halves(size) if half >= run]


def span_tables(rule: Rule, size: int) -> list[Array]:
    """Returns a `[spans, size, size]` table of the weight of gₛ in token t's sum, in two dtypes.

    The spans are from the start, to the end, to each middle, and to the run's anchor. The tokens
    before an anchor count their sums as negative.
    """
    t, s = np.indices((size, size))
    run = _anchored_tokens(rule)
    spans = [s <= t, s > t, *(to_middle(t, s, half) for half in _long_halves(size, run))]
    spans.append(to_middle(t, s, run // 2) * np.where(s <= t, 1, -1))
    return [jnp.asarray(np.stack(spans), dtype) for dtype in (rule.small_dtype, rule.operand_dtype)]


@dataclasses.dataclass(frozen=True)
class _Span:
    """One matrix of `span_tables`, in the operand types of g and of the cotangents."""

    of_g: Array
    of_cotangents: Array

    def decay(self, g: Array) -> Array:
        return exp2(dot(g, self.of_g.T))

    def vjp(self, d_sums: Array) -> Array:
        """Takes the cotangents of the sums back to g."""
        return dot(d_sums.astype(self.of_cotangents.dtype), self.of_cotangents)


@dataclasses.dataclass(frozen=True)
class ChannelGradients(Block):
    """Finds one block's gradients. Those of q and k are this head's share of dq̂ and dk̂."""

    def store(self, tables: list[Ref]) -> None:
        """Stores them all, given the arrays of `span_tables`."""
        inputs, head, dtype = self.inputs, self.head, self.inputs.v.dtype
        t, s = self.pairs
        key_head = inputs.key_head(head)
        run = _anchored_tokens(self.rule)
        beta = self.strength(head)[None, :]
        q_parts, k_parts = self.load_parts(inputs.q), self.load_parts(inputs.k)
        over_values = self.over_values()
        square = block(0, self.size, self.size)
        from_start, to_end, *to_middles, to_anchor = (
            _Span(*(load(ref, i, square, square) for ref in tables))
            for i in range(tables[0].shape[0])
        )
        q_norm, k_norm = (self.inverse_norm(x)[None, :] for x in (q_parts, k_parts))

        # These are the cotangents of each pair's two scores, before any decay.
        d_qk, d_kk = over_values(lambda x: [dot(x.d_output, x.error.T), dot(x.d_v, x.error.T)])
        d_qk = self.rule.scale * d_qk
        d_kk = jnp.where(t == s, 0, -d_kk)
        d_own = diagonal(d_qk)[None, :]
        d_scores = [x.astype(dtype) for x in (d_qk, d_kk)]
        within_runs = [jnp.where((t >= s) & ((t ^ s) < run), x, 0) for x in d_scores]
        mirrored = [jnp.where(t > s, x, x.T) for x in d_scores]  # One product serves both tokens.
        halvings = [
            (half, span, [jnp.where(apart(t, s, half), x, 0) for x in mirrored])
            for half, span in zip(_long_halves(self.size, run), to_middles, strict=True)
        ]

        def gradients(part: Axis) -> list[Array]:
            """Stores a part's gradients, and returns its terms of those of β and A_log."""
            # All loads come first, so that the program waits for memory once.
            q, k = (load(x, self.rows, key_head, part).T for x in (inputs.q, inputs.k))
            gate = self._load_gate(part)
            with_states = self.with_states(over_values, part)
            units = _Roles(q=q * q_norm, reader=k * k_norm, writer=k * k_norm * beta)
            g = self.log2_decay(gate, axis=1).astype(self.rule.small_dtype)
            if run > 1:
                d, d_g = self._around_anchors(units, g, to_anchor, within_runs)
            else:  # A token reads its own write with no decay.
                zeros = jnp.zeros_like(units.q)
                d = _Roles(q=d_own * units.writer, reader=zeros, writer=d_own * units.q)
                d_g = zeros
            for half, span, matrices in halvings:
                d, d_g = self._across_halves(units, g, half, span, matrices, d, d_g)
            d, d_g = self._through_states(units, g, from_start, to_end, with_states, d, d_g)
            self._store(self.out.q, part, d.q)
            self._store(self.out.k, part, fma(beta, d.writer, d.reader))
            return [units.reader * d.writer, self._store_gate(part, gate, d_g)]

        d_beta, d_a_log = self.over_parts(gradients)
        store(self.out.beta, self.rows, head, value=jnp.sum(d_beta, axis=0))
        if self.out.A_log is not None:
            store(self.out.A_log, self.item, head, value=jnp.sum(d_a_log))

    def _load_gate(self, part: Axis) -> RawGate:
        """Loads a part of the gate as `[channels, tokens]`."""
        raw, a_log, bias = self.inputs.load_gate(self.rows, self.head, part)
        return RawGate(raw.T, a_log, None if bias is None else bias[:, None])

    def _through_states(
        self,
        units: _Roles,
        g: Array,
        from_start: _Span,
        to_end: _Span,
        with_states: OverStates,
        d: _Roles,
        d_g: Array,
    ) -> tuple[_Roles, Array]:
        """Adds the gradients from reading S, from writing the state that leaves, and carrying S."""
        (carried,) = with_states(lambda _, S, D: [column_products(S, D)])
        before = from_start.decay(g)
        of_q, of_reader = with_states(lambda x, S, _: [dot(S.T, x.d_output.T), dot(S.T, x.d_v.T)])
        of_q, of_reader = self.rule.scale * before * of_q, before * of_reader
        d_q, d_reader = d.q + of_q, d.reader - of_reader
        # S is carried with the last token's decay.
        carried = jnp.where((iota(self.size) == self.size - 1)[None, :], carried[:, None], 0)
        d_g += from_start.vjp(fma(units.q, of_q, fma(carried, before, -units.reader * of_reader)))
        (of_writer,) = with_states(lambda x, _, D: [dot(D.T, x.error.T)])
        of_writer *= to_end.decay(g)
        d = _Roles(d_q, d_reader, d.writer + of_writer)
        return d, d_g + to_end.vjp(units.writer * of_writer)

    def _across_halves(
        self,
        units: _Roles,
        g: Array,
        half: int,
        span: _Span,
        matrices: list[Array],
        d: _Roles,
        d_g: Array,
    ) -> tuple[_Roles, Array]:
        """Adds the gradients from the writes in one half that the next half reads."""
        decay = span.decay(g)
        reads = (iota(self.size) & half > 0)[None, :]
        # A token of a second half reads, and one of a first half writes. One tile holds both.
        q, k = (decay * jnp.where(reads, x, units.writer) for x in (units.q, units.reader))
        of_q, of_k = (dot(x.astype(m.dtype), m) for x, m in zip((q, k), matrices, strict=True))
        d = _Roles(
            jnp.where(reads, fma(decay, of_q, d.q), d.q),
            jnp.where(reads, fma(decay, of_k, d.reader), d.reader),
            jnp.where(reads, d.writer, fma(decay, of_q + of_k, d.writer)),
        )
        return d, d_g + span.vjp(fma(q, of_q, k * of_k))

    def _around_anchors(
        self, units: _Roles, g: Array, span: _Span, matrices: list[Array]
    ) -> tuple[_Roles, Array]:
        """Returns the gradients from the writes that are read in the same run."""
        d_qk, d_kk = matrices
        decay = span.decay(g)
        factors = _Roles(q=decay, reader=decay, writer=reciprocal(decay))
        operands = [rounded(x * f, d_qk.dtype) for x, f in zip(units, factors, strict=True)]
        q, reader, writer = (x.astype(d_qk.dtype) for x in operands)
        d = _Roles(
            q=dot(writer, d_qk.T),
            reader=dot(writer, d_kk.T),
            writer=dot(q, d_qk) + dot(reader, d_kk),
        )
        # A pair's two terms must cancel outside the tokens between them. So they take the rounded
        # operands, and what rounding drops from their sums goes through the vjp too.
        q, reader, writer = operands
        d_sums = fma(q, d.q, fma(reader, d.reader, -writer * d.writer))
        d_g = span.vjp(d_sums) + span.vjp(d_sums - rounded(d_sums, d_qk.dtype))
        return _Roles(*map(jnp.multiply, factors, d)), d_g

    def _store_gate(self, part: Axis, gate: RawGate, d_g: Array) -> Array:
        """Takes g's gradient back through `Rule.log_decay`, and returns A_log's by token."""
        raw, a_log, bias = gate
        bound = self.rule.lower_bound
        d_a_log = d_raw = d_g = jnp.where(self.valid[None, :], d_g, 0)
        if self.rule.activate_gate:
            raw = self.rule.biased_gate(*gate)
            rate = gate_rate(a_log)
            if bound is None:
                d_raw = -rate * sigmoid(raw) * d_g
                d_a_log = math.log(2) * self.log2_decay(gate, axis=1) * d_g
            else:
                level = sigmoid(rate * raw)
                d_raw = bound * rate * level * (1 - level) * d_g
                d_a_log = raw * d_raw
            if bias is not None:
                store(self.out.dt_bias, self.item, self.head, part, value=jnp.sum(d_raw, axis=1))
        self._store(self.out.gate, part, d_raw)
        return jnp.sum(d_a_log, axis=0)

    def _store(self, ref: Ref, part: Axis, tile: Array) -> None:
        """Stores a `[channels, tokens]` tile.

        It transposes the indices, since Triton would repeat all that led to a transposed value.
        """
        channels, tokens = jnp.broadcast_arrays(part.index[:, None], self.rows.index[None, :])
        valid = all_of(self.valid[None, :], None if part.valid is None else part.valid[:, None])
        store(ref, Axis(tokens), self.head, channels, value=tile, where=valid)
