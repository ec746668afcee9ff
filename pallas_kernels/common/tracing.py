"""Tells shared code which kind of kernel, if any, it is being traced into."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from jax import Array

Ref: TypeAlias = Any  # An array in memory as a kernel sees it, or its shape before the launch.

_Value = TypeVar("_Value")

_IN_TRITON = contextvars.ContextVar("in_triton", default=False)
_EMIT = contextvars.ContextVar[Callable[..., Array] | None]("emit", default=None)


def in_triton_kernel() -> bool:
    """Whether the code being traced is a `triton_lib` kernel, for a GPU or the interpreter."""
    return _IN_TRITON.get()


def compiling_mosaic() -> bool:
    """Whether the code being traced is a Hopper kernel, and not for the interpreter."""
    return _EMIT.get() is not None


def mosaic_instruction(name: str, *operands: Array) -> Array:
    """Applies one float32 PTX instruction to each element, while `compiling_mosaic`."""
    emit = _EMIT.get()
    assert emit is not None
    return emit(name, *operands)


def tracing_triton() -> contextlib.AbstractContextManager[None]:
    """Makes `in_triton_kernel` true while a launcher traces its kernel."""
    return _setting(_IN_TRITON, True)


def tracing_mosaic(emit: Callable[..., Array] | None) -> contextlib.AbstractContextManager[None]:
    """Has `emit` carry out `mosaic_instruction` during a trace. The interpreter passes None."""
    return _setting(_EMIT, emit)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
