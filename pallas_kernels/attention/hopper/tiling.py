"""The tile sizes of the Hopper attention kernel."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.hopper.bias import ProjectionTable, stored_width
from pallas_kernels.attention.schedule import Cut
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import Index
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.ring import CONSUMERS

MOST_STAGES = 6
_MOST_BIASED_HEADS = 16
_MOST_IDLE_ROWS = 8  # Over a cache, a tile may waste so many rows to take more of a group.
_MOST_READS = 4
_MOST_SECTION_TILES = 4
_TILE_REGISTERS = 208  # A consumer has so many for its output, scores, weights and queries.
_RESERVED_ELEMENTS = 1536  # The 16-bit elements of smem that mbarriers, notes and alignment take.


@dataclasses.dataclass(frozen=True)
class HopperTiling:
    """How a call is cut into tiles of queries and blocks of keys.

    A tile's rows are (token, head) pairs, heads fastest, and each consumer takes 64 of them.

    Attributes:
        paged: Whether the keys lie in a paged cache.
        consumers: 1 if every request fits in 64 rows, and otherwise 2.
        heads: The query heads in a tile. They all belong to one KV head.
        tile_tokens: The tokens in a tile.
        keys: The keys in a block.
        copy_keys: The keys in one TMA copy: a whole block, or a power of two that shares a page.
        section_tiles: How many tiles of the same tokens, and of neighbouring heads, go through the
            batch together. Such a section shares its keys in L2.
    """

    call: AttentionCall
    paged: bool
    consumers: int
    heads: int
    tile_tokens: int
    keys: int
    copy_keys: int
    section_tiles: int

    @classmethod
    def of(cls, call: AttentionCall, page_size: int, longest: int) -> "HopperTiling":
        """Chooses the tiles of a call. `page_size` is 0 for packed keys."""
        heads = _choose_heads(call, longest, paged=page_size > 0)
        consumers = 1 if longest * heads <= ROWS else CONSUMERS
        tokens = consumers * ROWS // heads
        keys = _choose_keys(call, consumers)
        return cls(
            call=call,
            paged=page_size > 0,
            consumers=consumers,
            heads=heads,
            tile_tokens=min(tokens, longest),
            keys=keys,
            copy_keys=math.gcd(keys & -keys, page_size) if page_size else keys,
            section_tiles=math.gcd(call.heads // heads, _MOST_SECTION_TILES),
        )

    @property
    def cut(self) -> Cut:
        rows, workers = self.tile_tokens * self.heads, current_device().sm_count
        return Cut(self.call, rows, self.heads, self.keys, workers, self.section_tiles)

    @property
    def rows(self) -> int:
        return self.consumers * ROWS

    @property
    def widens(self) -> bool:
        """Whether the cache is fp8."""
        return self.call.kv_dtype.itemsize == 1

    @property
    def dtype(self) -> np.dtype:
        return self.call.hopper_dtype

    @property
    def key_widths(self) -> list[int]:
        """The columns in each strip of a query or a key."""
        return [min(STRIP, self.call.qk_dim - at) for at in range(0, self.call.qk_dim, STRIP)]

    @property
    def value_strips(self) -> int:
        return pl.cdiv(self.call.v_dim, STRIP)

    @property
    def held_strips(self) -> int:
        """How many strips of the queries stay in registers. wgmma reads the others from smem."""
        free = _TILE_REGISTERS - self.call.v_dim // 2 - self.keys * 3 // 4
        return min(len(self.key_widths), free // (STRIP // 4))

    @property
    def consumer_tokens(self) -> int:
        """The tokens in a consumer's rows, in a call with a bias."""
        return ROWS // self.heads

    @property
    def projection(self) -> ProjectionTable:
        """The layout of `rel_proj` in smem."""
        return ProjectionTable(extent=self.call.extent, margin=self.keys + self.rows // self.heads)

    @property
    def bias_shape(self) -> tuple[int, ...]:
        """The shape in smem of the projection table, or else of the consumers' stored logits."""
        if self.call.features:
            return self.projection.shape
        distances = stored_width(self.keys, self.consumer_tokens)
        return self.consumers, self.consumer_tokens, self.heads, distances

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
        call, strips = self.call, len(self.key_widths)
        queries = self.rows * ((2 * strips - self.held_strips) * STRIP + call.features)
        bias = math.prod(self.bias_shape) if call.extent else 0
        free = current_device().shared_bytes // 2 - queries - bias - _RESERVED_ELEMENTS
        return min(MOST_STAGES, free // (self.keys * STRIP * (strips + self.value_strips)))


def _choose_heads(call: AttentionCall, longest: int, paged: bool) -> int:
    """Takes all of a group's heads if it can, so that a request with few tokens reads keys once."""
    if call.extent:  # The bias's code needs a power of two.
        return math.gcd(call.group, _MOST_BIASED_HEADS)
    rows = CONSUMERS * ROWS
    if longest * call.group <= rows:
        return call.group
    divisors = (n for n in range(1, ROWS + 1) if call.group % n == 0)
    heads = max(n for n in divisors if rows % n <= (_MOST_IDLE_ROWS if paged else 0))
    # With a group such as 71, idle rows cost a prefill less than so many reads would a decode.
    return call.group if paged and _MOST_READS * heads < call.group <= rows else heads


def _choose_keys(call: AttentionCall, consumers: int) -> int:
    if max(call.qk_dim, call.v_dim) <= 128:
        return 128
    is_cramped = call.kv_dtype.itemsize == 1 and consumers > 1  # The widener takes registers.
    return 48 if is_cramped and call.v_dim > 192 else 64
