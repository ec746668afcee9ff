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

from pallas_kernels.batch.table import in_stack
from pallas_kernels.batch.tokens import SLOT, Tokens
from pallas_kernels.common.indexing import divide, iota, tile_size
from pallas_kernels.common.maths import dot, rounded
from pallas_kernels.common.tracing import Ref
from pallas_kernels.qkvr.inputs import Caches, QKVRInputs, QKVRSizes, Work
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, load_each, load_f32, span, store

_UNROLLED_TAPS = 8


class _Stream(NamedTuple):
    """The keys or the values."""

    first_column: int  # In x.
    conv_offset: int
    weight: Ref
    gain: Ref  # None for no norm.
    cache: Ref


def prepare(
    inputs: QKVRInputs, tokens: Tokens, caches: Caches, *, sizes: QKVRSizes
) -> tuple[Array, Array, Caches]:
    work = Work.of(sizes, inputs)

    def kernel(
        program: Array, inputs: QKVRInputs, tokens: Tokens, q: Ref, rel: Ref, caches: Caches
    ) -> None:
        k_column, v_column, _ = sizes.columns
        keys = _Stream(k_column, sizes.k_offset, inputs.k_weight, inputs.k_norm, caches.k)
        values = _Stream(v_column, sizes.v_offset, inputs.v_weight, None, caches.v)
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
    work: Work, inputs: QKVRInputs, tokens: Tokens, conv_cache: Ref, stream: _Stream, item: Array
) -> None:
    sizes, layer = work.sizes, inputs.layer
    tile, head = divide(item, sizes.kv_heads)
    row = tile * work.kv_rows + iota(work.kv_rows)
    token, real = jnp.minimum(row, sizes.tokens - 1), row < sizes.tokens
    dims = span(0, tile_size(sizes.dim), sizes.dim)
    channels = Axis(head * sizes.dim + dims.index, dims.valid)
    in_x = Axis(stream.first_column + channels.index, dims.valid)
    in_cache, shift = (
        Axis(stream.conv_offset + dims.index, dims.valid),
        head * sizes.conv_page_size,
    )
    target, convolves = sizes.conv_target(tokens, token, layer)
    convolves &= real

    def add(tap: Array | int, total: Array) -> Array:
        back = sizes.taps - 1 - tap
        fresh, cached, source = sizes.tap(tokens, token, back, layer)
        u = load_f32(inputs.x, Axis(token - back, convolves & fresh), in_x)
        u += load_f32(conv_cache, Axis(source + shift, convolves & cached), in_cache)
        return total + load_f32(stream.weight, channels, tap)[None, :] * u

    x = load(inputs.x, Axis(token), in_x)
    total = jnp.zeros(x.shape, jnp.float32)
    if sizes.taps <= _UNROLLED_TAPS:
        total = functools.reduce(lambda total, tap: add(tap, total), range(sizes.taps), total)
    else:
        total = lax.fori_loop(jnp.int32(0), jnp.int32(sizes.taps), add, total)
    y = rounded(total + x.astype(jnp.float32), x.dtype)
    if stream.gain is not None:
        y = rounded(_norm(sizes, y, load_f32(stream.gain, dims)), x.dtype)
    slot, stores = in_stack(tokens.field(SLOT, token), sizes.slots, layer, sizes.layers)
    store(conv_cache, Axis(target + shift, convolves), in_cache, value=x)
    store(stream.cache, Axis(slot, stores & real), head, dims, value=y)


def _queries(work: Work, inputs: QKVRInputs, q: Ref, item: Array) -> None:
    sizes = work.sizes
    rows = block(item, work.q_rows, sizes.tokens * sizes.heads)
    dims = span(0, tile_size(sizes.dim), sizes.dim)
    token, x = _by_head(sizes, inputs, rows, 0, sizes.dim, len(dims.index))
    y = _norm(sizes, x.astype(jnp.float32), load_f32(inputs.q_norm, dims))
    store(q, rows, dims, value=_scaled(inputs, token, y))


def _relative(work: Work, inputs: QKVRInputs, rel: Ref, item: Array) -> None:
    sizes = work.sizes
    tile, number = divide(item, work.rel_blocks)
    rows = block(tile, work.rel_rows, sizes.tokens * sizes.heads)
    columns = block(number, work.rel_columns, work.rel_dim)
    depth = work.rel_columns if inputs.rel_proj is None else tile_size(sizes.features, 16)
    token, y = _by_head(sizes, inputs, rows, sizes.columns[2], sizes.features, depth)
    if inputs.rel_proj is not None:
        y = dot(y, load(inputs.rel_proj, span(0, depth, sizes.features), columns))
    store(rel, rows, columns, value=_scaled(inputs, token, y.astype(jnp.float32)))


def _by_head(
    sizes: QKVRSizes, inputs: QKVRInputs, rows: Axis, first: int, size: int, width: int
) -> tuple[Array, Array]:
    """Each (token, head) row's token, and its `size` columns of the group from `first` on."""
    token, head = divide(rows.index, sizes.heads)
    token, column = jnp.minimum(token, sizes.tokens - 1), iota(width)[None, :]
    columns = first + head[:, None] * size + column
    return token, load_each(inputs.x, token[:, None], columns, where=column < size)


def _norm(sizes: QKVRSizes, x: Array, gain: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=1) / sizes.dim + sizes.eps)[:, None] * gain[None, :]


def _scaled(inputs: QKVRInputs, token: Array, y: Array) -> Array:
    """Log scaling applies to the rounded value, and its product is rounded again."""
    if inputs.log_scaling is None:
        return y
    return rounded(y, inputs.x.dtype) * inputs.log_scaling[token].astype(jnp.float32)[:, None]
