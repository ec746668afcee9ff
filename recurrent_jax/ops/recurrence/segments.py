"""The log-decays between the tokens of a chunk, with a gradient that does not cancel."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.indexing import iota


@jax.custom_jvp
def segment_sums(terms: Array) -> Array:
    """Sums `terms[r]` over s < r ≤ t, from `[heads, size, channels]` to `[heads, t, s, channels]`.

    The result is −∞ where s > t, so that its exponential is causal.
    """
    sums, causal = jnp.cumsum(terms, axis=1), jnp.tri(terms.shape[1], dtype=jnp.bool_)
    return jnp.where(causal[None, :, :, None], sums[:, :, None] - sums[:, None], -jnp.inf)


@segment_sums.defjvp
def _by_terms(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Gives each term the gradient of just the segments that hold it.

    Differentiating the difference would add every later segment's gradient and subtract it again.
    Under a strong decay, the rounding left by that is larger than the term's own gradient.
    """
    (terms,), (tangent,) = primals, tangents
    token = iota(terms.shape[1])
    t, s, r = token[:, None, None], token[None, :, None], token[None, None]
    holds = ((s < r) & (r <= t)).astype(tangent.dtype)
    change = jnp.einsum("tsr,hrc->htsc", holds, tangent, precision=lax.Precision.HIGHEST)
    return segment_sums(terms), change
