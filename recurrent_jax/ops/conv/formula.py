"""The convolution in `jax.numpy`. The formula is efficient, so it is `reference` and `xla` both."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.table import START, Batch, owners
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import widened
from pallas_kernels.conv.inputs import ConvInputs, Filter
from recurrent_jax.ops.documents import bounds
from recurrent_jax.ops.packed import (
    blank_output,
    every_request,
    keep,
    put_histories,
    without_padding,
)


def dense(
    inputs: ConvInputs, state: Array, starts: Array | None, *, activation: str | None
) -> tuple[Array, Array]:
    time, taps = inputs.x.shape[1], inputs.weight.shape[1]
    extended = jnp.concatenate([state, inputs.x.astype(state.dtype)], axis=1)
    window, final = [extended[:, j : j + time] for j in range(taps)], extended[:, time:]
    if starts is not None:
        # A row's first document owns the state too, and so begins at 0 in `extended`.
        first, _ = bounds(starts)
        first = jnp.where(first > 0, first + taps - 1, 0)
        window = [keep(iota(time) + j >= first, x) for j, x in enumerate(window)]
        final = keep(time + iota(taps - 1) >= first[:, -1:], final)
    y = _filter(inputs, activation)(window)
    return y.astype(state.dtype).astype(inputs.x.dtype), final


def packed(
    inputs: ConvInputs, pool: Array, batch: Batch, *, activation: str | None
) -> tuple[Array, Array]:
    y, extended, pool = _convolve(inputs, pool, batch, activation)
    requests, width = every_request(batch), inputs.weight.shape[1] - 1
    slots = batch.slots(requests)
    saved = [(slots.target, batch.rows(requests)[1], slots.live)]
    if batch.checkpoints:
        saved.append(batch.checkpoint(requests))
    for slot, row, wanted in saved:
        kept = extended(requests[:, None], row[:, None] - width + iota(width))
        pool = put_histories(pool, slot, wanted, kept)
    return y, pool


def verify(
    inputs: ConvInputs, pool: Array, batch: Batch, *, activation: str | None
) -> tuple[Array, Array]:
    y, extended, _ = _convolve(inputs, pool, batch, activation)
    requests, width = every_request(batch)[:, None], inputs.weight.shape[1] - 1
    start, end = batch.rows(requests)
    rows = start - width + iota(width + batch.speculative_tokens)
    return y, keep(batch.slots(requests).live & (rows < end), extended(requests, rows))


def _convolve(
    inputs: ConvInputs, pool: Array, batch: Batch, activation: str | None
) -> tuple[Array, Callable[[Array, Array], Array], Array]:
    """Returns y, a function that reads a request's history and x by packed row, and the pool."""
    x = without_padding(batch, inputs.x).astype(pool.dtype)
    width = inputs.weight.shape[1] - 1
    slots, start = batch.slots(every_request(batch)), batch.column(START)
    history = keep(slots.resumes, pool[slots.source, :width])
    # Fused into y, the read could run after the write, and XLA would copy the pool to allow it.
    history, pool = lax.optimization_barrier((history, pool))

    def extended(request: Array, row: Array) -> Array:
        column = row - start[request] + width
        old = history[request, jnp.clip(column, 0, width - 1)]
        return jnp.where((column < width)[..., None], old, jnp.take(x, row, axis=0, mode="clip"))

    rows = iota(len(x))
    owner = jnp.minimum(owners(batch, rows), batch.requests - 1)
    y = _filter(inputs, activation)([extended(owner, rows - width + j) for j in range(width + 1)])
    y = jnp.where((slots.live[owner] & (rows < batch.tokens))[:, None], y, blank_output(batch, y))
    return y.astype(pool.dtype).astype(inputs.x.dtype), extended, pool


def _filter(inputs: ConvInputs, activation: str | None) -> Filter:
    weight, bias = widened((inputs.weight, inputs.bias))
    return Filter(list(weight.T), bias, activation)
