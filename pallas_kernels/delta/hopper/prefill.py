"""The delta rule's prefill on Hopper, in one kernel. A stage is four chunks of 16 tokens.

Each warp of the preparing warpgroup takes one chunk. Queries and keys stay unnormalised, and their
norms go into the small matrices. With T = (I + M)⁻¹·diag(β), and the terms of `delta.prefill`:

    W = V − (k̂·exp Γ) S₀ᵀ,    U = T·W,    O = scale·((q̂·exp Γ) S₀ᵀ + (scores·T)·W)

A gate for each channel must be bounded. Then exp(−Γ) is finite, one tile k·exp(−Γ) serves both the
scores and the state, and S = (S₀ + Uᵀ (k̂·exp(−Γ)))·diag(exp Γ_last).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import Index, cdiv, div
from pallas_kernels.common.maths import LOG2_E, reciprocal
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.gate import log2_decay, sigmoid_terms
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.precision import at_enough_precision
from pallas_kernels.delta.prefill import scan_chunks
from pallas_kernels.mosaic_lib import mma, warp
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    across,
    filled,
    optimization_barrier,
    row_numbers,
)
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS, Place
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.smem import load_column, load_row, zero_outside
from pallas_kernels.mosaic_lib.warp import LANES
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait
from pallas_kernels.recurrence.hopper import pipeline
from pallas_kernels.recurrence.hopper.pipeline import Fetch, Stage

# A chunk's Γ reaches −116 in base 2. Adding half of that to it, and taking as much from the state's
# exponent, leaves a range of 2⁶⁸ either way for the keys, the values and the state.
SHIFT = 58
# By token: β; the factors on S·k and S·q; and for a scalar gate Γ and Γ_last − Γ.
_BETA, _RECALL, _READ, _SUMS, _REST = range(5)
_KEYS, _QUERIES = Place(0, 2 * BLOCK), Place(BLOCK, 2 * BLOCK)


class _Buffers(NamedTuple):
    probes: Ref  # Each chunk's keys and then its queries, so that one product reads both.
    solves: Ref  # Side by side, each chunk's T above its scores·T.
    vectors: Ref
    gate: Ref  # The rest is for a gate by channel. This one becomes k·exp(−Γ).
    channels: Ref  # Each chunk's exp Γ_last; then the gate's offsets, and its slope.


def prefill(inputs: DeltaInputs, pool: Array, batch: Batch, *, rule: Rule) -> tuple[Array, Array]:
    """Reflections need more precision than this kernel has, and take the Triton kernels."""

    def run(rule: Rule) -> tuple[Array, Array]:
        return (scan_chunks if rule.wide else _scan)(inputs, pool, batch, rule)

    return at_enough_precision(run, inputs, batch, rule)


def _scan(inputs: DeltaInputs, pool: Array, batch: Batch, rule: Rule) -> tuple[Array, Array]:
    (tokens, heads, value_dim), (_, key_heads, width) = inputs.v.shape, inputs.k.shape
    consumers = pipeline.count_consumers(inputs.v, batch, value_dim)
    units = value_dim // (consumers * ROWS)
    recurrence = _DeltaRule(rule, inputs.per_channel, width, consumers, units, heads // key_heads)
    flat: Any = {name: getattr(inputs, name).reshape(tokens, -1) for name in ("q", "k", "gate")}
    return pipeline.scan(recurrence, inputs._replace(**flat | {"v": None}), inputs.v, pool, batch)


@dataclasses.dataclass(frozen=True)
class _DeltaRule:
    rule: Rule
    per_channel: bool
    width: int
    consumers: int
    units_per_head: int
    heads_per_key: int

    name = "hopper_delta"

    @property
    def registers(self) -> tuple[int, int]:
        return 168 if self.consumers == 2 else 160, 152

    @property
    def slots(self) -> int:
        return 3 if self.per_channel else 4

    @property
    def gain(self) -> float:
        return 2.0**-SHIFT if self.per_channel else 1.0

    @property
    def copies(self) -> int:
        return (2 * BLOCKS + self.per_channel) * self.width // STRIP

    def buffers(self) -> _Buffers:
        slots = self.slots
        own = _Buffers(
            operand(slots, (2 * ROWS,), self.width, jnp.bfloat16),
            operand(slots, (2 * BLOCK,), STRIP, jnp.bfloat16),
            plgpu.SMEM((slots, 5, ROWS), jnp.float32),
            operand(slots, (ROWS,), self.width, jnp.bfloat16),
            plgpu.SMEM((slots, BLOCKS + 2, self.width), jnp.float32),
        )
        return own if self.per_channel else own._replace(gate=None, channels=None)

    def parts(self, inputs: DeltaInputs, own: _Buffers, unit: Array) -> list[Fetch]:
        head = div(unit, self.units_per_head)
        column = div(head, self.heads_per_key) * self.width
        parts = [
            Fetch((inputs.k, inputs.q)[i % 2], i // 2 * BLOCK, column, _rows(own.probes, i))
            for i in range(2 * BLOCKS)
        ]
        return parts + [Fetch(inputs.gate, 0, head * self.width, own.gate)] * self.per_channel

    def activate(self, refs: DeltaInputs, stage: Stage) -> Callable[[_Buffers], None]:
        head, lane = div(stage.unit, self.units_per_head), warp.numbers()

        a_log, vectors, channels = warp.read(refs.A_log, head), [], []
        for first in range(0, ROWS, LANES):
            place, real = (stage.row + first + lane, head), first + lane < stage.tokens
            beta = self.rule.strength(warp.read_tokens(refs.beta, *place, pipeline.AHEAD))
            vectors.append((_BETA, first, jnp.where(real, beta, 0)))
            if not self.per_channel:
                gate = warp.read_tokens(refs.gate, *place, pipeline.AHEAD)
                g = log2_decay(self.rule, refs, head, a_log, gate, real)
                sums = warp.running_sum(g, BLOCK)
                rest = warp.take(sums, lane | (BLOCK - 1)) - sums
                vectors += [(_SUMS, first, sums), (_REST, first, rest)]
        if self.per_channel:
            slope, offsets = sigmoid_terms(refs, head, a_log, lane, self.width)
            channels.append((BLOCKS + 1, 0, slope))
            channels += [(BLOCKS, *entry) for entry in offsets.items()]

        def store(own: _Buffers) -> None:
            for ref, found in ((own.vectors, vectors), (own.channels, channels)):
                for index, first, x in found:
                    warp.store(ref.at[index], first, x)

        return store

    def prepare(self, own: _Buffers, stage: Stage) -> None:
        @pl.when(stage.tokens < ROWS)
        def _() -> None:
            parts = [
                (_rows(own.probes, i), 0, stage.tokens - i // 2 * BLOCK) for i in range(2 * BLOCKS)
            ]
            zero_outside(*parts, *[(own.gate, 0, stage.tokens)] * self.per_channel)

        t, s = mma.pairs()
        products = self._decayed_products if self.per_channel else self._plain_products
        qk, kk, *squares = products(own, stage)
        q_norm, k_norm = map(self.rule.inverse_norm, squares)
        recall, read, write, weights = (
            k_norm,
            self.rule.scale * q_norm,
            k_norm,
            mma.along(k_norm),
        )
        if not self.per_channel:
            sums, rest = (load_column(own.vectors.at[kind]) for kind in (_SUMS, _REST))
            recall, read, write = (
                x * jnp.exp2(y) for x, y in ((recall, sums), (read, sums), (write, rest))
            )
            weights *= jnp.exp2(across(sums, BLOCK) - mma.along(sums))
        own.vectors[_RECALL], own.vectors[_READ] = recall, read

        beta = load_column(own.vectors.at[_BETA])
        inverse = _inverse(across(beta * k_norm, BLOCK) * kk * weights)
        scores = jnp.where(t >= s, across(q_norm, BLOCK) * qk * weights, 0)
        mixed = mma.product(scores.astype(jnp.float16), inverse.astype(jnp.float16))
        # β comes last, since a small one would underflow in float16.
        strength = mma.along(beta)
        solve, mixed = inverse * strength, mixed * strength
        mma.store(own.solves.at[0], Place(0, 0, BLOCK), across(write, BLOCK) * solve)
        mma.store(own.solves.at[0], Place(BLOCK, 0, BLOCK), self.rule.scale * mixed)

    def _plain_products(self, own: _Buffers, _: Stage) -> list[Array]:
        """q·kᵀ, k·kᵀ, and the squared norms of q and k."""
        (t, s), (qk, kk, qq) = mma.pairs(), [filled(0, BLOCK)] * 3
        for strip in range(self.width // STRIP):
            q, k = (mma.load(own.probes.at[strip], at, STRIP) for at in (_QUERIES, _KEYS))
            qk, kk, qq = mma.inner(q, k, qk), mma.inner(k, k, kk), mma.inner(q, q, qq)
        return [qk, kk, *(jnp.sum(jnp.where(t == s, x, 0), axis=1) for x in (qq, kk))]

    def _decayed_products(self, own: _Buffers, stage: Stage) -> list[Array]:
        """Likewise with the decay between the tokens, which also goes into the stage's tiles."""
        assert self.rule.lower_bound is not None
        (t, s), slope = mma.pairs(), own.channels[BLOCKS + 1, 0]
        earlier = jnp.where(s <= t, jnp.float32(1), 0).astype(jnp.float16)
        real = row_numbers() < stage.tokens
        bound = across(jnp.where(real, jnp.float32(self.rule.lower_bound * LOG2_E), 0), STRIP)

        def add(strip: Array, sums: list[Array]) -> list[Array]:
            qk, kk, qq, squares = sums
            probes, gate = own.probes.at[strip], own.gate.at[strip]
            offset = load_row(own.channels.at[BLOCKS], strip * STRIP, STRIP)
            raw = mma.load(gate, Place(), STRIP).astype(jnp.float32)
            q, k = (mma.load(probes, at, STRIP).astype(jnp.float32) for at in (_QUERIES, _KEYS))
            g = bound * reciprocal(1 + jnp.exp2(raw * slope + offset))
            decay = jnp.exp2(mma.product(earlier, g.astype(jnp.float16), SHIFT))
            qq, squares = qq + jnp.sum(q * q, axis=1), squares + jnp.sum(k * k, axis=1)
            tiles = q * decay, k * decay, k * reciprocal(decay)
            q, k, inverse = (x.astype(jnp.bfloat16) for x in tiles)
            qk, kk = mma.inner(q, inverse, qk), mma.inner(k, inverse, kk)
            mma.store_row(own.channels, strip * STRIP, decay * self.gain, BLOCK - 1)
            for ref, place, x in (
                (probes, _QUERIES, q),
                (probes, _KEYS, k),
                (gate, Place(), inverse),
            ):
                mma.store(ref, place, x)
            return [qk, kk, qq, squares]

        zeros = [filled(0, BLOCK)] * 2 + [filled(0)] * 2
        return list(lax.fori_loop(0, self.width // STRIP, add, zeros))

    def advance(
        self, own: _Buffers, values: Ref, half: Array, tokens: Array, state: Array
    ) -> Array:
        dtype = values.dtype

        def run(chunk: Array, state: Array) -> Array:
            first, place = chunk * BLOCK, Place.transpose(chunk * BLOCK)
            probes = own.probes.at[:, pl.ds(2 * first, 2 * BLOCK)]
            found = wgmma(None, [(state.astype(dtype), probes)], transposed=True)
            v = mma.load(values, place, BLOCK).astype(jnp.float32)
            recall, read = (load_row(own.vectors.at[i], first, BLOCK) for i in (_RECALL, _READ))
            if not self.per_channel:
                state *= jnp.exp2(own.vectors[_SUMS, first + BLOCK - 1])
            (found,) = wgmma_wait(0, found)
            w, state = optimization_barrier((v - found[:, :BLOCK] * recall).astype(dtype), state)
            solved = wgmma(None, [(w, Columns(own.solves, first, BLOCK))], transposed=True)
            (solved,) = wgmma_wait(0, solved)
            keys = _rows(own.gate, chunk) if self.per_channel else _rows(own.probes, 2 * chunk)
            output = found[:, BLOCK:] * read + solved[:, BLOCK:]
            state = wgmma(state, [(solved[:, :BLOCK].astype(dtype), keys)])
            mma.store(values, place, output)
            (state,) = wgmma_wait(0, state)
            if self.per_channel:
                state *= load_row(own.channels.at[chunk])
            return state

        # Unrolled, the three roles overflow the instruction cache.
        return jnp.asarray(lax.fori_loop(jnp.int32(0), cdiv(tokens, BLOCK), run, state))


def _rows(ref: Ref, block: Index) -> Ref:
    return ref.at[:, pl.ds(block * BLOCK, BLOCK)]


def _inverse(m: Array) -> Array:
    """(I + the part of m below its diagonal)⁻¹, by doubling blocks as in `delta.prepare`."""
    t, s = mma.pairs()

    def corner(half: int) -> Array:
        return jnp.where((t > s) & ((t ^ s) >= half) & ((t ^ s) < 2 * half), m, 0)

    inverse = lax.select(t == s, filled(1, BLOCK), -corner(1))
    for half in (2, 4, 8):
        known = inverse.astype(jnp.float16)
        left = mma.product(known, corner(half).astype(jnp.float16))
        inverse -= mma.product(left.astype(jnp.float16), known)
    return inverse
