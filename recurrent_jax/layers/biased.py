"""Dense causal attention with a bias on each score, in differentiable `jax.numpy`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from recurrent_jax.ops.documents import map_tiles, starts_of, tile_bounds
from recurrent_jax.ops.packed import einsum, keep, split_time

_QUERIES = 64


def biased_attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Callable[[Any, Any, Array], Array],
    of_queries: Any,
    of_sequence: Any = None,
    *,
    segment_ids: Array | None,
    scale: float,
    window: int | None = None,
) -> Array:
    """Runs causal attention a tile of queries at a time. Gradients recompute each tile's scores.

    Args:
        bias: Takes a tile's rows of `of_queries`, its sequence's entry of `of_sequence`, and the
            distances `[queries, keys]`. Gives `[heads or 1, queries, keys]`, which may hold −∞.
            A key of another document has a distance of −1.
    """
    time, heads = q.shape[1:3]
    size = min(_QUERIES, time)
    reach = min(time, window or time)
    documents, mixed = tile_bounds(None if segment_ids is None else starts_of(segment_ids), size)

    def sequence(
        q: Array, k: Array, v: Array, of_queries: Any, of_sequence: Any, documents: Any
    ) -> Array:
        def attend(tile: tuple[Array, Any, Array, Any]) -> Array:
            q, rows, positions, document = tile
            size, span = len(q), min(time, len(q) + reach - 1)
            first = jnp.maximum(positions[-1] + 1 - span, 0)
            keys, values = (lax.dynamic_slice_in_dim(x, first, span) for x in (k, v))
            times = first + jnp.arange(span, dtype=jnp.int32)
            distance = positions[:, None] - times[None]
            if document:
                own = (times >= document[0][0]) & (times < document[1][0])
                keys, values = keep(own, keys), keep(own, values)
                distance = jnp.where(own[None], distance, -1)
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
        return map_tiles(attend, (tiles, rows, positions, documents), mixed).reshape(
            -1, heads, v.shape[-1]
        )[:time]

    return jax.vmap(sequence)(q, k, v, of_queries, of_sequence, documents)
