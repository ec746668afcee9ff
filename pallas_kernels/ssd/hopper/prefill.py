"""Mamba-2 prefill on Hopper (arXiv:2405.21060), as a `Recurrence` of `recurrence.hopper.pipeline`.

A stage is one chunk of `ssd.chunk`, and a consumer has one head. The roles share its formulas so:

    producer   Δₜ,  aₜ = Σ_{s≤t} A·Δₛ,  decayₜ = exp(aₜ),  weightₜ = exp(a_last − aₜ)·Δₜ
    preparer   scores[t, s] = (Cₜ·Bₛ)·exp(aₜ − aₛ)·Δₛ, for s ≤ t
    consumer   yₜ = decayₜ·S₀Cₜ + D ⊙ xₜ + Σₛ scores[t, s]·xₛ
               S  = decay_last·S₀ + Σₛ weightₛ·xₛ Bₛᵀ

Outputs are built as [dim, t], which makes the state wgmma's left operand, read from registers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import div
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib import mma, warp
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    broadcast_column,
    column_numbers,
    optimization_barrier,
    row_numbers,
)
from pallas_kernels.mosaic_lib.mma import Place
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.smem import load_column, load_row, load_tile, zero_outside
from pallas_kernels.mosaic_lib.warp import LANES
from pallas_kernels.mosaic_lib.wgmma import wgmma, wgmma_wait
from pallas_kernels.recurrence.hopper import pipeline
from pallas_kernels.recurrence.hopper.pipeline import Fetch, Stage
from pallas_kernels.ssd.inputs import SSDInputs, StepRule, decay_rate

# The rows of a head's `vectors`. Four go by token: Δ, a in base 2, decay and weight. D goes by dim.
_VECTORS = 5
_DELTA, _SUMS, _DECAY, _WEIGHT, _SKIP = range(_VECTORS)


class _Buffers(NamedTuple):
    """A stage's smem, beside x."""

    b: Ref
    c: Ref
    scores: Ref  # An operand with a strip for each head.
    vectors: Ref  # [heads, _VECTORS, 64], in float32.


def prefill(inputs: SSDInputs, pool: Array, batch: Batch, *, rule: StepRule) -> tuple[Array, Array]:
    tokens, groups, width = inputs.B.shape
    heads_per_group = inputs.x.shape[1] // groups
    consumers = pipeline.count_consumers(inputs.x, batch, shared_rows=heads_per_group * ROWS)
    recurrence = _Mamba2(rule, width, consumers, units_per_group=heads_per_group // consumers)
    # The pipeline fetches x itself, and TMA reads B and C as matrices.
    flat: Any = {"x": None, "B": inputs.B.reshape(tokens, -1), "C": inputs.C.reshape(tokens, -1)}
    return pipeline.scan(recurrence, inputs._replace(**flat), inputs.x, pool, batch)


@dataclasses.dataclass(frozen=True)
class _Mamba2:
    """Mamba-2's part in each role of the pipeline, for states of `width` columns."""

    rule: StepRule
    width: int
    consumers: int
    units_per_group: int

    name = "hopper_ssd"
    registers = 104, 176  # For each thread of a preparer, and of a consumer.
    gain = 1.0

    @property
    def slots(self) -> int:
        return 3 if self.consumers == 2 else 4

    @property
    def copies(self) -> int:
        return 2 * self.width // STRIP

    def buffers(self) -> _Buffers:
        return _Buffers(
            b=operand(self.slots, (ROWS,), self.width, jnp.bfloat16),
            c=operand(self.slots, (ROWS,), self.width, jnp.bfloat16),
            scores=operand(self.slots, (ROWS,), self.consumers * STRIP, jnp.bfloat16),
            vectors=plgpu.SMEM((self.slots, self.consumers, _VECTORS, ROWS), jnp.float32),
        )

    def fetches(self, inputs: SSDInputs, own: _Buffers, unit: Array) -> list[Fetch]:
        column = div(unit, self.units_per_group) * self.width
        return [
            Fetch(inputs.B, row=0, column=column, target=own.b),
            Fetch(inputs.C, row=0, column=column, target=own.c),
        ]

    def activate(self, refs: SSDInputs, stage: Stage) -> Callable[[_Buffers], None]:
        """Computes each head's vectors. A lane takes one token in each run of 32."""
        inputs = warp.readable(refs)
        steps = [first + warp.lane_id() for first in range(0, ROWS, LANES)]
        heads = [stage.unit * self.consumers + half for half in range(self.consumers)]
        dts = [
            [
                warp.read_tokens(refs.dt, stage.row + step, head, pipeline.PREFETCH_TOKENS)
                for step in steps
            ]
            for head in heads
        ]
        vectors = [
            self._head_vectors(inputs, head, steps, dt, stage.tokens)
            for head, dt in zip(heads, dts, strict=True)
        ]

        def store(own: _Buffers) -> None:
            for half, runs in enumerate(vectors):
                for i, run in enumerate(runs):
                    for kind, x in run.items():
                        warp.store(own.vectors.at[half, kind], i * LANES, x)

        return store

    def _head_vectors(
        self, inputs: SSDInputs, head: Array, steps: list[Array], dts: list[Array], tokens: Array
    ) -> list[dict[int, Array]]:
        """Returns a lane's entry of each of one head's vectors, for each run of 32 tokens."""
        rate = decay_rate(inputs.A[head]) * LOG2_E
        bias = None if inputs.dt_bias is None else inputs.dt_bias[head]
        last = jnp.float32(0)
        deltas, sums = [], []
        for step, dt in zip(steps, dts, strict=True):
            delta = jnp.where(step < tokens, self.rule(dt, bias), 0)
            a = last + warp.running_sum(jnp.maximum(rate * delta, LOG2_DECAY_FLOOR))
            last = warp.shuffle(a, LANES - 1)
            deltas.append(delta)
            sums.append(a)

        runs = []
        for step, delta, a in zip(steps, deltas, sums, strict=True):
            skip = jnp.float32(0)
            if inputs.D is not None:  # A head has as many dims as a stage has tokens.
                index = (head, step) if inputs.D.ndim == 2 else (head,)
                skip = inputs.D[index].astype(jnp.float32)
            decay = exp2(a)
            weight = exp2(last - a) * delta
            runs.append({_DELTA: delta, _SUMS: a, _DECAY: decay, _WEIGHT: weight, _SKIP: skip})
        return runs

    def prepare(self, own: _Buffers, stage: Stage) -> None:
        """Stores each head's scores. The heads are of one group, so they share C·Bᵀ."""
        pl.when(stage.tokens < ROWS)(lambda: zero_outside((own.b, 0, stage.tokens)))
        products = wgmma(None, [(load_tile(own.c), own.b)], transposed=True)
        (products,) = wgmma_wait(0, products)
        column, offset = column_numbers(ROWS)
        causal = column <= broadcast_column(row_numbers() - offset, ROWS)
        for half in range(self.consumers):
            delta, sums = (own.vectors.at[half, kind] for kind in (_DELTA, _SUMS))
            decay = jnp.exp2(broadcast_column(load_column(sums), ROWS) - load_row(sums))
            scores = jnp.where(causal, products * (decay * load_row(delta)), 0)
            mma.store(own.scores.at[half], Place(), scores)

    def advance(self, own: _Buffers, values: Ref, half: Array, _: Array, state: Array) -> Array:
        """Takes one head through a stage. Past the stage's tokens, Δ, x and B are zero."""
        decay, weight, skip = (own.vectors.at[half, kind] for kind in (_DECAY, _WEIGHT, _SKIP))

        # S₀·Cᵀ runs while x is loaded and the state decays.
        y = wgmma(None, [(state.astype(values.dtype), own.c)], transposed=True)
        x = mma.load(values, Place.transpose(), ROWS)
        state *= decay[ROWS - 1]
        (y,) = wgmma_wait(0, y)

        x_f32 = x.astype(jnp.float32)
        y = y * load_row(decay) + broadcast_column(load_column(skip), ROWS) * x_f32
        weighted = (x_f32 * load_row(weight)).astype(x.dtype)
        y, weighted, state = optimization_barrier(y, weighted, state)

        # The outputs are stored while the state's product is still running.
        y = wgmma(y, [(x, own.scores.at[pl.ds(half, 1)])], transposed=True)
        state = wgmma(state, [(weighted, own.b)])
        (y,) = wgmma_wait(1, y)
        mma.store(values, Place.transpose(), y)
        (state,) = wgmma_wait(0, state)
        return state
