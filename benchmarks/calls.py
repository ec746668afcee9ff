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

import recurrent_jax as rj

# XLA's autotuning would run on the GPU while another process is timed. Products go to cuBLAS.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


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

    return jax.jit(draw).lower(np.int32(0)).compile(UNTUNED)


@dataclasses.dataclass(frozen=True)
class Call:
    """`op(**state, **arrays, **options)`, with the pools or caches in `state` donated."""

    op: Callable[..., Any]
    arrays: dict[str, Any]
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    compiler_options: dict[str, Any] = dataclasses.field(default_factory=dict)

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
        lowered = jax.jit(self.function(backend), donate_argnums=0).lower(*self.shapes())
        return lowered.compile(UNTUNED | self.compiler_options)

    def backend(self) -> str:
        """What `auto` chooses for the call's first op."""
        return rj.backends_of(self.function(), *self.shapes())[0][1]

    def prepare(self, backend: str) -> jax.stages.Compiled:
        """Compiles the call, and all that `draw` needs."""
        for leaf in jax.tree.leaves((self.state, self.arrays)):
            if isinstance(leaf, Random):
                _generator(leaf)
        return self.compile(backend)

    def draw(self) -> tuple[Any, Any]:
        state, arrays = _drawn((self.state, self.arrays))
        return state, arrays

    def draw_state(self) -> Any:
        """The same as `draw`'s, for a second call that donates it."""
        return _drawn(self.state)


def _drawn(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    arrays = (x(i) if isinstance(x, Random) else jnp.asarray(x) for i, x in enumerate(leaves))
    return jax.block_until_ready(jax.tree.unflatten(structure, arrays))


def retyped(call: Call, dtype: DTypeLike) -> Call:
    """The call with `dtype` in place of bfloat16."""

    def change(x: Any) -> Any:
        matches = isinstance(x, Random) and x.dtype == jnp.bfloat16
        return dataclasses.replace(x, dtype=dtype) if matches else x

    arrays, state = jax.tree.map(change, (call.arrays, call.state))
    return dataclasses.replace(call, arrays=arrays, state=state)
