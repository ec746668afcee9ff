"""Launches a Triton kernel from JAX. It is compiled when the call is lowered, not when traced."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from pallas_kernels.common.device import current_device
from pallas_kernels.triton_lib import compiler
from pallas_kernels.triton_lib.kernel import Kernel, origin_of

TRITON_CALL = Primitive("triton_call")


def call(
    code: Any,
    *,
    name: str,
    inputs: Sequence[Array],
    updated: Sequence[Array] = (),
    allocated: Sequence[jax.ShapeDtypeStruct] = (),
    constants: Mapping[str, Any] | None = None,
    programs: int,
    warps: int,
    stages: int = 1,
    origin: str | None = None,
) -> tuple[list[Array], list[Array]]:
    """Runs `code(*inputs, *updated, *allocated, **constants)` on a grid of one axis.

    Args:
        code: A function under `triton.jit`, or source that defines `name`.
        name: The kernel's name in profiles and errors.
        inputs: Arrays that the kernel only reads.
        updated: Arrays that the kernel changes in place.
        allocated: The shapes and dtypes of its new outputs.
        constants: Its `tl.constexpr` arguments, by name.
        programs: The size of the grid.
        warps: The warps in each program.
        stages: How deeply Triton may pipeline a loop's loads.
        origin: For source, the file and line that it was generated from.

    Returns:
        The updated arrays, and the allocated ones.
    """
    pointers: list[Any] = [*inputs, *updated, *allocated]
    kernel = Kernel(
        name=name,
        code=code,
        origin=origin or origin_of(code.fn),
        dtypes=tuple(np.dtype(x.dtype) for x in pointers),
        constants=tuple((constants or {}).items()),
        programs=programs,
        warps=warps,
        stages=stages,
        device=current_device(),
    )
    outputs: list[Any] = [*allocated, *updated]
    types = tuple((tuple(x.shape), np.dtype(x.dtype)) for x in outputs)
    launch = functools.partial(TRITON_CALL.bind, kernel=kernel, types=types, updated=len(updated))
    # The descriptor is compressed, so HLO would not show the name.
    launch = jax.named_scope(name)(launch)
    if updated:  # In a scan XLA would hand the kernel slices of the stacks, and forget which alias.
        results = lax.optimization_barrier(launch(*inputs, *lax.optimization_barrier(updated)))
    else:
        results = launch(*inputs)
    return list(results[len(allocated) :]), list(results[: len(allocated)])


def _run(*operands: Array, **params: Any) -> Any:
    """Runs the primitive outside `jit`, by compiling it alone."""
    with jax.disable_jit(False):
        return jax.jit(functools.partial(TRITON_CALL.bind, **params))(*operands)


def _result_types(*_: Any, types: Any, **__: Any) -> list[Any]:
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in types]


def _lower(context: Any, *operands: Any, kernel: Kernel, types: Any, updated: int) -> Any:
    """Compiles the kernel. Its last `updated` operands alias as many of its last results."""
    aliases = {len(operands) - n: len(types) - n for n in range(updated, 0, -1)}
    return compiler.custom_call(compiler.describe(kernel), aliases)(context, *operands)


TRITON_CALL.multiple_results = True
TRITON_CALL.def_impl(_run)
TRITON_CALL.def_abstract_eval(_result_types)
mlir.register_lowering(TRITON_CALL, _lower, platform="cuda")
