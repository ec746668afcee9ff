"""Integer arithmetic on sizes and indices, inside a kernel or outside."""

from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util

Index: TypeAlias = int | Array

source_info_util.register_exclusion(__file__)  # Errors name the line that called into this file.


def cdiv(a: Index, b: Index) -> Array:
    """⌈a / b⌉ for a ≥ 0."""
    return div(a + (b - 1), b)


def div(a: Index, b: Index) -> Array:
    """⌊a / b⌋ for a ≥ 0, without the sign corrections of `//`."""
    a, b = jnp.broadcast_arrays(jnp.asarray(a, jnp.int32), jnp.asarray(b, jnp.int32))
    return lax.div(a, b)


def divide(a: Index, b: Index) -> tuple[Array, Array]:
    """Returns the quotient and the remainder, for a ≥ 0."""
    quotient = div(a, b)
    return quotient, a - quotient * b


def remainder(a: Array, b: int) -> Array:
    """a mod b for a ≥ 0. It is unsigned, which spares the instructions for a negative a."""
    return lax.rem(a.astype(jnp.uint32), jnp.uint32(b)).astype(jnp.int32)


def tile_size(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The power of two that covers `size`, within the bounds. Tensor cores need at least 16."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


def iota(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)
