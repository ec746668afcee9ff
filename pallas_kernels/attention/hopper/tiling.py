"""The tile sizes of the Hopper attention kernel."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.hopper.bias import ProjectionTable, stored_width
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import Index
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.ring import CONSUMERS

MOST_STAGES = 4
_MOST_TILE_HEADS = 16
_MOST_SECTION_TILES = 4
_RESERVED_ELEMENTS = 1024  # The 16-bit elements of smem that mbarriers, notes and alignment take.


class KeyPart(NamedTuple):
    """The columns of a query that multiply one array of keys."""

    first: int
    width: int


@dataclasses.dataclass(frozen=True)
class HopperTiling:
    """How a call is cut into tiles of queries and blocks of keys.

    A tile's 128 rows are (token, head) pairs, heads fastest, and each consumer takes half of them.

    Attributes:
        paged: Whether the keys lie in a paged cache.
        heads: The query heads in a tile. They all belong to one KV head.
        keys: The keys in a block.
        copy_keys: The keys in one TMA copy: a whole block, or as many as are sure to share a page.
        section_tiles: How many tiles of the same tokens, and of neighbouring heads, go through the
            batch together. Such a section shares its keys in L2.
    """

    call: AttentionCall
    paged: bool
    heads: int
    keys: int
    copy_keys: int
    section_tiles: int

    @classmethod
    def of(cls, call: AttentionCall, page_size: int) -> "HopperTiling":
        """Chooses the tiles of a call. `page_size` is 0 for packed keys."""
        heads = math.gcd(call.group, _MOST_TILE_HEADS)
        keys = 128 if max(call.qk_dim, call.v_dim) <= 128 else 64
        return cls(
            call=call,
            paged=page_size > 0,
            heads=heads,
            keys=keys,
            copy_keys=math.gcd(keys, page_size),
            section_tiles=math.gcd(call.heads // heads, _MOST_SECTION_TILES),
        )

    @property
    def consumer_tokens(self) -> int:
        return ROWS // self.heads

    @property
    def tile_tokens(self) -> int:
        return CONSUMERS * self.consumer_tokens

    @property
    def key_parts(self) -> list[KeyPart]:
        """The columns of a head's own key, and then any that all heads share."""
        own = KeyPart(first=0, width=self.call.own_dim)
        shared = KeyPart(first=own.width, width=self.call.qk_dim - own.width)
        return [own, shared] if shared.width else [own]

    @property
    def projection(self) -> ProjectionTable:
        """The layout of `rel_proj` in smem."""
        return ProjectionTable(extent=self.call.extent, margin=self.keys + self.tile_tokens)

    @property
    def bias_shape(self) -> tuple[int, ...]:
        """The shape in smem of the projection table, or else of both consumers' stored logits."""
        if self.call.features:
            return self.projection.shape
        distances = stored_width(self.keys, self.consumer_tokens)
        return CONSUMERS, self.consumer_tokens, self.heads, distances

    def has_bias(self, position: Array) -> Array:
        """Whether any of a block's keys is within the extent, given `KeyNotes.position`."""
        return position - (self.keys - 1) < self.call.extent

    def first_distance(self, position: Array, consumer: Index) -> Array:
        """The least distance that a consumer's stored logits hold, given `KeyNotes.position`.

        It is rounded down to a multiple of 8. A key that lies ahead of its query reads whatever
        precedes the logits, and is then masked.
        """
        return jnp.maximum(position + consumer * self.consumer_tokens - (self.keys - 1), 0) & -8

    @property
    def stages(self) -> int:
        """The depth of the rings of keys and values: as many blocks as the rest of smem holds."""
        call = self.call
        queries = CONSUMERS * ROWS * (call.qk_dim + call.features)
        bias = math.prod(self.bias_shape) if call.extent else 0
        free = current_device().shared_bytes // 2 - queries - bias - _RESERVED_ELEMENTS
        return min(MOST_STAGES, free // (self.keys * (call.qk_dim + call.v_dim)))
