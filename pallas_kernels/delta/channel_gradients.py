"""The gradients of q, k, β and a per-channel gate, for one block and head in each program.

Every decay that the block uses is the exponential of a plain sum of g's: from its start, to its
end, or to the middle of the half, quarter, … that parts two tokens. None overflows. The gradient of
each sum goes to just the g's in it, so no terms have to cancel, however fast the decay. A bounded
gate stops halving early, and splits the decays within each short run at one anchor.

Tiles are `[channels, tokens]`. They are left operands, and stay in registers.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.delta.blocks import (
    Block,
    Values,
    column_products,
    diagonal,
)
from pallas_kernels.delta.inputs import Inputs, Rule
from pallas_kernels.delta.within import halves, small_dtype, to_middle, wide
from pallas_kernels.launch import Ref
from pallas_kernels.maths import dot, exp2, fma, reciprocal, sigmoid
from pallas_kernels.tiles import Axis, all_of, block, iota, load, store

# A bounded gate's factors are then within e⁴⁰ of 1, which leaves room for any cotangent's size.
_ANCHORED = 16


class _Roles(NamedTuple):
    """A tile for each use of a token's query and key."""

    q: Array
    reader: Array  # k̂, where it reads the state.
    writer: Array  # β·k̂, where it writes.


def _anchored_tokens(inputs: Inputs, rule: Rule) -> int:
    """The length of the runs that need no halving, since one anchor serves all their pairs."""
    return _ANCHORED if rule.bounds_decay(inputs) else 1


def span_tables(inputs: Inputs, rule: Rule, size: int) -> list[Array]:
    """The weight of gₛ in token t's sum: from the start, to the end, and to each middle.

    Any anchor comes last. The tokens before it count their sums as negative.
    """
    (t, s), run = np.indices((size, size)), _anchored_tokens(inputs, rule)
    spans = [s <= t, s > t, *(to_middle(t, s, half) for half in halves(size) if half >= run)]
    if run > 1:
        spans.append(to_middle(t, s, run // 2) * np.where(s <= t, 1, -1))
    return [jnp.asarray(np.stack(spans), dtype) for dtype in (small_dtype(inputs), inputs.v.dtype)]


@dataclasses.dataclass(frozen=True)
class _Span:
    """One matrix of `span_tables`, in the operand types of g and of the cotangents."""

    of_g: Array
    of_cotangents: Array

    def decay(self, g: Array) -> Array:
        return exp2(dot(g, self.of_g.T))

    def pull(self, d_sums: Array) -> Array:
        return dot(d_sums.astype(self.of_cotangents.dtype), self.of_cotangents)


@dataclasses.dataclass(frozen=True)
class ChannelGradients(Block):
    def store(self, tables: list[Ref]) -> None:
        inputs, head, dtype, (t, s) = self.inputs, self.head, self.inputs.v.dtype, self.pairs
        key_head, beta = inputs.key_head(head), self.strength(head)[None, :]
        q_norm, k_norm = (self.inverse_norm(self.load_parts(x))[None, :] for x in inputs[:2])
        over_values, square = self.over_values(), block(0, self.size, self.size)
        from_start, to_end, *to_middles = (
            _Span(*(load(ref, i, square, square) for ref in tables))
            for i in range(tables[0].shape[0])
        )

        # The cotangents of each pair's two scores, mirrored so that one product serves both tokens.
        d_qk, d_kk = over_values(lambda x: [dot(x.d_output, x.error.T), dot(x.d_v, x.error.T)])
        d_own = self.rule.scale * diagonal(d_qk)[None, :]
        lower = (self.rule.scale * d_qk).astype(dtype), (-d_kk).astype(dtype)
        mirrored = [jnp.where(t > s, x, x.T) for x in lower]
        run = _anchored_tokens(inputs, self.rule)
        near = [jnp.where((t > s) & ((t ^ s) < run), x, 0) for x in lower]
        halvings = [
            (half, span, [jnp.where(self.apart(half), x, 0) for x in mirrored])
            for half, span in zip(
                halves(self.size)[run.bit_length() - 1 :], to_middles, strict=False
            )
        ]

        def gradients(part: Axis) -> list[Array]:
            q, k = (load(x, self.rows, key_head, part).T for x in (inputs.q, inputs.k))
            units = _Roles(q * q_norm, k * k_norm, k * k_norm * beta)
            g = self.log2_decay(self._gate(part), axis=1).astype(self.small)
            products = over_values(functools.partial(self._with_states, part))
            d, d_g = self._through_states(units, g, from_start, to_end, products)
            d = _Roles(fma(d_own, units.writer, d.q), d.reader, fma(d_own, units.q, d.writer))
            for halving in halvings:
                d, d_g = self._across_halves(units, g, *halving, d, d_g)
            if run > 1:
                d, d_g = self._around_anchors(units, g, to_middles[-1], near, d, d_g)
            self._store_gate(part, d_g)
            tokens, channels, valid = self._transposed(part)
            self.add_share(self.out.q, tokens, channels, d.q, valid)
            self.add_share(self.out.k, tokens, channels, fma(beta, d.writer, d.reader), valid)
            return [jnp.sum(units.reader * d.writer, axis=0)]

        (d_beta,) = self.over_parts(gradients)
        store(self.out.beta, self.rows, head, value=d_beta)

    def _gate(self, part: Axis) -> tuple[Array, Array | None, Array | None]:
        raw, a_log, bias = self.inputs.load_gate(self.rows, self.head, part)
        return raw.T, a_log, None if bias is None else bias[:, None]

    def _with_states(self, part: Axis, x: Values) -> list[Array]:
        entering, d_leaving = self.states(x.dims, part)
        pairs = (entering, x.d_output), (entering, x.d_v), (d_leaving, x.error)
        return [column_products(entering, d_leaving), *(dot(a.T, b.T) for a, b in pairs)]

    def _through_states(
        self, units: _Roles, g: Array, from_start: _Span, to_end: _Span, products: list[Array]
    ) -> tuple[_Roles, Array]:
        """The gradients from reading S, from writing the state that leaves, and from carrying S."""
        carried, of_q, of_reader, of_writer = products
        before, after = from_start.decay(g), to_end.decay(g)
        d = _Roles(self.rule.scale * of_q * before, -of_reader * before, of_writer * after)
        d_g = (carried * exp2(jnp.sum(g.astype(jnp.float32), axis=1)))[:, None]
        d_g += from_start.pull(fma(units.q, d.q, units.reader * d.reader))
        return d, d_g + to_end.pull(units.writer * d.writer)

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
        return d, d_g + span.pull(fma(q, of_q, k * of_k))

    def _around_anchors(
        self, units: _Roles, g: Array, span: _Span, matrices: list[Array], d: _Roles, d_g: Array
    ) -> tuple[_Roles, Array]:
        """Adds the gradients from the writes that a later token of the same run reads."""
        rise, (d_qk, d_kk) = span.decay(g), matrices
        factors = rise, rise, reciprocal(rise)
        q, reader, writer = (
            (x * f).astype(d_qk.dtype) for x, f in zip(units, factors, strict=True)
        )
        of = _Roles(dot(writer, d_qk.T), dot(writer, d_kk.T), dot(q, d_qk) + dot(reader, d_kk))
        # With the rounded operands, a pair's two terms cancel outside the tokens between them.
        q, reader, writer = wide(q, reader, writer)
        d_sums = fma(q, of.q, fma(reader, of.reader, -writer * of.writer))
        return _Roles(*map(fma, factors, of, d)), d_g + span.pull(d_sums)

    def _store_gate(self, part: Axis, d_g: Array) -> None:
        """Takes g's gradient back through `Rule.log_decay`."""
        (raw, a_log, bias), bound = (gate := self._gate(part)), self.rule.lower_bound
        d_raw = d_g = jnp.where(self.valid[None, :], d_g, 0)
        if self.rule.activate_gate:
            raw = raw if bias is None else raw + bias
            rate = 1.0 if a_log is None else jnp.exp(a_log)
            if bound is None:
                d_raw = -rate * sigmoid(raw) * d_g
                d_a_log = math.log(2) * self.log2_decay(gate, axis=1) * d_g
            else:
                level = sigmoid(rate * raw)
                d_raw = bound * rate * level * (1 - level) * d_g
                d_a_log = raw * d_raw
            for ref, terms in ((self.out.A_log, d_a_log), (self.out.dt_bias, d_raw)):
                if ref is not None:
                    store(ref, self.item, self.head, part, value=jnp.sum(terms, axis=1))
        tokens, channels, valid = self._transposed(part)
        store(self.out.gate, tokens, self.head, channels, value=d_raw, where=valid)

    def _transposed(self, part: Axis) -> tuple[Axis, Array, Array | None]:
        """A tile's indices and mask. Triton would repeat all that led to a transposed value."""
        channels, tokens = jnp.broadcast_arrays(part.index[:, None], self.rows.index[None, :])
        valid = all_of(self.valid[None, :], None if part.valid is None else part.valid[:, None])
        return Axis(tokens), channels, valid
