"""How the backward kernels cut up their work, and what they hand to one another."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device
from pallas_kernels.launch import Ref
from pallas_kernels.ssd.inputs import Inputs
from pallas_kernels.tiles import Axis, block, span, tile_size

_ROOMY_BYTES = 200 << 10
V: dict = {}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Chunks are numbered by `schedule.first_tile`, so a few of them hold no token."""

    chunk: int
    chunks: int
    height: int  # Rows of the state in one tile. A tile spans all its columns.
    dim: int
    state_size: int
    warps: int
    stages: int

    @classmethod
    def of(cls, inputs: Inputs, batch: Batch) -> "Layout":
        (tokens, _, dim), state_size = inputs.x.shape, inputs.B.shape[-1]
        width, roomy = tile_size(state_size, 128), current_device().shared_bytes > _ROOMY_BYTES
        if inputs.x.dtype == jnp.float32:  # No tensor cores: every product is unrolled.
            chunk, height, stages = 32 if width == 128 else 16, 16, 1
        elif roomy:
            chunk, height, stages = 64 if width <= 256 else 32, 8192 // width, 3 if width == 128 else 2
        else:
            chunk, height, stages = 8192 // width, max(16, 4096 // width), 2 if width < 512 else 1
        chunk, height, stages = V.get("chunk", chunk), V.get("height", height), V.get("stages", stages)
        chunks = tokens // chunk + batch.requests
        return cls(chunk, chunks, tile_size(dim, 16, height), dim, state_size, V.get("warps", 8), stages)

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

    def dims(self, part: Array) -> Axis:
        return block(part, self.height, self.dim)


class Steps(NamedTuple):
    """Each chunk's token rows, and its step sizes. Steps past its end have Δ = 0."""

    first: Ref  # [chunks], like `end`.
    end: Ref
    delta: Ref  # [chunks, heads, chunk], like `a`.
    a: Ref  # log₂ of the decay from the chunk's start.


class Boundaries(NamedTuple):
    """`[chunks, heads, dim, state]`, in the dtype of x."""

    entering: Ref  # S₀, the state that enters a chunk.
    d_leaving: Ref  # dS, the cotangent of the one that leaves it.


class Shares(NamedTuple):
    """A tile's shares of what `steps.pull` needs, as `[chunks, heads, blocks, chunk]`."""

    d_delta: Ref  # The cotangent of Δₛ, as the weight of xₛ.
    within: Ref  # dyₜ·(what the chunk's tokens add to yₜ)
    recalled: Ref  # dyₜ·(what S₀ adds to yₜ)
    carried: Ref  # ⟨dS, what S₀ adds to the leaving state⟩. It has no last axis.
