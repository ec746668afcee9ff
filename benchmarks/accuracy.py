"""The distance between two results, computed on the device."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def distance(got: Any, expected: Any) -> float:
    """The worst relative L2 error of a token, slot or page, over a pytree. NaN is infinite."""
    return max(map(float, jax.tree.leaves(jax.tree.map(_worst_row, got, expected))))


@jax.jit
def _worst_row(got: Array, expected: Array) -> Array:
    got, expected = (x.astype(jnp.float32).reshape(len(x), -1) for x in (got, expected))
    error, size = (jnp.linalg.norm(x, axis=1) for x in (got - expected, expected))
    typical = jnp.sqrt(jnp.mean(size**2)) / 2  # Rows near zero are judged against the others.
    return jnp.max(jnp.nan_to_num(error / jnp.maximum(size, typical), nan=jnp.inf))
