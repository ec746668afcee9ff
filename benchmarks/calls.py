"""One call of a public op, described without allocating its arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Random:
    """An array of normal values around `mean`; or, with `low`, of uniform ones from there to 0."""

    shape: tuple[int, ...]
    dtype: DTypeLike = jnp.bfloat16
    mean: float = 0
    low: float | None = None
    spread: float = 1

    def __call__(self, seed: int) -> Array:
        return jnp.asarray(_generator(self)(np.int32(seed)))


@functools.cache
def _generator(array: Random) -> jax.stages.Compiled:
    def draw(seed: Array) -> Array:
        key = jax.random.key(seed, impl="rbg")
        if array.low is None:
            normal = jax.random.normal(key, array.shape)
            return (normal * array.spread + array.mean).astype(array.dtype)
        return jax.random.uniform(key, array.shape, minval=array.low, maxval=0).astype(array.dtype)

    return jax.jit(draw).lower(np.int32(0)).compile()


@dataclasses.dataclass(frozen=True)
class Call:
    """`op(**state, **arrays, **options)`, with the pools or caches in `state` donated."""

    op: Callable[..., Any]
    arrays: dict[str, Any]
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def function(self, backend: str = "auto") -> Callable[[Any, Any], tuple[Any, Any]]:
        """(state, arrays) → (state, the other outputs)."""

        def run(state: dict[str, Any], arrays: dict[str, Any]) -> tuple[Any, Any]:
            results = jax.tree.leaves(self.op(**state, **arrays, **self.options, backend=backend))
            split = len(results) - len(state)
            return dict(zip(self.state, results[split:], strict=True)), results[:split]

        return run

    def shapes(self) -> tuple[Any, Any]:
        trees = (self.state, self.arrays)
        state, arrays = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trees)
        return state, arrays

    def compile(self, backend: str = "auto") -> jax.stages.Compiled:
        return jax.jit(self.function(backend), donate_argnums=0).lower(*self.shapes()).compile()

    def prepare(self, backend: str) -> jax.stages.Compiled:
        """Compiles the call, and all that `draw` needs."""
        for leaf in jax.tree.leaves((self.state, self.arrays)):
            if isinstance(leaf, Random):
                _generator(leaf)
        return self.compile(backend)

    def draw(self) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten((self.state, self.arrays))
        state, arrays = jax.tree.unflatten(
            tree,
            (x(i) if isinstance(x, Random) else jnp.asarray(x) for i, x in enumerate(leaves)),
        )
        return state, arrays
