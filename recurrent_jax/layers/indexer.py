"""The indexer that chooses the keys of a sparse MLA layer: its weights and its operands."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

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
from recurrent_jax.ops.mla.indexer import index_scores
from recurrent_jax.plans.docstrings import documented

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


def dense_bias(top_k: int, queries: Queries, keys: Array, distance: Array) -> Array:
    """Returns the bias for `biased_attention`: 0 on the chosen keys, and −∞ on the others."""
    scores = index_scores(*queries, keys, distance >= 0)
    # `lax.top_k` would gather a batch that is split over devices.
    chosen = jnp.argsort(-scores, axis=-1, stable=True)[:, :top_k]
    best = jnp.take_along_axis(scores, chosen, axis=-1)
    place = (
        jnp.arange(len(chosen), dtype=jnp.int32)[:, None],
        jnp.where(best > -jnp.inf, chosen, len(keys)),
    )
    return jnp.full(distance.shape, -jnp.inf, jnp.float32).at[place].set(0, mode="drop")[None]
