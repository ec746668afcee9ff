"""How the backward kernels cut up their work, and what they hand to one another."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import Index, divide, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.ssd.inputs import SSDInputs
from pallas_kernels.triton_lib.tiles import Axis, block, load, span

_WIDEST = 128  # At 64 tokens, so many columns of dB and dC take half of a thread's registers.


@dataclasses.dataclass(frozen=True)
class ChunkTiling:
    """Chunks are numbered by `schedule.first_tile`, so a few of them hold no token."""

    chunk: int
    chunks: int
    heads: int
    groups: int
    dim: int
    state_size: int
    height: int  # Rows of the state in one tile.
    width: int  # Columns in one slice of a tile.
    stages: int

    @classmethod
    def of(cls, inputs: SSDInputs, batch: Batch) -> "ChunkTiling":
        (tokens, heads, dim), (_, groups, size) = inputs.x.shape, inputs.B.shape
        wide, widest = size > 256, _WIDEST
        if inputs.x.dtype == jnp.float32:  # The operands' three parts leave no room to prefetch.
            chunk, rows = (64, 64) if current_device().is_roomy else (32, 16)
            widest, stages = 64, 1
        elif current_device().is_roomy:
            chunk, rows, stages = 64, 32 if wide else 64, 3
        else:  # Before Hopper every operand passes through registers, and taller tiles spill.
            chunk, rows, stages = (32, 16, 2) if wide else (64, 32, 2)
        tile = tile_size(dim, 16, rows), tile_size(size, 16, widest)
        return cls(chunk, tokens // chunk + batch.requests, heads, groups, dim, size, *tile, stages)

    @property
    def blocks(self) -> int:
        """The tiles of one head's state."""
        return -(-self.dim // self.height)

    @property
    def steps(self) -> Axis:
        return span(0, self.chunk, self.chunk)

    @property
    def slices(self) -> int:
        return -(-self.state_size // self.width)

    def columns(self, number: Index) -> Axis:
        """Those of one slice."""
        return block(number, self.width, self.state_size)

    @property
    def tiles(self) -> int:
        """The tiles of all the heads of a group."""
        return self.heads // self.groups * self.blocks

    def tile(self, group: Index, number: Array) -> tuple[Array, Array, Axis]:
        """A tile's head, its number within the head, and its rows of the state."""
        head, part = divide(group * self.tiles + number, self.blocks)
        return head, part, block(part, self.height, self.dim)

    def share(self, size: int, slices: int = 1) -> jax.ShapeDtypeStruct:
        """Room for a vector from each tile of each chunk, or from each slice of those."""
        shape = self.chunks, self.heads, self.blocks * slices, size
        return jax.ShapeDtypeStruct(shape, jnp.float32)


class StepSizes(NamedTuple):
    """Each chunk's token rows, and its step sizes. Steps past its end have Δ = 0."""

    first: Ref  # [chunks], like `end`.
    end: Ref
    delta: Ref  # [chunks, heads, chunk], like the rest.
    a: Ref  # log₂ of the decay from the chunk's start.
    until: Ref  # The decay to the chunk's end.

    def of_head(self, chunk: Array, head: Array, steps: Axis) -> tuple[Array, Array, Array]:
        """`a`, `delta` and `until`, inside a kernel."""
        a, delta, until = (load(x, chunk, head, steps) for x in (self.a, self.delta, self.until))
        return a, delta, until


class Boundaries(NamedTuple):
    """`[chunks, heads, dim, state]`, in the dtype of x."""

    entering: Ref  # S₀, the state that enters a chunk.
    d_leaving: Ref  # dS, the cotangent of the one that leaves it.


class Within(NamedTuple):
    """Each tile's shares, `[chunks, heads, blocks, chunk]`, of what the cotangent of dt needs."""

    d_delta: Ref  # The cotangent of Δₛ, as the weight of xₛ.
    leaving: Ref  # The part of it that comes from dS.
    crossing: Ref  # For token r: Σ dyₜ·(what xₛ adds to yₜ), over s < r ≤ t.


class Across(NamedTuple):
    """More such shares, from each slice of each tile."""

    recalled: Ref  # dyₜ·(what S₀ adds to yₜ)
    carried: Ref  # ⟨dS, S₀⟩, for each row of the tile.
