"""Mamba-2 prefill on Hopper. A stage is one chunk of `ssd.chunk`, and a consumer has one head.

Outputs are built as [dim, t], which makes the state a left operand, read from registers.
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
    across,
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
from pallas_kernels.ssd.inputs import SSDInputs, StepSize, decay_rate

# A head's vectors: Δ, a, exp a, exp(a_last − a)·Δ, and D.
_DELTA, _SUMS, _DECAY, _WEIGHT, _SKIP = range(5)


class _Buffers(NamedTuple):
    b: Ref
    c: Ref
    scores: Ref  # A strip for each head.
    vectors: Ref


def prefill(inputs: SSDInputs, pool: Array, batch: Batch, *, rule: StepSize) -> tuple[Array, Array]:
    tokens, groups, width = inputs.B.shape
    members = inputs.x.shape[1] // groups
    consumers = pipeline.count_consumers(inputs.x, batch, members * ROWS)
    recurrence = _Mamba2(rule, width, consumers, members // consumers)
    flat: Any = {"x": None, "B": inputs.B.reshape(tokens, -1), "C": inputs.C.reshape(tokens, -1)}
    return pipeline.scan(recurrence, inputs._replace(**flat), inputs.x, pool, batch)


@dataclasses.dataclass(frozen=True)
class _Mamba2:
    rule: StepSize
    width: int
    consumers: int
    units_per_group: int

    name = "hopper_ssd"
    registers = 104, 176
    gain = 1.0

    @property
    def slots(self) -> int:
        return 3 if self.consumers == 2 else 4

    @property
    def copies(self) -> int:
        return 2 * self.width // STRIP

    def buffers(self) -> _Buffers:
        widths = self.width, self.width, self.consumers * STRIP
        b, c, scores = (operand(self.slots, (ROWS,), width, jnp.bfloat16) for width in widths)
        return _Buffers(
            b, c, scores, plgpu.SMEM((self.slots, self.consumers, 5, ROWS), jnp.float32)
        )

    def parts(self, inputs: SSDInputs, own: _Buffers, unit: Array) -> list[Fetch]:
        column = div(unit, self.units_per_group) * self.width
        return [Fetch(inputs.B, 0, column, own.b), Fetch(inputs.C, 0, column, own.c)]

    def activate(self, refs: SSDInputs, stage: Stage) -> Callable[[_Buffers], None]:
        inputs, vectors = warp.readable(refs), []
        steps = [first + warp.numbers() for first in range(0, ROWS, LANES)]
        heads = [stage.unit * self.consumers + half for half in range(self.consumers)]
        raw = [
            [warp.read_tokens(refs.dt, stage.row + step, head, pipeline.AHEAD) for step in steps]
            for head in heads
        ]
        for half, head in enumerate(heads):
            rate = decay_rate(inputs.A[head]) * LOG2_E
            bias = None if inputs.dt_bias is None else inputs.dt_bias[head]
            last, found = jnp.float32(0), []
            for step, dt in zip(steps, raw[half], strict=True):
                delta = jnp.where(step < stage.tokens, self.rule(dt, bias), 0)
                a = last + warp.running_sum(jnp.maximum(rate * delta, LOG2_DECAY_FLOOR))
                last = warp.take(a, LANES - 1)
                found.append((delta, a))
            for i, (delta, a) in enumerate(found):
                skip = jnp.float32(0)
                if inputs.D is not None:
                    skip = inputs.D[(head, steps[i])[: inputs.D.ndim]].astype(jnp.float32)
                for kind, x in enumerate((delta, a, exp2(a), exp2(last - a) * delta, skip)):
                    vectors.append(((half, kind), i * LANES, x))

        def store(own: _Buffers) -> None:
            for index, first, x in vectors:
                warp.store(own.vectors.at[index], first, x)

        return store

    def prepare(self, own: _Buffers, stage: Stage) -> None:
        pl.when(stage.tokens < ROWS)(lambda: zero_outside((own.b, 0, stage.tokens)))
        products = wgmma(None, [(load_tile(own.c), own.b)], transposed=True)
        (products,) = wgmma_wait(0, products)
        column, offset = column_numbers(ROWS)
        earlier = column <= across(row_numbers() - offset, ROWS)
        for half in range(self.consumers):
            delta, sums = (own.vectors.at[half, kind] for kind in (_DELTA, _SUMS))
            decay = jnp.exp2(across(load_column(sums), ROWS) - load_row(sums))
            scores = jnp.where(earlier, products * (decay * load_row(delta)), 0)
            mma.store(own.scores.at[half], Place(), scores)

    def advance(self, own: _Buffers, values: Ref, half: Array, _: Array, state: Array) -> Array:
        decay, weight, skip = (own.vectors.at[half, kind] for kind in (_DECAY, _WEIGHT, _SKIP))
        y = wgmma(None, [(state.astype(values.dtype), own.c)], transposed=True)
        x = mma.load(values, Place.transpose(), ROWS)
        state *= decay[ROWS - 1]
        (y,) = wgmma_wait(0, y)
        wide = x.astype(jnp.float32)
        y = y * load_row(decay) + across(load_column(skip), ROWS) * wide
        weighted = (wide * load_row(weight)).astype(x.dtype)
        y, weighted, state = optimization_barrier(y, weighted, state)
        y = wgmma(y, [(x, own.scores.at[pl.ds(half, 1)])], transposed=True)
        state = wgmma(state, [(weighted, own.b)])
        (y,) = wgmma_wait(1, y)
        mma.store(values, Place.transpose(), y)
        return wgmma_wait(0, state)[0]
