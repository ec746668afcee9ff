"""QKVR preparation in Pallas.

    q   = norm(x_Q)·τ                 rel = (x_R·rel_proj)·τ
    k   = norm(conv(x_K) + x_K)       v   = conv(x_V) + x_V

norm is an RMSNorm of each head, τ is the token's log scaling, and conv is causal and depthwise. k
and v go to the KV cache, and x_K and x_V to the conv cache, for the calls that follow.

A program takes one tile of one of the four results, as `QKVRTiling` lays them out. No program reads
a slot that another writes, so they may run in any order.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import in_stack
from pallas_kernels.batch.tokens import SLOT, Tokens
from pallas_kernels.common.indexing import div, divide, iota, tile_size
from pallas_kernels.common.maths import dot, rounded
from pallas_kernels.common.tracing import Ref
from pallas_kernels.qkvr.inputs import Caches, QKVRInputs, QKVRSizes
from pallas_kernels.qkvr.tiling import UNROLLED_TAPS, QKVRTiling
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, gather, load, load_f32, span, store


class _Stream(NamedTuple):
    """What differs between the keys and the values."""

    first_column: int  # Where it begins in a row of x.
    conv_offset: int  # Where it begins in a row of the conv cache.
    weight: Ref
    gain: Ref  # The norm's weight. The values have no norm, and None here.
    cache: Ref


def prepare(
    inputs: QKVRInputs, tokens: Tokens, caches: Caches, *, sizes: QKVRSizes
) -> tuple[Array, Array, Caches]:
    """Returns q and rel, with a row for each (token, head) pair, and the updated caches."""
    tiling = QKVRTiling.of(sizes, inputs)

    def kernel(
        program: Array, inputs: QKVRInputs, tokens: Tokens, q: Ref, rel: Ref, caches: Caches
    ) -> None:
        k_column, v_column, _ = sizes.columns
        keys = _Stream(k_column, sizes.k_offset, inputs.k_weight, inputs.k_norm, caches.k)
        values = _Stream(v_column, sizes.v_offset, inputs.v_weight, None, caches.v)

        def convolve(stream: _Stream, item: Array) -> None:
            first = div(item, sizes.kv_heads) * tiling.kv_rows
            run = functools.partial(_convolve, tiling, inputs, tokens, caches.conv, stream, item)
            pl.when(not tiling.skips_padding or tokens.is_used(first))(run)

        first = 0
        for count, role in (
            (tiling.kv_programs, functools.partial(convolve, keys)),
            (tiling.kv_programs, functools.partial(convolve, values)),
            (tiling.q_programs, functools.partial(_queries, tiling, inputs, tokens, q)),
            (
                tiling.programs,
                functools.partial(_relative, tiling, inputs, tokens, rel),
            ),  # All the rest.
        ):
            item = program - first
            pl.when((item >= 0) & (item < count))(functools.partial(role, item))
            first += count

    q, rel = tiling.outputs(inputs)
    results = launch(
        kernel,
        name="qkvr_prep",
        inputs={"inputs": inputs, "tokens": tokens},
        outputs={"q": q, "rel": rel, "caches": caches},
        programs=tiling.programs,
        warps=tiling.warps,
    )
    return results["q"], results["rel"], results["caches"]


def _convolve(
    tiling: QKVRTiling,
    inputs: QKVRInputs,
    tokens: Tokens,
    conv_cache: Ref,
    stream: _Stream,
    item: Array,
) -> None:
    """Convolves a tile of one head's keys or values, and writes it to both caches."""
    sizes, layer = tiling.sizes, inputs.layer
    tile, head = divide(item, sizes.kv_heads)
    row = tile * tiling.kv_rows + iota(tiling.kv_rows)
    token = jnp.minimum(row, sizes.tokens - 1)
    real = row < sizes.tokens
    dims = span(0, tile_size(sizes.dim), sizes.dim)
    channels = Axis(head * sizes.dim + dims.index, dims.valid)
    in_x = Axis(stream.first_column + channels.index, dims.valid)
    in_cache = Axis(stream.conv_offset + dims.index, dims.valid)
    head_row = head * sizes.conv_page_size  # A page holds its heads one after another.
    target, convolves = sizes.conv_target(tokens, token, layer)
    convolves &= real

    def add_tap(tap: Array | int, total: Array) -> Array:
        back = sizes.taps - 1 - tap
        fresh, cached, source = sizes.tap(tokens, token, back, layer)
        u = load_f32(inputs.x, Axis(token - back, convolves & fresh), in_x)
        u += load_f32(conv_cache, Axis(source + head_row, convolves & cached), in_cache)
        return total + load_f32(stream.weight, channels, tap)[None, :] * u

    x = load(inputs.x, Axis(token), in_x)
    total = jnp.zeros(x.shape, jnp.float32)
    if sizes.taps <= UNROLLED_TAPS:
        for tap in range(sizes.taps):
            total = add_tap(tap, total)
    else:
        total = lax.fori_loop(jnp.int32(0), jnp.int32(sizes.taps), add_tap, total)
    y = rounded(total + x.astype(jnp.float32), x.dtype)
    if stream.gain is not None:
        y = rounded(_rms_norm(sizes, y, load_f32(stream.gain, dims)), x.dtype)
    slot, stores = in_stack(tokens.field(SLOT, token), sizes.slots, layer, sizes.layers)
    store(conv_cache, Axis(target + head_row, convolves), in_cache, value=x)
    store(stream.cache, Axis(slot, stores & real), head, dims, value=y)


def _queries(tiling: QKVRTiling, inputs: QKVRInputs, tokens: Tokens, q: Ref, item: Array) -> None:
    """Normalises and scales a tile of queries."""
    sizes = tiling.sizes
    dims = span(0, tile_size(sizes.dim), sizes.dim)

    def compute(rows: Axis) -> Array:
        token, x = _load_heads(sizes, inputs, rows, 0, sizes.dim, len(dims.index))
        y = _rms_norm(sizes, x.astype(jnp.float32), load_f32(inputs.q_norm, dims))
        return _scaled(inputs, token, y)

    _store_rows(tiling, tokens, q, (item, tiling.q_rows), dims, compute)


def _relative(
    tiling: QKVRTiling, inputs: QKVRInputs, tokens: Tokens, rel: Ref, item: Array
) -> None:
    """Projects a tile of relative features to logits, if there is a projection, and scales it."""
    sizes = tiling.sizes
    tile, number = divide(item, tiling.rel_blocks)
    columns = block(number, tiling.rel_columns, tiling.rel_dim)
    depth = tiling.rel_columns if inputs.rel_proj is None else tile_size(sizes.features, 16)

    def compute(rows: Axis) -> Array:
        token, y = _load_heads(sizes, inputs, rows, sizes.columns[2], sizes.features, depth)
        if inputs.rel_proj is not None:
            y = dot(y, load(inputs.rel_proj, span(0, depth, sizes.features), columns))
        return _scaled(inputs, token, y.astype(jnp.float32))

    _store_rows(tiling, tokens, rel, (tile, tiling.rel_rows), columns, compute)


def _store_rows(
    tiling: QKVRTiling,
    tokens: Tokens,
    ref: Ref,
    tile: tuple[Array, int],
    columns: Axis,
    compute: Callable[[Axis], Array],
) -> None:
    """Stores the tile of this number and height, of (token, head) rows. Padding gets zeros."""
    (number, height), sizes = tile, tiling.sizes
    rows = block(number, height, sizes.tokens * sizes.heads)

    def store_computed() -> None:
        is_used = tokens.is_used(div(rows.index, sizes.heads))[:, None]
        store(ref, rows, columns, value=jnp.where(is_used, compute(rows), 0))

    if tiling.skips_padding:
        has_work = tokens.is_used(div(number * height, sizes.heads))
        lax.cond(has_work, store_computed, lambda: store(ref, rows, columns, value=0))
    else:
        store_computed()


def _load_heads(
    sizes: QKVRSizes, inputs: QKVRInputs, rows: Axis, first: int, size: int, width: int
) -> tuple[Array, Array]:
    """Loads (token, head) rows from the part of x that starts at column `first`.

    Returns:
        Each row's token, and a tile of `width` columns: the head's `size`, and then zeros.
    """
    token, head = divide(rows.index, sizes.heads)
    token = jnp.minimum(token, sizes.tokens - 1)
    column = iota(width)[None, :]
    columns = first + head[:, None] * size + column
    return token, gather(inputs.x, token[:, None], columns, where=column < size)


def _rms_norm(sizes: QKVRSizes, x: Array, gain: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=1) / sizes.dim + sizes.eps)[:, None] * gain[None, :]


def _scaled(inputs: QKVRInputs, token: Array, y: Array) -> Array:
    """Multiplies the rounded value by τ. The store then rounds the product again."""
    if inputs.log_scaling is None:
        return y
    return rounded(y, inputs.x.dtype) * inputs.log_scaling[token].astype(jnp.float32)[:, None]
