"""Sums a tile over the consumers of a program, or of a cluster of two."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.ptx import assemble, shared_address, thread, vector
from pallas_kernels.mosaic_lib.ring import CONSUMERS

_THREADS, _WARPS = 128, 4
_ROUND = 16 * _THREADS  # Bytes of a part that one store of each thread fills.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    """Rounds take two sets of buffers in turn. Whoever has all of a round's parts knows that the
    others are done with the round before, so nothing needs releasing.

    A warp trades only with the warps that hold the same rows.
    """

    parts: Ref  # [2, every consumer, 64, width]. On a GPU, threads order a part as suits them.
    words: Ref  # Barriers that the other program's stores can complete, which Pallas's cannot.
    barriers: Ref  # Their twins.

    @classmethod
    def of(cls, programs: int, width: int) -> "Exchange":
        parts = plgpu.SMEM((2, programs * CONSUMERS, ROWS, width), jnp.float32)
        barriers = plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=2)
        return cls(parts, plgpu.SMEM((2 * _WARPS * 2,), jnp.int32), barriers)

    def open(self, is_first: Array | bool) -> None:
        """Every thread of the cluster calls it, and one warpgroup of each program `is_first`."""

        def write(_: list[str], at: str, number: str) -> str:
            return f"""
                .reg .pred live; .reg .b32 own;
                setp.lt.s32 live, {number}, {2 * _WARPS}; mad.lo.s32 own, {number}, 8, {at};
                @live mbarrier.init.shared.b64 [own], {CONSUMERS * 32};
                fence.mbarrier_init.release.cluster;
                barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;
            """

        if compiling_mosaic():
            assemble(write, shared_address(self.words), jnp.where(is_first, thread(), _THREADS))

    def send(self, number: Array, consumer: Array, tile: Array) -> None:
        """A consumer's part of round `number`, once it has received the round before."""
        if not compiling_mosaic():
            self.parts[number & 1, consumer] = tile
            plgpu.barrier_arrive(self.barriers.at[number & 1])
            return
        remote, part_bytes = self.parts.shape[1] > CONSUMERS, 4 * tile.size

        def write(_: list[str], tile: list[str], base: str, barrier: str, consumer: str) -> str:
            quads = [(i // 4 * _ROUND, vector(tile[i : i + 4])) for i in range(0, len(tile), 4)]
            code = f"""
                .reg .b32 at, peer, far, signal;
                mad.lo.s32 at, {consumer}, {part_bytes}, {base};
            """
            if remote:
                code += f"""
                    mov.b32 peer, %cluster_ctarank; xor.b32 peer, peer, 1;
                    mapa.shared::cluster.u32 far, at, peer;
                    mapa.shared::cluster.u32 signal, {barrier}, peer;
                """
            for offset, quad in quads * remote:
                code += "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
                code += f"[far + {CONSUMERS * part_bytes + offset}], {quad}, [signal];"
            for offset, quad in quads:
                code += f"st.shared.v4.b32 [at + {offset}], {quad};"
            expected = remote * part_bytes // _THREADS
            return f"""{code}
                mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {expected};
            """

        assemble(write, tile, *self._addresses(number), consumer)

    def receive(self, number: Array, consumer: Array, tile: Array) -> Array:
        """The round's sum, given the part that this consumer sent."""
        if not compiling_mosaic():
            plgpu.barrier_wait(self.barriers.at[number & 1])
            return tile + jnp.asarray(self.parts[number & 1, 1 - consumer])
        part_bytes = 4 * tile.size
        scope = "cluster" if self.parts.shape[1] > CONSUMERS else "cta"  # That of the senders.

        def write(out: list[str], tile: list[str], *scalars: str) -> str:
            base, barrier, consumer, phase = scalars
            code = f"""
                .reg .b32 at; .reg .f32 x<4>; .reg .pred done;
                WAIT:
                mbarrier.try_wait.parity.acquire.{scope}.shared.b64 done, [{barrier}], {phase};
                @!done bra WAIT;
                mad.lo.s32 at, {consumer}, {-part_bytes}, {base};
            """
            others = [("at", 1), *[(base, i) for i in range(CONSUMERS, self.parts.shape[1])]]
            for first in range(0, len(tile), 4):
                for i, (origin, part) in enumerate(others):
                    code += "ld.shared.v4.f32 {x0, x1, x2, x3}, "
                    code += f"[{origin} + {part * part_bytes + first // 4 * _ROUND}];"
                    for j in range(first, first + 4):
                        code += f"add.f32 {out[j]}, {out[j] if i else tile[j]}, x{j - first};"
            return code

        scalars = *self._addresses(number), consumer, (number >> 1) & 1
        return jnp.asarray(assemble(write, tile, *scalars, like=tile))

    def _addresses(self, number: Array) -> tuple[Array, Array]:
        """This thread's place in the round's first part, and its warp's barrier."""
        side, own = number & 1, thread()
        barrier = shared_address(self.words) + 8 * (side * _WARPS + (own >> 5))
        return shared_address(self.parts.at[side]) + 16 * own, barrier
