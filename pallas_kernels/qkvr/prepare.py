"""QKVR preparation in Pallas.

    q   = norm(x_Q)·τ                 rel = (x_R·rel_proj)·τ
    k   = norm(conv(x_K) + x_K)       v   = conv(x_V) + x_V

No program reads a slot that another writes, so they may run in any order.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch import in_stack
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import dot, rounded
from pallas_kernels.qkvr.problem import SLOT, Caches, Inputs, Layout, Tokens, Work
from pallas_kernels.tiles import (
    Axis,
    block,
    divide,
    iota,
    load,
    load_each,
    load_f32,
    span,
    store,
    tile_size,
)

_UNROLLED_TAPS = 8


class _Stream(NamedTuple):
    """The keys or the values."""

    first_column: int  # In x.
    conv_offset: int
    weight: Ref
    gain: Ref  # None for no norm.
    cache: Ref


def prepare(
    inputs: Inputs, tokens: Tokens, caches: Caches, *, layout: Layout
) -> tuple[Array, Array, Caches]:
    work = Work.of(layout, inputs)

    def kernel(
        program: Array, inputs: Inputs, tokens: Tokens, q: Ref, rel: Ref, caches: Caches
    ) -> None:
        k_column, v_column, _ = layout.columns
        keys = _Stream(k_column, layout.k_offset, inputs.k_weight, inputs.k_norm, caches.k)
        values = _Stream(v_column, layout.v_offset, inputs.v_weight, None, caches.v)
        convolve = functools.partial(_convolve, work, inputs, tokens, caches.conv)
        first = 0
        for count, role in (
            (work.kv_programs, functools.partial(convolve, keys)),
            (work.kv_programs, functools.partial(convolve, values)),
            (work.q_programs, functools.partial(_queries, work, inputs, q)),
            (work.programs, functools.partial(_relative, work, inputs, rel)),
        ):
            item = program - first
            pl.when((item >= 0) & (item < count))(functools.partial(role, item))
            first += count

    q, rel = work.outputs(inputs)
    results = launch(
        kernel,
        name="qkvr_prep",
        inputs={"inputs": inputs, "tokens": tokens},
        outputs={"q": q, "rel": rel, "caches": caches},
        programs=work.programs,
        warps=work.warps,
    )
    return results["q"], results["rel"], results["caches"]


def _convolve(
    work: Work, inputs: Inputs, tokens: Tokens, conv_cache: Ref, stream: _Stream, item: Array
) -> None:
    layout, layer = work.layout, inputs.layer
    tile, head = divide(item, layout.kv_heads)
    row = tile * work.kv_rows + iota(work.kv_rows)
    token, real = jnp.minimum(row, layout.tokens - 1), row < layout.tokens
    dims = span(0, tile_size(layout.dim), layout.dim)
    channels = Axis(head * layout.dim + dims.index, dims.valid)
    in_x = Axis(stream.first_column + channels.index, dims.valid)
    in_cache, shift = (
        Axis(stream.conv_offset + dims.index, dims.valid),
        head * layout.conv_page_size,
    )
    target, convolves = layout.conv_target(tokens, token, layer)
    convolves &= real

    def add(tap: Array | int, total: Array) -> Array:
        back = layout.taps - 1 - tap
        fresh, cached, source = layout.tap(tokens, token, back, layer)
        u = load_f32(inputs.x, Axis(token - back, convolves & fresh), in_x)
        u += load_f32(conv_cache, Axis(source + shift, convolves & cached), in_cache)
        return total + load_f32(stream.weight, channels, tap)[None, :] * u

    x = load(inputs.x, Axis(token), in_x)
    total = jnp.zeros(x.shape, jnp.float32)
    if layout.taps <= _UNROLLED_TAPS:
        total = functools.reduce(lambda total, tap: add(tap, total), range(layout.taps), total)
    else:
        total = lax.fori_loop(jnp.int32(0), jnp.int32(layout.taps), add, total)
    y = rounded(total + x.astype(jnp.float32), x.dtype)
    if stream.gain is not None:
        y = rounded(_norm(layout, y, load_f32(stream.gain, dims)), x.dtype)
    slot, stores = in_stack(tokens.field(SLOT, token), layout.slots, layer, layout.layers)
    store(conv_cache, Axis(target + shift, convolves), in_cache, value=x)
    store(stream.cache, Axis(slot, stores & real), head, dims, value=y)


def _queries(work: Work, inputs: Inputs, q: Ref, item: Array) -> None:
    layout = work.layout
    rows = block(item, work.q_rows, layout.tokens * layout.heads)
    dims = span(0, tile_size(layout.dim), layout.dim)
    token, x = _by_head(layout, inputs, rows, 0, layout.dim, len(dims.index))
    y = _norm(layout, x.astype(jnp.float32), load_f32(inputs.q_norm, dims))
    store(q, rows, dims, value=_scaled(inputs, token, y))


def _relative(work: Work, inputs: Inputs, rel: Ref, item: Array) -> None:
    layout = work.layout
    tile, number = divide(item, work.rel_blocks)
    rows = block(tile, work.rel_rows, layout.tokens * layout.heads)
    columns = block(number, work.rel_columns, work.rel_dim)
    depth = work.rel_columns if inputs.rel_proj is None else tile_size(layout.features, 16)
    token, y = _by_head(layout, inputs, rows, layout.columns[2], layout.features, depth)
    if inputs.rel_proj is not None:
        y = dot(y, load(inputs.rel_proj, span(0, depth, layout.features), columns))
    store(rel, rows, columns, value=_scaled(inputs, token, y.astype(jnp.float32)))


def _by_head(
    layout: Layout, inputs: Inputs, rows: Axis, first: int, size: int, width: int
) -> tuple[Array, Array]:
    """Each (token, head) row's token, and its `size` columns of the group from `first` on."""
    token, head = divide(rows.index, layout.heads)
    token, column = jnp.minimum(token, layout.tokens - 1), iota(width)[None, :]
    columns = first + head[:, None] * size + column
    return token, load_each(inputs.x, token[:, None], columns, where=column < size)


def _norm(layout: Layout, x: Array, gain: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=1) / layout.dim + layout.eps)[:, None] * gain[None, :]


def _scaled(inputs: Inputs, token: Array, y: Array) -> Array:
    """Log scaling applies to the rounded value, and its product is rounded again."""
    if inputs.log_scaling is None:
        return y
    return rounded(y, inputs.x.dtype) * inputs.log_scaling[token].astype(jnp.float32)[:, None]
