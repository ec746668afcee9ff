"""The shared memory that joins the latent kernel's roles, and the notes that the producer sends.

Each item takes one slot of `item_ring`. In `ring` it takes two slots for its queries, and then one
for each block of keys. A slot of `ring` goes round the roles:

    producer ── full ──▶ scorer ── handover ──▶ accumulators ── empty ──▶ producer

A block of fp8 keys makes one more stop: the scorer waits until the accumulators have widened it.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import fp8
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.hopper.exchange import Exchange
from pallas_kernels.mla.hopper.handover import Handover
from pallas_kernels.mla.hopper.tiling import ACCUMULATORS, BLOCK_KEYS, QUERY_SLOTS, LatentTiling
from pallas_kernels.mosaic_lib.fragments import ROWS, row_numbers
from pallas_kernels.mosaic_lib.operands import ROW_BYTES, STRIP, SWIZZLE, operand
from pallas_kernels.mosaic_lib.ring import Ring
from pallas_kernels.mosaic_lib.warp import uniform

_ITEM_SLOTS = 4
_RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # JAX 0.12 has moved it.


class ItemNotes(NamedTuple):
    """Describes an item: up to 64 consecutive (token, head) rows, and some blocks of their keys."""

    blocks: Array  # It has at least one. A 0 here ends the kernel.
    target: Array  # Its first row in the output or, if it `is_piece`, in the partial results.
    rows: Array
    is_piece: Array
    failed: Array  # Whether it gets NaN; see `Batch.failed`.
    head: Array  # The head of its first row.

    def targets(self) -> Array:
        """The column of the rows to write, with −1 past the last."""
        return jnp.where(row_numbers() < self.rows, self.target + row_numbers(), -1)


class BlockNotes(NamedTuple):
    """Describes a block of keys. Positions count from its first key."""

    is_edge: Array  # Whether any of its keys is hidden from any of the tile's rows.
    visible: Array  # A bit for each key, which is set if it exists and some row sees it.
    position: Array  # The position of the tile's first token.
    low: Array  # The tile may read the keys [low, high).
    high: Array


_NOTES = (ItemNotes, BlockNotes)
_Notes = TypeVar("_Notes", ItemNotes, BlockNotes)


class LatentSmem(NamedTuple):
    """A program's shared memory."""

    item_ring: Ring  # Its buffer is the column by which the scorer has the output normalised.
    ring: Ring  # A slot has 32 rows of `LatentTiling.strips`.
    widened: Ref  # With an fp8 cache, each slot's mbarrier for its conversion; or None.
    handover: Handover
    q_smem: Ref  # The strips of the queries that the scorer's registers lack.
    exchange: Exchange | None
    notes: Ref  # [kind, slot, field]
    claims: Ref  # The items that the producer's first warp has claimed for all four, in turn.

    @classmethod
    def of(cls, tiling: LatentTiling) -> "LatentSmem":
        """Describes the memory, for the launch to allocate."""
        dtype, stages, strips = tiling.call.hopper_dtype, tiling.stages, tiling.strips
        slots = operand(stages, (BLOCK_KEYS,), strips * STRIP, dtype)
        fp8_shape = stages, strips, BLOCK_KEYS, ROW_BYTES
        queries = operand(stages, (BLOCK_KEYS,), strips * STRIP, tiling.call.dtype)
        views = _RefUnion(slots, plgpu.SMEM(fp8_shape, fp8.E4M3, transforms=SWIZZLE), queries)
        widened = plgpu.Barrier(num_arrivals=ACCUMULATORS, num_barriers=stages)
        gains = plgpu.SMEM((_ITEM_SLOTS, ROWS), jnp.float32)
        notes = len(_NOTES), max(stages, _ITEM_SLOTS), len(ItemNotes._fields)
        return cls(
            item_ring=Ring.of(gains, size=_ITEM_SLOTS, copies=0, readers=1 + ACCUMULATORS),
            ring=Ring.of(views, size=stages, copies=tiling.copies, readers=ACCUMULATORS),
            widened=widened if tiling.widens else None,
            handover=Handover.of(stages, dtype),
            q_smem=operand(strips - tiling.held_strips, (ROWS,), STRIP, dtype),
            exchange=Exchange.of(BLOCK_KEYS) if tiling.cluster > 1 else None,
            notes=plgpu.SMEM(notes, jnp.int32),
            claims=plgpu.SMEM((2,), jnp.int32),
        )

    @property
    def slots(self) -> Ref:
        """The ring's buffers as the operands of the products."""
        return self.ring.buffers[0]

    def slots_of(self, dtype: DTypeLike) -> Ref:
        """The same memory, as an array of this dtype fills it: the queries, or the cache."""
        return next(view for view in self.ring.buffers if view.dtype == dtype)

    def write_notes(self, slot: Array, notes: _Notes) -> None:
        for i, value in enumerate(notes):
            self.notes[_NOTES.index(type(notes)), slot, i] = value.astype(jnp.int32)

    def read_notes(self, slot: Array, kind: type[_Notes]) -> _Notes:
        return kind._make(self.notes[_NOTES.index(kind), slot, i] for i in range(len(kind._fields)))

    def for_each_item(self, body: Callable[[Array, Array, Array], None]) -> None:
        """Calls `body(its number, first, end)` for each item that the producer announces.

        The item's blocks of keys are the numbers [first, end) in `ring`, right after its queries.
        """

        def await_blocks(number: Array) -> Array:
            slot = self.item_ring.slot(number)
            self.item_ring.wait(slot)
            return uniform(self.read_notes(slot, ItemNotes).blocks)

        def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            number, taken, blocks = carry
            first = taken + QUERY_SLOTS
            body(number, first, first + blocks)
            self.item_ring.release(self.item_ring.slot(number))
            return number + 1, first + blocks, await_blocks(number + 1)

        zero = jnp.int32(0)
        last, _, _ = lax.while_loop(lambda x: x[2] > 0, step, (zero, zero, await_blocks(zero)))
        self.item_ring.release(self.item_ring.slot(last))
