"""Calls that take a dense op forward and then backward, with a given cotangent."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import recurrent_jax as rj
from benchmarks.builders.base import Base
from benchmarks.calls import Call, Random
from recurrent_jax.layers import Layer

_DENSE: dict[Callable[..., Any], Callable[..., Any]] = {
    rj.conv_prefill: rj.causal_conv,
    rj.ssd_prefill: rj.ssd,
    rj.delta_rule_prefill: rj.delta_rule,
    rj.packed_attention: rj.attention,
}
_PARAMETERS = ("A", "A_log", "D", "dt_bias", "weight", "bias")
_WEIGHTS = "weights/"  # Begins the name of each of a layer's weights.


class Training(Base):
    def backward(self, serving: Call) -> Call:
        """The output and gradients of the dense twin of a call whose requests are equally long."""
        dense = as_dense(serving)
        values = dense.arrays.get("x") or dense.arrays["v"]
        heads = dense.arrays["q"].shape[2] if dense.op is rj.attention else values.shape[2]
        cotangent = Random((*values.shape[:2], heads, *values.shape[3:]), values.dtype)
        arrays = dense.arrays | {"cotangent": cotangent}
        return Call(train, arrays, options={"op": dense.op, **dense.options})

    def packed_conv_backward(self, lengths: Sequence[int], rows: int, channels: int) -> Call:
        """The convolution of documents that are packed into so many rows."""
        lengths, channels = [self._less(n) for n in lengths], self._less(channels)
        capacity = rj.Capacity(tokens=max(self._less(rows), sum(lengths)), requests=len(lengths))
        arrays = {
            "x": Random((capacity.tokens, channels)),
            "weight": Random((channels, 4)),
            "bias": Random((channels,)),
            "plan": rj.plan_batch(lengths, capacity=capacity),
        }
        return trained(Call(rj.packed_conv, arrays, options={"activation": "silu"}))

    def layer_backward(self, layer: Layer, size: int, time: int) -> Call:
        """A layer's `dense`, with matrices that keep activations near 1."""

        def random(x: jax.ShapeDtypeStruct) -> Random:
            if x.dtype == jnp.bfloat16:
                return Random(x.shape, spread=x.shape[0] ** -0.5)
            return Random(x.shape, x.dtype, mean=0.5 if x.ndim == 1 else 0, spread=0.5)

        shapes = jax.eval_shape(lambda: layer.init_weights(jax.random.key(0), dtype=jnp.bfloat16))
        arrays = {_WEIGHTS + name: random(x) for name, x in shapes.items()}
        arrays["x"] = Random((self._less(size), self._less(time), layer.hidden))
        return trained(Call(_layer_dense, arrays, options={"layer": layer}))


def _layer_dense(
    layer: Layer, x: Array, backend: rj.Backend, segment_ids: Array | None = None, **weights: Array
) -> Array:
    named = {name.removeprefix(_WEIGHTS): weight for name, weight in weights.items()}
    return layer.dense(named, x, segment_ids=segment_ids, backend=backend)


def as_dense(serving: Call) -> Call:
    """The dense twin of a call whose requests are equally long."""
    size = serving.arrays["plan"].capacity.requests

    def dense(x: Random) -> Random:
        return dataclasses.replace(x, shape=(size, x.shape[0] // size, *x.shape[1:]))

    given = {name: x for name, x in serving.arrays.items() if name != "plan"}
    arrays = {name: x if name in _PARAMETERS else dense(x) for name, x in given.items()}
    return Call(_DENSE[serving.op], arrays, options=serving.options)


def with_documents(call: Call, count: int) -> Call:
    """A dense call with so many documents in each row, of random lengths."""
    size, time, *_ = call.arrays["cotangent"].shape
    cuts = np.random.default_rng(0).integers(time, size=(size, 1, count - 1))
    ids = np.sum(np.arange(time)[None, :, None] >= cuts, axis=2, dtype=np.int32)
    return dataclasses.replace(call, arrays=call.arrays | {"segment_ids": ids})


def mapped(call: Call) -> Call:
    """A training call in which `vmap` takes the op over the rows, one at a time."""

    def each_row(backend: str, **arguments: Any) -> Array:
        rows = {n: x for n, x in arguments.items() if isinstance(x, Array) and not _is_parameter(n)}

        def run(row: dict[str, Array]) -> Any:
            batch = {name: x[None] for name, x in row.items()}
            return jax.tree.leaves(call.options["op"](**arguments | batch, backend=backend))[0][0]

        return jnp.asarray(jax.vmap(run)(rows))

    return dataclasses.replace(call, options=call.options | {"op": each_row})


def _is_parameter(name: str) -> bool:
    return name in _PARAMETERS or name.startswith(_WEIGHTS)


def trained(call: Call) -> Call:
    """The output and gradients of a differentiable call whose output is like its `x`."""
    arrays = call.arrays | {"cotangent": call.arrays["x"]}
    return Call(train, arrays, options={"op": call.op, **call.options})


def train(
    op: Callable[..., Any], cotangent: Array, backend: str, **arguments: Any
) -> tuple[Array, dict[str, Array]]:
    """The op's first result, and the gradient of each array.

    A parameter's gradient is one row, and is judged whole. Its entries are sums of signed terms
    over all the tokens, so some come out near 0, where a relative error says nothing.
    """
    arrays = {n: x for n, x in arguments.items() if isinstance(x, Array) and x.dtype != jnp.int32}
    options = {name: x for name, x in arguments.items() if name not in arrays}
    run = functools.partial(op, **options, backend=backend)
    if backend == "reference":
        run = functools.partial(_in_float32, functools.partial(op, **options))
    output, pull = jax.vjp(lambda arrays: jax.tree.leaves(run(**arrays))[0], arrays)
    # Otherwise XLA would keep the forward pass's workspace, where the backward one repeats it.
    output, pull = jax.lax.optimization_barrier((output, pull))
    (gradients,) = pull(cotangent.astype(output.dtype))
    return output, {name: x[None] if _is_parameter(name) else x for name, x in gradients.items()}


def _in_float32(op: Callable[..., Any], **arrays: Array) -> Any:
    """The chunked formula with IEEE products, which the tests hold to the reference.

    The derivative of the reference itself would keep a state, or all the keys, for each token.
    """
    return op(**{name: x.astype(jnp.float32) for name, x in arrays.items()}, backend="xla")
