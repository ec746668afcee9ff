"""Builds the five ops of a recurrence, on every backend, from its formulas and its kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import stepwise
from pallas_kernels.batch import Batch
from pallas_kernels.stepwise import LoadToken, Operands
from pallas_kernels.verify import verify as verify_kernels
from recurrent_jax.ops.binding import Binding
from recurrent_jax.ops.checks import Shapes
from recurrent_jax.ops.dispatch import Hopper, Op
from recurrent_jax.ops.packed import float32
from recurrent_jax.ops.recurrence import as_packed, chunkwise, tokenwise
from recurrent_jax.ops.recurrence.commit import Records
from recurrent_jax.ops.sequence import Axis, AxisName
from recurrent_jax.ops.transforms import Backward, Implementation

# (the dense op, operands, float32 initial state, rule, axis) → (output, final state).
Across: TypeAlias = Callable[[Implementation, Any, Array, Any, Axis], tuple[Array, Array]]


class Family:
    """The dense, packed, prefill, decode and verify ops of one recurrence.

    Each method takes checked operands, and checks the state or pool against them.

    Args:
        state_dims: The names, in `Shapes`, of a state's three dimensions.
        token, chunk: The recurrence over one token and over one chunk, in `jax.numpy`.
        load_token: The same as `token`, inside a kernel. It gives decode and RecoverSSM.
        prefill: The chunked kernel.
        across: The dense op on a sequence that is cut over devices.
        limits: Says why the kernels cannot take some operands, or returns None.
        hopper: `prefill` on the `mosaic` backend.
        backward: The derivative of `prefill`, where request i has slot i and no other.
    """

    def __init__(
        self,
        name: str,
        state_dims: str,
        *,
        token: tokenwise.TokenFormula,
        chunk: chunkwise.ChunkFormula,
        load_token: LoadToken,
        prefill: Implementation,
        across: Across,
        limits: Callable[[Any], str | None],
        hopper: Hopper | None = None,
        backward: Backward | None = None,
    ) -> None:
        decode, reference = partial(stepwise.decode, load_token), partial(tokenwise.packed, token)

        def dense_kernel(inputs: Operands, state: Array, *, rule: Any) -> tuple[Array, Array]:
            kernel = decode if inputs.values.shape[1] == 1 else prefill
            return as_packed.run(kernel, inputs, state, rule=rule)

        def op(name: str, *implementations: Implementation, **options: Any) -> Op:
            backends = dict(zip(("reference", "xla", "pallas"), implementations, strict=True))
            options.setdefault("limits", lambda inputs, *_: limits(inputs))
            return Op(name, backends, **options)

        def verify_limits(inputs: Operands, _: Array, batch: Batch) -> str | None:
            return limits(inputs) or stepwise.window_obstacle(batch)

        dense, ragged = partial(chunkwise.dense, chunk), partial(chunkwise.prefill, chunk)
        verify = partial(tokenwise.verify, token)
        serving = partial(op, derivative=f"{name} or packed_{name}")
        self._dims, self._across = state_dims, across
        self._dense = op(
            name,
            partial(tokenwise.dense, token),
            dense,
            dense_kernel,
            derivative=dense,
            hopper=hopper and as_packed.hopper(hopper),
            backward=backward and as_packed.backward(backward),
            map_batch=lambda fn, inputs, state: (inputs.map_tokens(fn), fn(state)),
        )
        self._packed = op(
            f"packed_{name}",
            reference,
            ragged,
            prefill,
            derivative=partial(chunkwise.documents, chunk),
            hopper=hopper,
            backward=backward,
        )
        self._prefill = serving(f"{name}_prefill", reference, ragged, prefill, hopper=hopper)
        self._decode = serving(
            f"{name}_decode", reference, partial(tokenwise.decode, token), decode
        )
        self._verify = serving(
            f"{name}_verify",
            verify,
            verify,
            partial(verify_kernels, load_token),
            limits=verify_limits,
        )

    def dense(
        self,
        backend: str,
        shapes: Shapes,
        inputs: Operands,
        initial_state: Any,
        rule: Any,
        sequence_axis: AxisName | None,
    ) -> tuple[Array, Array]:
        initial = shapes.or_zeros(
            "initial_state", initial_state, f"batch {self._dims}", jnp.float32
        )
        run = partial(self._dense, backend, rule=rule)
        if sequence_axis is None:
            y, state = run(inputs, initial)
        else:
            axis = Axis.named(sequence_axis)
            with jax.numpy_rank_promotion("allow"):
                y, state = self._across(run, inputs, float32(initial), rule, axis)
        return y, state.astype(initial.dtype)

    def packed(
        self, backend: str, binding: Binding, inputs: Operands, initial_state: Any, rule: Any
    ) -> tuple[Array, Array]:
        states = binding.states(initial_state, self._dims, jnp.float32)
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
