"""The consumers of the delta rule's scans that go backwards, in the terms of `forwards`.

A chunk takes the cotangent D of the state that leaves it to that of the one that enters:

    dV = Tᵀ (k̂·exp(Γ_last − Γ)) Dᵀ + scale·(scores·T)ᵀ dO
    D ← D·diag(exp Γ_last) − dVᵀ (k̂·exp Γ) + scale·dOᵀ (q̂·exp Γ)

With no dO, this multiplies D by the transpose of the chunk's transition. So from D = I, a run of
chunks leaves Φᵀ, and each dV on the way is what its tokens' values add to the run's last state:
Zᵀ = Σ dVᵀ·V. Unlike a state that goes forwards, Z is then never read or decayed.
"""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.recurrence import DeltaRecurrence
from pallas_kernels.delta.hopper.smem import K_FACTOR, Q_FACTOR, DeltaStageSmem
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    broadcast_column,
    column_numbers,
    filled,
    optimization_barrier,
    row_numbers,
    widen,
)
from pallas_kernels.mosaic_lib.gmem import store_gmem_float_rows, store_gmem_transposed
from pallas_kernels.mosaic_lib.mma import BLOCK, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_row
from pallas_kernels.mosaic_lib.wgmma import wgmma, wgmma_wait
from pallas_kernels.recurrence.hopper.stages import Stage
from pallas_kernels.recurrence.split.join import Effects


class _Backwards(DeltaRecurrence):
    backwards = True

    def read(self, d_state: Array, keys: Ref) -> Array:
        """Returns D·keysᵀ."""
        return wgmma_wait(0, wgmma(None, [(d_state.astype(keys.dtype), keys)], transposed=True))[0]

    def retreat(
        self, smem: DeltaStageSmem, chunk: Array, d_state: Array, d_output: Array | None
    ) -> tuple[Array, Array]:
        """Returns a chunk's dVᵀ, and D, whose last wgmma is still in flight. `d_output` is dOᵀ."""
        first, dtype = chunk * BLOCK, smem.solves.dtype
        if self.is_bounded:
            d_state = self.decayed(smem, chunk, d_state)
        read = self.read(d_state, smem.written_keys(chunk))

        read, d_state = optimization_barrier(read.astype(dtype), d_state)
        cotangents = [read] if d_output is None else [read, d_output]
        d_v = wgmma(
            None, list(zip(cotangents, smem.solves_of(chunk), strict=False)), transposed=True
        )
        k_factor = load_row(smem.by_token.at[K_FACTOR], first, BLOCK)
        terms = []
        if d_output is not None:
            d_read = widen(d_output) * load_row(smem.by_token.at[Q_FACTOR], first, BLOCK)
            terms.append((d_read.astype(dtype), smem.queries(chunk)))
        if not self.is_bounded:
            (d_state,) = optimization_barrier(self.decayed(smem, chunk, d_state))
        (d_v,) = wgmma_wait(0, d_v)

        terms.append(((-d_v * k_factor).astype(dtype), smem.keys(chunk)))
        (d_v,) = optimization_barrier(d_v.astype(dtype))
        return d_v, wgmma(d_state, terms)


class Reverse(_Backwards):
    """Takes dO as its values, and writes dV over them."""

    name = "hopper_delta_reverse"

    def advance(
        self, smem: DeltaStageSmem, values: Ref, half: Array, tokens: Array, state: Array
    ) -> Array:
        def step(chunk: Array, d_state: Array) -> Array:
            place = Place.transpose(chunk * BLOCK)
            d_output = mma.load(values.at[half], place, BLOCK)
            d_v, d_state = self.retreat(smem, chunk, d_state, d_output)
            mma.store(values.at[half], place, d_v)
            return wgmma_wait(0, d_state)[0]

        return jnp.asarray(self.over_chunks(tokens, step, state))


class ReverseSummary(Reverse):
    """Finds each piece's Z for `Reverse`. Its results are `[pieces · heads · rows, columns]`."""

    name = "hopper_delta_reverse_summary"

    def start(self, half: Array) -> Array:
        return filled(0, self.key_dim)

    def finish(self, results: Ref, stage: Stage, half: Array, state: Array) -> None:
        rows = (stage.unit * self.consumers + half) * ROWS + row_numbers()
        store_gmem_float_rows(results.at[stage.target], rows, state * (1 / self.gain))


class ForwardSummary(_Backwards):
    """Finds each piece's Φ and Z. A consumer holds 64 rows of Φᵀ, and the same rows of Zᵀ.

    A unit has one or two strips of a head's values. Each unit of a head finds the same Φ.
    """

    name = "hopper_delta_summary"
    has_queries = False

    @classmethod
    def of(cls, inputs: DeltaInputs, batch: Batch, rule: Rule) -> Self:
        usual = super().of(inputs, batch, rule)
        return dataclasses.replace(usual, consumers=usual.key_dim // ROWS)

    @property
    def strips(self) -> int:
        return 1 if self.value_dim % (2 * STRIP) else 2

    @property
    def registers(self) -> tuple[int, int]:
        if self.consumers == 1:
            return 152, 168
        return (112, 184) if self.per_channel else (80, 200)

    def read(self, d_state: Array, keys: Ref) -> Array:
        """A gate for each channel leaves it registers to round only a strip of D at a time."""
        if not self.per_channel:
            return super().read(d_state, keys)
        total: Any = None
        for i in range(keys.shape[0]):
            strip = d_state[:, i * STRIP : (i + 1) * STRIP].astype(keys.dtype)
            (total,) = wgmma_wait(0, wgmma(total, [(strip, keys.at[pl.ds(i, 1)])], transposed=True))
        return jnp.asarray(total)

    def start(self, half: Array) -> tuple[Array, Array]:
        column, offset = column_numbers(self.key_dim)
        row = broadcast_column(half * ROWS + row_numbers() - offset, self.key_dim)
        identity = jnp.where(column == row, jnp.float32(self.gain), 0)
        return identity, filled(0, self.strips * STRIP)

    def advance(
        self,
        smem: DeltaStageSmem,
        values: Ref,
        half: Array,
        tokens: Array,
        state: tuple[Array, ...],
    ) -> tuple[Array, ...]:
        def step(chunk: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            transition, total = state
            d_v, transition = self.retreat(smem, chunk, transition, None)
            total = wgmma(total, [(d_v, values.at[:, pl.ds(chunk * BLOCK, BLOCK)])])
            return wgmma_wait(0, transition, total)

        return tuple(self.over_chunks(tokens, step, state))

    def finish(self, results: Effects, stage: Stage, half: Array, state: tuple[Array, ...]) -> None:
        """The results have their heads merged with their rows."""
        transition, total = state
        states, transitions = (x.at[stage.target] for x in results)
        row = self.head(stage.unit) * self.key_dim
        store_gmem_transposed(transitions, row, half * ROWS, transition * (1 / self.gain))
        store_gmem_transposed(states, stage.unit * total.shape[1], half * ROWS, total)
