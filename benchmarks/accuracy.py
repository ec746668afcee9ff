"""The distance between two results, computed on the device."""

import functools
from typing import Any

import jax

from benchmarks.calls import UNTUNED
from recurrent_jax.demo.run import distance as worst_row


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
