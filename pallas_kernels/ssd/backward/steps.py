"""The kernels that turn dt into each chunk's step sizes and decays, and take their vjp.

A program takes one chunk of many heads. That keeps softplus and the running sums out of the other
kernels' loops.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import find_tile
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide, iota
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, exp2, sigmoid
from pallas_kernels.common.tracing import Ref
from pallas_kernels.ssd.backward.tiling import Across, ChunkTiling, StepSizes, Within
from pallas_kernels.ssd.inputs import SSDInputs, StepRule, decay_rate
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, fill_rows, load, load_f32, span, store

_HEADS = 16  # The heads in one program.


def prepare(tiling: ChunkTiling, inputs: SSDInputs, batch: Batch, rule: StepRule) -> StepSizes:
    """Finds each chunk's token rows, and its Δ and decays for every head."""
    count = len(inputs.A)
    parts = pl.cdiv(count, _HEADS)

    def kernel(program: Array, dt: Ref, A: Ref, bias: Ref, batch: Batch, steps: StepSizes) -> None:
        chunk, part = divide(program, parts)
        request, number = find_tile(batch, chunk, tiling.chunk)
        start, end = batch.rows(request)
        first = start + number * tiling.chunk
        heads = block(part, _HEADS, count)
        store(steps.first, chunk, value=first, where=part == 0)
        store(steps.end, chunk, value=end, where=part == 0)

        tokens = span(first, tiling.chunk, end)
        shift = None if bias is None else load(bias, heads)[:, None]
        delta = jnp.where(tokens.index[None] < end, rule(load(dt, tokens, heads).T, shift), 0)
        rate = decay_rate(load_f32(A, heads))[:, None]
        terms = jnp.maximum(rate * LOG2_E * delta, LOG2_DECAY_FLOOR)
        a = jnp.cumsum(terms, axis=1)
        until = exp2(_last(a) - a)
        store(steps.delta, chunk, heads, tiling.steps, value=delta)
        store(steps.a, chunk, heads, tiling.steps, value=a)
        store(steps.until, chunk, heads, tiling.steps, value=until)

    rows = jax.ShapeDtypeStruct((tiling.chunks,), jnp.int32)
    sizes = jax.ShapeDtypeStruct((tiling.chunks, count, tiling.chunk), jnp.float32)
    results = launch(
        kernel,
        name="ssd_steps",
        inputs={"dt": inputs.dt, "A": inputs.A, "bias": inputs.dt_bias, "batch": batch},
        outputs={"steps": StepSizes(first=rows, end=rows, delta=sizes, a=sizes, until=sizes)},
        programs=tiling.chunks * parts,
        warps=4,
    )
    return StepSizes(*results["steps"])


def vjp(
    tiling: ChunkTiling,
    inputs: SSDInputs,
    batch: Batch,
    steps: StepSizes,
    shares: tuple[Within, Across],
    rule: StepRule,
) -> tuple[Array, Array, Array]:
    """Returns d(dt), and each chunk's shares, `[chunks, heads]`, of dA and d(dt_bias).

    The term A·Δᵣ scales all that passes from before token r to r or later, so that flow is its
    cotangent. Some of it passes between the chunk's tokens, and is `crossing`. The rest passes
    through the states at the chunk's edges. At the first token, that is all that S₀ gives. Past
    token s, what S₀ gave to yₛ drops out, and what xₛ gives to the leaving state joins.
    """
    rows, count = inputs.dt.shape
    parts = pl.cdiv(count, _HEADS)
    unclamped = dataclasses.replace(rule, low=-math.inf, high=math.inf)

    def kernel(
        program: Array,
        operands: tuple[Ref, Ref, Ref],
        batch: Batch,
        steps: StepSizes,
        shares: tuple[Within, Across],
        gradients: tuple[Ref, Ref, Ref],
    ) -> None:
        dt, A, bias = operands
        d_dt, d_A, d_bias = gradients
        within, across = shares
        chunk, part = divide(program, parts)
        first, end = steps.first[chunk], steps.end[chunk]
        heads = block(part, _HEADS, count)
        tokens = span(first, tiling.chunk, end)
        real = tokens.index[None] < end

        def total(ref: Ref) -> Array:
            """Adds up the shares of each head's tiles."""
            each = span(0, ref.shape[-1], ref.shape[-1])
            first, *others = (load(ref, chunk, heads, i, each) for i in range(ref.shape[2]))
            return sum(others, first)

        delta, a = (load(ref, chunk, heads, tiling.steps) for ref in (steps.delta, steps.a))
        d_delta, leaving, crossing = map(total, within)
        recalled, carried = map(total, across)

        # The cotangent of each term A·Δ, which is 0 where the term was floored.
        to_leaving = exp2(_last(a)) * jnp.sum(carried, axis=1, keepdims=True)
        from_state = to_leaving + jnp.sum(recalled, axis=1, keepdims=True)
        change = delta * leaving - recalled
        rate = decay_rate(load_f32(A, heads))[:, None]
        earlier_changes = jnp.cumsum(change, axis=1) - change
        d_terms = crossing + (from_state + earlier_changes)
        d_terms = jnp.where(real & (rate * LOG2_E * delta >= LOG2_DECAY_FLOOR), d_terms, 0)

        # The cotangent of Δ goes back through the softplus, and is 0 where Δ was clamped.
        raw = load_f32(dt, tokens, heads).T
        if bias is not None:
            raw += load_f32(bias, heads)[:, None]
        free = unclamped(raw, None)
        d_raw = (d_delta + rate * d_terms) * (sigmoid(raw) if rule.softplus else 1)
        d_raw = jnp.where(~real | (free < rule.low) | (free > rule.high), 0, d_raw)
        store(d_dt, tokens, heads, value=d_raw.T)
        store(d_A, chunk, heads, value=jnp.sum(delta * d_terms, axis=1))
        store(d_bias, chunk, heads, value=jnp.sum(d_raw, axis=1))
        fill_rows(d_dt, batch.tokens, rows, heads, worker=chunk, workers=tiling.chunks)

    sums = jax.ShapeDtypeStruct((tiling.chunks, count), jnp.float32)
    operands = inputs.dt, inputs.A, inputs.dt_bias
    d_dt, d_A, d_bias = launch(
        kernel,
        name="ssd_step_gradients",
        inputs={"operands": operands, "batch": batch, "steps": steps, "shares": shares},
        outputs={"gradients": (jax.ShapeDtypeStruct((rows, count), inputs.dt.dtype), sums, sums)},
        programs=tiling.chunks * parts,
        warps=4,
    )["gradients"]
    return d_dt, d_A, d_bias


def _last(a: Array) -> Array:
    """Returns each row's last element, as a masked sum because Triton cannot index a tile."""
    return jnp.sum(jnp.where(iota(a.shape[1]) == a.shape[1] - 1, a, 0), axis=1, keepdims=True)
