"""A ring of buffers in smem, which a producer fills while consumers read earlier ones.

Item n takes slot n mod `size`, and each slot has two mbarriers. For each item:

    producer                                  each consumer
    slot = ring.reserve(n)                    slot = ring.slot(n)
    ring.copy(slot, source, target)           ring.wait(slot)
    … any stores of its own …                 … reads the slot …
    ring.publish(slot)                        ring.release(slot)
"""

import dataclasses
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.indexing import Index, remainder
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib.operands import STRIP

CONSUMERS = 2  # The warpgroups that read a ring, unless a kernel says otherwise.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """A ring's declaration outside a kernel, and its refs inside one.

    Attributes:
        buffers: A pytree of smem buffers, whose first axis is the slot.
        full: Each slot's mbarrier that completes when its contents have arrived.
        empty: Each slot's mbarrier that completes when all its readers have released it.
        size: The number of slots.
    """

    buffers: Any
    full: Ref
    empty: Ref
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, buffers: Any, size: int, copies: int, readers: int = CONSUMERS) -> "Ring":
        """Declares a ring whose slots are full after `copies` TMA copies and one `publish`."""
        full = plgpu.Barrier(num_arrivals=copies + 1, num_barriers=size)
        return cls(buffers, full, plgpu.Barrier(num_arrivals=readers, num_barriers=size), size)

    def slot(self, n: Array) -> Array:
        return remainder(n, self.size)

    def reserve(self, n: Array) -> Array:
        """Returns the slot of item n, once its readers have released the previous item there."""
        slot = self.slot(n)
        pl.when(n >= self.size)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        return slot

    def copy(self, slot: Index, source: Ref, target: Ref) -> None:
        """Starts a TMA copy into a slot. Elements outside the source's array arrive as zeros."""
        plgpu.copy_gmem_to_smem(source, target, self.full.at[slot])

    def copy_strips(
        self, slot: Index, array: Ref, rows: tuple[Any, ...], column: Index, target: Ref
    ) -> None:
        """Fills an operand from `array[*rows, column:]`, with one TMA copy for each strip."""
        for strip in range(target.shape[0]):
            source = array.at[(*rows, pl.ds(column + strip * STRIP, STRIP))]
            self.copy(slot, source, target.at[strip])

    def publish(self, slot: Index) -> None:
        """Makes the producer's own arrival on `full`, which must follow its stores to the slot."""
        plgpu.barrier_arrive(self.full.at[slot])

    def drain(self, count: Array) -> None:
        """Waits until all `count` items have been released. It is the producer's last call."""
        for i in range(self.size):
            self.reserve(count + i)

    def wait(self, slot: Index) -> None:
        """Waits until a slot is full."""
        plgpu.barrier_wait(self.full.at[slot])

    def release(self, slot: Index) -> None:
        """Tells the producer that this reader has finished with a slot."""
        plgpu.barrier_arrive(self.empty.at[slot])


def prefetch_strips(array: Ref, rows: tuple[Any, ...], column: Index, width: int) -> None:
    """Has TMA bring the whole strips of `array[*rows, column:][:width]` into L2."""
    if compiling_mosaic():
        for strip in range(width // STRIP):
            plgpu.async_prefetch(array.at[(*rows, pl.ds(column + strip * STRIP, STRIP))])
