"""What an attention call computes: its operands, and which keys each query sees."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from pallas_kernels.batch.table import COMPUTED, KEY_END, KEY_START, Batch
from pallas_kernels.common.indexing import Index

# A running maximum starts finite, so that rows with no visible key yet never take −∞ − −∞.
NO_MAXIMUM = -3e38


class ScoreTerms(NamedTuple):
    """A bias and a mask for each score of a dense batch, in which request i is row i.

    Each broadcasts to `[batch, heads, time, key_time]`. The kernels give them no gradient.

    Attributes:
        bias: It is added to the scaled scores.
        shift: Each query's largest visible bias, which is then subtracted. Otherwise a bias such as
            −10⁹ would swamp the LSE, from which the backward pass rebuilds the weights.
        allowed: int8, and 0 where a key is hidden.
    """

    bias: Any
    shift: Any
    allowed: Any

    def apply(self, logits: Array, read: Callable[[Any], Array]) -> Array:
        """Returns some logits with their terms, where `read` gives a term's entry for each."""
        if self.bias is not None:
            logits = (logits + read(self.bias).astype(logits.dtype)) - read(self.shift)
        if self.allowed is not None:
            logits = jnp.where(read(self.allowed).astype(jnp.int32) != 0, logits, -jnp.inf)
        return logits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionInputs:
    """The operands of attention.

    Keys and values are rows: packed by request, or a cache's pages laid end to end.

    Attributes:
        k: Columns that hold neither a key nor a value are padding, and are never read.
        v: None if the values are the columns of `k` that `values` gives, as (first, end).
        k_scale, v_scale: The factors that restore the keys and values of an fp8 cache.
        shared_k: The last columns of the key, where they are the same for all heads.
        rel: A bias for each distance below the extent; or features, which `rel_proj` turns into it.
        sinks: A logit for each head, which joins its softmax as it is and has no value.
        terms: They do not go together with a soft cap or an fp8 cache.
        soft_cap: With a cap c, a scaled score s becomes c·tanh(s/c).
    """

    q: Float[Array, "tokens heads qk_dim"]
    k: Float[Array, "rows kv_heads _columns"]
    v: Float[Array, "rows kv_heads v_dim"] | None = None
    k_scale: Float[Array, " 1"] | None = None
    v_scale: Float[Array, " 1"] | None = None
    shared_k: Float[Array, "rows 1 shared_dim"] | None = None
    rel: Float[Array, "tokens heads _extent_or_features"] | None = None
    rel_proj: Float[Array, "features extent"] | None = None
    sinks: Float[Array, " heads"] | None = None
    terms: ScoreTerms | None = None
    values: tuple[int, int] = dataclasses.field(default=(0, 0), metadata={"static": True})
    soft_cap: float | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the products and the output. fp8 queries are widened to that of the keys."""
        return self.k.dtype if self.q.dtype.itemsize == 1 else self.q.dtype

    @property
    def own_dim(self) -> int:
        """How many of the key's columns are in `k`."""
        return self.q.shape[-1] - (0 if self.shared_k is None else self.shared_k.shape[-1])

    @property
    def v_columns(self) -> tuple[int, int]:
        """The first and end columns of the values, in `v` or else in `k`."""
        return self.values if self.v is None else (0, self.v.shape[-1])

    @property
    def v_dim(self) -> int:
        return self.v_columns[1] - self.v_columns[0]

    @property
    def extent(self) -> int:
        """The number of distances that have a relative bias; 0 without one."""
        source = self.rel if self.rel_proj is None else self.rel_proj
        return 0 if source is None else source.shape[-1]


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
        """Whether queries see keys, given positions that broadcast together."""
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

    @property
    def mirrored(self) -> "Mask":
        """The mask that says which queries a key is seen by."""
        return Mask(behind=self.ahead, ahead=self.behind)

    def visible_range(self, oldest: Array, newest: Array, keys: Index) -> tuple[Array, Array]:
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


def failed(batch: Batch, request: Index) -> Array:
    """Whether a request has failed; see `Batch.failed`. Packed keys have no table to outrun."""
    return batch.failed(request) if batch.page_size else jnp.bool_(False)


def most_keys(inputs: AttentionInputs, batch: Batch) -> int:
    """A static bound on the keys of one request."""
    if batch.page_size == 0:
        return len(inputs.k)
    return batch.most_cached


def key_rows(batch: Batch, request: Index, position: Array) -> tuple[Array, Array | None]:
    """The rows of a request's keys at positions ≥ 0, and, in a cache, which are not holes."""
    if batch.page_size == 0:
        return batch.field(KEY_START, request) + position, None
    return batch.cache_rows(request, position)
