"""The four ops of a recurrence, on every backend, from its formulas and its kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels import stepwise
from pallas_kernels.batch import Batch, dense_batch
from pallas_kernels.stepwise import LoadToken, Operands
from pallas_kernels.verify import verify as verify_kernels
from recurrent_jax.ops.binding import Binding
from recurrent_jax.ops.checks import Shapes
from recurrent_jax.ops.dispatch import Implementation, Op
from recurrent_jax.ops.recurrence import chunkwise, tokenwise
from recurrent_jax.ops.recurrence.commit import Records


class Family:
    """Each op takes checked operands, and checks the state or pool against them.

    Args:
        state_dims: The names, in `Shapes`, of a state's three dimensions.
        token, chunk: The recurrence over one token and over one chunk, in `jax.numpy`.
        load_token: The same as `token`, inside a kernel. It gives decode and RecoverSSM.
        prefill: The chunked kernel.
        limits: Says why the kernels cannot take some operands, or returns None.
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
        limits: Callable[[Any], str | None],
    ) -> None:
        decode, reference = partial(stepwise.decode, load_token), partial(tokenwise.packed, token)

        def dense_kernel(inputs: Operands, state: Array, *, rule: Any) -> tuple[Array, Array]:
            size, time = inputs.values.shape[:2]
            rows = inputs.map_tokens(lambda x: x.reshape(size * time, *x.shape[2:]))
            kernel = decode if time == 1 else prefill
            y, state = kernel(rows, state, dense_batch(size, time), rule=rule)
            return y.reshape(inputs.values.shape), state

        def op(
            suffix: str,
            *implementations: Implementation,
            limits: Callable[..., str | None] = lambda inputs, *_: limits(inputs),
        ) -> Op:
            backends = dict(zip(("reference", "xla", "pallas"), implementations, strict=True))
            return Op(name + suffix, backends, limits=limits, differentiable=not suffix)

        def verify_limits(inputs: Operands, _: Array, batch: Batch) -> str | None:
            return limits(inputs) or stepwise.window_obstacle(batch)

        dense = partial(tokenwise.dense, token), partial(chunkwise.dense, chunk), dense_kernel
        verify = partial(tokenwise.verify, token)
        self._dims = state_dims
        self._dense = op("", *dense)
        self._prefill = op("_prefill", reference, partial(chunkwise.prefill, chunk), prefill)
        self._decode = op("_decode", reference, partial(tokenwise.decode, token), decode)
        self._verify = op(
            "_verify", verify, verify, partial(verify_kernels, load_token), limits=verify_limits
        )

    def dense(
        self, backend: str, shapes: Shapes, inputs: Operands, initial_state: Any, rule: Any
    ) -> tuple[Array, Array]:
        dims = f"batch {self._dims}"
        state = shapes.optional("initial_state", initial_state, dims)
        if state is None:
            state = jnp.zeros([shapes[dim] for dim in dims.split()], jnp.float32)
        y, state = self._dense(backend, inputs, state, rule=rule)
        return y, state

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
