"""The convolution in `jax.numpy`. The formula is efficient, so it is `reference` and `xla` both."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import Batch, owners
from pallas_kernels.conv import Filter, Inputs
from recurrent_jax.ops.packed import every_request, float32, keep


def dense(inputs: Inputs, state: Array, *, activation: str | None) -> tuple[Array, Array]:
    time, taps = inputs.x.shape[1], inputs.weight.shape[1]
    extended = jnp.concatenate([state, inputs.x.astype(state.dtype)], axis=1)
    y = _filter(inputs, activation)([extended[:, j : j + time] for j in range(taps)])
    return y.astype(state.dtype).astype(inputs.x.dtype), extended[:, time:]


def packed(
    inputs: Inputs, pool: Array, batch: Batch, *, activation: str | None
) -> tuple[Array, Array]:
    x = inputs.x.astype(pool.dtype)
    width = inputs.weight.shape[1] - 1
    requests = every_request(batch)
    slots = batch.slots(requests)
    start, end = batch.rows(requests)
    history = keep(slots.resumes, pool[slots.source, :width])
    # Fused into y, the read could run after the write, and XLA would copy the pool to allow it.
    history, pool = lax.optimization_barrier((history, pool))

    def extended(request: Array, row: Array) -> Array:
        """x at a row; the rows before a request's start are its history."""
        column = row - start[request] + width
        old = history[request, jnp.clip(column, 0, width - 1)]
        return jnp.where((column < width)[..., None], old, jnp.take(x, row, axis=0, mode="clip"))

    rows = jnp.arange(len(x), dtype=jnp.int32)
    owner = jnp.minimum(owners(batch.table, rows), batch.requests - 1)
    y = _filter(inputs, activation)([extended(owner, rows - width + j) for j in range(width + 1)])
    y = keep(slots.live[owner] & (rows < batch.tokens), y).astype(pool.dtype)

    kept = extended(requests[:, None], end[:, None] - width + jnp.arange(width, dtype=jnp.int32))
    target = jnp.where(slots.live, slots.target, len(pool))
    return y.astype(inputs.x.dtype), pool.at[target, :width].set(kept, mode="drop")


def _filter(inputs: Inputs, activation: str | None) -> Filter:
    weight, bias = float32((inputs.weight, inputs.bias))
    return Filter(list(weight.T), bias, activation)
