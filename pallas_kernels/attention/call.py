"""An attention call as kernels see it: its static sizes, and its tiles of queries.

A tile's rows are (token, head) pairs of one request and one KV head, heads fastest. Grouped heads
thus share each block of keys, and a tile spans few positions, so few of its blocks need a mask.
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
    """A program takes a tile of so many `rows` of queries through blocks of so many `keys`."""

    rows: int
    keys: int
    warps: int
    stages: int
    # If not 0, scores are summed over slices of so many columns, and the queries are loaded again
    # for each. Wide float32 queries do not fit beside their three bfloat16 parts.
    depth: int = 0
    resident: int = 1  # About how many such programs an SM runs at once.


class ColumnRange(NamedTuple):
    """Some columns of the queries and keys, and the width of the tile that holds them."""

    first: int
    width: int
    end: int


class Outputs(NamedTuple):
    """The results: shapes for a launch to allocate, or arrays for it to update in place."""

    out: Ref  # [tokens · heads, v_dim]
    lse: Ref  # [heads · tokens]: each query's log-sum-exp; or None.


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    """The static description of one call. `AttentionInputs` explains the sizes."""

    mask: Mask
    scale: float
    soft_cap: float | None
    dtype: np.dtype
    kv_dtype: np.dtype  # The keys and values have this dtype in memory.
    tokens: int
    heads: int
    kv_heads: int
    qk_dim: int
    own_dim: int
    v_first: int  # The values' first column, in `v` or else in `k`.
    v_dim: int
    latent: bool  # The values are the keys' first columns, so one tile serves as both.
    extent: int  # The distances that have a bias; 0 without one.
    features: int  # It is 0 unless the bias comes from features.

    @classmethod
    def of(cls, inputs: AttentionInputs, mask: Mask, scale: float) -> "AttentionCall":
        tokens, heads, qk_dim = inputs.q.shape
        return cls(
            mask=mask,
            scale=scale,
            soft_cap=inputs.soft_cap,
            dtype=inputs.dtype,
            kv_dtype=inputs.k.dtype,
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
        """The query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def itemsize(self) -> int:
        return max(self.dtype.itemsize, self.kv_dtype.itemsize)

    @property
    def hopper_dtype(self) -> np.dtype:
        """The dtype of the Hopper kernels' products. fp8 widens fastest to float16."""
        return np.dtype(jnp.float16) if self.kv_dtype.itemsize == 1 else self.dtype

    @property
    def v_width(self) -> int:
        """The width of the tile that holds `v_dim` columns."""
        return tile_size(self.v_dim, 16)

    @property
    def qk_parts(self) -> list[ColumnRange]:
        """Cuts the columns of the queries and keys into tiles, whose widths are powers of two.

        A head's own columns take at most two: 192 is 128 + 64, not a padded 256. A latent has a
        tile to itself, and so does a shared key.
        """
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
        tokens = -(-rows // self.group)
        return min(longest, tokens if aligned else tokens + 1)

    def outputs(self, with_lse: bool = False) -> Outputs:
        """Describes the outputs, for a launch to allocate."""
        rows = self.tokens * self.heads
        return Outputs(
            jax.ShapeDtypeStruct((rows, self.v_dim), self.dtype),
            jax.ShapeDtypeStruct((rows,), jnp.float32) if with_lse else None,
        )


class QueryTile(NamedTuple):
    """Where a tile's rows lie. `token`, `head`, `position` and `valid` have an entry for each."""

    request: Array
    kv_head: Array
    token: Array  # The packed token row.
    head: Array
    position: Array  # The position among the request's keys.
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
        origin = keys - (end - start)  # The position of the request's first query.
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

    @property
    def places(self) -> tuple[Array, Array, Array]:
        """Each row's token and head, and whether it is valid."""
        return self.token, self.head, self.valid

    def rows(self, call: AttentionCall) -> Axis:
        """The tile's rows in an array of `tokens · heads` rows."""
        return Axis(self.token * call.heads + self.head, self.valid)


class KeyBlock(NamedTuple):
    """A block of a request's keys."""

    position: Array
    row: Array  # Each key's row in the packed keys or the cache.
    wanted: Array  # Whether each key is in range, and on a page that exists.
    present: Array | None  # In a cache: whether the page exists, for the block or for each key.

    @staticmethod
    def origin(batch: Batch, low: Array, size: int) -> Array:
        """The position at which the first block begins, if `low` is the first visible key.

        Packed blocks start right there. Paged ones start on a multiple of their size, so that a
        block lies in one page when it can, and needs only one look-up.
        """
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
        """The mask `[rows, keys]` of the block."""
        return call.mask.sees(queries.position[:, None], self.position[None, :]) & self.wanted
