"""Gives an op's implementations their rules for differentiation and for `jax.vmap`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from recurrent_jax.ops.packed import scan_some

Implementation: TypeAlias = Callable[..., Any]
# (fn, *arrays) → the arrays, with `fn` applied to those whose first axis is the batch.
MapBatch: TypeAlias = Callable[..., tuple[Any, ...]]


def with_derivatives(run: Implementation, formula: Implementation) -> Implementation:
    """`run`, differentiated as `formula` is. `run` must come from `with_vmap`.

    Under `vmap`, JAX takes it on trust that a function and its rule put the mapped axis in the same
    place. They do, since the rule's values are those of `run`, which always puts it first.
    """
    wrapped = jax.custom_jvp(lambda *arrays: run(*arrays))
    wrapped.defjvp(lambda x, tangents: (wrapped(*x), jax.jvp(formula, x, tangents)[1]))
    return wrapped


def without_derivatives(run: Implementation, reason: str) -> Implementation:
    def refuse(*_: Any) -> Any:
        raise NotImplementedError(reason)

    wrapped = jax.custom_jvp(lambda *arrays: run(*arrays))
    wrapped.defjvp(refuse)
    return wrapped


def with_vmap(
    kernel: Implementation, map_batch: MapBatch | None, fits: Callable[..., bool]
) -> Implementation:
    """`kernel`, mapped as one larger batch where it can be, and otherwise one entry at a time.

    So a mapped kernel is the same program as any other, which Pallas's own rule would not give.

    Args:
        map_batch: None if the op has no batch axis. Otherwise every result has it too.
        fits: Whether the kernel takes arrays of some shapes.
    """
    wrapped = jax.custom_batching.custom_vmap(lambda *arrays: kernel(*arrays))

    @wrapped.def_vmap
    def rule(size: int, mapped: Any, *arrays: Any) -> tuple[Any, Any]:
        mapped = tuple(mapped)
        results = None
        if map_batch and not any(jax.tree.leaves(map_batch(lambda _: False, *mapped))):
            batched = map_batch(lambda _: True, *mapped)
            merged = jax.tree.map(lambda *leaf: _merge(size, *leaf), arrays, mapped, batched)
            if size and fits(*merged):
                results = jax.tree.map(
                    lambda y: y.reshape(size, -1, *y.shape[1:]), wrapped(*merged)
                )
        if results is None:
            _, results = scan_some(lambda _, entry: (None, wrapped(*entry)), None, arrays, mapped)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def _merge(size: int, x: Array, mapped: bool, batched: bool) -> Array:
    if not batched:
        return x
    entries = x if mapped else jnp.broadcast_to(x, (size, *x.shape))
    return lax.collapse(entries, 0, 2)
