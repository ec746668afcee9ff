"""How the backward kernels cut up their work, and what they hand to one another."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device
from pallas_kernels.launch import Ref
from pallas_kernels.ssd.inputs import Inputs
from pallas_kernels.tiles import Axis, Index, block, divide, load, span, tile_size

_ROOMY_BYTES = 160 << 10
_ELEMENTS = 8192  # Of a float32 tile that takes 64 registers in each thread.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Chunks are numbered by `schedule.first_tile`, so a few of them hold no token."""

    chunk: int
    chunks: int
    heads: int
    groups: int
    height: int  # Rows of the state in one tile. A tile spans all its columns.
    dim: int
    state_size: int
    stages: int

    @classmethod
    def of(cls, inputs: Inputs, batch: Batch) -> "Layout":
        (tokens, heads, dim), (_, groups, state_size) = inputs.x.shape, inputs.B.shape
        chunk, rows, stages = _tiles(inputs.x.dtype.itemsize, tile_size(state_size, 128))
        chunks, height = tokens // chunk + batch.requests, tile_size(dim, 16, rows)
        return cls(chunk, chunks, heads, groups, height, dim, state_size, stages)

    @property
    def blocks(self) -> int:
        """The tiles of one head's state."""
        return -(-self.dim // self.height)

    @property
    def steps(self) -> Axis:
        return span(0, self.chunk, self.chunk)

    @property
    def columns(self) -> Axis:
        return block(0, tile_size(self.state_size, 16), self.state_size)

    @property
    def tiles(self) -> int:
        """The tiles of all the heads of a group."""
        return self.heads // self.groups * self.blocks

    def tile(self, group: Index, number: Array) -> tuple[Array, Array, Axis]:
        """A tile's head, its number within the head, and its rows of the state."""
        head, part = divide(group * self.tiles + number, self.blocks)
        return head, part, block(part, self.height, self.dim)

    def share(self, size: int) -> jax.ShapeDtypeStruct:
        """Room for a vector from each tile of each chunk."""
        return jax.ShapeDtypeStruct((self.chunks, self.heads, self.blocks, size), jnp.float32)


def _tiles(itemsize: int, width: int) -> tuple[int, int, int]:
    """A chunk's tokens, a tile's rows, and the stages. dB and dC take 2·chunk·width registers."""
    if itemsize == 4:  # No tensor cores: every product is unrolled.
        return 32 if width == 128 else 16, 16, 1
    if current_device().shared_bytes > _ROOMY_BYTES:
        return _ELEMENTS // width, _ELEMENTS // width, 3 if width == 128 else 2
    return _ELEMENTS // width, max(16, _ELEMENTS // 2 // width), 2 if width < 512 else 1


class Steps(NamedTuple):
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
    """More such shares."""

    recalled: Ref  # dyₜ·(what S₀ adds to yₜ)
    carried: Ref  # ⟨dS, S₀⟩, for each row of the tile.
