"""One step on the device, and the drafts that it checks."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import recurrent_jax as rj
from examples.serving.model import Model, Tree

_LONGEST_NGRAM, _LOOKBACK = 3, 1024


class Sampling(NamedTuple):
    """Each request's options, as `[requests]`. A temperature of 0 takes the likeliest token."""

    temperatures: ArrayLike
    seeds: ArrayLike


def ngram_drafts(tokens: list[int], count: int) -> list[int]:
    """What followed the last few tokens the last time that they occurred."""
    for n in range(_LONGEST_NGRAM, 0, -1) if count > 0 else ():
        for end in range(len(tokens) - 1, max(n, len(tokens) - _LOOKBACK) - 1, -1):
            if tokens[end - 1] == tokens[-1] and tokens[end - n : end] == tokens[-n:]:
                return tokens[end : end + count]
    return []


@functools.partial(jax.jit, static_argnames=("model", "mixed"), donate_argnames="caches")
def sampling_step(
    model: Model,
    weights: Tree,
    caches: list[Tree],
    tokens: Array,
    rows: Array,
    sampling: Sampling,
    plan: rj.Plan,
    mixed: bool,
) -> tuple[Array, Array, list[Tree]]:
    """Samples after each of `rows`, keeps the drafts that agree, and commits the states.

    Args:
        rows: `[requests, 1 + drafts]`: the packed rows of each request's last real token and its
            drafts. Where they run out, the last repeats.

    Returns:
        The samples, how many of them each request keeps, and the caches.
    """
    x, caches, records = model.forward(weights, caches, tokens, plan, mixed=mixed)
    logits = model.logits(weights, x[rows])
    sampled = jax.vmap(_sample)(logits, plan.positions[rows], *sampling)
    agrees = (rows[:, 1:] > rows[:, :-1]) & (tokens[rows[:, 1:]] == sampled[:, :-1])
    accepted = 1 + jnp.cumprod(agrees, axis=1).sum(axis=1)
    if plan.capacity.speculative_tokens:
        caches = model.commit(records, caches, plan, accepted)
    return sampled, accepted, caches


def _sample(logits: Array, positions: Array, temperature: ArrayLike, seed: ArrayLike) -> Array:
    """Samples one request's tokens, by adding Gumbel noise to their logits.

    The noise depends only on the seed and the position. So a draft is kept exactly when it is the
    token that the request would have drawn anyway.
    """
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), positions)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[-1:]))(keys)
    return (logits + temperature * noise).argmax(axis=-1)
