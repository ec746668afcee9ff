"""What an attention call computes: its operands, and which keys each query sees."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.batch import COMPUTED, KEY_END, KEY_START, Batch
from pallas_kernels.tiles import Index

# A running maximum starts finite, so that rows with no visible key yet never take −∞ − −∞.
NO_MAXIMUM = -3e38


class Inputs(NamedTuple):
    """Keys and values are rows: packed by request, or a cache's pages laid end to end."""

    q: Float[Array, "tokens heads qk_dim"]
    k: Float[Array, "rows kv_heads qk_dim"]
    v: Float[Array, "rows kv_heads v_dim"]
    k_scale: Float[Array, " 1"] | None = None  # Of an fp8 cache.
    v_scale: Float[Array, " 1"] | None = None


@dataclasses.dataclass(frozen=True)
class Mask:
    """A query at position p sees the keys j with −ahead ≤ p − j ≤ behind; None is no bound."""

    behind: int | None
    ahead: int | None

    @classmethod
    def of(cls, causal: bool, window: int | None) -> "Mask":
        reach = None if window is None else window - 1
        return cls(behind=reach, ahead=0 if causal else reach)

    def sees(self, query: Array, key: Array) -> Array:
        distance = query - key
        visible = jnp.ones(distance.shape, jnp.bool_)
        if self.behind is not None:
            visible &= distance <= self.behind
        if self.ahead is not None:
            visible &= distance >= -self.ahead
        return visible

    def span(self, queries: int, keys: int) -> int:
        """The most keys, out of `keys`, that so many consecutive queries see."""
        if self.behind is None or self.ahead is None:
            return keys
        return min(keys, self.behind + queries + self.ahead)

    def reach(self, oldest: Array, newest: Array, keys: Index) -> tuple[Array, Array]:
        """The keys [low, high), out of `keys`, that any query from `oldest` to `newest` sees.

        With the two swapped, it gives the keys that all of those queries see.
        """
        low = jnp.zeros_like(oldest)
        high = low + keys
        if self.behind is not None:
            low = jnp.maximum(oldest - self.behind, 0)
        if self.ahead is not None:
            high = jnp.minimum(newest + self.ahead + 1, keys)
        return low, high


def key_count(batch: Batch, request: Index) -> Array:
    """How many keys a request has. Its queries take the last of their positions."""
    if batch.page_size == 0:
        return batch.field(KEY_END, request) - batch.field(KEY_START, request)
    start, end = batch.rows(request)
    return batch.field(COMPUTED, request) + end - start


def key_rows(batch: Batch, request: Index, position: Array) -> tuple[Array, Array | None]:
    """The rows of a request's keys at positions ≥ 0, and, in a cache, which are not holes."""
    if batch.page_size == 0:
        return batch.field(KEY_START, request) + position, None
    return batch.cache_rows(request, position)
