"""The operands and sizes of a QKVR preparation."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.batch.table import in_stack
from pallas_kernels.batch.tokens import CONV_SLOT, FIRST_ROW, POSITION, REQUEST, Tokens
from pallas_kernels.common.indexing import divide
from pallas_kernels.common.tracing import Ref


class QKVRInputs(NamedTuple):
    """The arrays that the kernel only reads. A row of `x` is Q, K, V and R, end to end."""

    x: Float[Array, "tokens width"]
    k_weight: Float[Array, "channels taps"]
    v_weight: Float[Array, "channels taps"]
    q_norm: Float[Array, " dim"]
    k_norm: Float[Array, " dim"]
    rel_proj: Float[Array, "features extent"] | None  # None passes the features on unchanged.
    log_scaling: Float[Array, " tokens"] | None  # τ.
    layer: Array | None  # The layer of stacked caches, or None for a lone layer's.


class Caches(NamedTuple):
    """The caches that the kernel updates in place, each with its layers laid end to end."""

    conv: Ref  # The raw K and V, as [pages · kv_heads · conv_page_size, conv_dim].
    k: Ref  # [slots, kv_heads, dim], like `v`.
    v: Ref


@dataclasses.dataclass(frozen=True)
class QKVRSizes:
    """The static sizes of a call, and the addressing of the conv cache that follows from them."""

    tokens: int
    heads: int
    kv_heads: int
    dim: int
    features: int
    taps: int
    eps: float
    k_offset: int  # The first column of K in the conv cache.
    v_offset: int  # The first column of V there.
    conv_page_size: int
    conv_pages: int  # The conv cache's pages in one layer.
    slots: int  # The KV cache's slots in one layer.
    layers: int

    @property
    def columns(self) -> tuple[int, int, int]:
        """The columns at which K, V and R begin in a row of x."""
        q_width = self.heads * self.dim
        kv_width = self.kv_heads * self.dim
        return q_width, q_width + kv_width, q_width + 2 * kv_width

    def conv_row(self, page: Array, offset: Array, layer: Ref) -> tuple[Array, Array]:
        """Returns the first head's row of the conv cache, and whether the page exists."""
        page, present = in_stack(page, self.conv_pages, layer, self.layers)
        return page * (self.kv_heads * self.conv_page_size) + offset, present

    def conv_target(self, tokens: Tokens, token: Array, layer: Ref) -> tuple[Array, Array]:
        """Returns the `conv_row` that takes a token's raw K and V, and whether it has one."""
        slot = tokens.field(CONV_SLOT, token)
        row, present = self.conv_row(*divide(jnp.maximum(slot, 0), self.conv_page_size), layer)
        return row, present & (slot >= 0)

    def tap(
        self, tokens: Tokens, token: Array, back: Array | int, layer: Ref
    ) -> tuple[Array, Array, Array]:
        """Locates the convolution's input `back` tokens earlier.

        Returns:
            Whether it is in x, whether it is in the conv cache, and its `conv_row` there. Before a
            sequence's start it is in neither.
        """
        position = tokens.field(POSITION, token) - back
        fresh = token - back >= jnp.maximum(tokens.field(FIRST_ROW, token), 0)
        column, offset = divide(jnp.maximum(position, 0), self.conv_page_size)
        page = tokens.conv_page(tokens.field(REQUEST, token), column)
        row, present = self.conv_row(page, offset, layer)
        return (position >= 0) & fresh, (position >= 0) & ~fresh & present, row
