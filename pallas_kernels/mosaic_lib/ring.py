"""A ring of buffers in shared memory, which a producer fills and consumers read."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.indexing import Index
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.operands import STRIP

CONSUMERS = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """Slots that the producer fills and the consumers read. Item n takes slot n mod `size`."""

    buffers: Any
    full: Ref
    empty: Ref
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, buffers: Any, size: int, copies: int, readers: int = CONSUMERS) -> "Ring":
        """A slot is full after so many copies, and the producer's `publish`."""
        full = plgpu.Barrier(num_arrivals=copies + 1, num_barriers=size)
        return cls(buffers, full, plgpu.Barrier(num_arrivals=readers, num_barriers=size), size)

    def slot(self, n: Array) -> Array:
        return lax.rem(n, jnp.int32(self.size))

    def reserve(self, n: Array) -> Array:
        slot = self.slot(n)
        pl.when(n >= self.size)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        return slot

    def copy(self, slot: Index, source: Ref, target: Ref) -> None:
        """Elements outside the source's array arrive as zeros."""
        plgpu.copy_gmem_to_smem(source, target, self.full.at[slot])

    def copy_strips(
        self, slot: Index, array: Ref, rows: tuple[Any, ...], column: Index, target: Ref
    ) -> None:
        """Fills an operand from `array[*rows, column:]`, in a copy for each strip."""
        for strip in range(target.shape[0]):
            source = array.at[(*rows, pl.ds(column + strip * STRIP, STRIP))]
            self.copy(slot, source, target.at[strip])

    def publish(self, slot: Index) -> None:
        """Call it after storing anything else into the slot."""
        plgpu.barrier_arrive(self.full.at[slot])

    def drain(self, count: Array) -> None:
        """The producer's last call, after so many items."""
        for i in range(self.size):
            self.reserve(count + i)

    def wait(self, slot: Index) -> None:
        plgpu.barrier_wait(self.full.at[slot])

    def release(self, slot: Index) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])
