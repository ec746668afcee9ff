"""Sums a tile over the consumers of a program, or of a cluster of two, through smem."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.ptx import assemble, smem_address, thread, vector
from pallas_kernels.mosaic_lib.ring import CONSUMERS

_THREADS, _WARPS = 128, 4  # A warpgroup has so many.
_STORE_BYTES = 16 * _THREADS  # One store by each thread fills so much of a part.
_CLUSTER_BARRIER = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
# A named barrier that nothing else uses, for the consumers and the producer.
_PROGRAM_BARRIER = f"barrier.sync 10, {(CONSUMERS + 1) * _THREADS};"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    """An all-reduce, in which each consumer sends its part of a round and then receives the sum.

    Rounds take two sets of buffers in turn. A consumer that has all of a round's parts knows that
    the others are done with the round before, so nothing needs releasing. A warp trades only with
    the warps that hold the same rows, so each has an mbarrier of its own in each set.

    Attributes:
        parts: `[2, consumers of the cluster, 64, width]`, this program's consumers first. On a GPU,
            the threads order a part's elements as suits them.
        mbarriers: Plain memory for the GPU's mbarriers. The other program's stores must complete
            them, which Pallas's barriers do not allow.
        interpreter_barriers: These stand in for `mbarriers` in the interpreter.
    """

    parts: Ref
    mbarriers: Ref
    interpreter_barriers: Ref

    @classmethod
    def of(cls, programs: int, width: int) -> "Exchange":
        """Describes the memory for a cluster of so many programs, for the launch to allocate."""
        return cls(
            parts=plgpu.SMEM((2, programs * CONSUMERS, ROWS, width), jnp.float32),
            mbarriers=plgpu.SMEM((2 * _WARPS * 2,), jnp.int32),  # An mbarrier takes two words.
            interpreter_barriers=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=2),
        )

    @property
    def is_clustered(self) -> bool:
        return bool(self.parts.shape[1] > CONSUMERS)

    def initialise(self, *, is_leader: bool) -> None:
        """Sets up the mbarriers, and waits until the whole cluster has.

        Every thread of the cluster must call it, and one warpgroup of each program `is_leader`.
        """

        def write(_: list[str], at: str, number: str) -> str:
            return f"""
                .reg .pred live; .reg .b32 own;
                setp.lt.s32 live, {number}, {2 * _WARPS}; mad.lo.s32 own, {number}, 8, {at};
                @live mbarrier.init.shared.b64 [own], {CONSUMERS * 32};
                fence.mbarrier_init.release.cluster;
                {_CLUSTER_BARRIER if self.is_clustered else _PROGRAM_BARRIER}
            """

        if compiling_mosaic():
            mbarriers = smem_address(self.mbarriers)
            assemble(write, mbarriers, jnp.where(is_leader, thread(), _THREADS))

    def send(self, number: Array, consumer: Array, tile: Array) -> None:
        """Sends a consumer's part of round `number`. It must have received the round before."""
        if not compiling_mosaic():
            self.parts[number & 1, consumer] = tile
            plgpu.barrier_arrive(self.interpreter_barriers.at[number & 1])
            return
        part_bytes = 4 * tile.size

        def write(_: list[str], tile: list[str], base: str, barrier: str, consumer: str) -> str:
            quads = [
                (i // 4 * _STORE_BYTES, vector(tile[i : i + 4])) for i in range(0, len(tile), 4)
            ]
            code = f"""
                .reg .b32 at, peer, far, signal;
                mad.lo.s32 at, {consumer}, {part_bytes}, {base};
            """
            remote_bytes = 0  # What this thread's twin in the other program sends here.
            if self.is_clustered:
                remote_bytes = part_bytes // _THREADS
                code += f"""
                    mov.b32 peer, %cluster_ctarank; xor.b32 peer, peer, 1;
                    mapa.shared::cluster.u32 far, at, peer;
                    mapa.shared::cluster.u32 signal, {barrier}, peer;
                """
                for offset, quad in quads:
                    code += "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
                    code += f"[far + {CONSUMERS * part_bytes + offset}], {quad}, [signal];"
            for offset, quad in quads:
                code += f"st.shared.v4.b32 [at + {offset}], {quad};"
            return f"""{code}
                mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {remote_bytes};
            """

        assemble(write, tile, *self._addresses(number), consumer)

    def receive(self, number: Array, consumer: Array, tile: Array) -> Array:
        """Waits for round `number`, and returns its sum. `tile` is this consumer's own part."""
        if not compiling_mosaic():
            plgpu.barrier_wait(self.interpreter_barriers.at[number & 1])
            return tile + jnp.asarray(self.parts[number & 1, 1 - consumer])
        part_bytes = 4 * tile.size
        scope = "cluster" if self.is_clustered else "cta"  # It must include the senders.

        def write(out: list[str], tile: list[str], *scalars: str) -> str:
            base, barrier, consumer, phase = scalars
            code = f"""
                .reg .b32 at; .reg .f32 x<4>; .reg .pred done;
                WAIT:
                mbarrier.try_wait.parity.acquire.{scope}.shared.b64 done, [{barrier}], {phase};
                @!done bra WAIT;
                mad.lo.s32 at, {consumer}, {-part_bytes}, {base};
            """
            # The other local consumer's part is number 1 − consumer, which is part 1 from `at`.
            others = [("at", 1)]
            others += [(base, part) for part in range(CONSUMERS, self.parts.shape[1])]
            for first in range(0, len(tile), 4):
                for i, (origin, part) in enumerate(others):
                    code += "ld.shared.v4.f32 {x0, x1, x2, x3}, "
                    code += f"[{origin} + {part * part_bytes + first // 4 * _STORE_BYTES}];"
                    for j in range(first, first + 4):
                        code += f"add.f32 {out[j]}, {out[j] if i else tile[j]}, x{j - first};"
            return code

        base, barrier = self._addresses(number)
        phase = (number >> 1) & 1
        return jnp.asarray(assemble(write, tile, base, barrier, consumer, phase, like=tile))

    def _addresses(self, number: Array) -> tuple[Array, Array]:
        """Returns this thread's address in the round's first part, and its warp's mbarrier."""
        side = number & 1
        own = thread()
        barrier = smem_address(self.mbarriers) + 8 * (side * _WARPS + (own >> 5))
        return smem_address(self.parts.at[side]) + 16 * own, barrier
