"""Builds the five ops of a recurrence, on every backend, from its formulas and its kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.backends import Backends, Implementation
from pallas_kernels.common.maths import widened
from pallas_kernels.recurrence.mixed import mixed_backends
from pallas_kernels.recurrence.step import Operands
from recurrent_jax.ops.binding import Binding
from recurrent_jax.ops.checks import Shapes
from recurrent_jax.ops.dims import Dims
from recurrent_jax.ops.dispatch import Op
from recurrent_jax.ops.documents import checked_starts
from recurrent_jax.ops.recurrence import as_packed, chunkwise, tokenwise
from recurrent_jax.ops.recurrence.commit import Records
from recurrent_jax.ops.sequence import AxisName, MeshAxis

# (the dense op, operands, float32 initial state, rule, axis) → (output, final state).
Across: TypeAlias = Callable[[Implementation, Any, Array, Any, MeshAxis], tuple[Array, Array]]


class Family:
    """The dense, packed, prefill, decode and verify ops of one recurrence.

    Each method takes checked operands, and checks the state or pool against them.

    Args:
        state_dims: The names, in `Shapes`, of a state's three dimensions.
        dims: Names the dimensions of the dense op's operands, as `Dims` has them.
        token, chunk: The recurrence over one token and over one chunk, in `jax.numpy`.
        across: The dense op on a sequence that is cut over devices.
        prefill, decode, verify: The family's kernels. Those of `prefill` also serve the dense and
            packed ops. Their backward kernels take the pool's cotangent through `Batch.backwards`.
    """

    def __init__(
        self,
        name: str,
        state_dims: str,
        *,
        dims: Callable[[Any], Any],
        token: tokenwise.TokenFormula,
        chunk: chunkwise.ChunkFormula,
        across: Across,
        prefill: Backends,
        decode: Backends,
        verify: Backends,
    ) -> None:
        reference, ragged = partial(tokenwise.packed, token), partial(chunkwise.prefill, chunk)
        dense, drafts = partial(chunkwise.dense, chunk, token), partial(tokenwise.verify, token)
        serving = partial(Op, derivative=f"{name} or packed_{name}")
        self._dims, self._across = state_dims, across

        def dense_dims(inputs: Operands, *_: Any) -> Dims:
            operands, state = dims(inputs), f"batch {state_dims}"
            return Dims((operands, state, "batch time"), (operands.values, state))

        self._dense = Op(
            name,
            partial(tokenwise.dense, token),
            dense,
            as_packed.dense_backends(prefill, decode),
            derivative=dense,
            dims=dense_dims,
        )
        documents = partial(chunkwise.documents, chunk)
        self._packed = Op(f"packed_{name}", reference, ragged, prefill, derivative=documents)
        mixed = mixed_backends(prefill, decode, least_bytes=32 << 20)
        self._prefill = serving(f"{name}_prefill", reference, ragged, mixed)
        self._decode = serving(
            f"{name}_decode", reference, partial(tokenwise.decode, token), decode
        )
        self._verify = serving(f"{name}_verify", drafts, drafts, verify)

    def dense(
        self,
        backend: str,
        shapes: Shapes,
        inputs: Operands,
        initial_state: Any,
        rule: Any,
        segment_ids: Any,
        sequence_axis: AxisName | None,
    ) -> tuple[Array, Array]:
        initial = shapes.or_zeros(
            "initial_state", initial_state, f"batch {self._dims}", _state_dtype(inputs)
        )
        starts = checked_starts(shapes, segment_ids, sequence_axis)

        def run(inputs: Operands, state: Array) -> Any:
            return self._dense(backend, inputs, state, starts, rule=rule)

        if sequence_axis is None:
            y, state = run(inputs, initial)
        else:
            axis = MeshAxis.named(sequence_axis)
            # A part's own output, or what it reads of a state, may leave float16's range.
            dtype = inputs.values.dtype
            operands = widened(inputs) if dtype == jnp.float16 else inputs
            with jax.numpy_rank_promotion("allow"):
                y, state = self._across(run, operands, widened(initial), rule, axis)
            y = y.astype(dtype)
        return y, state.astype(initial.dtype)

    def packed(
        self, backend: str, binding: Binding, inputs: Operands, initial_state: Any, rule: Any
    ) -> tuple[Array, Array]:
        states = binding.states(initial_state, self._dims, _state_dtype(inputs))
        y, states = self._packed(backend, inputs, states, binding.batch, rule=rule)
        return y, states

    def prefill(
        self, backend: str, binding: Binding, inputs: Operands, pool: Array, rule: Any
    ) -> tuple[Array, Array]:
        y, slots = self._serve(self._prefill, backend, binding, inputs, pool, rule)
        return y, slots.reshape(pool.shape)

    def decode(
        self, backend: str, binding: Binding, inputs: Operands, pool: Array, rule: Any
    ) -> tuple[Array, Array]:
        y, slots = self._serve(self._decode, backend, binding, inputs, pool, rule)
        return y, slots.reshape(pool.shape)

    def verify(
        self, backend: str, binding: Binding, inputs: Operands, pool: Array, rule: Any
    ) -> tuple[Array, Records]:
        y, steps = self._serve(self._verify, backend, binding, inputs, pool, rule)
        return y, Records(steps)

    def _serve(
        self, op: Op, backend: str, binding: Binding, inputs: Operands, pool: Array, rule: Any
    ) -> Any:
        slots = binding.pool("pool", pool, self._dims)
        return op(backend, inputs, slots, binding.batch, rule=rule)


def _state_dtype(inputs: Operands) -> Any:
    return jnp.float64 if inputs.values.dtype == jnp.float64 else jnp.float32
