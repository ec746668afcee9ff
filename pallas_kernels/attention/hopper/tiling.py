"""The tiles of the Hopper attention kernel, and what its producer tells its consumers."""

import dataclasses
import math
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.hopper import bias
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import Index
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring

_MOST_STAGES, _SECTION = 4, 4
_SMALL_ELEMENTS = 1024  # For barriers, notes and alignment.


class TileNotes(NamedTuple):
    """Some consecutive tokens of one request, for some heads of one KV head."""

    blocks: Array  # Of keys; at least 1. A tile of none ends the kernel.
    token: Array  # Its first token, and the end of the request's.
    end: Array
    head: Array  # Its first head.
    failed: Array  # It gets NaN; see `Batch.failed`.


class KeyNotes(NamedTuple):
    """Of a block of keys. Positions count from its first."""

    is_edge: Array
    holes: Array  # A bit for each run.
    position: Array  # Of the tile's first token.
    keys: Array  # The end of the request's.


class ValueNotes(NamedTuple):
    """The rows of a block that the request may read."""

    low: Array
    high: Array


_NOTES = (TileNotes, KeyNotes, ValueNotes)
_Notes = TypeVar("_Notes", TileNotes, KeyNotes, ValueNotes)


class AttentionSmem(NamedTuple):
    tiles: Ring  # Only notes.
    q: Ring  # Each consumer's slot: each part of its queries, and any features.
    k: Ring  # Each part of the keys.
    v: Ring
    bias: Ring | None  # Each consumer's slot of stored logits; or one that holds the table.
    notes: Ref  # Those of all rings, since every buffer is aligned to 1 KiB.

    def write(self, slot: Array, notes: _Notes) -> None:
        for i, value in enumerate(notes):
            self.notes[_NOTES.index(type(notes)), slot, i] = value.astype(jnp.int32)

    def read(self, slot: Array, kind: type[_Notes]) -> _Notes:
        return kind._make(self.notes[_NOTES.index(kind), slot, i] for i in range(len(kind._fields)))


@dataclasses.dataclass(frozen=True)
class HopperTiling:
    """A tile's rows are (token, head) pairs, heads fastest, and each consumer takes half."""

    call: AttentionCall
    paged: bool
    heads: int
    keys: int  # In a block.
    run: int  # Keys in one copy: a block, or a page.
    section: int  # Runs of heads that go through a batch together, and share its keys in L2.

    @classmethod
    def of(cls, call: AttentionCall, page_size: int) -> "HopperTiling":
        heads = math.gcd(call.group, 16)
        keys = 128 if max(call.qk_dim, call.v_dim) <= 128 else 64
        section = math.gcd(call.heads // heads, _SECTION)
        return cls(call, page_size > 0, heads, keys, math.gcd(keys, page_size), section)

    @property
    def tokens(self) -> int:
        """Of one consumer."""
        return ROWS // self.heads

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The first column and the width of a head's own key, and of the shared one."""
        own, common = self.call.own_dim, self.call.qk_dim - self.call.own_dim
        return [(0, own), (own, common)] if common else [(0, own)]

    @property
    def table(self) -> bias.Table:
        return bias.Table(self.call.extent, self.keys + CONSUMERS * self.tokens)

    @property
    def bias_shape(self) -> tuple[int, ...]:
        if self.call.features:
            return self.table.shape
        return CONSUMERS, self.tokens, self.heads, bias.stored_width(self.keys, self.tokens)

    def is_near(self, position: Array) -> Array:
        """Whether a block has a bias, from `KeyNotes.position`."""
        return position - (self.keys - 1) < self.call.extent

    def nearest(self, position: Array, consumer: Index) -> Array:
        """Likewise, the first distance that a consumer's stored logits hold.

        A key that lies ahead reads whatever is before them, and is then masked.
        """
        return jnp.maximum(position + consumer * self.tokens - (self.keys - 1), 0) & -8

    @property
    def stages(self) -> int:
        call = self.call
        fixed = CONSUMERS * ROWS * (call.qk_dim + call.features) + _SMALL_ELEMENTS
        fixed += math.prod(self.bias_shape) if call.extent else 0
        room = current_device().shared_bytes // 2 - fixed
        return min(_MOST_STAGES, room // (self.keys * (call.qk_dim + call.v_dim)))

    def smem(self) -> AttentionSmem:
        call, stages, copies = self.call, self.stages, self.keys // self.run
        qk_strips, rows = call.qk_dim // STRIP, (self.tokens, self.heads)

        def blocks(width: int) -> Any:
            return operand(stages, (self.keys,), width, call.dtype)

        q = [operand(CONSUMERS, rows, width, call.dtype) for _, width in self.parts]
        features, logits = None, None
        if call.features:
            features = plgpu.SMEM((CONSUMERS, *rows, call.features), call.dtype)
            logits = Ring.of(plgpu.SMEM(self.bias_shape, call.dtype), 1, 1)
        elif call.extent:
            logits = Ring.of(plgpu.SMEM(self.bias_shape, call.dtype), CONSUMERS, 1, readers=1)
        k = [blocks(width) for _, width in self.parts]
        return AttentionSmem(
            tiles=Ring.of(None, _MOST_STAGES, 0),
            q=Ring.of((q, features), CONSUMERS, qk_strips + bool(call.features), readers=1),
            k=Ring.of(k, stages, copies * qk_strips),
            v=Ring.of(blocks(call.v_dim), stages, copies * call.v_dim // STRIP),
            bias=logits,
            notes=plgpu.SMEM((len(_NOTES), _MOST_STAGES, len(TileNotes._fields)), jnp.int32),
        )
