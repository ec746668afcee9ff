"""Runs a recurrence's dense op on its packed kernels, as a batch of equal requests."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pallas_kernels.batch import Batch, dense_batch
from pallas_kernels.stepwise import Operands
from recurrent_jax.ops.dispatch import Hopper
from recurrent_jax.ops.transforms import Backward, Implementation


def run(
    kernel: Implementation, inputs: Operands, state: Array, *, rule: Any
) -> tuple[Array, Array]:
    y, state = kernel(*_packed(inputs, state), rule=rule)
    return y.reshape(inputs.values.shape), state


def hopper(packed: Hopper) -> Hopper:
    limits, is_faster = (_on_shapes(test) for test in (packed.limits, packed.is_faster))
    vjp = packed.backward and functools.partial(_vjp, packed.backward)
    return Hopper(functools.partial(run, packed.run), limits, is_faster, vjp)


def backward(packed: Backward) -> Backward:
    return Backward(functools.partial(_vjp, packed.run), _on_shapes(packed.limits))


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
