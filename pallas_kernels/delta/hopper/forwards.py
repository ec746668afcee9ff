"""The consumer of the delta rule's forward scans (the chunked form of arXiv:2406.06484).

With S₀ the state that enters a chunk, Γ the chunk's running sum of g, and T = (I + M)⁻¹·diag(β):

    W = V − (k̂·exp Γ) S₀ᵀ
    U = T·W
    O = scale·((q̂·exp Γ) S₀ᵀ + (scores·T)·W)
    S = S₀·diag(exp Γ_last) + Uᵀ (k̂·exp(Γ_last − Γ))

Each consumer holds 64 rows of the state in registers, and takes them through those four lines,
transposed. So the state is a left operand, which wgmma reads from registers.

If a gate for each channel is bounded, exp(−Γ) is finite. One tile k·exp(−Γ) then serves both the
scores and the state, and S = (S₀ + Uᵀ (k̂·exp(−Γ)))·diag(exp Γ_last).
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.recurrence import DeltaRecurrence
from pallas_kernels.delta.hopper.smem import K_FACTOR, Q_FACTOR, DeltaStageSmem
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import optimization_barrier
from pallas_kernels.mosaic_lib.mma import BLOCK, Place
from pallas_kernels.mosaic_lib.smem import load_row
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait


class Prefill(DeltaRecurrence):
    """Writes O over V."""

    name = "hopper_delta"

    def advance(
        self, smem: DeltaStageSmem, values: Ref, half: Array, tokens: Array, state: Array
    ) -> Array:
        v_smem, dtype = values.at[half], values.dtype

        def step(chunk: Array, state: Array) -> Array:
            first = chunk * BLOCK
            v_place = Place.transpose(first)

            # One wgmma reads the state twice: [S₀kᵀ | S₀qᵀ].
            reads = wgmma(None, [(state.astype(dtype), smem.readers(chunk))], transposed=True)
            v = mma.load(v_smem, v_place, BLOCK).astype(jnp.float32)
            k_factor = load_row(smem.by_token.at[K_FACTOR], first, BLOCK)
            (reads,) = wgmma_wait(0, reads)

            # The next gives [Uᵀ | (scale·scores·T·W)ᵀ].
            w = v - reads[:, :BLOCK] * k_factor
            w, state = optimization_barrier(w.astype(dtype), state)
            solved = wgmma(None, [(w, Columns(smem.solves, first, BLOCK))], transposed=True)
            if self.has_queries:
                q_factor = load_row(smem.by_token.at[Q_FACTOR], first, BLOCK)
            if not self.is_bounded:  # Beside the first wgmma, ptxas would inject a wait for this.
                (state,) = optimization_barrier(self.decayed(smem, chunk, state))
            (solved,) = wgmma_wait(0, solved)

            # The third adds Uᵀ·keys to the state, while the output is stored.
            output = solved[:, BLOCK:]
            if self.has_queries:
                output += reads[:, BLOCK:] * q_factor
            state = wgmma(state, [(solved[:, :BLOCK].astype(dtype), smem.written_keys(chunk))])
            mma.store(v_smem, v_place, output)
            (state,) = wgmma_wait(0, state)
            return self.decayed(smem, chunk, state) if self.is_bounded else state

        return jnp.asarray(self.over_chunks(tokens, step, state))


class Replay(Prefill):
    """Writes the errors E = U / β over V, for the backward pass. It needs no queries."""

    name = "hopper_delta_replay"
    has_queries = False
