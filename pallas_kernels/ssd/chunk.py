"""The Mamba-2 recurrence for one head, a chunk of tokens at a time, inside a kernel.

With aₜ = Σ_{s≤t} A·Δₛ over the chunk, and S₀ the state that enters it:

    yₜ = exp(aₜ)·S₀Cₜ + Σ_{s≤t} (Cₜ·Bₛ)·exp(aₜ − aₛ)·Δₛ·xₛ
    S  = exp(a_last)·S₀ + Σₛ exp(a_last − aₛ)·Δₛ·xₛ Bₛᵀ

This is the chunked algorithm of Mamba-2 (arXiv:2405.21060). The code keeps a in base 2.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.indexing import cdiv, iota
from pallas_kernels.common.maths import (
    LOG2_DECAY_FLOOR,
    LOG2_E,
    dot,
    exp2,
    intermediate_dtype,
    silu,
)
from pallas_kernels.common.tracing import Ref
from pallas_kernels.ssd.inputs import Head, SSDInputs, StepRule
from pallas_kernels.triton_lib.tiles import Axis, load, load_f32, span, staged, store


class Slice(NamedTuple):
    """Where a tile's columns lie in a state that is scanned in slices. Their outputs add up."""

    is_first: Array
    is_last: Array


def scan(
    inputs: SSDInputs,
    y: Ref | None,
    state: Array,
    rows: tuple[Array, Array],
    tile: tuple[Array, Axis, Axis],
    place: Slice | None = None,
    *,
    step_size: StepRule,
    chunk: int,
) -> tuple[Array, Array]:
    """Advances a tile (head, dims, columns) of the state over token rows [first, end).

    Writes the outputs to `y`, if given. Returns the state and log₂ of its whole decay.
    `place` is given if the tile has only some of the state's columns.
    """
    first, end = rows
    head, dims, columns = tile
    params = Head.load(inputs, head, dims)
    rate = params.A * LOG2_E
    dtype = intermediate_dtype(inputs.x.dtype)
    step = iota(chunk)

    def load_dt(i: Array) -> Array:
        return load(inputs.dt, span(first + i * chunk, chunk, end), head)

    def skip_and_gate(output: Array, x: Array, tokens: Axis) -> Array:
        if params.D is not None:
            output += params.D * x.astype(jnp.float32)
        if inputs.z is not None:
            output *= silu(load_f32(inputs.z, tokens, head, dims))
        return output

    def advance(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        state, log_decay, dt = carry
        tokens = span(first + i * chunk, chunk, end)
        following = load_dt(i + 1)  # Triton pipelines only the loads that feed a dot.
        x = load(inputs.x, tokens, head, dims)
        b = load(inputs.B, tokens, params.group, columns)

        delta = jnp.where(tokens.index < end, step_size(dt, params.dt_bias), 0)
        a = jnp.cumsum(jnp.maximum(rate * delta, LOG2_DECAY_FLOOR))
        last = jnp.sum(jnp.where(step == chunk - 1, a, 0))

        if y is not None:
            # The output is built as [dim, t]. That makes the state a left operand, which Hopper
            # reads from registers.
            c = load(inputs.C, tokens, params.group, columns)
            decay = exp2(a[None, :] - a[:, None]) * delta[:, None]
            scores = jnp.where(step[:, None] <= step[None, :], dot(b, c.T) * decay, 0)
            output = dot(state.astype(dtype), c.T) * exp2(a)[None, :]
            output = (output + dot(x.T, scores.astype(dtype))).T
            if place is None:
                output = skip_and_gate(output, x, tokens)
            else:
                output += load_f32(y, tokens, head, dims, where=~place.is_first)
                output = jnp.where(place.is_last, skip_and_gate(output, x, tokens), output)
            store(y, tokens, head, dims, value=output)

        added = outer_sum(staged(x, tokens) if y is None else x, exp2(last - a) * delta, b)
        return exp2(last) * state + added, log_decay + last, following

    zero = jnp.int32(0)
    carry = (state, jnp.float32(0), load_dt(zero))
    state, log_decay, _ = lax.fori_loop(zero, cdiv(end - first, chunk), advance, carry)
    return state, log_decay


def outer_sum(x: Array, weight: Array, b: Array) -> Array:
    """Returns Σₛ weightₛ·xₛ bₛᵀ."""
    return dot((x.T * weight[None, :]).astype(intermediate_dtype(b.dtype)), b)
