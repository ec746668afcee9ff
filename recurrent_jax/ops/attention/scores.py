"""The soft cap, the terms, the sinks and the online softmax, for `reference` and `xla`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.inputs import AttentionInputs, ScoreTerms

SoftmaxState: TypeAlias = tuple[Array, Array, Array]  # The output, the maximum and the total.


def capped(scores: Array, soft_cap: float | None) -> Array:
    return scores if soft_cap is None else soft_cap * jnp.tanh(scores / soft_cap)


def add_scores(
    state: SoftmaxState, scores: Array, times_values: Callable[[Array], Array]
) -> SoftmaxState:
    """Adds a block of masked scores, whose last axis is the keys, to an online softmax."""
    output, maximum, total = state
    peak = lax.stop_gradient(jnp.maximum(maximum, scores.max(axis=-1)))
    weights, shrink = jnp.exp(scores - peak[..., None]), jnp.exp(maximum - peak)
    output = output * shrink[..., None] + times_values(weights)
    return output, peak, total * shrink + weights.sum(axis=-1)


def with_sinks(out: Array, lse: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Adds a logit with no value to each softmax. `sinks` broadcasts against `lse`.

    The results and their derivatives hold for infinite sinks, where those of `logaddexp` do not.
    """
    if sinks is None:
        return out, lse
    blind, leads = lse == -jnp.inf, sinks > lse
    gap = jnp.where(blind, jnp.inf, sinks - jnp.where(blind, 0, lse))
    lesser = jnp.exp(jnp.where(leads | blind, -gap, gap))
    return out * jax.nn.sigmoid(-gap)[..., None], jnp.where(leads, sinks, lse) + jnp.log1p(lesser)


def over_rows(attend: Callable[..., Any], inputs: AttentionInputs, more: Any) -> Any:
    """Maps `attend(q, k, v, more, terms)` over the rows of a dense batch."""
    axes = jax.tree.map(lambda x: 0 if len(x) > 1 else None, inputs.terms)
    terms = jax.tree.map(lambda x: x if len(x) > 1 else x[0], inputs.terms)
    return jax.vmap(attend, (0, 0, 0, 0, axes))(inputs.q, inputs.k, inputs.v, more, terms)


def with_terms(terms: ScoreTerms | None, logits: Array, queries: Array, keys: Array) -> Array:
    """Applies one row's terms to logits `[heads, queries, keys]`, given their places in the row."""

    def read(term: Array) -> Array:
        for axis, index in ((1, queries), (2, keys)):
            term = jnp.take(term, index, axis, mode="clip") if term.shape[axis] > 1 else term
        return term

    return logits if terms is None else terms.apply(logits, read)
