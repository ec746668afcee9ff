"""The cotangents of the convolution's operands, from those of its results.

With W taps w, e = history ‖ x, and p[t] = bias + Σⱼ w[j]·e[t + j] before the activation φ:

    d_p[t] = dy[t]·φ′(p[t])
    d_e[i] = Σⱼ w[j]·d_p[i − j], plus the final history's cotangent in the last W − 1 rows
    d_w[j] = Σₜ d_p[t]·e[t + j]
    d_bias = Σₜ d_p[t]

A program takes one block of channels through one tile of a request's tokens, and finds p again on
the way. It leaves its share of d_w and d_bias for XLA to add up, in a fixed order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import find_tile
from pallas_kernels.batch.sums import WHOLE, RowSums
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide, tile_size
from pallas_kernels.common.maths import activation_slope, fma, sum_of_products
from pallas_kernels.common.tracing import Ref
from pallas_kernels.conv.inputs import ConvInputs, Filter
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, fill_rows, load, load_f32, store

_TILE_TOKENS = 128  # A tile's share of d_w then takes a twentieth of the bytes that it moves.
_CHANNELS, _WARPS = 512, 4
_UNROLLED_PRODUCTS = (
    16  # A turn of the loop takes as many tokens as keep tokens × taps within this.
)


class _Results(NamedTuple):
    d_x: Ref
    d_initial: Ref
    shares: Ref  # [tiles, taps + 1, channels]: each tile's part of d_w, and then of d_bias.
    starts: Ref  # [tiles]: the first row of each tile's request, or −1 if it has no tokens.


class _Window(NamedTuple):
    """What slides down a tile. Each entry is a float32 vector of channels."""

    e: list[Array]  # The last W − 1 inputs.
    d_p: list[Array]  # The last W − 1 tokens'.
    shares: list[Array]


def gradients(
    arrays: tuple[ConvInputs, Array, Batch],
    _: None,
    cotangents: tuple[Array, Array],
    *,
    activation: str | None,
    sums: RowSums = WHOLE,
) -> tuple[ConvInputs, Array, None]:
    """Returns the cotangents of the inputs and of the initial histories, and None for the batch.

    Request i must start from history i, and end in it. `cotangents` are those of y and of the final
    histories.
    """
    inputs, initial, batch = arrays
    (tokens, width), taps = inputs.x.shape, inputs.weight.shape[1]
    history, unrolled = taps - 1, _UNROLLED_PRODUCTS // max(taps, 4)
    size = tile_size(width, most=_CHANNELS)
    blocks = pl.cdiv(width, size)
    tiles = tokens // _TILE_TOKENS + batch.requests  # An empty request has one too.

    def kernel(
        program: Array,
        inputs: ConvInputs,
        initial: Ref,
        batch: Batch,
        dy: Ref,
        d_final: Ref,
        out: _Results,
    ) -> None:
        item, number = divide(program, blocks)
        channels = block(number, size, width)
        convolve = Filter.load(inputs, channels, activation)
        request, tile = find_tile(batch, item, _TILE_TOKENS)
        start, end = batch.rows(request)
        first = start + tile * _TILE_TOKENS
        stop = jnp.clip(end, first, first + _TILE_TOKENS)

        def load_x(row: Array, where: Array) -> Array:
            x = load(inputs.x, row, channels, where=where)
            return x.astype(initial.dtype).astype(jnp.float32)

        def load_earlier(row: Array) -> Array:
            is_old = row < start
            old = load_f32(initial, request, row - start + history, channels, where=is_old)
            return jnp.where(is_old, old, load_x(row, ~is_old))

        def load_token(row: Array) -> tuple[Array, Array, Array]:
            """Loads x, dy, and the final history's cotangent for the input W − 1 rows earlier."""
            real, is_final = row < end, (row >= end) & (row < end + history)
            final = load_f32(d_final, request, row - end, channels, where=is_final)
            return load_x(row, real), load_f32(dy, row, channels, where=real), final

        def take(window: _Window, row: Array, x: Array, d_y: Array, final: Array) -> _Window:
            """Finds a token's d_p, which completes d_e for the input W − 1 rows earlier."""
            e, d_p = [*window.e, x], d_y
            if activation is not None:
                p = sum_of_products(convolve.taps, e, start=convolve.bias)
                d_p = jnp.where(row < end, d_y * activation_slope(p, activation), 0)
            d_ps = [*window.d_p, d_p]
            d_e = sum_of_products(convolve.taps, d_ps[::-1], start=final)

            done = row - history
            store(out.d_x, done, channels, value=d_e, where=(done >= first) & (done < stop))
            is_old = (done < start) & (tile == 0)
            store(out.d_initial, request, row - start, channels, value=d_e, where=is_old)

            own = jnp.where(row < stop, d_p, 0)  # The tokens from `stop` on are the next tile's.
            *d_w, d_bias = window.shares
            d_w = [fma(own, x, total) for x, total in zip(e, d_w, strict=True)]
            return _Window(e[1:], d_ps[1:], [*d_w, d_bias + own])

        def slide(i: Array, window: _Window) -> _Window:
            rows = [first + i * unrolled + j for j in range(unrolled)]
            for row, token in zip(rows, [load_token(row) for row in rows], strict=True):
                window = take(window, row, *token)
            return window

        @pl.when((first < end) | (tile == 0))
        def _() -> None:
            zero = jnp.zeros(size, jnp.float32)
            e = [load_earlier(first - back) for back in range(history, 0, -1)]
            window = _Window(e, [zero] * history, [zero] * (taps + 1))
            turns = cdiv(stop - first + history, unrolled)
            for j, share in enumerate(lax.fori_loop(jnp.int32(0), turns, slide, window).shares):
                store(out.shares, item, j, channels, value=share)

        store(out.starts, item, value=jnp.where(first < end, start, -1), where=number == 0)
        fill_rows(out.d_x, batch.tokens, tokens, channels, worker=item, workers=tiles)

    dy, d_final = cotangents
    shapes = _Results(
        d_x=jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype),
        d_initial=jax.ShapeDtypeStruct(initial.shape, initial.dtype),
        shares=jax.ShapeDtypeStruct((tiles, taps + 1, width), jnp.float32),
        starts=jax.ShapeDtypeStruct((tiles,), jnp.int32),
    )
    out = launch(
        kernel,
        name="conv_gradients",
        inputs={"inputs": inputs, "initial": initial, "batch": batch, "dy": dy, "d_final": d_final},
        outputs={"out": shapes},
        programs=tiles * blocks,
        warps=_WARPS,
    )["out"]
    totals = sums.of_items(out.shares, out.starts, tokens)
    d_bias = None if inputs.bias is None else totals[:, taps]
    return ConvInputs(out.d_x, totals[:, :taps].swapaxes(1, 2), d_bias), out.d_initial, None
