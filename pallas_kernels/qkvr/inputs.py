"""The operands and sizes of a QKVR preparation, and how its programs share the work."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch.table import in_stack
from pallas_kernels.batch.tokens import CONV_SLOT, FIRST_ROW, POSITION, REQUEST, Tokens
from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.tracing import Ref

FEW_TOKENS = 128  # Below this, a launch is bound by its latency, and takes the smallest tiles.


class QKVRInputs(NamedTuple):
    x: Float[Array, "tokens width"]
    k_weight: Float[Array, "channels taps"]
    v_weight: Float[Array, "channels taps"]
    q_norm: Float[Array, " dim"]
    k_norm: Float[Array, " dim"]
    rel_proj: Float[Array, "features extent"] | None  # None to pass the features on.
    log_scaling: Float[Array, " tokens"] | None
    layer: Array | None


class Caches(NamedTuple):
    """Each with its layers laid end to end."""

    conv: Ref  # [pages · kv_heads · conv_page_size, conv_dim]
    k: Ref  # [slots, kv_heads, dim], like `v`.
    v: Ref


@dataclasses.dataclass(frozen=True)
class QKVRSizes:
    tokens: int
    heads: int
    kv_heads: int
    dim: int
    features: int
    taps: int
    eps: float
    k_offset: int  # Columns of the conv cache.
    v_offset: int
    conv_page_size: int
    conv_pages: int  # In one layer, like `slots`.
    slots: int
    layers: int

    @property
    def columns(self) -> tuple[int, int, int]:
        """Where K, V and R begin in a row of x."""
        k, width = self.heads * self.dim, self.kv_heads * self.dim
        return k, k + width, k + 2 * width

    def conv_row(self, page: Array, offset: Array, layer: Ref) -> tuple[Array, Array]:
        """The first head's row of the conv cache, and whether the page exists."""
        page, present = in_stack(page, self.conv_pages, layer, self.layers)
        return page * (self.kv_heads * self.conv_page_size) + offset, present

    def conv_target(self, tokens: Tokens, token: Array, layer: Ref) -> tuple[Array, Array]:
        slot = tokens.field(CONV_SLOT, token)
        row, present = self.conv_row(*divide(jnp.maximum(slot, 0), self.conv_page_size), layer)
        return row, present & (slot >= 0)

    def tap(
        self, tokens: Tokens, token: Array, back: Array | int, layer: Ref
    ) -> tuple[Array, Array, Array]:
        """Whether the input `back` tokens earlier is in x, whether it is cached, and where."""
        position = tokens.field(POSITION, token) - back
        fresh = token - back >= jnp.maximum(tokens.field(FIRST_ROW, token), 0)
        column, offset = divide(jnp.maximum(position, 0), self.conv_page_size)
        page = tokens.conv_page(tokens.field(REQUEST, token), column)
        row, present = self.conv_row(page, offset, layer)
        return (position >= 0) & fresh, (position >= 0) & ~fresh & present, row


@dataclasses.dataclass(frozen=True)
class Work:
    """Tile sizes, and the programs of each role. Keys and values start first, being the slowest."""

    sizes: QKVRSizes
    rel_dim: int  # The extent; or the features, if they are passed on.
    kv_rows: int  # Tokens of one head.
    q_rows: int  # (token, head) pairs, like `rel_rows`.
    rel_rows: int
    rel_columns: int
    warps: int

    @classmethod
    def of(cls, sizes: QKVRSizes, inputs: QKVRInputs) -> "Work":
        rel_dim = sizes.features if inputs.rel_proj is None else inputs.rel_proj.shape[1]
        kv, q, rows, columns, warps = (
            (128, 512, 16, 128, 1) if sizes.tokens < FEW_TOKENS else (1024, 4096, 32, 256, 4)
        )
        dim = tile_size(sizes.dim)
        warps = max(warps, min(8, dim // 512), 4 if inputs.x.dtype == jnp.float32 else 1)
        if inputs.rel_proj is None:
            rows, columns = max(1, q // tile_size(rel_dim)), tile_size(rel_dim)
        else:  # A split float32 product needs two accumulators.
            columns = tile_size(rel_dim, 16, 64 if inputs.x.dtype == jnp.float32 else columns)
        return cls(sizes, rel_dim, max(1, kv // dim), max(1, q // dim), rows, columns, warps)

    @functools.cached_property
    def kv_programs(self) -> int:
        """For the keys, and as many for the values."""
        return pl.cdiv(self.sizes.tokens, self.kv_rows) * self.sizes.kv_heads

    @functools.cached_property
    def q_programs(self) -> int:
        return pl.cdiv(self.sizes.tokens * self.sizes.heads, self.q_rows)

    @functools.cached_property
    def rel_blocks(self) -> int:
        return pl.cdiv(self.rel_dim, self.rel_columns)

    @functools.cached_property
    def programs(self) -> int:
        tiles = pl.cdiv(self.sizes.tokens * self.sizes.heads, self.rel_rows)
        return 2 * self.kv_programs + self.q_programs + tiles * self.rel_blocks

    def outputs(self, inputs: QKVRInputs) -> list[jax.ShapeDtypeStruct]:
        """q and rel, by (token, head) rows."""
        rows = self.sizes.tokens * self.sizes.heads
        widths = (self.sizes.dim, self.rel_dim)
        return [jax.ShapeDtypeStruct((rows, width), inputs.x.dtype) for width in widths]
