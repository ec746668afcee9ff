"""The operations that a kernel needs and that Pallas has no portable primitive for.

Each is a jitted function. Pallas's interpreter runs its body, and `triton_lib.writer` recognises
its name and writes one line of Triton instead. So the interpreter and the GPU get the same jaxpr.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util

PREFIX = "triton."

_Function = TypeVar("_Function", bound=Callable[..., Any])

source_info_util.register_exclusion(__file__)  # Errors name the line that called into this file.


def intrinsic(function: _Function) -> _Function:
    """Jits a function under a name that the writer recognises by its `PREFIX`."""
    function.__name__ = PREFIX + function.__name__.lstrip("_")
    return cast(_Function, jax.jit(function))


@intrinsic
def fma(a: Array, b: Array, c: Array) -> Array:
    """a·b + c, in one instruction on a GPU."""
    return a * b + c


@intrinsic
def approximate_log2(x: Array) -> Array:
    """log₂ x. On a GPU it is one instruction, whose absolute error near 1 is 2⁻²²."""
    return jnp.log2(x)


@intrinsic
def approximate_tanh(x: Array) -> Array:
    """tanh x. On a GPU it is one instruction, whose relative error is under 2⁻¹¹."""
    return jnp.tanh(x)


@intrinsic
def relu(x: Array) -> Array:
    """max(x, 0), which keeps NaN. On a CPU, XLA's maximum can lose it next to a matrix product."""
    return jnp.where(x < 0, 0, x)
