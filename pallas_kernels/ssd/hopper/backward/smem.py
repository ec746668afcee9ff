"""The backward kernel's memory, and the order in which its roles go through the work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import ROWS, row_numbers
from pallas_kernels.mosaic_lib.gmem import store_gmem_column
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ring import Ring
from pallas_kernels.mosaic_lib.smem import zero_outside
from pallas_kernels.ssd.backward.tiling import Across, Boundaries, ChunkTiling, StepSizes, Within

# The rows of `GradientStage.vectors`. The first three are those of `StepSizes`, and D goes by dim.
_VECTORS = 4
DELTA, SUMS, UNTIL, SKIP = range(_VECTORS)
_UNIT_SLOTS, _STAGE_SLOTS = 2, 3


class Keys(NamedTuple):
    """A unit's operands."""

    b: Ref
    c: Ref


class GradientStage(NamedTuple):
    """A stage's operands."""

    x: Ref
    dy: Ref
    state: Ref
    d_state: Ref
    vectors: Ref


class GradientGmem(NamedTuple):
    """The kernel's refs in gmem. Heads and groups are merged with their columns."""

    x: Ref
    dy: Ref
    keys: Keys
    skip: Ref  # D for each dim, in float32.
    steps: StepSizes  # Its vectors are flat.
    edges: Boundaries  # [chunks · heads · dim, state]
    batch: Batch
    d_x: Ref
    d_keys: Keys
    d_skip: Ref  # Each chunk's share, or None. It is flat, as are the other shares.
    within: Within
    across: Across


class GradientSmem(NamedTuple):
    units: Ring
    stages: Ring
    # One strip, in which `within` leaves a unit's d(B·Cᵀ) for `across`. Until then it is scratch.
    d_scores: Ring

    @classmethod
    def of(cls, state_size: int) -> "GradientSmem":
        """Describes the memory, for the launch to allocate."""

        def tile(slots: int, width: int) -> Any:
            return operand(slots, (ROWS,), width, jnp.bfloat16)

        vectors = plgpu.SMEM((_STAGE_SLOTS, _VECTORS, ROWS), jnp.float32)
        widths = STRIP, STRIP, state_size, state_size
        stage = GradientStage._make([*(tile(_STAGE_SLOTS, width) for width in widths), vectors])
        keys = Keys(*[tile(_UNIT_SLOTS, state_size)] * 2)
        return cls(
            units=Ring.of(keys, _UNIT_SLOTS, copies=2 * state_size // STRIP),
            stages=Ring.of(stage, _STAGE_SLOTS, copies=sum(widths) // STRIP + _VECTORS),
            d_scores=Ring.of(tile(1, STRIP), 1, copies=0, readers=1),
        )


class GroupChunk(NamedTuple):
    number: Array  # Among its program's.
    chunk: Array
    group: Array
    row: Array  # That of its first token.
    tokens: Array

    def rows(self) -> Array:
        """Returns the column of its tokens' packed rows, with −1 for those that do not exist."""
        return jnp.where(row_numbers() < self.tokens, self.row + row_numbers(), -1)


class Work(NamedTuple):
    """What every role of a program knows. Programs take the units in turn."""

    tiling: ChunkTiling
    smem: GradientSmem
    gmem: GradientGmem
    program: Array
    programs: int

    def each_unit(self, body: Callable[[GroupChunk], None]) -> Array:
        """Calls `body` on the program's units that have tokens, and returns their count."""
        tiling, steps = self.tiling, self.gmem.steps

        def run(i: Array, done: Array) -> Array:
            chunk, group = divide(self.program + i * self.programs, tiling.groups)
            row = steps.first[chunk]
            tokens = jnp.minimum(steps.end[chunk] - row, ROWS)
            lax.cond(
                tokens > 0, lambda: body(GroupChunk(done, chunk, group, row, tokens)), lambda: None
            )
            return done + jnp.where(tokens > 0, jnp.int32(1), 0)

        count = cdiv(jnp.maximum(tiling.chunks * tiling.groups - self.program, 0), self.programs)
        return jnp.asarray(lax.fori_loop(jnp.int32(0), count, run, jnp.int32(0)))

    def await_keys(self, unit: GroupChunk) -> tuple[Array, Keys]:
        """Waits in a consumer for a unit's operands. Returns their slot too."""
        slot, keys = _await(self.smem.units, unit.number)
        _zero_absent_rows(unit, *keys)
        return slot, keys

    def await_stage(self, unit: GroupChunk, i: Array) -> tuple[Array, GradientStage]:
        """Waits in a consumer for a unit's stage of this number. Returns its slot too."""
        slot, stage = _await(self.smem.stages, unit.number * self.tiling.tiles + i)
        _zero_absent_rows(unit, stage.x, stage.dy)
        return slot, stage

    def strip(self, unit: GroupChunk, i: Array) -> Array:
        """Returns which 64 of the columns of x a stage has."""
        return unit.group * self.tiling.tiles + i

    def place(self, unit: GroupChunk, i: Array) -> Array:
        """Returns a stage's first row in `GradientGmem.edges`, and its first entry in a share."""
        return (unit.chunk * self.tiling.groups * self.tiling.tiles + self.strip(unit, i)) * ROWS

    def store_share(self, ref: Ref, unit: GroupChunk, i: Array, column: Array) -> None:
        store_gmem_column(ref, self.place(unit, i) + row_numbers(), column)


def in_slot(ring: Ring, slot: Array) -> Any:
    return ring.buffers._make(x.at[slot] for x in ring.buffers)


def _await(ring: Ring, number: Array) -> tuple[Array, Any]:
    slot = ring.slot(number)
    ring.wait(slot)
    return slot, in_slot(ring, slot)


def _zero_absent_rows(unit: GroupChunk, *tiles: Ref) -> None:
    """Clears what TMA fetched past a short chunk's end, which may be NaN."""
    pl.when(unit.tokens < ROWS)(lambda: zero_outside(*((x, 0, unit.tokens) for x in tiles)))
