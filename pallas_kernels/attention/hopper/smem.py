"""The rings through which the roles feed each other, and the notes that they send along.

With each tile or block go a few integers, its *notes*, which tell their readers all that they need
to know. So the consumers never read the batch's table.
"""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.hopper.tiling import MOST_STAGES, HopperTiling
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.boxes import Landing
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ring import Ring

_TILE_SLOTS = 4


class TileNotes(NamedTuple):
    """Describes a tile: some consecutive tokens of one request, for some heads of one KV head."""

    blocks: Array  # It has at least one block of keys. A 0 here ends the kernel.
    token: Array  # Its token rows are [token, end).
    end: Array
    head: Array  # Its first head.
    failed: Array  # Whether it gets NaN; see `Batch.failed`.
    partial_token: Array  # Its first token in `Partials`, or −1 if its results are final.


class FetchNotes(NamedTuple):
    """Tells the producer which keys a tile takes, by their positions in its request."""

    request: Array
    first: Array  # Where its first block begins.
    high: Array  # No key from here on is wanted.
    oldest: Array  # The position of its first query.
    keys: Array  # The request's number of keys.
    inner_low: Array  # All its queries see the keys [inner_low, inner_high).
    inner_high: Array
    request_low: Array  # The first key that any of the request's queries sees.


class KeyNotes(NamedTuple):
    """Describes a block of keys. Positions count from the block's first key."""

    is_edge: Array  # Whether the mask hides any of its keys from any of the tile's queries.
    holes: Array  # A bit for each of its TMA copies, which is set if that page is missing.
    position: Array  # The position of the tile's first token.
    end: Array  # The end of the request's keys.


class ValueNotes(NamedTuple):
    """The rows [low, high) of a block of values that the request may read."""

    low: Array
    high: Array


_NOTES = (TileNotes, FetchNotes, KeyNotes, ValueNotes)
_Notes = TypeVar("_Notes", TileNotes, FetchNotes, KeyNotes, ValueNotes)


class OperandRing(NamedTuple):
    """A ring of operands that TMA fills."""

    ring: Ring  # Its slots are `full` once they are widened. Without fp8, that mbarrier is unused.
    landing: Landing


class AttentionSmem(NamedTuple):
    """A program's shared memory."""

    tile_ring: Ring  # It has no buffers, only `TileNotes` and `FetchNotes`.
    wants_tile: Ref  # The mbarrier by which the producer asks for the next tile.
    q_ring: Ring  # It has one slot. Any relative features arrive on its `full`.
    k_ring: Ring
    v_ring: Ring
    landing: Landing  # For all three.
    spilled_q: Ref  # Each consumer's strips of the queries that its registers lack, or None.
    features: Ref  # Each consumer's relative features, or None.
    bias_ring: Ring | None  # A slot of stored logits for each consumer, or one for `rel_proj`.
    notes: Ref  # [kind, slot, field]. The rings share it, since every buffer is aligned to 1 KiB.

    @classmethod
    def of(cls, tiling: HopperTiling) -> "AttentionSmem":
        """Describes the memory, for the launch to allocate."""
        call, consumers, strips = tiling.call, tiling.consumers, len(tiling.key_widths)
        q_smem = operand(1, (tiling.rows,), strips * STRIP, call.dtype)
        q_ring = Ring.of(
            q_smem, size=1, copies=consumers if call.features else 0, readers=consumers
        )
        spilled_q = features = bias_ring = None
        if spilled := strips - tiling.held_strips:
            spilled_q = operand(
                consumers, (tiling.rows // consumers,), spilled * STRIP, tiling.dtype
            )
        if call.features:
            shape = consumers, tiling.consumer_tokens, tiling.heads, call.features
            features = plgpu.SMEM(shape, call.dtype)
            bias_ring = Ring.of(plgpu.SMEM(tiling.bias_shape, call.dtype), size=1, copies=1)
        elif call.extent:
            logits_smem = plgpu.SMEM(tiling.bias_shape, call.dtype)
            bias_ring = Ring.of(logits_smem, size=consumers, copies=1, readers=1)

        def block_ring(strips: int) -> Ring:
            buffers = operand(tiling.stages, (tiling.keys,), strips * STRIP, tiling.dtype)
            return Ring.of(buffers, size=tiling.stages, copies=0, readers=consumers)

        tile_readers = 1 + tiling.widens + consumers
        return cls(
            tile_ring=Ring.of(None, size=_TILE_SLOTS, copies=0, readers=tile_readers),
            wants_tile=plgpu.Barrier(),
            q_ring=q_ring,
            k_ring=block_ring(strips),
            v_ring=block_ring(tiling.value_strips),
            landing=Landing.of(1 + 2 * tiling.stages),
            spilled_q=spilled_q,
            features=features,
            bias_ring=bias_ring,
            notes=plgpu.SMEM((len(_NOTES), MOST_STAGES, len(FetchNotes._fields)), jnp.int32),
        )

    @property
    def q(self) -> OperandRing:
        return OperandRing(self.q_ring, self.landing.part(0, 1))

    @property
    def k(self) -> OperandRing:
        return OperandRing(self.k_ring, self.landing.part(1, self.k_ring.size))

    @property
    def v(self) -> OperandRing:
        return OperandRing(self.v_ring, self.landing.part(1 + self.k_ring.size, self.v_ring.size))

    def write_notes(self, slot: Array, notes: _Notes) -> None:
        for i, value in enumerate(notes):
            self.notes[_NOTES.index(type(notes)), slot, i] = value.astype(jnp.int32)

    def read_notes(self, slot: Array, kind: type[_Notes]) -> _Notes:
        return kind._make(self.notes[_NOTES.index(kind), slot, i] for i in range(len(kind._fields)))

    def await_tile(self, tile: Array) -> TileNotes:
        """Waits for the notes of the program's tile of this number."""
        slot = self.tile_ring.slot(tile)
        self.tile_ring.wait(slot)
        return self.read_notes(slot, TileNotes)

    def release_tile(self, tile: Array) -> None:
        self.tile_ring.release(self.tile_ring.slot(tile))
