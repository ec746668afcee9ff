"""The Mamba-2 recurrence, token by token, in float32."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import Batch, owners
from pallas_kernels.ssd.inputs import Inputs, StepSize
from recurrent_jax.ops.packed import float32, keep, read_states, write_states


def step(token: Inputs, state: Array, step_size: StepSize) -> tuple[Array, Array]:
    """One token's output and state. Leading axes, if any, are independent requests."""
    token = float32(token)
    per_group = token.x.shape[-2] // token.B.shape[-2]
    b, c = (jnp.repeat(x, per_group, axis=-2)[..., None, :] for x in (token.B, token.C))
    delta = step_size(token.dt, token.dt_bias)
    decay = jnp.exp(token.A * delta)[..., None, None]
    state = decay * state + (delta[..., None] * token.x)[..., None] * b
    return skip_and_gate(token, jnp.sum(state * c, axis=-1)), state


def skip_and_gate(inputs: Inputs, y: Array) -> Array:
    """(y + D ⊙ x) ⊙ silu(z)."""
    x, skip, gate = float32((inputs.x, inputs.D, inputs.z))
    if skip is not None:
        y += skip.reshape(len(skip), -1) * x
    return y if gate is None else y * jax.nn.silu(gate)


def dense(inputs: Inputs, state: Array, *, step_size: StepSize) -> tuple[Array, Array]:
    def advance(state: Array, t: Array) -> tuple[Array, Array]:
        y, state = step(inputs.map_tokens(lambda x: x[:, t]), state, step_size)
        return state, y.astype(inputs.x.dtype)

    final, y = lax.scan(advance, float32(state), jnp.arange(inputs.x.shape[1]))
    return y.swapaxes(0, 1), final.astype(state.dtype)


def packed(
    inputs: Inputs, pool: Array, batch: Batch, *, step_size: StepSize
) -> tuple[Array, Array]:
    def advance(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        state, pool = carry
        request = owners(batch.table, row)
        (start, end), slots = batch.rows(request), batch.slots(request)
        state = jnp.where(row == start, float32(read_states(pool, slots)), state)
        y, state = step(inputs.map_tokens(lambda x: x[row]), state, step_size)
        pool = write_states(pool, slots._replace(live=slots.live & (row == end - 1)), state)
        return (state, pool), keep(slots.live, y).astype(inputs.x.dtype)

    rows = jnp.arange(len(inputs.x), dtype=jnp.int32)
    (_, pool), y = lax.scan(advance, (jnp.zeros(pool.shape[1:], jnp.float32), pool), rows)
    return y, pool
