"""Gives an op's implementations their rules for differentiation and for `jax.vmap`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels.common.backends import Implementation
from recurrent_jax.ops.dims import Dims, has_batch, present
from recurrent_jax.ops.packed import scan_some


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Restores JAX's default promotion of ranks and dtypes, whatever the caller has set."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def with_backward(
    run: Implementation,
    forward: Implementation,
    backward: Implementation,
    reason: str,
    names: Sequence[str],
) -> Implementation:
    """Gives `run` a custom VJP from the two halves of a `Backward`.

    All three must come from `with_vmap`. Forward mode and higher derivatives raise, with `reason`.
    With `names`, `forward` keeps all its results, which get those names for `jax.checkpoint`.
    """
    forward, backward = (without_derivatives(half, reason) for half in (forward, backward))

    def save(*arrays: Any) -> tuple[Any, Any]:
        results, kept = forward(*arrays)
        if names:  # The results come from the named arrays, so that saving those spares the kernel.
            kept = with_names(kept, names)
            results = tuple(x if x is None else own for x, own in zip(results, kept, strict=True))
        return results, (arrays, kept)

    def restore(saved: Any, cotangents: Any) -> Any:
        return summed_like(backward(*saved, cotangents), saved[0])

    wrapped = jax.custom_vjp(lambda *arrays: run(*arrays))
    wrapped.defvjp(save, restore)
    return lambda *arrays: wrapped(*jax.tree.map(lambda x: _reverse_only(x, reason), arrays))


def summed_like(cotangents: Any, arrays: tuple[Any, ...]) -> Any:
    """Sums the leading axis that `Backward.run` gives to each parameter's cotangent."""

    def total(cotangent: Array | None, x: Array) -> Array | None:
        if cotangent is None or cotangent.ndim == x.ndim:
            return cotangent
        return cotangent.sum(axis=0).astype(x.dtype)

    return jax.tree.map(total, tuple(cotangents), arrays, is_leaf=lambda x: x is None)


def with_names(results: Sequence[Array | None], names: Sequence[str]) -> tuple[Any, ...]:
    return tuple(map(checkpoint_name, results, names))


def with_derivatives(run: Implementation, formula: Implementation) -> Implementation:
    """Gives `run`, which must come from `with_vmap`, the derivatives of `formula`.

    Under `vmap`, JAX assumes that a function and its rule put the mapped axis in the same place.
    They do, since the rule's values are those of `run`, which always puts it first.
    """
    wrapped = jax.custom_jvp(lambda *arrays: run(*arrays))

    @wrapped.defjvp
    def rule(arrays: Any, tangents: Any) -> tuple[Any, Any]:
        # This is traced after the call has returned, and so under the caller's promotion rules.
        with usual_promotion():
            return wrapped(*arrays), jax.jvp(formula, arrays, tangents)[1]

    return wrapped


def without_derivatives(run: Implementation, reason: str) -> Implementation:
    wrapped = jax.custom_jvp(lambda *arrays: run(*arrays))
    wrapped.defjvp(functools.partial(_refuse, reason=reason))
    return wrapped


def with_vmap(
    kernel: Implementation, dims: Dims | None, fits: Callable[..., bool]
) -> Implementation:
    """Gives `kernel` a `vmap` rule: one larger batch if possible, or else one entry at a time.

    So a mapped kernel is the same program as any other, which Pallas's own rule would not give.

    Args:
        dims: None if the op has no batch axis.
        fits: Says whether the kernel takes arrays of some shapes.
    """
    wrapped = jax.custom_batching.custom_vmap(lambda *arrays: kernel(*arrays))

    @wrapped.def_vmap
    def rule(size: int, mapped: Any, *arrays: Any) -> tuple[Any, Any]:
        mapped = tuple(mapped)
        results = None
        batched = dims and jax.tree.map(has_batch, present(dims.arrays, arrays))
        if dims and all(map(operator.le, *map(jax.tree.leaves, (mapped, batched)))):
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


def _refuse(*_: Any, reason: str) -> Any:
    raise NotImplementedError(reason)


def _reverse_only(x: Array, reason: str) -> Array:
    """Passes `x` through, and makes forward mode raise `reason`: JAX's error names no remedy."""
    return _PRIMAL.bind(x, reason=reason) if jnp.issubdtype(x.dtype, jnp.floating) else x


# Two identities. With `custom_jvp` as the first, `vmap` inside `grad` would reach the second.
_PRIMAL, _TANGENT = Primitive("reverse_only"), Primitive("reverse_only_tangent")
_PRIMAL.def_impl(lambda x, reason: x)
_PRIMAL.def_abstract_eval(lambda x, reason: x)
mlir.register_lowering(_PRIMAL, lambda _, x, reason: [x])
batching.defvectorized(_PRIMAL)
ad.defjvp(_PRIMAL, lambda tangent, _, reason: _TANGENT.bind(tangent, reason=reason))

_TANGENT.def_impl(_refuse)
_TANGENT.def_abstract_eval(lambda x, reason: x)
mlir.register_lowering(_TANGENT, _refuse)
batching.primitive_batchers[_TANGENT] = ad.primitive_jvps[_TANGENT] = _refuse
ad.primitive_transposes[_TANGENT] = lambda cotangent, _, reason: [cotangent]
