"""A cheap check of a case's output: some of its tokens, straight from the formula in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks import accuracy
from benchmarks.builders.shaped import page_table
from benchmarks.calls import Call
from benchmarks.shapes import Shape

_TOKENS = 32


def error(call: Call, shape: Shape, arrays: dict[str, Any], out: Array) -> Array:
    """The worst relative L2 error of the sampled tokens, or ∞ if any token's is not finite."""
    ends = np.cumsum(shape.lengths)
    rows = np.random.default_rng(0).permutation(ends[-1])[:_TOKENS]
    rows = np.union1d(rows, [0, ends[-1] - 1])
    requests = np.searchsorted(ends, rows, side="right")
    positions = np.array(shape.keys)[requests] - (ends[requests] - rows)
    pages = page_table(shape)[requests, : max(shape.pages)]
    attend = functools.partial(_attend, arrays, call.options)
    expected = lax.map(lambda x: attend(*x), (arrays["q"][rows], positions, pages))
    return jnp.where(jnp.isfinite(out).all(), accuracy.worst_row(out[rows], expected), jnp.inf)


def _attend(
    arrays: dict[str, Any], options: dict[str, Any], q: Array, position: Array, pages: Array
) -> Array:
    def read(name: str) -> Array:
        rows = lax.collapse(arrays[name][pages], 0, 2).astype(jnp.float32)
        return rows.reshape(len(rows), -1, rows.shape[-1])

    if "cache" in arrays:
        k = read("cache")
        v = k[..., : options["rank"]]
    else:
        k, v = read("k_cache"), read("v_cache")
    product = functools.partial(jnp.einsum, precision="highest")
    grouped = q.astype(jnp.float32).reshape(k.shape[1], -1, q.shape[-1])
    scores = options.get("scale", q.shape[-1] ** -0.5) * product("hgd,khd->hgk", grouped, k)
    distance = position - jnp.arange(len(k))
    visible = (distance >= 0) & (distance < (options["window"] or len(k)))
    weights = jax.nn.softmax(scores, where=visible)
    return lax.collapse(product("hgk,khd->hgd", weights, v), 0, 2)
