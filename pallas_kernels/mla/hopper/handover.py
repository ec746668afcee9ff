"""Passes a block's weights from the scorer to the accumulators, through smem."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mla.hopper.tiling import BLOCK_KEYS
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ptx import assemble, smem_address, thread, vector
from pallas_kernels.mosaic_lib.sync import proxy_fence
from pallas_kernels.mosaic_lib.wgmma import Columns


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Handover:
    """A buffer for each slot of the ring of keys. It is free whenever that slot has been refilled.

    Attributes:
        weights: Operands of one strip, which two slots share.
        shrinks: `[slots, 64]`: the factor on the output so far, before the weights are added.
        ready: Each slot's mbarrier.
    """

    weights: Ref
    shrinks: Ref
    ready: Ref

    @classmethod
    def of(cls, slots: int, dtype: DTypeLike) -> "Handover":
        """Describes the memory, for the launch to allocate."""
        return cls(
            weights=operand(pl.cdiv(slots, 2), (ROWS,), STRIP, dtype),
            shrinks=plgpu.SMEM((slots, ROWS), jnp.float32),
            ready=plgpu.Barrier(num_arrivals=1, num_barriers=slots),
        )

    def write(self, slot: Array, weights: Array, shrink: Array) -> None:
        write_column(self.shrinks.at[slot], shrink)
        column = (slot & 1) * BLOCK_KEYS
        mma.store(self.weights.at[slot >> 1, 0], mma.Place(column=column), weights)

    def publish(self, slot: Array) -> None:
        """Tells the accumulators that the scorer has finished with a slot."""
        plgpu.barrier_arrive(self.ready.at[slot])

    def wait(self, slot: Array) -> None:
        plgpu.barrier_wait(self.ready.at[slot])

    def read(self, slot: Array) -> tuple[Columns, Array]:
        """Returns what `write` was given, with the weights as an operand for wgmma."""
        proxy_fence()  # It is here since the scorer has no time to spare.
        weights = Columns(self.weights.at[slot >> 1], (slot & 1) * BLOCK_KEYS, BLOCK_KEYS)
        return weights, read_column(self.shrinks.at[slot])


def write_column(ref: Ref, column: Array) -> None:
    """Stores a float32 column to smem for `read_column`, with a thread's two rows side by side."""
    if not compiling_mosaic():
        ref[...] = column
        return
    assemble(lambda _, at, x: f"st.shared.v2.b32 [{at}], {vector(x)};", _address(ref), column)


def read_column(ref: Ref) -> Array:
    if not compiling_mosaic():
        return jnp.asarray(ref[...])

    def write(out: list[str], at: str) -> str:
        return f"ld.shared.v2.b32 {vector(out)}, [{at}];"

    like = jax.ShapeDtypeStruct((ROWS,), jnp.float32)
    return jnp.asarray(assemble(write, _address(ref), like=like))


def _address(ref: Ref) -> Array:
    return smem_address(ref) + 8 * (thread() >> 2)  # Four threads hold the same rows.
