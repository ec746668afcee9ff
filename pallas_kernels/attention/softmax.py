"""The online softmax that the attention kernels share."""

import functools
import operator
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.bias import Bias, relative_bias
from pallas_kernels.attention.call import (
    AttentionCall,
    ColumnRange,
    KeyBlock,
    Outputs,
    QueryTile,
    Tiling,
)
from pallas_kernels.attention.inputs import NO_MAXIMUM, AttentionInputs, failed
from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch, nan_if
from pallas_kernels.common.fp8 import widen
from pallas_kernels.common.indexing import Index, cdiv, div
from pallas_kernels.common.maths import LOG2_E, dot, exp2
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load, span, store, sum_over

# The weighted values, the maximum score and the sum of the weights.
RunningSoftmax: TypeAlias = tuple[Array, Array, Array]


def attend(
    call: AttentionCall,
    tiling: Tiling,
    inputs: AttentionInputs,
    batch: Batch,
    queries: QueryTile,
    low: Array,
    high: Array,
) -> RunningSoftmax:
    """The normalised softmax of a tile over its visible keys in [low, high).

    Keys outside the range are never read, so NaN there is harmless.
    """
    dtype, size, rows = call.dtype, tiling.keys, queries.rows(call)
    parts = [part for part in call.qk_parts if not tiling.depth or part.first >= call.own_dim]
    q = [widen(load(inputs.q, rows, span(*part)), dtype) for part in parts]
    gain = call.scale * (1.0 if inputs.k_scale is None else inputs.k_scale[0])
    scale = gain * LOG2_E
    inner_low, inner_high = call.mask.reach(queries.newest, queries.oldest, queries.keys)
    inner_low, inner_high = jnp.maximum(inner_low, low), jnp.minimum(inner_high, high)

    origin = KeyBlock.origin(batch, low, size)

    def fold(i: Array, carry: RunningSoftmax, bias: Bias | None = None) -> RunningSoftmax:
        output, maximum, total = carry
        first = origin + i * size
        located = KeyBlock.locate(batch, queries.request, first, size, low, high)
        keys, present = located.rows, located.present

        def key_tile(part: ColumnRange) -> Array:
            if part.first < call.own_dim:
                return widen(load(inputs.k, keys, queries.kv_head, span(*part)), dtype)
            return load(inputs.shared_k, keys, 0, span(0, part.width, part.end - part.first))

        k = [key_tile(part) for part in parts]
        products = [dot(x, y.T) for x, y in zip(q, k, strict=True)]
        if tiling.depth:
            slices = -(-call.own_dim // tiling.depth)
            products.append(sum_over(functools.partial(sliced_product, keys), slices))
        scores = functools.reduce(operator.add, products)
        if bias is not None:
            # Added unscaled, it becomes the product's accumulator, which keeps the scores' layout.
            scores += bias(located.position).astype(jnp.float32) * (1 / gain)

        def hide(scores: Array) -> Array:
            return jnp.where(located.seen_by(call, queries), scores, -jnp.inf)

        is_edge = (first < inner_low) | (first + size > inner_high)
        if present is not None and present.ndim == 0:
            is_edge |= ~present
        elif present is not None:
            scores = jnp.where(present[None, :], scores, -jnp.inf)
        scores = lax.cond(is_edge, hide, lambda scores: scores, scores)

        # The maximum stays unscaled, so that it cancels exactly, however large it is.
        peak = jnp.maximum(maximum, jnp.max(scores, axis=1))
        weights, shrink = exp2((scores - peak[:, None]) * scale), exp2((maximum - peak) * scale)
        values = k[0] if call.latent and not tiling.depth else value_tile(keys)
        output = output * shrink[:, None] + dot(weights.astype(dtype), values)
        return output, peak, total * shrink + jnp.sum(weights, axis=1)

    def sliced_product(keys: Axis, i: Index) -> Array:
        columns = block(i, tiling.depth, call.own_dim)
        left, right = load(inputs.q, rows, columns), load(inputs.k, keys, queries.kv_head, columns)
        return dot(widen(left, dtype), widen(right, dtype).T)

    def value_tile(keys: Axis) -> Array:
        ref, end = inputs.k if inputs.v is None else inputs.v, call.v_first + call.v_dim
        return widen(load(ref, keys, queries.kv_head, span(call.v_first, call.v_width, end)), dtype)

    blocks = jnp.where(high > low, cdiv(high - origin, size), jnp.int32(0))
    output, maximum, total = empty_softmax(tiling.rows, call.v_width)
    carry, plain = (output, maximum, total + nan_if(failed(batch, queries.request))), blocks
    if call.extent:  # Only the last blocks lie within the extent of a query.
        near = jnp.maximum(queries.oldest - (call.extent - 1) - origin, 0)
        plain = jnp.minimum(div(near, size), blocks)
    if call.mask.behind is None or call.mask.behind >= call.extent:
        carry = lax.fori_loop(jnp.int32(0), plain, fold, carry)
    if call.extent:
        bias = relative_bias(call, inputs, queries, batch.longest)
        carry = lax.fori_loop(plain, blocks, functools.partial(fold, bias=bias), carry)
    output, maximum, total = carry
    gain = 1.0 if inputs.v_scale is None else inputs.v_scale[0]
    return normalise((output, maximum * scale, total), gain)


def empty_softmax(rows: int, width: int) -> RunningSoftmax:
    zeros = jnp.zeros(rows, jnp.float32)
    return jnp.zeros((rows, width), jnp.float32), zeros + NO_MAXIMUM, zeros


def normalise(softmax: RunningSoftmax, gain: Array | float = 1.0) -> RunningSoftmax:
    """Divides the weighted values by the sum of the weights. A row with no visible key gives 0."""
    output, maximum, total = softmax
    return output * (gain / jnp.where(total == 0, 1, total))[:, None], maximum, total


def write(
    call: AttentionCall,
    outputs: Outputs,
    token: Array,
    head: Array,
    valid: Array,
    softmax: RunningSoftmax,
) -> None:
    """Stores the output and the LSE of each (token, head) row of a normalised softmax."""
    output, maximum, total = softmax
    rows = Axis(token * call.heads + head, valid)
    store(outputs.out, rows, block(0, call.v_width, call.v_dim), value=output)
    if outputs.lse is not None:
        lse = (maximum + jnp.log2(total)) / LOG2_E
        store(outputs.lse, Axis(head * call.tokens + token, valid), value=lse)


def write_padding(
    call: AttentionCall, outputs: Outputs, batch: Batch, worker: Array, workers: int
) -> None:
    """Rows past the batch's end see no key: their output is 0, and their LSE −∞."""
    used, columns = batch.tokens, block(0, call.v_width, call.v_dim)
    first, end = used * call.heads, call.tokens * call.heads
    fill_rows(outputs.out, first, end, columns, worker=worker, workers=workers)
    if outputs.lse is not None:

        def fill_head(head: Array) -> None:
            base = head * call.tokens
            fill_rows(outputs.lse, base + used, base + call.tokens, value=-jnp.inf)

        for_each(worker, workers, call.heads, fill_head)
