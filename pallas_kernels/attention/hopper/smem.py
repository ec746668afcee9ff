"""The rings through which the producer feeds the consumers, and the notes that it sends along.

Only the producer reads the batch's table. With each tile or block it writes a few integers, its
*notes*, which tell the consumers all that they need to know.
"""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.hopper.tiling import MOST_STAGES, HopperTiling
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring


class TileNotes(NamedTuple):
    """Describes a tile: some consecutive tokens of one request, for some heads of one KV head."""

    blocks: Array  # It has at least one block of keys. A 0 here ends the kernel.
    token: Array  # Its first token row.
    end: Array  # The end of the request's token rows.
    head: Array  # Its first head.
    failed: Array  # Whether it gets NaN; see `Batch.failed`.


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


_NOTES = (TileNotes, KeyNotes, ValueNotes)
_Notes = TypeVar("_Notes", TileNotes, KeyNotes, ValueNotes)


class QueryBuffers(NamedTuple):
    parts: list[Ref]  # An operand for each of `HopperTiling.key_parts`.
    features: Ref  # The relative features, or None.


class AttentionSmem(NamedTuple):
    """A program's shared memory."""

    tile_ring: Ring  # It has no buffers, only notes.
    q_ring: Ring  # Each consumer has its own slot of `QueryBuffers`.
    k_ring: Ring  # Its buffers are an operand for each of `HopperTiling.key_parts`.
    v_ring: Ring
    bias_ring: Ring | None  # A slot of stored logits for each consumer, or one for `rel_proj`.
    notes: Ref  # [kind, slot, field]. The rings share it, since every buffer is aligned to 1 KiB.

    @classmethod
    def of(cls, tiling: HopperTiling) -> "AttentionSmem":
        """Describes the memory, for the launch to allocate."""
        call, stages = tiling.call, tiling.stages
        q_rows, key_rows = (tiling.consumer_tokens, tiling.heads), (tiling.keys,)
        q_smem = [operand(CONSUMERS, q_rows, part.width, call.dtype) for part in tiling.key_parts]
        k_smem = [operand(stages, key_rows, part.width, call.dtype) for part in tiling.key_parts]
        v_smem = operand(stages, key_rows, call.v_dim, call.dtype)

        # A TMA copy fills one strip of an operand, for `copy_keys` rows of keys or values.
        q_copies = call.qk_dim // STRIP
        k_copies = tiling.keys // tiling.copy_keys * (call.qk_dim // STRIP)
        v_copies = tiling.keys // tiling.copy_keys * (call.v_dim // STRIP)

        features_smem = bias_ring = None
        if call.features:
            features_smem = plgpu.SMEM((CONSUMERS, *q_rows, call.features), call.dtype)
            q_copies += 1
            bias_ring = Ring.of(plgpu.SMEM(tiling.bias_shape, call.dtype), size=1, copies=1)
        elif call.extent:
            logits_smem = plgpu.SMEM(tiling.bias_shape, call.dtype)
            bias_ring = Ring.of(logits_smem, size=CONSUMERS, copies=1, readers=1)
        queries = QueryBuffers(q_smem, features_smem)
        return cls(
            tile_ring=Ring.of(None, size=MOST_STAGES, copies=0),
            q_ring=Ring.of(queries, size=CONSUMERS, copies=q_copies, readers=1),
            k_ring=Ring.of(k_smem, size=stages, copies=k_copies),
            v_ring=Ring.of(v_smem, size=stages, copies=v_copies),
            bias_ring=bias_ring,
            notes=plgpu.SMEM((len(_NOTES), MOST_STAGES, len(TileNotes._fields)), jnp.int32),
        )

    def write_notes(self, slot: Array, notes: _Notes) -> None:
        for i, value in enumerate(notes):
            self.notes[_NOTES.index(type(notes)), slot, i] = value.astype(jnp.int32)

    def read_notes(self, slot: Array, kind: type[_Notes]) -> _Notes:
        return kind._make(self.notes[_NOTES.index(kind), slot, i] for i in range(len(kind._fields)))
