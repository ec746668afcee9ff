"""Runs a dense op that has a state on its packed kernels, with rows or documents as requests.

The convolution's operands have `values` and `map_tokens` too, and take the same way.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.backends import Backends, Backward, Implementation, Kernels
from pallas_kernels.recurrence.step import Operands
from recurrent_jax.ops.documents import Group, over_groups, traced_once
from recurrent_jax.ops.packed import has_tokens


def dense_backends(prefill: Backends, decode: Backends) -> Backends:
    """Adapts each backend of `prefill` to dense arrays. A single token takes any `decode`."""
    return {name: _dense(kernels, decode.get(name, kernels)) for name, kernels in prefill.items()}


def _dense(prefill: Kernels, decode: Kernels) -> Kernels:
    def run(inputs: Operands, state: Array, starts: Array | None, **options: Any) -> Any:
        shape = inputs.values.shape
        kernels = traced_once((decode if shape[1] == 1 else prefill).run, starts, **options)

        def run_group(group: Group) -> tuple[Array, Array]:
            y, states = kernels(*_packed(group, inputs, state))
            return y, group.from_pool(states, final=True)

        y, final = over_groups(run_group, (True, False), starts, shape[:2])
        return y.reshape(shape), final

    backward = prefill.backward and Backward(
        functools.partial(_vjp, prefill.backward.run), _on_shapes(prefill.backward.obstacle)
    )
    return Kernels(run, _on_shapes(prefill.obstacle), _on_shapes(prefill.is_preferred), backward)


def _vjp(kernels: Implementation, arrays: Any, kept: Any, cotangents: Any, **options: Any) -> Any:
    (inputs, state, starts), (dy, d_final) = arrays, cotangents
    size, time = inputs.values.shape[:2]
    kernels = traced_once(kernels, starts, **options)

    def run_group(group: Group) -> tuple[Any, Array]:
        own = group.rows(dy), group.to_pool(d_final, final=True)
        operands = _packed(group, inputs, state)
        d_inputs, d_states, _ = kernels(operands, kept, own, sums=group.sums)
        return d_inputs, group.from_pool(d_states, final=False)

    d_rows, d_state = over_groups(run_group, (has_tokens(inputs), False), starts, (size, time))
    return d_rows.map_tokens(lambda d: d.reshape(size, time, *d.shape[1:])), d_state, None


def _packed(group: Group, inputs: Operands, state: Array) -> tuple[Any, Array, Batch]:
    return inputs.map_tokens(group.rows), group.to_pool(state, final=False), group.batch


def _on_shapes(test: Callable[..., Any]) -> Callable[..., Any]:
    def first_group(inputs: Operands, state: Array, starts: Array | None) -> Any:
        return _packed(Group.of(starts, inputs.values.shape[:2]), inputs, state)

    packed = jax.jit(first_group)  # For its cache of traces.

    def run(*arrays: Any, **options: Any) -> Any:
        # Without their shardings, since an `Explicit` mesh would refuse to pack split rows.
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
        return test(*packed.eval_shape(*shapes), **options)

    return run
