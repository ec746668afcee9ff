"""Where each kind of gate puts a stage's decays, and how its gradient is summed and stored.

A block is cut into *spans* of `span` tokens. All three classes split each decay into the same
factors:

- `read_factor` goes into the operands q̂ and k̂, and `write_factor()` into β·k̂.
- `decay_scores` applies what those leave of the decay between two tokens of a span.
- `span_decay` carries a sum over a whole span, and `block_decay` carries S over the block.
- `from_start` scales the products with S, and `to_end` those with D.
- `has_own_span` says whether the operands serve the pairs of tokens within one span. If so, writes
  count from their span's start, and otherwise from its end.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.indexing import Index
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, exp2, reciprocal
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.backward.smem import (
    DECAY,
    GAMMA,
    OFFSETS,
    ONES,
    RAW_GATE,
    SLOPE,
    TO_EARLIER,
    TO_LATER,
    BackwardSmem,
)
from pallas_kernels.delta.hopper.gate import LOG2_SHIFT, log2_softplus
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import ROWS, broadcast_column, optimization_barrier, widen
from pallas_kernels.mosaic_lib.gmem import store_gmem_column, store_gmem_rows
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_column, load_row
from pallas_kernels.mosaic_lib.sync import sync_warpgroup

_LOG2_SATURATED = 126.0  # The sigmoid's exponent is clipped here, so that its power stays finite.


class Targets(NamedTuple):
    """Where a consumer's results go in gmem. A token that does not exist has an index of −1."""

    rows: Array  # Each token's row, in a gradient with a column for each channel.
    column: Array  # The consumer's first column there.
    partial_sums: Array  # Each token's index in a flat `[consumers, tokens, heads]` array.


class ScalarGate:
    """A gate for each head. Its decays scale the scores, and the products with S and D."""

    span = ROWS
    has_own_span = True
    read_factor = 1.0

    def __init__(self, smem: BackwardSmem) -> None:
        self._gamma_smem = smem.by_token.at[GAMMA]

    def write_factor(self) -> float:
        return 1.0

    def decay_scores(self, d_scores: Array) -> Array:
        """Multiplies by exp(Γₜ − Γₛ).

        It also sets `from_start`, `to_end` and the block's decay, since Γ's ring is released next.
        """
        gamma = load_column(self._gamma_smem)
        gamma_last = self._gamma_smem[ROWS - 1]
        gamma_to_end = gamma_last - gamma
        self.from_start = broadcast_column(jnp.exp2(gamma), STRIP)
        self.to_end = broadcast_column(jnp.exp2(gamma_to_end), STRIP)
        self._block_decay = exp2(gamma_last)
        return d_scores * exp2(broadcast_column(gamma, ROWS) - load_row(self._gamma_smem))

    def span_decay(self, span: int, applies: Callable[[Index, int], Any]) -> float:
        return 1.0

    def block_decay(self) -> Array:
        return self._block_decay

    def per_gate(self, terms: Array) -> Array:
        """Sums the channels, into 16 copies: that is the narrowest tile that tensor cores take."""
        return broadcast_column(jnp.sum(terms, axis=1), BLOCK)

    def store_gradient(self, out: DeltaInputs, targets: Targets, d_g: Array) -> None:
        """Stores this consumer's part of g's gradient. XLA takes it through the activation."""
        store_gmem_column(out.gate, targets.partial_sums, jnp.sum(d_g, axis=1) * (1 / BLOCK))


class _ChannelGate:
    """A gate for each channel. A span is a chunk, and a sum over those takes each one's decay."""

    span = BLOCK
    _by_chunk: Ref

    def decay_scores(self, d_scores: Array) -> Array:
        return d_scores

    def span_decay(self, span: int, applies: Callable[[Index, int], Any]) -> Array:
        """Returns a chunk's decay in the rows of each chunk i with `applies(i, span)`, else 1."""

        def locate(chunk: Index) -> tuple[Index, Index]:
            return span, jnp.where(applies(chunk, span), jnp.int32(DECAY), ONES)

        return mma.load_rows(self._by_chunk, locate, STRIP)

    def block_decay(self) -> Array:
        first, *others = (load_row(self._by_chunk.at[i], DECAY, STRIP) for i in range(BLOCKS))
        return math.prod(others, start=first)

    def per_gate(self, terms: Array) -> Array:
        """Keeps the channels apart, since each has a gate of its own."""
        return terms


class BoundedGate(_ChannelGate):
    """A bounded gate for each channel.

    As in the forward kernel, its decays within each chunk of 16 tokens go into the operands, with Γ
    shifted by `LOG2_SHIFT`.
    """

    has_own_span = True
    from_start = 2.0**-LOG2_SHIFT
    to_end = 2.0**LOG2_SHIFT

    def __init__(self, smem: BackwardSmem, consumer: Array, real: Array, rule: Rule) -> None:
        """Activates the consumer's strip of the gate, and stores each chunk's decay."""
        assert rule.lower_bound is not None
        self._by_chunk = smem.by_chunk.at[consumer]
        self._slope = smem.by_channel[SLOPE, 0]
        t, s = mma.block_indices()
        self._bound = jnp.where(real, jnp.float32(rule.lower_bound), 0)

        raw = mma.load(smem.raw.at[RAW_GATE, consumer], Place(), STRIP).astype(jnp.float32)
        exponent = raw * self._slope
        exponent += load_row(smem.by_channel.at[OFFSETS], consumer * STRIP, STRIP)
        clipped = jnp.clip(exponent, -_LOG2_SATURATED, _LOG2_SATURATED)
        (self._exponent,) = optimization_barrier(clipped.astype(jnp.float16))

        g = broadcast_column(LOG2_E * self._bound, STRIP) * reciprocal(1 + exp2(exponent))
        running_sum = mma.ones_where(s <= t)
        self.read_factor = exp2(mma.matmul(running_sum, g.astype(jnp.float16), LOG2_SHIFT))
        mma.store_row(self._by_chunk, DECAY, self.read_factor * self.from_start, BLOCK - 1)

    def write_factor(self) -> Array:
        return reciprocal(self.read_factor)

    def store_gradient(self, out: DeltaInputs, targets: Targets, d_g: Array) -> None:
        """Takes g's gradient through the sigmoid, and stores the raw gate's and A_log's."""
        exponent = self._exponent.astype(jnp.float32)
        sigmoid = reciprocal(1 + exp2(exponent))
        d_exponent = (
            broadcast_column(-math.log(2) * self._bound, STRIP) * sigmoid * (1 - sigmoid) * d_g
        )
        d_raw = (self._slope * d_exponent).astype(out.gate.dtype)
        store_gmem_rows(out.gate, targets.rows, d_raw, targets.column)
        if out.A_log is not None:
            d_a_log = jnp.sum(exponent * d_exponent, axis=1)
            store_gmem_column(out.A_log, targets.partial_sums, d_a_log)


class UnboundedGate(_ChannelGate):
    """A softplus gate for each channel, or one that comes activated.

    Its factors are exp Γ and exp(Γ_last − Γ), which never overflow. `within` takes the pairs of
    tokens in one chunk. The raw gate must stay in smem until its gradient is stored.

    Attributes:
        g: In base 2, and ready for `mma.matmul`.
    """

    has_own_span = False
    from_start = to_end = 1.0

    def __init__(self, smem: BackwardSmem, consumer: Array, real: Array, rule: Rule) -> None:
        """Activates the consumer's strip of the gate, and stores each chunk's decay."""
        self._smem, self._consumer, self._rule = smem, consumer, rule
        self._by_chunk = smem.by_chunk.at[consumer]
        slope = smem.by_channel[SLOPE, 0] if rule.activate_gate else jnp.float32(LOG2_E)
        self._slope = jnp.where(real, slope, 0)
        _, g = self._activate()
        self.g = mma.by_columns(jnp.maximum(g, LOG2_DECAY_FLOOR).astype(jnp.float16))
        t, s = mma.block_indices()
        self.read_factor = exp2(mma.matmul(mma.ones_where(s <= t), self.g))
        mma.store_row(self._by_chunk, DECAY, self.read_factor, BLOCK - 1)

    def write_factor(self) -> Array:
        t, s = mma.block_indices()
        return exp2(mma.matmul(mma.ones_where(s > t), self.g))

    def store_gradient(self, out: DeltaInputs, targets: Targets, d_g: Array) -> None:
        """Takes g's gradient through any softplus, and stores the raw gate's and A_log's."""
        exponent, g = self._activate()
        # Nothing passes the floor, so only rounding is left there, which a large rate would
        # magnify.
        d_g = jnp.where(g < LOG2_DECAY_FLOOR, 0, d_g)
        d_raw = d_g
        if self._rule.activate_gate:
            d_raw *= broadcast_column(self._slope, STRIP) * reciprocal(1 + exp2(-exponent))
        store_gmem_rows(out.gate, targets.rows, d_raw.astype(out.gate.dtype), targets.column)
        if out.A_log is not None:
            d_a_log = math.log(2) * jnp.sum(jnp.maximum(g, LOG2_DECAY_FLOOR) * d_g, axis=1)
            store_gmem_column(out.A_log, targets.partial_sums, d_a_log)

    def _activate(self) -> tuple[Array, Array]:
        """Returns the softplus's argument, and g. Both are in base 2."""
        smem, consumer = self._smem, self._consumer
        gate = exponent = widen(mma.load(smem.raw.at[RAW_GATE, consumer], Place(), STRIP))
        if self._rule.activate_gate:
            exponent = LOG2_E * gate + load_row(
                smem.by_channel.at[OFFSETS], consumer * STRIP, STRIP
            )
            gate = log2_softplus(exponent)
        return exponent, broadcast_column(self._slope, STRIP) * gate


def sum_from_here(reads: Array) -> Array:
    """Sums each token's `reads` and the later ones of its chunk.

    They must cancel one another, so they go into the product as two bfloat16 parts.
    """
    t, s = mma.block_indices()
    later, high = mma.ones_where(s >= t, jnp.bfloat16), reads.astype(jnp.bfloat16)
    low = (reads - widen(high)).astype(jnp.bfloat16)
    return mma.matmul(later, high, mma.matmul(later, low))


def sum_paths(by_chunk: Ref, reads: Array, writes: Array) -> Array:
    """Returns g's gradient: for token j, the sum of `reads` from j on and of `writes` before j.

    Each warp sums within its chunk, by products with triangles of ones. The warps then exchange
    their totals through `by_chunk`.
    """
    t, s = mma.block_indices()
    later_reads = sum_from_here(reads)
    earlier_writes = mma.matmul(mma.ones_where(s < t, writes.dtype), writes)

    mma.store_row(by_chunk, TO_EARLIER, later_reads, 0)
    mma.store_row(by_chunk, TO_LATER, earlier_writes + writes.astype(jnp.float32), BLOCK - 1)
    sync_warpgroup()
    total = later_reads + earlier_writes
    for distance in range(1, BLOCKS):

        def locate(chunk: Index, distance: int = distance) -> tuple[Index, Index]:
            other = (chunk + distance) & (BLOCKS - 1)
            return other, jnp.where(other > chunk, jnp.int32(TO_EARLIER), TO_LATER)

        total += mma.load_rows(by_chunk, locate, reads.shape[1])
    return total
