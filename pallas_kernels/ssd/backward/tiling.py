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

# At 64 tokens, so many columns of dB and dC take half of a thread's registers.
_MOST_COLUMNS = 128


class _Limits(NamedTuple):
    """The tuned bounds on a `ChunkTiling`."""

    chunk: int
    rows: int
    stages: int
    columns: int = _MOST_COLUMNS


def _choose_limits(inputs: SSDInputs) -> _Limits:
    is_roomy = current_device().is_roomy
    is_wide = inputs.B.shape[-1] > 256
    if inputs.x.dtype == jnp.float32:  # Split in three, the operands leave no room to prefetch.
        if is_roomy:
            return _Limits(chunk=64, rows=64, stages=1, columns=64)
        return _Limits(chunk=32, rows=16, stages=1, columns=64)
    if is_roomy:
        return _Limits(chunk=64, rows=32 if is_wide else 64, stages=3)
    # Before Hopper every operand passes through registers, and taller tiles spill.
    if is_wide:
        return _Limits(chunk=32, rows=16, stages=2)
    return _Limits(chunk=64, rows=32, stages=2)


@dataclasses.dataclass(frozen=True)
class ChunkTiling:
    """How tokens are cut into chunks, a state's rows into tiles, and its columns into slices.

    Chunks are numbered by `schedule.first_tile`, so a few of them hold no token.
    """

    chunk: int  # The tokens in one chunk.
    chunks: int  # The most chunks that the batch can have.
    heads: int
    groups: int
    dim: int
    state_size: int
    height: int  # The rows of the state in one tile.
    width: int  # The columns in one slice of a tile.
    stages: int  # The depth of Triton's pipeline of loads.

    @classmethod
    def of(cls, inputs: SSDInputs, batch: Batch) -> "ChunkTiling":
        tokens, heads, dim = inputs.x.shape
        _, groups, state_size = inputs.B.shape
        limits = _choose_limits(inputs)
        return cls(
            chunk=limits.chunk,
            chunks=tokens // limits.chunk + batch.requests,
            heads=heads,
            groups=groups,
            dim=dim,
            state_size=state_size,
            height=tile_size(dim, least=16, most=limits.rows),
            width=tile_size(state_size, least=16, most=limits.columns),
            stages=limits.stages,
        )

    @property
    def blocks(self) -> int:
        """The number of tiles in one head's state."""
        return -(-self.dim // self.height)

    @property
    def steps(self) -> Axis:
        """The axis of a chunk's tokens, in an array that has whole chunks."""
        return span(0, self.chunk, self.chunk)

    @property
    def slices(self) -> int:
        return -(-self.state_size // self.width)

    def columns(self, number: Index) -> Axis:
        """Returns the state's columns in one slice."""
        return block(number, self.width, self.state_size)

    @property
    def tiles(self) -> int:
        """The number of tiles in all the heads of a group."""
        return self.heads // self.groups * self.blocks

    def tile(self, group: Index, number: Array) -> tuple[Array, Array, Axis]:
        """Returns the head of a group's tile, its number within the head, and its rows."""
        head, part = divide(group * self.tiles + number, self.blocks)
        return head, part, block(part, self.height, self.dim)

    def share(self, size: int, slices: int = 1) -> jax.ShapeDtypeStruct:
        """Declares an array with a vector from each tile of each chunk, or from each slice."""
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
        """Loads `a`, `delta` and `until` for one chunk and head, inside a kernel."""
        a, delta, until = (load(x, chunk, head, steps) for x in (self.a, self.delta, self.until))
        return a, delta, until


class Boundaries(NamedTuple):
    """The states at each chunk's edges, `[chunks, heads, dim, state]`, in the dtype of x."""

    entering: Ref  # S₀, the state that enters a chunk.
    d_leaving: Ref  # dS, the cotangent of the one that leaves it.


class Within(NamedTuple):
    """What the cotangent of dt needs from `within`, as `[chunks, heads, blocks, chunk]`.

    Each tile of a head gives its share of a sum over the head's dims.
    """

    d_delta: Ref  # The cotangent of Δₛ, as the weight of xₛ.
    leaving: Ref  # The part of it that comes from dS.
    crossing: Ref  # For token r: Σ dyₜ·(what xₛ adds to yₜ), over s < r ≤ t.


class Across(NamedTuple):
    """What the cotangent of dt needs from `across`. Each slice of each tile gives a share."""

    recalled: Ref  # dyₜ·(what S₀ adds to yₜ)
    carried: Ref  # ⟨dS, S₀⟩, for each row of the tile.


class ByChunks(NamedTuple):
    """What the kernels that take the chunks side by side find."""

    d_x: Array
    d_B: Array
    d_C: Array
    d_D: Array | None  # Each chunk's shares, with the heads and any dims on the next axes.
    within: Within
    across: Across
