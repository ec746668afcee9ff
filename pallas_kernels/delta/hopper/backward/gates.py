"""Where the two kinds of gate put a stage's decays, and how their gradients are stored."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.indexing import Index
from pallas_kernels.common.maths import LOG2_E, exp2, reciprocal
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.backward.smem import (
    DECAY,
    OFFSETS,
    ONES,
    SLOPE,
    SUMS,
    BackwardSmem,
)
from pallas_kernels.delta.hopper.prefill import SHIFT
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import ROWS, across, optimization_barrier
from pallas_kernels.mosaic_lib.gmem import store_global_column, store_global_rows
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_column, load_row

_SATURATED = 126.0


class Targets(NamedTuple):
    """Where a stage's results go. A token that does not exist has −1."""

    rows: Array
    column: Array
    parts: Array


class Scalar:
    """The decays go into the matrices of pairs, and onto the products with S and D."""

    span = ROWS
    rise = 1.0

    def __init__(self, smem: BackwardSmem) -> None:
        self._sums = smem.columns.at[SUMS]

    def fall(self) -> float:
        return 1.0

    def weigh(self, pairs: Array) -> Array:
        """It also takes all that is needed of Γ, whose ring is released next."""
        sums, last = load_column(self._sums), self._sums[ROWS - 1]
        self.entering, self.leaving = (across(jnp.exp2(x), STRIP) for x in (sums, last - sums))
        self._whole = exp2(last)
        return pairs * exp2(across(sums, ROWS) - load_row(self._sums))

    def decay(self, span: int, applies: Callable[[Index, int], Any]) -> float:
        return 1.0

    def whole(self) -> Array:
        return self._whole

    def gather(self, terms: Array) -> Array:
        """Sums the channels. The narrowest tile that the tensor cores take has 16 copies."""
        return across(jnp.sum(terms, axis=1), BLOCK)

    def store(self, out: DeltaInputs, targets: Targets, d_g: Array) -> None:
        store_global_column(out.gate, targets.parts, jnp.sum(d_g, axis=1) * (1 / BLOCK))


class Channels:
    """A bounded gate. As in the forward kernel, its decays within each chunk of 16 tokens go into
    the operands, shifted. A sum over chunks takes each one's whole decay on the way."""

    span = BLOCK
    entering, leaving = 2.0**-SHIFT, 2.0**SHIFT

    def __init__(self, smem: BackwardSmem, half: Array, real: Array, rule: Rule) -> None:
        assert rule.lower_bound is not None
        self._chunks: Ref = smem.chunks.at[half]
        self._slope, (t, s) = smem.channels[SLOPE, 0], mma.pairs()
        self._bound = jnp.where(real, jnp.float32(rule.lower_bound), 0)
        raw = mma.load(smem.first.buffers.at[2, half], Place(), STRIP).astype(jnp.float32)
        power = raw * self._slope + load_row(smem.channels.at[OFFSETS], half * STRIP, STRIP)
        (self._power,) = optimization_barrier(
            jnp.clip(power, -_SATURATED, _SATURATED).astype(jnp.float16)
        )
        g = across(LOG2_E * self._bound, STRIP) * reciprocal(1 + exp2(power))
        earlier = jnp.where(s <= t, jnp.float32(1), 0).astype(jnp.float16)
        self.rise = exp2(mma.product(earlier, g.astype(jnp.float16), SHIFT))
        mma.store_row(self._chunks, DECAY, self.rise * self.entering, BLOCK - 1)

    def fall(self) -> Array:
        return reciprocal(self.rise)

    def weigh(self, pairs: Array) -> Array:
        return pairs

    def decay(self, span: int, applies: Callable[[Index, int], Any]) -> Array:
        """A chunk's, in the rows of each chunk i for which `applies(i, span)`; and otherwise 1."""
        return mma.load_rows(
            self._chunks,
            lambda own: (span, jnp.where(applies(own, span), jnp.int32(DECAY), ONES)),
            STRIP,
        )

    def whole(self) -> Array:
        first, *others = (load_row(self._chunks.at[i], DECAY, STRIP) for i in range(BLOCKS))
        return math.prod(others, start=first)

    def gather(self, terms: Array) -> Array:
        return terms

    def store(self, out: DeltaInputs, targets: Targets, d_g: Array) -> None:
        power = self._power.astype(jnp.float32)
        level = reciprocal(1 + exp2(power))
        d_power = across(-math.log(2) * self._bound, STRIP) * level * (1 - level) * d_g
        d_raw = (self._slope * d_power).astype(out.gate.dtype)
        store_global_rows(out.gate, targets.rows, d_raw, targets.column)
        if out.A_log is not None:
            store_global_column(out.A_log, targets.parts, jnp.sum(power * d_power, axis=1))
