"""The cotangents of the convolution's operands, from those of its results.

With W taps w, e = history ‖ x, and p[t] = bias + Σⱼ w[j]·e[t + j] before the activation φ:

    d_p[t] = dy[t]·φ′(p[t])
    d_e[i] = Σⱼ w[j]·d_p[i − j], plus the final history's cotangent in the last W − 1 rows
    d_w[j] = Σₜ d_p[t]·e[t + j]
    d_bias = Σₜ d_p[t]

A program takes one block of channels through one tile of rows, a request at a time, and finds p
again on the way. It leaves its share of d_w and d_bias for XLA to add up, in a fixed order. No tile
crosses from one of the `RowSums`' runs to the next, so that is a plain sum.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import find_owner
from pallas_kernels.batch.sums import WHOLE, RowSums
from pallas_kernels.batch.table import Batch, Slots
from pallas_kernels.common.indexing import cdiv, div, divide, tile_size
from pallas_kernels.common.maths import activation_slope, fma, sum_of_products
from pallas_kernels.common.tracing import Ref
from pallas_kernels.conv.inputs import ConvInputs, Filter
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load, load_f32, store

_TILE_TOKENS = 128  # A tile's share of d_w then takes a twentieth of the bytes that it moves.
_CHANNELS, _WARPS = 512, 4
# A turn of the loop takes as many tokens as keep tokens × taps within this.
_UNROLLED_PRODUCTS = 16


class _Results(NamedTuple):
    d_x: Ref
    d_initial: Ref
    shares: Ref  # [tiles, taps + 1, channels]: each tile's part of d_w, and then of d_bias.


class _Window(NamedTuple):
    """What slides down a tile. Each entry is a float32 vector of channels."""

    e: list[Array]  # The last W − 1 inputs.
    d_p: list[Array]  # The last W − 1 tokens'.
    shares: list[Array]


@dataclasses.dataclass(frozen=True)
class _Program:
    """A program's refs, and the filter of its channels."""

    x: Ref
    initial: Ref
    dy: Ref
    d_final: Ref
    out: _Results
    channels: Axis
    convolve: Filter

    def run(
        self,
        slots: Slots,
        rows: tuple[Array, Array],
        own: tuple[Array, Array],
        shares: list[Array],
    ) -> list[Array]:
        """Takes the `own` part of a request's `rows`, and returns the shares with that added."""
        (start, end), (first, stop) = rows, own
        out, channels, (taps, bias, activation) = self.out, self.channels, self.convolve
        history, unrolled = len(taps) - 1, _UNROLLED_PRODUCTS // max(len(taps), 4)

        def load_x(row: Array, where: Array | None = None) -> Array:
            x = load(self.x, row, channels, where=where)
            return x.astype(self.initial.dtype).astype(jnp.float32)

        def load_earlier(row: Array) -> Array:
            is_old = row < start
            old = load_f32(
                self.initial, slots.source, row - start + history, channels, where=is_old
            )
            return jnp.where(is_old, old, load_x(row, ~is_old))

        def take(window: _Window, row: Array, x: Array, dy: Array, final: Array | None) -> _Window:
            """Finds a token's d_p, which completes d_e for the input W − 1 rows earlier.

            A row that may lie past the request's end brings that input's `final` cotangent.
            """
            e, d_p = [*window.e, x], dy
            if activation is not None:
                p = sum_of_products(taps, e, start=bias)
                d_p = dy * activation_slope(p, activation)
                d_p = d_p if final is None else jnp.where(row < end, d_p, 0)
            d_ps = [*window.d_p, d_p]
            d_e = sum_of_products(taps, d_ps[::-1], start=final)

            done = row - history
            store(out.d_x, done, channels, value=d_e, where=(done >= first) & (done < stop))
            is_old = (done < start) & (first == start)
            store(out.d_initial, slots.source, row - start, channels, value=d_e, where=is_old)

            *d_w, d_bias = window.shares
            added = [*(fma(d_p, x, total) for x, total in zip(e, d_w, strict=True)), d_bias + d_p]
            # The tokens from `stop` on are the next tile's.
            pairs = zip(added, window.shares, strict=True)
            return _Window(e[1:], d_ps[1:], [jnp.where(row < stop, *pair) for pair in pairs])

        def slide(i: Array, window: _Window) -> _Window:
            rows = [first + i * unrolled + j for j in range(unrolled)]
            tokens = [(load_x(row), load_f32(self.dy, row, channels)) for row in rows]
            for row, token in zip(rows, tokens, strict=True):
                window = take(window, row, *token, final=None)
            return window

        def finish(row: Array, window: _Window) -> _Window:
            """Takes one row near the request's end. In `slide`, its loads would cost registers."""
            real = row < end
            final = load_f32(self.d_final, slots.target, row - end, channels, where=~real)
            dy = load_f32(self.dy, row, channels, where=real)
            return take(window, row, load_x(row, real), dy, final)

        e = [load_earlier(first - back) for back in range(history, 0, -1)]
        window = _Window(e, [jnp.zeros_like(x) for x in e], shares)
        limit = jnp.where(first < stop, stop + history, first)
        whole_turns = div(jnp.maximum(end - first, 0), unrolled)
        turns = jnp.minimum(cdiv(limit - first, unrolled), whole_turns)
        window = lax.fori_loop(jnp.int32(0), turns, slide, window)
        return list(lax.fori_loop(first + turns * unrolled, limit, finish, window).shares)


def gradients(
    arrays: tuple[ConvInputs, Array, Batch],
    _: None,
    cotangents: tuple[Array, Array],
    *,
    activation: str | None,
    sums: RowSums = WHOLE,
) -> tuple[ConvInputs, Array, None]:
    """Returns the cotangents of the inputs and of the initial histories, and None for the batch.

    Every request must resume from a slot. `cotangents` are those of y and of the final histories.
    """
    inputs, initial, batch = arrays
    (tokens, width), taps = inputs.x.shape, inputs.weight.shape[1]
    size = tile_size(width, most=_CHANNELS)
    blocks = pl.cdiv(width, size)
    run_rows = tokens // sums.runs
    tiles_per_run = pl.cdiv(run_rows, _TILE_TOKENS)
    tiles = sums.runs * tiles_per_run

    def kernel(
        program: Array, inputs: ConvInputs, batch: Batch, shift: Ref, out: _Results, **refs: Ref
    ) -> None:
        tile, number = divide(program, blocks)
        channels = block(number, size, width)
        convolve = Filter.load(inputs, channels, activation)
        own = _Program(inputs.x, **refs, out=out, channels=channels, convolve=convolve)

        # The tile's rows [low, high), as far as the batch has them.
        run, place = divide(tile, tiles_per_run)
        origin = run * run_rows - (0 if shift is None else shift[0])
        offsets = (jnp.minimum(x * _TILE_TOKENS, run_rows) for x in (place, place + 1))
        low, high = (jnp.clip(origin + offset, 0, batch.tokens) for offset in offsets)

        def add_request(request: Array, shares: list[Array]) -> list[Array]:
            start, end = batch.rows(request)
            part = jnp.maximum(start, low), jnp.minimum(end, high)
            return own.run(batch.slots(request), (start, end), part, shares)

        shares = [jnp.zeros(size, jnp.float32)] * (taps + 1)
        limit = jnp.where(low < high, find_owner(batch, high - 1) + 1, 0)
        shares = lax.fori_loop(find_owner(batch, low), limit, add_request, shares)
        for j, share in enumerate(shares):
            store(out.shares, tile, j, channels, value=share)
        fill_rows(out.d_x, batch.tokens, tokens, channels, worker=tile, workers=tiles)

    dy, d_final = cotangents
    shift = None if sums.shift is None else sums.shift.reshape(1)
    shapes = _Results(
        d_x=jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype),
        d_initial=d_final,  # An empty request passes it on.
        shares=jax.ShapeDtypeStruct((tiles, taps + 1, width), jnp.float32),
    )
    given = {"inputs": inputs, "initial": initial, "batch": batch, "shift": shift}
    out = launch(
        kernel,
        name="conv_gradients",
        inputs=given | {"dy": dy, "d_final": d_final},
        outputs={"out": shapes},
        programs=tiles * blocks,
        warps=_WARPS,
    )["out"]
    totals = out.shares.reshape(sums.runs, tiles_per_run, taps + 1, width).sum(axis=1)
    d_bias = None if inputs.bias is None else totals[:, taps]
    return ConvInputs(out.d_x, totals[:, :taps].swapaxes(1, 2), d_bias), out.d_initial, None
