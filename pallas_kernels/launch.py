"""Launch a Pallas kernel on the Triton backend, or in the interpreter where there is no GPU."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import jax
from jax.experimental import pallas as pl

from pallas_kernels import compat
from pallas_kernels.device import current_device

Ref: TypeAlias = Any

_COMPILER = contextvars.ContextVar[str | None]("compiler", default=None)
_UNMARKED = jax.sharding.ManualAxisType()  # In `shard_map`, the caller says how results vary.


def compiling_kernel(compiler: Literal["triton", "mosaic"] | None = None) -> bool:
    """Whether the code being traced is the body of a kernel for a GPU, and for this compiler."""
    return _COMPILER.get() == compiler if compiler else _COMPILER.get() is not None


@contextlib.contextmanager
def tracing_kernel(interpret: bool, compiler: str = "triton") -> Iterator[None]:
    token = _COMPILER.set(None if interpret else compiler)
    try:
        yield
    finally:
        _COMPILER.reset(token)


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    programs: int,
    warps: int,
    stages: int = 1,
) -> dict[str, Any]:
    """Runs `kernel(program, **inputs, **outputs)`, with every array replaced by a whole-array ref.

    The grid has one axis, since only CUDA's first may pass 65,535. Kernels get its size as a
    Python number: JAX 0.11 can reuse a trace with a stale `pl.num_programs`.

    Args:
        inputs: Pytrees of arrays, by the kernel's parameter names.
        outputs: Likewise. A `jax.ShapeDtypeStruct` is allocated; an array is updated in place.

    Returns:
        The outputs, by name.
    """
    interpret = not current_device().is_nvidia
    operands, input_tree = jax.tree.flatten(dict(inputs))
    results, output_tree = jax.tree.flatten(dict(outputs))
    updated = [i for i, r in enumerate(results) if not isinstance(r, jax.ShapeDtypeStruct)]

    def body(*refs: Ref) -> None:
        with tracing_kernel(interpret):
            kernel(
                pl.program_id(0),
                **jax.tree.unflatten(input_tree, refs[: len(operands)]),
                **jax.tree.unflatten(output_tree, refs[-len(results) :]),
            )

    params = None
    if not interpret:
        params = compat.pallas_triton().CompilerParams(num_warps=warps, num_stages=stages)
    call = pl.pallas_call(
        body,
        out_shape=[
            jax.ShapeDtypeStruct(r.shape, r.dtype, manual_axis_type=_UNMARKED) for r in results
        ],
        grid=(programs,),
        input_output_aliases={len(operands) + n: i for n, i in enumerate(updated)},
        compiler_params=params,
        interpret=interpret,
        name=name,
    )
    return dict(jax.tree.unflatten(output_tree, call(*operands, *(results[i] for i in updated))))
