"""The indexer's operands, and the rule by which every backend ranks its scores."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tracing import Ref

_LEAST = float(jnp.finfo(jnp.float32).min)


class IndexerInputs(NamedTuple):
    """A token gives key j the score Σₕ weightsₕ·relu(qₕ·kⱼ)."""

    q: Ref  # [tokens, heads, dim]
    weights: Ref  # [tokens, heads]
    cache: Ref  # [rows, at least dim]


def ranked(scores: Array, visible: Array) -> Array:
    """Returns float32 scores in a total order, in which only the hidden keys have −∞.

    NaN counts as +∞, and −0 as 0. It runs in a kernel or outside.
    """
    ordered = jnp.where(scores == 0, 0, jnp.maximum(scores, _LEAST))
    return jnp.where(visible, jnp.where(jnp.isnan(scores), jnp.inf, ordered), -jnp.inf)
