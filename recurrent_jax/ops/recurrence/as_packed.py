"""Runs a recurrence's dense op on its packed kernels, as a batch of equal requests."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pallas_kernels.batch.table import Batch, dense_batch
from pallas_kernels.common.backends import Backends, Backward, Implementation, Kernels
from pallas_kernels.recurrence.step import Operands


def dense_backends(prefill: Backends, decode: Backends) -> Backends:
    """Adapts each backend of `prefill` to dense arrays. A single token takes any `decode`."""
    return {name: _dense(kernels, decode.get(name, kernels)) for name, kernels in prefill.items()}


def _dense(prefill: Kernels, decode: Kernels) -> Kernels:
    def run(inputs: Operands, state: Array, *, rule: Any) -> tuple[Array, Array]:
        kernels = decode if inputs.values.shape[1] == 1 else prefill
        y, state = kernels.run(*_packed(inputs, state), rule=rule)
        return y.reshape(inputs.values.shape), state

    backward = prefill.backward and Backward(
        functools.partial(_vjp, prefill.backward.run), _on_shapes(prefill.backward.obstacle)
    )
    return Kernels(run, _on_shapes(prefill.obstacle), _on_shapes(prefill.is_preferred), backward)


def _vjp(
    kernels: Implementation, arrays: Any, kept: Any, cotangents: Any, *, rule: Any
) -> tuple[Any, Array]:
    of_results = _rows(cotangents[0]), cotangents[1]
    of_rows, of_state, _ = kernels(_packed(*arrays), kept, of_results, rule=rule)
    return jax.tree.map(lambda d, x: d.reshape(x.shape), of_rows, arrays[0]), of_state


def _rows(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _packed(inputs: Operands, state: Array) -> tuple[Any, Array, Batch]:
    return inputs.map_tokens(_rows), state, dense_batch(*inputs.values.shape[:2])


def _on_shapes(test: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays, **options: test(*jax.eval_shape(_packed, *arrays), **options)
