"""An attention call as kernels see it: its static sizes, and its tiles of queries.

A tile's rows are (token, head) pairs of one request and one KV head, heads fastest. Grouped heads
thus share each block of keys, and a tile spans few positions, so few of its blocks are edges.
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention.inputs import AttentionInputs, Mask, key_count, key_rows
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import div, divide, iota, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.tiles import Axis


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    # If not 0, scores are summed over slices of so many columns, and the queries are loaded again
    # for each. Wide float32 queries do not fit beside their three bfloat16 parts.
    depth: int = 0


class ColumnRange(NamedTuple):
    """Some columns of the queries and keys, and the width of the tile that holds them."""

    first: int
    width: int
    end: int


class Outputs(NamedTuple):
    out: Ref  # [tokens · heads, v_dim]
    lse: Ref  # [heads · tokens], or None.


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    """The static description of one call. `AttentionInputs` explains the sizes."""

    mask: Mask
    scale: float
    dtype: np.dtype
    stored: np.dtype  # That of the keys and values in memory.
    tokens: int
    heads: int
    kv_heads: int
    qk_dim: int
    own_dim: int
    v_first: int
    v_dim: int
    latent: bool  # The values are the keys' first columns, so one tile serves as both.
    extent: int  # 0 without a bias.
    features: int  # 0 unless the bias comes from features.

    @classmethod
    def of(cls, inputs: AttentionInputs, mask: Mask, scale: float) -> "AttentionCall":
        tokens, heads, qk_dim = inputs.q.shape
        return cls(
            mask=mask,
            scale=scale,
            dtype=inputs.dtype,
            stored=inputs.k.dtype,
            tokens=tokens,
            heads=heads,
            kv_heads=inputs.k.shape[1],
            qk_dim=qk_dim,
            own_dim=inputs.own_dim,
            v_first=inputs.v_columns[0],
            v_dim=inputs.v_dim,
            latent=inputs.v is None and inputs.values[0] == 0,
            extent=inputs.extent,
            features=0 if inputs.rel_proj is None else len(inputs.rel_proj),
        )

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def itemsize(self) -> int:
        return max(self.dtype.itemsize, self.stored.itemsize)

    @property
    def v_width(self) -> int:
        return tile_size(self.v_dim, 16)

    @property
    def qk_parts(self) -> list[ColumnRange]:
        """A head's own columns take at most two tiles: 192 is 128 + 64, not a padded 256."""
        half = tile_size(self.own_dim, 16) // 2
        cut = half if tile_size(self.own_dim - half, 16) < half else 0
        cuts = sorted({0, self.v_dim if self.latent else cut, self.own_dim, self.qk_dim})
        return [ColumnRange(a, tile_size(b - a, 16), b) for a, b in itertools.pairwise(cuts)]

    @property
    def qk_width(self) -> int:
        return sum(part.width for part in self.qk_parts)

    def tile_tokens(self, rows: int, longest: int) -> int:
        """The most tokens in a tile of so many rows."""
        aligned = rows % self.group == 0 or self.group % rows == 0
        return min(longest, -(-rows // self.group) + (not aligned))

    def outputs(self, with_lse: bool = False) -> Outputs:
        """Outputs for a launch to allocate."""
        rows = self.tokens * self.heads
        return Outputs(
            jax.ShapeDtypeStruct((rows, self.v_dim), self.dtype),
            jax.ShapeDtypeStruct((rows,), jnp.float32) if with_lse else None,
        )


class QueryTile(NamedTuple):
    """A tile of queries."""

    request: Array
    kv_head: Array
    token: Array  # Per row, like `head`, `position` and `valid`.
    head: Array
    position: Array
    valid: Array
    oldest: Array  # The positions of the first and last valid rows.
    newest: Array
    keys: Array  # The request's number of keys.

    @classmethod
    def locate(
        cls,
        call: AttentionCall,
        batch: Batch,
        request: Array,
        kv_head: Array,
        first: Array,
        size: int,
    ) -> "QueryTile":
        """The tile of `size` rows that begins at the request's row `first`."""
        start, end = batch.rows(request)
        keys = key_count(batch, request)
        origin = keys - (end - start)
        step, member = divide(first + iota(size), call.group)
        return cls(
            request=request,
            kv_head=kv_head,
            token=start + step,
            head=kv_head * call.group + member,
            position=origin + step,
            valid=start + step < end,
            oldest=origin + div(first, call.group),
            newest=jnp.minimum(origin + div(first + size - 1, call.group), keys - 1),
            keys=keys,
        )

    def rows(self, call: AttentionCall) -> Axis:
        return Axis(self.token * call.heads + self.head, self.valid)


class KeyBlock(NamedTuple):
    """A block of a request's keys."""

    position: Array
    row: Array
    wanted: Array  # In range, and in no hole.
    present: Array | None  # In a cache: whether the page exists, for the block or for each key.

    @staticmethod
    def origin(batch: Batch, low: Array, size: int) -> Array:
        """Packed blocks start at the first visible key. Paged ones start on a multiple of their
        size, so that a block lies in one page when it can, and needs only one look-up."""
        return low if batch.page_size == 0 else div(low, size) * size

    @classmethod
    def locate(
        cls, batch: Batch, request: Array, first: Array, size: int, low: Array, high: Array
    ) -> "KeyBlock":
        """The block that begins at position `first`, of which [low, high) is in range."""
        position = first + iota(size)
        if batch.page_size % size == 0:
            row, present = key_rows(batch, request, first)
            row += iota(size)
        else:
            row, present = key_rows(batch, request, position)
        wanted = position < high
        if present is not None:
            wanted &= (position >= low) & present
        return cls(position, row, wanted, present)

    @property
    def rows(self) -> Axis:
        return Axis(self.row, self.wanted)

    def seen_by(self, call: AttentionCall, queries: QueryTile) -> Array:
        return call.mask.sees(queries.position[:, None], self.position[None, :]) & self.wanted
