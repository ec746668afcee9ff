"""Copies slots and pages within a pool or cache."""

from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from recurrent_jax.plans.metadata import (
    Ints,
    device_vector,
    first_repeat,
    first_where,
    is_traced,
    vector,
)

Moves: TypeAlias = tuple[Ints, Ints]  # The sources, and their targets.


def checked_moves(name: str, moves: Any, size: int) -> tuple[Array, Array]:
    """Returns the sources and targets, with `size` for a source that is invalid or no target.

    Concrete numbers are refused if they are invalid. Traced ones cannot be.
    """
    if not isinstance(moves, tuple | list) or len(moves) != 2:
        raise TypeError(f"{name} must be a pair (sources, targets), got {moves!r}")
    sources = device_vector(f"{name}'s sources", moves[0])
    targets = device_vector(f"{name}'s targets", moves[1], len(sources), "as the sources")
    if not is_traced(moves):
        both = np.stack([vector(name, x) for x in moves])
        both = both[:, (both >= 0).all(axis=0)]
        if (i := first_where(both.ravel() >= size)) is not None:
            raise ValueError(f"{name} names {both.flat[i]}, and the cache has {size}")
        if (target := first_repeat(both[1])) is not None:
            raise ValueError(f"{name} has two sources for the target {target}")
    targets = jnp.where((sources >= 0) & (targets >= 0), targets, size)
    repeats = (targets[:, None] == targets[None]).sum(axis=1) > 1
    return jnp.where(repeats | (sources < 0), size, sources), targets


def copy_entries(array: Array, sources: Array, targets: Array, *, stacked: bool) -> Array:
    """Reads every source before it writes any target. An invalid source reads as NaN."""
    layers = (slice(None),) * stacked
    entries = array.at[*layers, sources].get(mode="fill", fill_value=np.nan)
    return array.at[*layers, targets].set(entries, mode="drop")
