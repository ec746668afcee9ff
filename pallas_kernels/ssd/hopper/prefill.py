"""Mamba-2 prefill on Hopper (arXiv:2405.21060), as a `Recurrence` of `recurrence.hopper.pipeline`.

A stage is one chunk of `ssd.chunk`, and a consumer has 64 dims of one head. The roles share its
formulas so:

    producer   Δₜ,  aₜ = Σ_{s≤t} A·Δₛ,  decayₜ = exp(aₜ),  weightₜ = exp(a_last − aₜ)·Δₜ
    preparer   scores[t, s] = (Cₜ·Bₛ)·exp(aₜ − aₛ)·Δₛ, for s ≤ t
    consumer   yₜ = (decayₜ·S₀Cₜ + D ⊙ xₜ + Σₛ scores[t, s]·xₛ) ⊙ silu(zₜ)
               S  = decay_last·S₀ + Σₛ weightₛ·xₛ Bₛᵀ

Outputs are built as [dim, t], which makes the state wgmma's left operand, read from registers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import Index, div, divide
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, exp2, silu
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib import mma, warp
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    broadcast_column,
    column_numbers,
    optimization_barrier,
    row_numbers,
    widen,
)
from pallas_kernels.mosaic_lib.mma import BLOCK, Place
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.smem import load_column, load_row, load_tile, zero_outside
from pallas_kernels.mosaic_lib.warp import LANES
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait
from pallas_kernels.recurrence.hopper import pipeline
from pallas_kernels.recurrence.hopper.stages import PREFETCH_TOKENS, Fetch, Stage
from pallas_kernels.ssd.inputs import SSDInputs, StepRule, decay_rate
from pallas_kernels.ssd.prefill import split_requests

# The rows of a consumer's `vectors`. Δ, a in base 2, decay and weight go by token, and D by dim.
_VECTORS = 5
_DELTA, _SUMS, _DECAY, _WEIGHT, _SKIP = range(_VECTORS)
# A state of more columns than this takes most of a consumer's registers, so it is multiplied in
# slices, and its products do not overlap.
_NARROW = 128
_BARRIER_BYTES = 1024  # The smem that the pipeline takes beside its slots.


class _Buffers(NamedTuple):
    """A stage's smem, beside x."""

    b: Ref
    c: Ref
    scores: Ref  # An operand with a strip for each head.
    vectors: Ref  # [consumers, _VECTORS, 64], in float32.
    z: Ref  # An operand with a strip for each consumer, or None.


def prefill(inputs: SSDInputs, pool: Array, batch: Batch, *, rule: StepRule) -> tuple[Array, Array]:
    tokens, heads, dim = inputs.x.shape
    _, groups, width = inputs.B.shape
    group_rows = heads // groups * dim
    consumers = pipeline.count_consumers(inputs.x, batch, shared_rows=group_rows)
    recurrence = _Mamba2(rule, dim, width, group_rows, inputs.z is not None, consumers)
    if recurrence.slots < 2:
        recurrence = dataclasses.replace(recurrence, consumers=1)
    lanes = pipeline.count_lanes(recurrence, inputs.x)
    split = split_requests(inputs, pool, batch, rule, lanes=lanes, effort=0.8)
    # The pipeline fetches x itself, and TMA reads the other tiles from matrices.
    tiles = {"x": None, "B": inputs.B, "C": inputs.C, "z": inputs.z}
    flat = jax.tree.map(lambda x: x.reshape(tokens, -1), tiles)
    return pipeline.scan(recurrence, inputs._replace(**flat), inputs.x, pool, batch, split)


@dataclasses.dataclass(frozen=True)
class _Mamba2:
    """Mamba-2's part in each role of the pipeline, for states of `[dim, width]`."""

    rule: StepRule
    dim: int
    width: int
    group_rows: int  # The consecutive rows of the states that share B and C.
    has_z: bool
    consumers: int

    name = "hopper_ssd"
    backwards = False
    convert = None
    gain = 1.0

    @property
    def strips(self) -> int:
        return self.consumers

    @property
    def registers(self) -> tuple[int, int]:
        if self.width <= _NARROW:
            return 104, 176
        return (72, 200) if self.consumers == 2 else (104, 232)

    @property
    def heads(self) -> int:
        """The heads in a unit. Two consumers share one if no unit straddles two."""
        return 1 if self.dim % (self.consumers * ROWS) == 0 else self.consumers

    @property
    def slots(self) -> int:
        strips = self.copies + self.consumers + self.heads
        slot_bytes = 2 * ROWS * STRIP * strips + 4 * self.consumers * _VECTORS * ROWS
        room = (current_device().shared_bytes - _BARRIER_BYTES) // slot_bytes
        return min(room, 3 if self.consumers == 2 else 4)

    @property
    def copies(self) -> int:
        return 2 * self.width // STRIP + (self.consumers if self.has_z else 0)

    def buffers(self) -> _Buffers:
        def tile(width: int) -> Any:
            return operand(self.slots, (ROWS,), width, jnp.bfloat16)

        return _Buffers(
            b=tile(self.width),
            c=tile(self.width),
            scores=tile(self.heads * STRIP),
            vectors=plgpu.SMEM((self.slots, self.consumers, _VECTORS, ROWS), jnp.float32),
            z=tile(self.consumers * STRIP) if self.has_z else None,
        )

    def fetches(self, inputs: SSDInputs, own: _Buffers, unit: Array) -> list[Fetch]:
        unit_rows = self.consumers * ROWS
        column = div(unit, self.group_rows // unit_rows) * self.width
        fetches = [
            Fetch(inputs.B, row=0, column=column, target=own.b),
            Fetch(inputs.C, row=0, column=column, target=own.c),
        ]
        if self.has_z:
            fetches.append(Fetch(inputs.z, row=0, column=unit * unit_rows, target=own.z))
        return fetches

    def activate(self, refs: SSDInputs, stage: Stage) -> Callable[[_Buffers], None]:
        """Computes each consumer's vectors. A lane takes one token in each run of 32."""
        inputs = warp.readable(refs)
        steps = [first + warp.lane_id() for first in range(0, ROWS, LANES)]
        strips = [stage.unit * self.consumers + half for half in range(self.consumers)]
        places = [divide(strip, self.dim // ROWS) for strip in strips]
        dts = [
            [warp.read_tokens(refs.dt, stage.row + step, head, PREFETCH_TOKENS) for step in steps]
            for head, _ in places
        ]
        vectors = [
            self._vectors(inputs, place, steps, dt, stage.tokens)
            for place, dt in zip(places, dts, strict=True)
        ]

        def store(own: _Buffers) -> None:
            for half, runs in enumerate(vectors):
                for i, run in enumerate(runs):
                    for kind, x in run.items():
                        warp.store(own.vectors.at[half, kind], i * LANES, x)

        return store

    def _vectors(
        self,
        inputs: SSDInputs,
        place: tuple[Array, Array],
        steps: list[Array],
        dts: list[Array],
        tokens: Array,
    ) -> list[dict[int, Array]]:
        """Returns a lane's entry of each of one consumer's vectors, for each run of 32 tokens.

        `place` is the consumer's head, and which 64 of that head's dims it has.
        """
        head, part = place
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
            if inputs.D is not None:  # A consumer has as many dims as a stage has tokens.
                index = (head, part * ROWS + step) if inputs.D.ndim == 2 else (head,)
                skip = inputs.D[index].astype(jnp.float32)
            decay = exp2(a)
            weight = exp2(last - a) * delta
            runs.append({_DELTA: delta, _SUMS: a, _DECAY: decay, _WEIGHT: weight, _SKIP: skip})
        return runs

    def prepare(self, own: _Buffers, stage: Stage) -> None:
        """Stores each head's scores. The heads are of one group, so they share C·Bᵀ."""
        pl.when(stage.tokens < ROWS)(lambda: zero_outside((own.b, 0, stage.tokens)))
        terms: list[tuple[Array | Columns, Ref]]
        if self.width > _NARROW:  # C would not fit in the registers that the consumers leave.
            strips = range(self.width // STRIP)
            terms = [(Columns(_strip(own.c, i), 0, STRIP), _strip(own.b, i)) for i in strips]
        else:
            terms = [(load_tile(own.c), own.b)]
        products = wgmma(None, terms, transposed=True)
        (products,) = wgmma_wait(0, products)
        column, offset = column_numbers(ROWS)
        causal = column <= broadcast_column(row_numbers() - offset, ROWS)
        for half in range(self.heads):
            delta, sums = (own.vectors.at[half, kind] for kind in (_DELTA, _SUMS))
            decay = jnp.exp2(broadcast_column(load_column(sums), ROWS) - load_row(sums))
            scores = jnp.where(causal, products * (decay * load_row(delta)), 0)
            mma.store(own.scores.at[half], Place(), scores)

    def advance(self, own: _Buffers, values: Ref, half: Array, _: Array, state: Array) -> Array:
        """Takes 64 dims of a head through a stage. Past the stage's tokens, Δ, x and B are zero."""
        consumer = _Consumer(
            own,
            values.at[half],
            own.vectors.at[half],
            scores=_strip(own.scores, half if self.heads == self.consumers else 0),
            z=own.z.at[half] if self.has_z else None,
        )
        if self.width <= _NARROW:
            return consumer.overlapped(state)
        # Two consumers have registers for the state, the outputs, and one wgmma's left operand.
        return consumer.in_slices(state, BLOCK if self.consumers == 2 else STRIP)


class _Consumer(NamedTuple):
    """One consumer's part of a stage's smem. Its two forms each return the advanced state."""

    own: _Buffers
    values: Ref
    vectors: Ref
    scores: Ref
    z: Ref

    def overlapped(self, state: Array) -> Array:
        # S₀·Cᵀ runs while x is loaded and the state decays.
        y = wgmma(None, [(state.astype(self.values.dtype), self.own.c)], transposed=True)
        x = mma.load(self.values, Place.transpose(), ROWS)
        state *= self.vectors[_DECAY, ROWS - 1]
        (y,) = wgmma_wait(0, y)

        x_f32 = x.astype(jnp.float32)
        y, weighted, state = optimization_barrier(self._skip(y, x_f32), self._weigh(x_f32), state)

        # The outputs are stored while the state's product is still running.
        y = wgmma(y, [(x, self.scores)], transposed=True)
        state = wgmma(state, [(weighted, self.own.b)])
        (y,) = wgmma_wait(1, y)
        self._store(y)
        (state,) = wgmma_wait(0, state)
        return state

    def in_slices(self, state: Array, width: int) -> Array:
        """Holds `width` columns of a left operand at a time, and finishes y before the update."""

        def add(total: Array | None, left: Array, right: Ref, first: int) -> Array:
            columns = Columns(_strip(right, first // STRIP), first % STRIP, width)
            return wgmma_wait(0, wgmma(total, [(left, columns)], transposed=True))[0]

        y: Any = None
        for first in range(0, state.shape[1], width):
            part = state[:, first : first + width].astype(self.values.dtype)
            y = add(y, part, self.own.c, first)
        x = mma.load(self.values, Place.transpose(), ROWS)
        (y,) = optimization_barrier(self._skip(y, widen(x)))
        for first in range(0, ROWS, width):
            y = add(y, mma.load(self.values, Place.transpose(first), width), self.scores, first)

        x = mma.load(self.values, Place.transpose(), ROWS)  # The outputs are about to replace it.
        self._store(y)
        state *= self.vectors[_DECAY, ROWS - 1]
        weighted, state = optimization_barrier(self._weigh(widen(x)), state)
        return wgmma_wait(0, wgmma(state, [(weighted, self.own.b)], most_width=_NARROW))[0]

    def _skip(self, read: Array, x: Array) -> Array:
        """Returns decay·S₀Cᵀ + D ⊙ x."""
        decayed = read * load_row(self.vectors.at[_DECAY])
        return decayed + broadcast_column(load_column(self.vectors.at[_SKIP]), ROWS) * x

    def _weigh(self, x: Array) -> Array:
        return (x * load_row(self.vectors.at[_WEIGHT])).astype(self.values.dtype)

    def _store(self, y: Array) -> None:
        if self.z is not None:
            y *= silu(widen(mma.load(self.z, Place.transpose(), ROWS)))
        mma.store(self.values, Place.transpose(), y)


def _strip(ref: Ref, number: Index) -> Ref:
    return ref.at[pl.ds(number, 1)]
