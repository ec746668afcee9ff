"""The online softmax that every attention kernel shares.

A tile's rows are (token, head) pairs of one request and one KV head, heads fastest. Grouped heads
thus share each block of keys, and a tile spans few positions, so few of its blocks are edges.
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.problem import NO_MAXIMUM, Inputs, Mask, key_count, key_rows
from pallas_kernels.batch import Batch
from pallas_kernels.fp8 import load_columns
from pallas_kernels.launch import Ref
from pallas_kernels.maths import LOG2_E, dot, exp2
from pallas_kernels.schedule import fill_rows, for_each
from pallas_kernels.tiles import (
    Axis,
    block,
    cdiv,
    div,
    divide,
    iota,
    load,
    span,
    store,
    tile_size,
)


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int


@dataclasses.dataclass(frozen=True)
class Attention:
    """The static description of one call."""

    mask: Mask
    scale: float
    tokens: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def v_width(self) -> int:
        return tile_size(self.v_dim, 16)

    @property
    def qk_parts(self) -> list[tuple[int, int]]:
        """(first column, width) of at most two tiles: 192 is 128 + 64, not a padded 256."""
        whole = tile_size(self.qk_dim, 16)
        rest = tile_size(self.qk_dim - whole // 2, 16)
        return [(0, whole // 2), (whole // 2, rest)] if rest < whole // 2 else [(0, whole)]


class Outputs(NamedTuple):
    out: Ref  # [tokens · heads, v_dim]
    lse: Ref  # [heads · tokens], or None.


class Queries(NamedTuple):
    """A tile of queries."""

    request: Array
    kv_head: Array
    token: Array  # Per row, like `head`, `position` and `valid`.
    head: Array
    position: Array
    valid: Array
    oldest: Array  # The positions of the first and last valid rows.
    newest: Array
    keys: Array  # The request's number of keys.

    @classmethod
    def locate(
        cls, call: Attention, batch: Batch, request: Array, kv_head: Array, first: Array, size: int
    ) -> "Queries":
        """The tile of `size` rows that begins at the request's row `first`."""
        start, end = batch.rows(request)
        keys = key_count(batch, request)
        origin = keys - (end - start)
        step, member = divide(first + iota(size), call.group)
        return cls(
            request=request,
            kv_head=kv_head,
            token=start + step,
            head=kv_head * call.group + member,
            position=origin + step,
            valid=start + step < end,
            oldest=origin + div(first, call.group),
            newest=jnp.minimum(origin + div(first + size - 1, call.group), keys - 1),
            keys=keys,
        )

    def rows(self, call: Attention) -> Axis:
        return Axis(self.token * call.heads + self.head, self.valid)


def attend(
    call: Attention,
    tiling: Tiling,
    inputs: Inputs,
    batch: Batch,
    queries: Queries,
    low: Array,
    high: Array,
) -> tuple[Array, Array]:
    """Attention of a tile over its visible keys in [low, high): the output and log₂ Σ exp(score).

    Keys outside the range are never read, so NaN there is harmless.
    """
    dtype, size = inputs.q.dtype, tiling.keys
    rows = queries.rows(call)
    q = [load(inputs.q, rows, span(first, width, call.qk_dim)) for first, width in call.qk_parts]
    scale = call.scale * LOG2_E * (1.0 if inputs.k_scale is None else inputs.k_scale[0])
    inner_low, inner_high = call.mask.reach(queries.newest, queries.oldest, queries.keys)
    inner_low, inner_high = jnp.maximum(inner_low, low), jnp.minimum(inner_high, high)

    # Packed blocks start at the first visible key. Paged ones start on a multiple of their size, so
    # that a block lies in one page when it can, and needs only one look-up.
    origin = low if batch.page_size == 0 else div(low, size) * size
    contiguous = batch.page_size % size == 0

    def fold(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        output, maximum, total = carry
        first = origin + i * size
        position = first + iota(size)
        if contiguous:
            row, present = key_rows(batch, queries.request, first)
            row += iota(size)
        else:
            row, present = key_rows(batch, queries.request, position)
        in_range = position < high
        if batch.page_size > 0:
            in_range &= position >= low
        wanted = in_range if present is None else in_range & present
        keys = Axis(row, wanted)

        def tile(ref: Ref, first: int, width: int) -> Array:
            return load_columns(ref, keys, queries.kv_head, first, width).astype(dtype)

        products = (
            dot(x, tile(inputs.k, *part).T) for x, part in zip(q, call.qk_parts, strict=True)
        )
        scores = functools.reduce(operator.add, products)

        def hide(scores: Array) -> Array:
            visible = call.mask.sees(queries.position[:, None], position[None, :])
            return jnp.where(visible & wanted[None, :], scores, -jnp.inf)

        is_edge = (first < inner_low) | (first + size > inner_high)
        if present is not None and contiguous:
            is_edge |= ~present
        elif present is not None:
            scores = jnp.where(present[None, :], scores, -jnp.inf)
        scores = lax.cond(is_edge, hide, lambda scores: scores, scores)

        peak = jnp.maximum(maximum, jnp.max(scores, axis=1) * scale)
        weights = exp2(scores * scale - peak[:, None])
        shrink = exp2(maximum - peak)
        values = tile(inputs.v, 0, call.v_width)
        output = output * shrink[:, None] + dot(weights.astype(dtype), values)
        return output, peak, total * shrink + jnp.sum(weights, axis=1)

    blocks = jnp.where(high > low, cdiv(high - origin, size), jnp.int32(0))
    carry = lax.fori_loop(jnp.int32(0), blocks, fold, empty_softmax(tiling.rows, call.v_width))
    return normalise(carry, gain=1.0 if inputs.v_scale is None else inputs.v_scale[0])


def empty_softmax(rows: int, width: int) -> tuple[Array, Array, Array]:
    """The weighted values, the maximum and the sum of weights, before any key."""
    zeros = jnp.zeros(rows, jnp.float32)
    return jnp.zeros((rows, width), jnp.float32), zeros + NO_MAXIMUM, zeros


def normalise(
    softmax: tuple[Array, Array, Array], gain: Array | float = 1.0
) -> tuple[Array, Array]:
    """The output and log₂ sum. A row with no visible key gives 0 and −∞."""
    output, maximum, total = softmax
    return output * (gain / jnp.where(total == 0, 1, total))[:, None], maximum + jnp.log2(total)


def write(
    call: Attention,
    outputs: Outputs,
    token: Array,
    head: Array,
    valid: Array,
    result: tuple[Array, Array],
) -> None:
    """Stores the output and log₂ sum of each (token, head) row."""
    output, log2_sum = result
    rows = Axis(token * call.heads + head, valid)
    store(outputs.out, rows, block(0, call.v_width, call.v_dim), value=output)
    if outputs.lse is not None:
        store(outputs.lse, Axis(head * call.tokens + token, valid), value=log2_sum / LOG2_E)


def write_padding(call: Attention, outputs: Outputs, batch: Batch, lane: Array, lanes: int) -> None:
    """Rows past the batch's end see no key: their output is 0, and their LSE −∞."""
    used, columns = batch.tokens, block(0, call.v_width, call.v_dim)
    first, end = used * call.heads, call.tokens * call.heads
    fill_rows(outputs.out, first, end, columns, lane=lane, lanes=lanes)
    if outputs.lse is not None:

        def fill_head(head: Array) -> None:
            base = head * call.tokens
            fill_rows(outputs.lse, base + used, base + call.tokens, value=-jnp.inf)

        for_each(lane, lanes, call.heads, fill_head)
