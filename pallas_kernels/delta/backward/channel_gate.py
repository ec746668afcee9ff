"""The gradients of q, k, β and a per-channel gate, for one block and head in each program.

Every decay that the block uses is the exponential of a plain sum of g's: from its start, to its
end, or to the middle of the half, quarter, … that parts two tokens. None overflows. The gradient of
each sum goes to just the g's in it, so no terms have to cancel, however fast the decay. A bounded
gate stops halving early, and splits the decays within each short run at one anchor.

Tiles are `[channels, tokens]`. They are left operands, and stay in registers.
"""

import dataclasses
import math
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import dot, exp2, fma, reciprocal, rounded, sigmoid
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.backward.blocks import Block, OverStates, column_products, diagonal
from pallas_kernels.delta.inputs import Rule, gate_rate
from pallas_kernels.delta.within import halves, to_middle
from pallas_kernels.triton_lib.tiles import Axis, all_of, block, load, store

# A bounded gate's factors are then within e⁴⁰ of 1, which leaves room for the cotangents' size.
_ANCHORED = 16

_Gate: TypeAlias = tuple[Array, Array | None, Array | None]


class _Roles(NamedTuple):
    """A tile for each use of a token's query and key."""

    q: Array
    reader: Array  # k̂, where it reads the state.
    writer: Array  # β·k̂, where it writes.


def _anchored_tokens(rule: Rule) -> int:
    """The length of the runs that need no halving, since one anchor serves all their pairs."""
    return _ANCHORED if rule.bounds_decay else 1


def _long_halves(size: int, run: int) -> list[int]:
    return [half for half in halves(size) if half >= run]


def span_tables(rule: Rule, size: int) -> list[Array]:
    """The weight of gₛ in token t's sum: from the start, to the end, and to each middle.

    Its run's anchor comes last. The tokens before it count their sums as negative.
    """
    (t, s), run = np.indices((size, size)), _anchored_tokens(rule)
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
        return dot(d_sums.astype(self.of_cotangents.dtype), self.of_cotangents)


@dataclasses.dataclass(frozen=True)
class ChannelGradients(Block):
    def store(self, tables: list[Ref]) -> None:
        inputs, head, dtype, (t, s) = self.inputs, self.head, self.inputs.v.dtype, self.pairs
        key_head, run = inputs.key_head(head), _anchored_tokens(self.rule)
        beta, raw = self.strength(head)[None, :], [self.load_parts(x) for x in (inputs.q, inputs.k)]
        over_values, square = self.over_values(), block(0, self.size, self.size)
        from_start, to_end, *to_middles, to_anchor = (
            _Span(*(load(ref, i, square, square) for ref in tables))
            for i in range(tables[0].shape[0])
        )
        q_norm, k_norm = (self.inverse_norm(x)[None, :] for x in raw)

        # The cotangents of each pair's two scores.
        d_qk, d_kk = over_values(lambda x: [dot(x.d_output, x.error.T), dot(x.d_v, x.error.T)])
        d_qk, d_kk = self.rule.scale * d_qk, jnp.where(t == s, 0, -d_kk)
        d_own, lower = diagonal(d_qk)[None, :], [x.astype(dtype) for x in (d_qk, d_kk)]
        near = [jnp.where((t >= s) & ((t ^ s) < run), x, 0) for x in lower]
        mirrored = [jnp.where(t > s, x, x.T) for x in lower]  # One product serves both tokens.
        halvings = [
            (half, span, [jnp.where(self.apart(half), x, 0) for x in mirrored])
            for half, span in zip(_long_halves(self.size, run), to_middles, strict=True)
        ]

        def gradients(part: Axis) -> list[Array]:
            """All loads come first, so that the program waits for memory once."""
            q, k = (load(x, self.rows, key_head, part).T for x in (inputs.q, inputs.k))
            gate, with_states = self._gate(part), self.with_states(over_values, part)
            units = _Roles(q * q_norm, k * k_norm, k * k_norm * beta)
            g = self.log2_decay(gate, axis=1).astype(self.small)
            if run > 1:
                d, d_g = self._around_anchors(units, g, to_anchor, near)
            else:  # A token reads its own write with no decay.
                zeros = jnp.zeros_like(units.q)
                d, d_g = _Roles(d_own * units.writer, zeros, d_own * units.q), zeros
            for halving in halvings:
                d, d_g = self._across_halves(units, g, *halving, d, d_g)
            d, d_g = self._through_states(units, g, from_start, to_end, with_states, d, d_g)
            self._store(self.out.q, part, d.q)
            self._store(self.out.k, part, fma(beta, d.writer, d.reader))
            return [units.reader * d.writer, self._store_gate(part, gate, d_g)]

        d_beta, d_a_log = self.over_parts(gradients)
        store(self.out.beta, self.rows, head, value=jnp.sum(d_beta, axis=0))
        if self.out.A_log is not None:
            store(self.out.A_log, self.item, head, value=jnp.sum(d_a_log))

    def _gate(self, part: Axis) -> _Gate:
        raw, a_log, bias = self.inputs.load_gate(self.rows, self.head, part)
        return raw.T, a_log, None if bias is None else bias[:, None]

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
        decay, reads = span.decay(g), (iota(self.size) & half > 0)[None, :]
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
        """The gradients from the writes that are read in the same run."""
        rise, (d_qk, d_kk) = span.decay(g), matrices
        factors = rise, rise, reciprocal(rise)
        operands = [rounded(x * f, d_qk.dtype) for x, f in zip(units, factors, strict=True)]
        q, reader, writer = (x.astype(d_qk.dtype) for x in operands)
        of = _Roles(dot(writer, d_qk.T), dot(writer, d_kk.T), dot(q, d_qk) + dot(reader, d_kk))
        # A pair's two terms must cancel outside the tokens between them. So they take the rounded
        # operands, and what rounding drops from their sums is pulled too.
        q, reader, writer = operands
        d_sums = fma(q, of.q, fma(reader, of.reader, -writer * of.writer))
        d_g = span.vjp(d_sums) + span.vjp(d_sums - rounded(d_sums, d_qk.dtype))
        return _Roles(*map(jnp.multiply, factors, of)), d_g

    def _store_gate(self, part: Axis, gate: _Gate, d_g: Array) -> Array:
        """Takes g's gradient back through `Rule.log_decay`, and returns A_log's by token."""
        (raw, a_log, bias), bound = gate, self.rule.lower_bound
        d_a_log = d_raw = d_g = jnp.where(self.valid[None, :], d_g, 0)
        if self.rule.activate_gate:
            raw, rate = self.rule.biased_gate(*gate), gate_rate(a_log)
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
        """Transposes the indices: Triton would repeat all that led to a transposed value."""
        channels, tokens = jnp.broadcast_arrays(part.index[:, None], self.rows.index[None, :])
        valid = all_of(self.valid[None, :], None if part.valid is None else part.valid[:, None])
        store(ref, Axis(tokens), self.head, channels, value=tile, where=valid)
