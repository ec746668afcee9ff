"""The distance between two results, computed on the device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.calls import UNTUNED


def distance(got: Any, expected: Any) -> float:
    """The worst relative L2 error of a token, slot or page, over a pytree. NaN is infinite."""
    pairs = zip(*map(jax.tree.leaves, (got, expected)), strict=True)
    return max(float(run(*pair)) for run, pair in zip(prepare(got, expected), pairs, strict=True))


def prepare(got: Any, expected: Any) -> list[jax.stages.Compiled]:
    """Compiles what `distance` needs for results of these shapes."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (got, expected))
    return list(map(_compiled, *map(jax.tree.leaves, shapes)))


@functools.cache
def _compiled(got: Any, expected: Any) -> jax.stages.Compiled:
    return jax.jit(worst_row).lower(got, expected).compile(UNTUNED)


def worst_row(got: jax.Array, expected: jax.Array) -> jax.Array:
    """Rows that are smaller than the typical one are judged against that."""
    rows = len(expected), -1
    got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
    error = jnp.linalg.norm((got - expected).reshape(rows), axis=1)
    size = jnp.linalg.norm(expected.reshape(rows), axis=1)
    relative = error / jnp.maximum(size, jnp.sqrt(jnp.mean(size**2)) / 2 + 1e-30)
    return jnp.where(jnp.isnan(relative), jnp.inf, relative).max()
