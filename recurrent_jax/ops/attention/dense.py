"""Runs dense attention on the packed backends, with its rows or their documents as requests."""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.common.backends import Implementation, Kernels
from recurrent_jax.ops.attention import reference, tiled
from recurrent_jax.ops.attention.scores import over_rows
from recurrent_jax.ops.checks import number
from recurrent_jax.ops.dims import Dims
from recurrent_jax.ops.documents import Group, over_groups, traced_once
from recurrent_jax.ops.transforms import usual_promotion


def refuse_dropout(rate: float) -> None:
    if number("dropout_rate", rate):
        raise NotImplementedError(
            f"dropout_rate is {rate}, and attention dropout is not implemented"
        )


def dims(inputs: AttentionInputs, _: Array | None) -> Dims:
    size, time, key_time = _shape(inputs)
    whole = {"batch": size, "heads": inputs.q.shape[2], "time": time, "key_time": key_time}

    def broadcast(term: Array) -> str:
        sizes = zip(whole.items(), term.shape, strict=True)
        return " ".join(dim if own == size else f"one_{dim}" for (dim, size), own in sizes)

    names: Any = {
        "q": "batch time heads qk_dim",
        "k": "batch key_time kv_heads qk_dim",
        "v": "batch key_time kv_heads v_dim",
        "sinks": "heads",
        "terms": jax.tree.map(broadcast, inputs.terms),
    }
    results = "batch time heads v_dim", "batch heads time"
    return Dims((dataclasses.replace(inputs, **names), "batch time"), results)


def by_reference(inputs: AttentionInputs, starts: Array | None, **options: Any) -> Any:
    """Takes each row as a batch of its own, so that XLA can split the rows over devices."""
    size, time, key_time = _shape(inputs)

    def attend(q: Array, k: Array, v: Array, starts: Any, terms: Any) -> Any:
        own = None if starts is None else starts[None]
        batch = Group.of(own, (1, time, key_time), capacity=time).batch
        row = dataclasses.replace(inputs, q=q, k=k, v=v, terms=terms)
        return reference.attention(row, batch, **options, mapped=size)

    return over_rows(attend, inputs, starts)


def on_dense(kernels: Kernels) -> Kernels:
    """Adapts packed kernels to dense arrays. Their limits take either form."""

    def on_inputs(test: Any) -> Any:
        return lambda inputs, _, **options: test(inputs, **options)

    backward = kernels.backward and kernels.backward._replace(
        run=functools.partial(_gradients, kernels.backward.run),
        obstacle=on_inputs(kernels.backward.obstacle),
    )
    run = functools.partial(_attend, kernels.run)
    return Kernels(run, on_inputs(kernels.obstacle), on_inputs(kernels.is_preferred), backward)


def _attend(
    ragged: Implementation, inputs: AttentionInputs, starts: Array | None, **options: Any
) -> tuple[Array, Array | None]:
    ragged = traced_once(ragged, starts, **options)

    def run(group: Group) -> tuple[Array, Array | None]:
        out, lse = ragged(_packed(inputs, group), group.batch)
        return out, None if lse is None else lse.T

    size, time, heads, _ = inputs.q.shape
    out, lse = over_groups(run, (True, True), starts, _shape(inputs))
    if lse is not None:
        lse = lse.T.reshape(heads, size, time).swapaxes(0, 1)
    return out.reshape(size, time, heads, -1), lse


def _gradients(vjp: Implementation, arrays: Any, kept: Any, cotangents: Any, **options: Any) -> Any:
    inputs, starts = arrays
    vjp = traced_once(vjp, starts, **options)

    def run(group: Group) -> Any:
        def packed(out: Array, lse: Array | None) -> tuple[Array, Any]:
            return group.rows(out), None if lse is None else group.rows(lse.swapaxes(1, 2)).T

        operands = _packed(inputs, group), group.batch
        d, _ = vjp(operands, packed(*kept), packed(*cotangents), sums=group.sums)
        return d.q, d.k, d.v, d.sinks

    *rows, sinks = over_groups(run, (True, True, True, False), starts, _shape(inputs))
    q, k, v = (d.reshape(len(inputs.q), -1, *d.shape[1:]) for d in rows)
    return dataclasses.replace(inputs, q=q, k=k, v=v, sinks=sinks, terms=None), None


def _packed(inputs: AttentionInputs, group: Group) -> AttentionInputs:
    assert inputs.v is not None
    q, k, v = map(group.rows, (inputs.q, inputs.k, inputs.v))
    return dataclasses.replace(inputs, q=q, k=k, v=v)


def _shape(inputs: AttentionInputs) -> tuple[int, ...]:
    return *inputs.q.shape[:2], inputs.k.shape[1]


def with_bias_derivative(results: Any, inputs: AttentionInputs, _: Any, **options: Any) -> Any:
    if inputs.terms is None or inputs.terms.bias is None:
        return results
    return _bias_derivative(results[0], inputs, tuple(options.items())), results[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _bias_derivative(out: Array, inputs: AttentionInputs, options: Any) -> Array:
    """Returns `out`, and adds the bias's derivative, which the backward kernels leave out.

    It comes from `jax.numpy`, and costs nothing unless the bias is being differentiated.
    """
    return out


@functools.partial(_bias_derivative.defjvp, symbolic_zeros=True)
def _with_bias_tangent(options: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (out, inputs), (change, changes) = primals, tangents

    def formula(bias: Array) -> Array:
        biased = dataclasses.replace(inputs, terms=inputs.terms._replace(bias=bias))
        return tiled.dense(biased, None, **dict(options))[0]

    if not isinstance(d_bias := changes.terms.bias, SymbolicZero):
        with usual_promotion():
            _, own = jax.jvp(formula, (inputs.terms.bias,), (d_bias,))
        change = own if isinstance(change, SymbolicZero) else change + own
    return _bias_derivative(out, inputs, options), change
