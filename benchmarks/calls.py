"""One call of a public op, described without allocating its arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Random:
    """An array of normal values around `mean`; or, with `low`, of uniform ones from there to 0."""

    shape: tuple[int, ...]
    dtype: DTypeLike = jnp.bfloat16
    mean: float = 0
    low: float | None = None

    @functools.partial(jax.jit, static_argnums=0)
    def draw(self, key: Array) -> Array:
        if self.low is not None:
            return jax.random.uniform(key, self.shape, minval=self.low, maxval=0).astype(self.dtype)
        return (jax.random.normal(key, self.shape) + self.mean).astype(self.dtype)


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

    def draw(self) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten((self.state, self.arrays))
        state, arrays = jax.tree.unflatten(
            tree,
            (
                x.draw(jax.random.key(i, impl="rbg")) if isinstance(x, Random) else jnp.asarray(x)
                for i, x in enumerate(leaves)
            ),
        )
        return state, arrays
