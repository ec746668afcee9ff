"""Gives an op backward kernels, and keeps its forward mode and its higher derivatives.

`jax.custom_vjp` would refuse those. Here the op's tangent is one linear primitive, which runs as
the derivative of the op's formula, and is transposed into the kernels. So a gradient keeps only
the op's inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from pallas_kernels.common.backends import Implementation
from recurrent_jax.ops.transforms import summed_like, usual_promotion, with_derivatives

# (a point, vectors at it) → other vectors. It is linear in the vectors.
_Map: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def with_transpose(
    run: Implementation, backward: Implementation, formula: Implementation
) -> Implementation:
    """Gives `run` the derivatives of `formula`, but takes gradients from `backward`.

    `backward` is a `Backward.run` that needs nothing kept. It and `run` must come from `with_vmap`.
    """
    wrapped = jax.custom_jvp(lambda *arrays: run(*arrays))

    @wrapped.defjvp
    def rule(arrays: Any, tangents: Any) -> tuple[Any, Any]:
        results = wrapped(*arrays)
        point, structure = jax.tree.flatten(arrays)
        outputs, varies = jax.tree.structure(results), list(map(_is_float, point))

        def floats(leaves: Sequence[Array]) -> list[Array]:
            return [x for x, flag in zip(leaves, varies, strict=True) if flag]

        def of_floats(point: Sequence[Array]) -> Callable[[list[Array]], list[Array]]:
            def apply(values: list[Array]) -> list[Array]:
                given = iter(values)
                leaves = (next(given) if flag else x for x, flag in zip(point, varies, strict=True))
                return jax.tree.leaves(formula(*jax.tree.unflatten(structure, leaves)))

            return apply

        # These are traced after the call has returned, and so under the caller's promotion rules.
        @usual_promotion()
        def push(point: Sequence[Array], vectors: Sequence[Array]) -> list[Array]:
            return list(jax.jvp(of_floats(point), (floats(point),), (list(vectors),))[1])

        @usual_promotion()
        def pull(point: Sequence[Array], vectors: Sequence[Array]) -> list[Array]:
            return list(jax.vjp(of_floats(point), floats(point))[1](list(vectors))[0])

        def on_kernels(point: Sequence[Array], vectors: Sequence[Array]) -> list[Array]:
            arrays = jax.tree.unflatten(structure, point)
            cotangents = backward(arrays, None, jax.tree.unflatten(outputs, vectors))
            return jax.tree.leaves(summed_like(cotangents, arrays))

        transpose = with_derivatives(on_kernels, pull)
        changes = _linear(push, transpose, point, floats(jax.tree.leaves(tangents)))
        return results, jax.tree.unflatten(outputs, changes)

    return wrapped


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _linear(apply: _Map, transpose: _Map, point: Sequence[Array], vectors: Sequence[Array]) -> Any:
    """Returns `apply(point, vectors)`, which reverse mode turns into a call of `transpose`."""
    program = jax.make_jaxpr(apply)(point, vectors)
    return _LINEAR.bind(*point, *vectors, program=program, transpose=transpose, count=len(point))


def _run(*operands: Array, program: Any, **_: Any) -> Any:
    return jaxpr_as_fun(program)(*operands)


def _differentiate(operands: Any, tangents: Any, *, program: Any, **_: Any) -> Any:
    return jax.jvp(jaxpr_as_fun(program), list(operands), list(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangents: Any, *operands: Any, transpose: _Map, count: int, **_: Any) -> Any:
    results = transpose(list(operands[:count]), list(map(ad.instantiate_zeros, cotangents)))
    pairs = zip(operands[count:], results, strict=True)
    return [None] * count + [d if ad.is_undefined_primal(x) else None for x, d in pairs]


def _map(operands: Any, axes: Any, *, program: Any, transpose: _Map, count: int) -> Any:
    """Maps every vector, so that JAX sums the cotangents of those that were not mapped."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    pairs = zip(operands[count:], axes[count:], strict=True)
    vectors = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]

    def mapped(function: _Map) -> _Map:
        return jax.vmap(function, (list(axes[:count]), 0))

    apply = mapped(lambda point, vectors: _run(*point, *vectors, program=program))
    results = _linear(apply, mapped(transpose), list(operands[:count]), vectors)
    return results, [0] * len(results)


_LINEAR = Primitive("linear_map")
_LINEAR.multiple_results = True
_LINEAR.def_impl(_run)
_LINEAR.def_abstract_eval(lambda *_, program, **__: program.out_avals)
mlir.register_lowering(_LINEAR, mlir.lower_fun(_run))
ad.primitive_jvps[_LINEAR] = _differentiate
ad.primitive_transposes[_LINEAR] = _transpose
batching.primitive_batchers[_LINEAR] = _map
