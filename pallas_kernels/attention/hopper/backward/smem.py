"""The rings through which the backward kernel's producer feeds its consumers, and its refs."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.backward.normalisers import Normalisers
from pallas_kernels.attention.backward.weights import QueryTerms
from pallas_kernels.attention.hopper.backward.tiling import Pass, strips
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import remainder
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring

LOG2_SUM, MEAN = range(2)  # The vectors of `PassSmem.statistics`.
STOP = -1  # As `Notes.blocks`: there are no more tiles.


class Notes(NamedTuple):
    """Describes a consumer's rows of a tile. Positions count the request's streamed rows."""

    blocks: Array  # The tile's, or `STOP`. They come from the last to the first.
    row: Array  # The consumer's packed rows are [row, end), which may be none.
    end: Array
    head: Array  # One of `Pass.heads`.
    position: Array  # That of its first row.
    low: Array  # The tile meets the streamed positions [low, high).
    high: Array
    origin: Array  # The packed row of streamed position 0.


class PassGmem(NamedTuple):
    """The kernel's refs in gmem."""

    held: tuple[Ref, Ref]  # [rows, heads, columns], like `streamed`.
    streamed: tuple[Ref, Ref]
    gain: Ref  # See `BackwardInputs`.
    normalisers: Normalisers
    batch: Batch
    by_tiles: Batch  # The batch whose rows are the held ones.
    terms: QueryTerms | None  # Only in the pass over queries, where its `out` is shaped as dO.
    mean: Ref  # [heads · tokens]. That pass writes it.
    gradients: dict[str, Ref]  # [rows, `Pass.heads` · columns]
    counter: Ref  # Its first element counts the tiles that have been claimed.


class PassSmem(NamedTuple):
    """A program's shared memory.

    Attributes:
        held: A slot has one consumer's pair of operands, and guards its `notes`.
        streamed: A slot has one operand of a block. Of a pair, the second comes first, since it is
            free sooner. In the pass over queries, a tile begins with each consumer's rows of O.
        statistics: Each query's `LOG2_SUM` and `MEAN`. Held queries have a row for each slot, and
            only the first. Streamed ones have a row for each pair, which its later slot guards.
    """

    held: Ring
    streamed: Ring
    statistics: Ref
    notes: Ref

    @classmethod
    def of(cls, tiling: Pass) -> "PassSmem":
        """Describes the memory, for the launch to allocate."""
        slots, dtype = CONSUMERS * tiling.held_depth, tiling.call.dtype
        held = [operand(slots, (ROWS,), strips(dim) * STRIP, dtype) for dim in tiling.held_dims]
        streamed = operand(tiling.slots, (tiling.block,), tiling.slot_strips * STRIP, dtype)
        rows = (
            (slots, 1, ROWS) if tiling.holds_queries else (-(-tiling.slots // 2), 2, tiling.block)
        )
        return cls(
            held=Ring.of(held, slots, copies=sum(map(strips, tiling.held_dims)), readers=1),
            streamed=Ring.of(streamed, tiling.slots, copies=tiling.slot_strips),
            statistics=plgpu.SMEM(rows, jnp.float32),
            notes=plgpu.SMEM((slots, len(Notes._fields)), jnp.int32),
        )

    def read_notes(self, slot: Array) -> Notes:
        return Notes._make(self.notes[slot, i] for i in range(len(Notes._fields)))

    def statistics_of(self, pair: Array) -> Ref:
        """Returns the statistics of the program's streamed pair of this number."""
        return self.statistics.at[remainder(pair, len(self.statistics))]
