"""Dense causal attention with a bias on each score, in differentiable `jax.numpy`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from recurrent_jax.ops.packed import einsum, split_time

_QUERIES = 64


def biased_attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Callable[[Any, Any, Array], Array],
    of_queries: Any,
    of_sequence: Any = None,
    *,
    scale: float,
    window: int | None = None,
) -> Array:
    """Runs causal attention a tile of queries at a time. Gradients recompute each tile's scores.

    Args:
        bias: Takes a tile's rows of `of_queries`, its sequence's entry of `of_sequence`, and the
            distances `[queries, keys]`. Gives `[heads or 1, queries, keys]`, which may hold −∞.
    """
    time, heads = q.shape[1:3]
    size = min(_QUERIES, time)
    reach = min(time, window or time)
    span = min(time, size + reach - 1)

    def sequence(q: Array, k: Array, v: Array, of_queries: Any, of_sequence: Any) -> Array:
        @jax.checkpoint
        def attend(tile: tuple[Array, Any, Array]) -> Array:
            q, rows, positions = tile
            first = jnp.maximum(positions[-1] + 1 - span, 0)
            keys, values = (lax.dynamic_slice_in_dim(x, first, span) for x in (k, v))
            distance = positions[:, None] - (first + jnp.arange(span, dtype=jnp.int32))[None]
            grouped = q.reshape(size, k.shape[1], -1, q.shape[-1])
            scores = einsum("qhgd,khd->hgqk", grouped, keys, like=q)
            biased = scale * scores.reshape(heads, size, span) + bias(rows, of_sequence, distance)
            seen = (distance >= 0) & (distance < reach)
            weights = jax.nn.softmax(jnp.where(seen[None], biased, -jnp.inf)).reshape(scores.shape)
            return einsum("hgqk,khd->qhgd", weights, values, like=q).astype(q.dtype)

        tiles, rows = jax.tree.map(lambda x: split_time(x, size), (q, of_queries))
        # The last tile's spare queries repeat the last position, so that each sees some key.
        positions = jnp.minimum(jnp.arange(len(tiles) * size, dtype=jnp.int32), time - 1).reshape(
            -1, size
        )
        return lax.map(attend, (tiles, rows, positions)).reshape(-1, heads, v.shape[-1])[:time]

    return jax.vmap(sequence)(q, k, v, of_queries, of_sequence)
