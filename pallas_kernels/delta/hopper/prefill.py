"""The delta rule's prefill on Hopper, in one kernel (the chunked form of arXiv:2406.06484).

It runs on `recurrence.hopper.pipeline`, whose stage of 64 tokens is four chunks of 16 here. With S₀
the state that enters a chunk, Γ the chunk's running sum of g, and T = (I + M)⁻¹·diag(β):

    W = V − (k̂·exp Γ) S₀ᵀ
    U = T·W
    O = scale·((q̂·exp Γ) S₀ᵀ + (scores·T)·W)
    S = S₀·diag(exp Γ_last) + Uᵀ (k̂·exp(Γ_last − Γ))

The producer warp fetches q, k and the gate by TMA, and activates β and a scalar gate. The preparer
(`hopper.prepare`) finds T and scores·T. Each consumer holds 64 rows of the state in registers, and
takes them through the four lines above, transposed. Queries and keys stay unnormalised, and their
norms go into the small matrices.

If a gate for each channel is bounded, exp(−Γ) is finite. One tile k·exp(−Γ) then serves both the
scores and the state, and S = (S₀ + Uᵀ (k̂·exp(−Γ)))·diag(exp Γ_last).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, div
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.gate import LOG2_SHIFT, log2_decay, sigmoid_terms, softplus_terms
from pallas_kernels.delta.hopper.prepare import prepare_stage
from pallas_kernels.delta.hopper.smem import (
    BETA,
    GAMMA,
    GAMMA_TO_END,
    K_FACTOR,
    OFFSETS,
    Q_FACTOR,
    SLOPE,
    DeltaStageSmem,
)
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.precision import at_enough_precision
from pallas_kernels.delta.prefill import scan_chunks
from pallas_kernels.mosaic_lib import mma, warp
from pallas_kernels.mosaic_lib.fragments import ROWS, optimization_barrier
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_row
from pallas_kernels.mosaic_lib.warp import LANES
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait
from pallas_kernels.recurrence.hopper import pipeline
from pallas_kernels.recurrence.hopper.pipeline import Fetch, Stage


def prefill(inputs: DeltaInputs, pool: Array, batch: Batch, *, rule: Rule) -> tuple[Array, Array]:
    """Returns the outputs and the updated pool.

    Reflections (see `delta.precision`) need more precision than this kernel has, so they take the
    Triton kernels.
    """

    def run(rule: Rule) -> tuple[Array, Array]:
        scan = scan_chunks if rule.wide else _scan
        return scan(inputs, pool, batch, rule)

    return at_enough_precision(run, inputs, batch, rule)


def flatten_heads(inputs: DeltaInputs) -> DeltaInputs:
    """Makes q, k and the gate `[tokens, columns]` matrices for TMA, and drops v."""
    q, k, gate = (x.reshape(len(x), -1) for x in (inputs.q, inputs.k, inputs.gate))
    absent: Any = None
    return inputs._replace(q=q, k=k, v=absent, gate=gate)


def _scan(inputs: DeltaInputs, pool: Array, batch: Batch, rule: Rule) -> tuple[Array, Array]:
    _, heads, value_dim = inputs.v.shape
    _, key_heads, key_dim = inputs.k.shape
    consumers = pipeline.count_consumers(inputs.v, batch, value_dim)
    recurrence = _DeltaRule(
        rule=rule,
        per_channel=inputs.per_channel,
        key_dim=key_dim,
        consumers=consumers,
        units_per_head=value_dim // (consumers * ROWS),
        heads_per_key=heads // key_heads,
    )
    return pipeline.scan(recurrence, flatten_heads(inputs), inputs.v, pool, batch)


@dataclasses.dataclass(frozen=True)
class _DeltaRule:
    """The delta rule's part in each role of the pipeline, as a `pipeline.Recurrence`."""

    rule: Rule
    per_channel: bool
    key_dim: int
    consumers: int
    units_per_head: int
    heads_per_key: int

    name = "hopper_delta"

    @property
    def registers(self) -> tuple[int, int]:
        preparer = 168 if self.consumers == 2 else 160
        consumer = 152
        return preparer, consumer

    @property
    def slots(self) -> int:
        return 3 if self.per_channel else 4

    @property
    def is_bounded(self) -> bool:
        """Whether it has a gate for each channel, and a bound on that."""
        return self.per_channel and self.rule.lower_bound is not None

    @property
    def gain(self) -> float:
        return 2.0**-LOG2_SHIFT if self.is_bounded else 1.0

    @property
    def copies(self) -> int:
        tiles = 2 * BLOCKS + (1 if self.per_channel else 0)
        return tiles * self.key_dim // STRIP

    def buffers(self) -> DeltaStageSmem:
        return DeltaStageSmem.of(self.slots, self.key_dim, self.per_channel)

    def fetches(self, inputs: DeltaInputs, smem: DeltaStageSmem, unit: Array) -> list[Fetch]:
        """Lists the TMA copies of each chunk's keys and queries, and of a gate for each channel."""
        head = div(unit, self.units_per_head)
        key_column = div(head, self.heads_per_key) * self.key_dim
        fetches = []
        for chunk in range(BLOCKS):
            fetches.append(Fetch(inputs.k, chunk * BLOCK, key_column, smem.keys(chunk)))
            fetches.append(Fetch(inputs.q, chunk * BLOCK, key_column, smem.queries(chunk)))
        if self.per_channel:
            fetches.append(Fetch(inputs.gate, 0, head * self.key_dim, smem.gate))
        return fetches

    def activate(self, inputs: DeltaInputs, stage: Stage) -> Callable[[DeltaStageSmem], None]:
        """Computes β and the gate's terms in the producer's registers, before a slot is free.

        Returns:
            A function that stores them in the slot.
        """
        head = div(stage.unit, self.units_per_head)
        lane = warp.lane_id()
        a_log = warp.read(inputs.A_log, head)

        # An entry is a row of the buffer, a first column, and a value in each lane.
        by_token: list[tuple[int, int, Array]] = []
        by_channel: list[tuple[int, int, Array]] = []
        for first in range(0, ROWS, LANES):
            rows = stage.row + first + lane
            real = first + lane < stage.tokens
            beta = self.rule.strength(
                warp.read_tokens(inputs.beta, rows, head, pipeline.PREFETCH_TOKENS)
            )
            by_token.append((BETA, first, jnp.where(real, beta, 0)))
            if not self.per_channel:
                gate = warp.read_tokens(inputs.gate, rows, head, pipeline.PREFETCH_TOKENS)
                g = log2_decay(self.rule, inputs, head, a_log, gate, real)
                gamma = warp.running_sum(g, BLOCK)
                gamma_last = warp.shuffle(gamma, lane | (BLOCK - 1))
                by_token += [(GAMMA, first, gamma), (GAMMA_TO_END, first, gamma_last - gamma)]
        if self.per_channel and self.rule.activate_gate:
            terms = (
                sigmoid_terms if self.is_bounded else functools.partial(softplus_terms, self.rule)
            )
            slope, offsets = terms(inputs, head, a_log, lane, self.key_dim)
            by_channel.append((SLOPE, 0, slope))
            by_channel += [(OFFSETS, first, offset) for first, offset in offsets.items()]

        def store(smem: DeltaStageSmem) -> None:
            for row, first, value in by_token:
                warp.store(smem.by_token.at[row], first, value)
            for row, first, value in by_channel:
                warp.store(smem.by_channel.at[row], first, value)

        return store

    def prepare(self, smem: DeltaStageSmem, stage: Stage) -> None:
        prepare_stage(smem, stage.tokens, self.rule, self.key_dim)

    def advance(
        self, smem: DeltaStageSmem, v_smem: Ref, half: Array, tokens: Array, state: Array
    ) -> Array:
        """Takes 64 rows of the state through a stage, and writes O over V.

        Tiles are `[value channels, tokens]`, so that the state is a left operand, which wgmma reads
        from registers.
        """
        dtype = v_smem.dtype

        def advance_chunk(chunk: Array, state: Array) -> Array:
            first = chunk * BLOCK
            v_place = Place.transpose(chunk * BLOCK)

            # One wgmma reads the state twice: [S₀kᵀ | S₀qᵀ].
            keys_queries = smem.keys_queries.at[:, pl.ds(2 * first, 2 * BLOCK)]
            reads = wgmma(None, [(state.astype(dtype), keys_queries)], transposed=True)
            v = mma.load(v_smem, v_place, BLOCK).astype(jnp.float32)
            k_factor = load_row(smem.by_token.at[K_FACTOR], first, BLOCK)
            q_factor = load_row(smem.by_token.at[Q_FACTOR], first, BLOCK)
            if not self.per_channel:
                state *= jnp.exp2(smem.by_token[GAMMA, first + BLOCK - 1])
            (reads,) = wgmma_wait(0, reads)

            # The next gives [Uᵀ | (scale·scores·T·W)ᵀ].
            w = v - reads[:, :BLOCK] * k_factor
            w, state = optimization_barrier(w.astype(dtype), state)
            solved = wgmma(None, [(w, Columns(smem.solves, first, BLOCK))], transposed=True)
            (solved,) = wgmma_wait(0, solved)

            # The third adds Uᵀ·keys to the state, while the output is stored.
            keys = smem.written_keys(chunk) if self.per_channel else smem.keys(chunk)
            output = reads[:, BLOCK:] * q_factor + solved[:, BLOCK:]
            update = solved[:, :BLOCK].astype(dtype)
            if self.per_channel and not self.is_bounded:
                (state,) = optimization_barrier(state * load_row(smem.by_channel.at[chunk]))
            state = wgmma(state, [(update, keys)])
            mma.store(v_smem, v_place, output)
            (state,) = wgmma_wait(0, state)
            if self.is_bounded:
                state *= load_row(smem.by_channel.at[chunk])
            return state

        # If this loop were unrolled, the three roles would overflow the instruction cache.
        return jnp.asarray(lax.fori_loop(jnp.int32(0), cdiv(tokens, BLOCK), advance_chunk, state))
