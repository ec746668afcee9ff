"""Makes a call outside `jit` one dispatch, with its checks and its choice of backend remembered."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from recurrent_jax.plans.plan import Plan

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_OPTIONS = type(None), bool, int, float, str
# These may be traced, so each value would compile anew as an option, and go unchecked as an array.
_VARYING = "layer", "k_scale", "v_scale", "cache_scale"


def jitted_when_eager(op: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Runs `op` under `jit` if each argument is a concrete array, a plan or a plain option.

    It is only for ops that check no array's values, since those would be traced.
    """

    @functools.lru_cache(maxsize=256)
    def jitted(count: int, options: tuple[Any, ...]) -> Callable[..., Any]:
        def run(positional: dict[int, Any], named: dict[str, Any]) -> Any:
            given = {**positional, **named, **{key: value for key, value, _ in options}}
            arguments: Any = [given.pop(i) for i in range(count)]
            return op(*arguments, **given)

        run.__name__ = op.__name__
        return jax.jit(run)

    @functools.wraps(op)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if any(keywords.get(name) is not None for name in _VARYING):
            return op(*arguments, **keywords)
        arrays: tuple[dict[Any, Any], ...] = ({}, {})
        options = []
        for own, entries in zip(arrays, (enumerate(arguments), keywords.items()), strict=True):
            for key, value in entries:
                parts = value if type(value) is tuple else (value,)
                if all(type(part) in _OPTIONS for part in parts):
                    options.append((key, value, tuple(map(type, parts))))  # True is not 1 here.
                elif isinstance(value, Plan) or _is_concrete_array(value):
                    own[key] = value
                else:
                    return op(*arguments, **keywords)
        with on_device_of(arrays):
            result: _Result = jitted(len(arguments), tuple(options))(*arrays)
        return result

    return call


def on_device_of(arrays: Any) -> contextlib.AbstractContextManager[Any]:
    """Outside `jit`, a call runs where its arrays are committed, which may not be the default."""
    for leaf in jax.tree.leaves(arrays):
        is_here = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if is_here and leaf.committed and leaf.is_fully_addressable:
            return jax.default_device(min(leaf.devices(), key=lambda device: device.id))
    return contextlib.nullcontext()


def _is_concrete_array(value: Any) -> bool:
    """A scalar is left out, since it may be an option that must be static."""
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufV"
    is_array = is_numeric or isinstance(value, jax.Array)
    return is_array and not isinstance(value, jax.core.Tracer) and value.ndim > 0
