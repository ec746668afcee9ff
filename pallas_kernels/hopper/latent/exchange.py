"""Sums a tile over the consumers of a program, or of a cluster of two."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.instructions import ROWS
from pallas_kernels.hopper.launch import CONSUMERS
from pallas_kernels.hopper.ptx import assemble, shared_address, thread, vector
from pallas_kernels.launch import Ref, compiling_kernel

_THREADS = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    """Rounds take two sets of buffers in turn. Whoever has all of a round's parts knows that the
    others are done with the round before, so nothing needs releasing."""

    parts: Ref  # [2, every consumer, 64, width]. On a GPU, threads order a part as suits them.
    words: Ref  # Two barriers that the other program's stores can complete, which Pallas's cannot.
    barriers: Ref  # Their twins.

    @classmethod
    def of(cls, programs: int, width: int) -> "Exchange":
        parts = plgpu.SMEM((2, programs * CONSUMERS, ROWS, width), jnp.float32)
        barriers = plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=2)
        return cls(parts, plgpu.SMEM((4,), jnp.int32), barriers)

    def open(self, is_first: Array | bool) -> None:
        """Every thread of the cluster calls it, and one warpgroup of each program `is_first`."""

        def write(_: list[str], at: str, number: str) -> str:
            return f"""
                .reg .pred first; setp.eq.s32 first, {number}, 0;
                @first mbarrier.init.shared.b64 [{at}], {CONSUMERS * _THREADS};
                @first mbarrier.init.shared.b64 [{at} + 8], {CONSUMERS * _THREADS};
                fence.mbarrier_init.release.cluster;
                barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;
            """

        if compiling_kernel():
            assemble(write, shared_address(self.words), jnp.where(is_first, thread(), 1))

    def total(self, number: Array, consumer: Array, tile: Array) -> Array:
        """Round `number`'s sum."""
        side = number & 1
        if not compiling_kernel():
            self.parts[side, consumer] = tile
            plgpu.barrier_arrive(self.barriers.at[side])
            plgpu.barrier_wait(self.barriers.at[side])
            return tile + jnp.asarray(self.parts[side, 1 - consumer])
        remote, part_bytes = self.parts.shape[1] > CONSUMERS, 4 * tile.size

        def write(out: list[str], tile: list[str], *scalars: str) -> str:
            base, consumer, barrier, phase = scalars
            quads: Any = [(4 * _THREADS * i, slice(i, i + 4)) for i in range(0, len(tile), 4)]
            code = f"""
                .reg .b32 at, peer, far, signal; .reg .f32 x<4>; .reg .pred done;
                mad.lo.s32 at, {consumer}, {part_bytes}, {base};
            """
            if remote:
                code += f"""
                    mov.b32 peer, %cluster_ctarank; xor.b32 peer, peer, 1;
                    mapa.shared::cluster.u32 far, at, peer;
                    mapa.shared::cluster.u32 signal, {barrier}, peer;
                """
            for offset, own in quads * remote:
                code += "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
                code += f"[far + {CONSUMERS * part_bytes + offset}], {vector(tile[own])}, [signal];"
            for offset, own in quads:
                code += f"st.shared.v4.b32 [at + {offset}], {vector(tile[own])};"
            code += f"""
                mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {4 * len(tile) * remote};
                WAIT: mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {phase};
                @!done bra WAIT;
                mad.lo.s32 at, {consumer}, {-part_bytes}, {base};
            """
            others = [("at", 1), *[(base, CONSUMERS + i) for i in range(CONSUMERS * remote)]]
            for offset, own in quads:
                for i, (origin, part) in enumerate(others):
                    code += "ld.shared.v4.f32 {x0, x1, x2, x3}, "
                    code += f"[{origin} + {part * part_bytes + offset}];"
                    for j, (y, x) in enumerate(zip(out[own], tile[own], strict=True)):
                        code += f"add.f32 {y}, {y if i else x}, x{j};"
            return code

        base = shared_address(self.parts.at[side]) + 16 * thread()
        barrier = shared_address(self.words) + 8 * side
        scalars = base, consumer, barrier, (number >> 1) & 1
        return jnp.asarray(assemble(write, tile, *scalars, like=tile))
