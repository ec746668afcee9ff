"""Sums a tile over the scorers of a cluster of two programs, through each other's smem."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.ptx import assemble, smem_address, thread, vector
from pallas_kernels.mosaic_lib.warp import LANES

_THREADS, _WARPS = 128, 4  # A warpgroup has so many.
_STORE_BYTES = 16 * _THREADS  # One store by each thread fills so much of a part.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    """An all-reduce between two warpgroups. The interpreter has no clusters, and never needs it.

    Rounds take two buffers in turn. A scorer that has the other's part of a round knows that the
    other is done with the round before, so nothing needs releasing. A warp trades only with the
    warp that holds the same rows, so each has an mbarrier of its own for each buffer.

    Attributes:
        parts: `[2, 64, width]`: what the other program has sent, in the order of the fragments.
        mbarriers: Plain memory for the mbarriers. The other program's stores must complete them,
            which Pallas's barriers do not allow.
    """

    parts: Ref
    mbarriers: Ref

    @classmethod
    def of(cls, width: int) -> "Exchange":
        """Describes the memory, for the launch to allocate."""
        return cls(
            parts=plgpu.SMEM((2, ROWS, width), jnp.float32),
            mbarriers=plgpu.SMEM((2 * _WARPS * 2,), jnp.int32),  # An mbarrier takes two words.
        )

    def initialise(self, *, is_leader: bool) -> None:
        """Sets up the mbarriers, and waits until the whole cluster has.

        Every thread of the cluster must call it, and one warpgroup of each program `is_leader`.
        """

        def write(_: list[str], at: str, number: str) -> str:
            return f"""
                .reg .pred live; .reg .b32 own;
                setp.lt.s32 live, {number}, {2 * _WARPS}; mad.lo.s32 own, {number}, 8, {at};
                @live mbarrier.init.shared.b64 [own], {LANES};
                fence.mbarrier_init.release.cluster;
                barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;
            """

        assemble(write, smem_address(self.mbarriers), jnp.where(is_leader, thread(), _THREADS))

    def total(self, number: Array, tile: Array) -> Array:
        """Returns the sum of this scorer's tile and the other's, in round `number`."""

        def write(out: list[str], tile: list[str], at: str, barrier: str, phase: str) -> str:
            code = f"""
                .reg .b32 peer, far, signal; .reg .f32 x<4>; .reg .pred done;
                mov.b32 peer, %cluster_ctarank; xor.b32 peer, peer, 1;
                mapa.shared::cluster.u32 far, {at}, peer;
                mapa.shared::cluster.u32 signal, {barrier}, peer;
            """
            for i in range(0, len(tile), 4):
                code += "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
                code += f"[far + {i // 4 * _STORE_BYTES}], {vector(tile[i : i + 4])}, [signal];"
            code += f"""
                mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {4 * len(tile)};
                WAIT:
                mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [{barrier}], {phase};
                @!done bra WAIT;
            """
            for i in range(0, len(tile), 4):
                code += f"ld.shared.v4.f32 {{x0, x1, x2, x3}}, [{at} + {i // 4 * _STORE_BYTES}];"
                code += "".join(f"add.f32 {out[i + j]}, {tile[i + j]}, x{j};" for j in range(4))
            return code

        side, phase = number & 1, (number >> 1) & 1
        at = smem_address(self.parts.at[side]) + 16 * thread()
        barrier = smem_address(self.mbarriers) + 8 * (side * _WARPS + (thread() >> 5))
        return jnp.asarray(assemble(write, tile, at, barrier, phase, like=tile))
