"""The indexer that chooses the keys of a sparse MLA layer, in plain JAX."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from recurrent_jax.layers.base import LayerIndex
from recurrent_jax.layers.config import Config
from recurrent_jax.layers.rope import Rope, rotate
from recurrent_jax.layers.weights import (
    Arrays,
    Parameter,
    Parameters,
    along,
    gains,
    linear,
    project,
    rms_norm,
    split_heads,
)
from recurrent_jax.ops.mla.docstrings import MLA
from recurrent_jax.ops.packed import narrow_einsum, put, repeat
from recurrent_jax.ops.varying import vary
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.plan import Plan, batch_of

_QUERIES = 64  # The queries that are scored at once.
_EPS = 1e-6


@documented(MLA)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Indexer(Config):
    """Chooses the keys of a sparse `MLA` layer, by giving key j the score Σₕ wₕ·relu(qₕ·kⱼ).

    The choice has no gradient, so a loss on the layer's output does not train the indexer. Its
    weights and its cache are among those of the `MLA` layer.

    Attributes:
        heads: The number of its query heads, which share one key.
        dim: The size of a query and of the key.
        top_k: How many of the best keys a token keeps.
        rope: A `Rope`, which rotates the first channels of queries and keys. None, the default,
            leaves positions out.

    $sparse_paper
    """

    heads: int
    dim: int
    top_k: int
    rope: Rope | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope and self.rope.dim > self.dim:
            raise ValueError(f"Indexer.rope turns {self.rope.dim} channels of dim={self.dim}")


class Queries(NamedTuple):
    q: Array  # [*tokens, heads, dim]
    weights: Array  # [*tokens, heads]


def parameters(indexer: Indexer, hidden: int, q_rank: int) -> Parameters:
    return {
        **linear("index_q_proj", q_rank, indexer.heads * indexer.dim),
        **linear("index_k_proj", hidden, indexer.dim),
        **gains(index_k_norm=indexer.dim),
        "index_k_norm_bias": Parameter("bias", (indexer.dim,)),
        **linear("index_weight_proj", hidden, indexer.heads),
    }


def operands(
    indexer: Indexer, weights: Arrays, x: Array, q_latent: Array, positions: Array
) -> tuple[Queries, Array]:
    """Projects the queries, and keys `[*tokens, dim]`. Scores are only ranked, so are unscaled."""
    q = split_heads(project(weights, "index_q_proj", q_latent), indexer.heads)
    k = project(weights, "index_k_proj", x).astype(jnp.float32)
    k = rms_norm(k - k.mean(axis=-1, keepdims=True), weights["index_k_norm"], _EPS)
    k = (k + along(weights["index_k_norm_bias"].astype(k.dtype), k)).astype(x.dtype)
    q, k = (rotate(indexer.rope, u, positions) for u in (q, k[..., None, :]))
    return lax.stop_gradient((Queries(q, project(weights, "index_weight_proj", x)), k[..., 0, :]))


def choose(top_k: int, queries: Queries, keys: Array, seen: Array) -> Array:
    """Returns the best keys that each query sees, as `[queries, k]`; −1 where they run out."""
    q, weights = queries
    products = narrow_einsum("qhd,kd->qhk", q, keys.astype(q.dtype))
    scores = jnp.sum(weights.astype(jnp.float32)[..., None] * jax.nn.relu(products), axis=1)
    best, chosen = lax.top_k(jnp.where(seen, scores, -jnp.inf), min(top_k, len(keys)))
    return jnp.where(best > -jnp.inf, chosen, -1)


def dense_bias(top_k: int, queries: Queries, keys: Array, distance: Array) -> Array:
    """Returns the bias for `biased_attention`: 0 on the chosen keys, and −∞ on the others."""
    chosen = choose(top_k, queries, keys, distance >= 0)
    place = (
        jnp.arange(len(chosen), dtype=jnp.int32)[:, None],
        jnp.where(chosen < 0, len(keys), chosen),
    )
    return jnp.full(distance.shape, -jnp.inf, jnp.float32).at[place].set(0, mode="drop")[None]


def choose_paged(
    top_k: int, queries: Queries, cache: Array, plan: Plan, layer: LayerIndex
) -> Array:
    """Runs `choose` for each packed token, over the whole width of its request's page table.

    Requests are cut into tiles of queries, each of which gathers its keys once.
    """
    table, bounds, positions = plan.page_table, plan.cu_seqlens, plan.positions
    tokens, page_size = len(positions), cache.shape[-2]
    context, size = table.shape[1] * page_size, min(_QUERIES, batch_of(plan).longest)
    group = min(_QUERIES // size, plan.capacity.requests)
    tiles = -(-plan.lengths // size)
    passed = jnp.cumsum(tiles, dtype=jnp.int32)

    def tile(number: Array) -> tuple[Array, Array, Array]:
        request = jnp.minimum(jnp.sum(passed <= number), len(table) - 1)
        rows = (
            bounds[request]
            + (number - passed[request] + tiles[request]) * size
            + jnp.arange(size, dtype=jnp.int32)
        )
        own, position = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), (queries, positions))
        pages = table[request]
        keys = cache[pages] if layer is None else cache[layer, pages]
        seen = (jnp.arange(context, dtype=jnp.int32)[None] <= position[:, None]) & jnp.repeat(
            pages >= 0, page_size
        )[None]
        return rows, rows < bounds[request + 1], choose(top_k, own, keys.reshape(context, -1), seen)

    def some(i: Array, chosen: Array) -> Array:
        return put(chosen, *jax.vmap(tile)(i * group + jnp.arange(group, dtype=jnp.int32)))

    blank = jnp.full((tokens, min(top_k, context)), -1, jnp.int32)
    return repeat(-(-passed[-1] // group), some, vary(blank, like=(queries, cache, layer)))
