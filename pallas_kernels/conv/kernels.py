"""Causal depthwise convolution over a pool of histories.

With W taps w, an activation φ, and e = history ‖ x:

    y[t] = φ(bias + Σⱼ w[j]·e[t + j])

The history then becomes the last W − 1 rows of e. Each kernel has a program for each worker and
block of channels, which loads its filter once and then takes its worker's items.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch.schedule import count_tiles, count_workers, find_tile, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide, iota, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.conv.inputs import ConvInputs, Filter
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load, store


@dataclasses.dataclass(frozen=True)
class ConvTiling:
    """How a kernel cuts up its work."""

    rows: int  # The rows that are loaded at once: tokens in prefill, and requests in decode.
    channels: int  # The most channels in one program.
    warps: int
    steps: int = 1  # A prefill tile is `rows · steps` tokens, which must cover a history.
    programs_per_sm: int = 64  # This bounds the size of the grid.


PREFILL = ConvTiling(rows=8, channels=512, warps=4, steps=8, programs_per_sm=128)
# The unrolled loop grows with rows · taps, and its compile time faster still.
PREFILL_MANY_TAPS = ConvTiling(rows=2, channels=512, warps=4, steps=32, programs_per_sm=128)
DECODE = ConvTiling(rows=4, channels=256, warps=4)


def prefill(
    inputs: ConvInputs,
    pool: Float[Array, "slots history channels"],
    batch: Batch,
    *,
    activation: str | None,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "slots history channels"]]:
    """Convolves requests of any length. Returns the outputs and the updated pool.

    An item is a tile of a request's tokens. A window slides down it, so x is loaded once. Only a
    request's first tile touches its slots, so no program overwrites a history that another has yet
    to read.
    """
    tokens, width = inputs.x.shape
    history = inputs.weight.shape[1] - 1
    tiling = PREFILL if history < 4 else PREFILL_MANY_TAPS
    size = tile_size(width, most=tiling.channels)
    blocks = pl.cdiv(width, size)
    stride = tiling.rows * tiling.steps
    workers = count_workers(tokens // stride + batch.requests, blocks, tiling.programs_per_sm)

    def kernel(program: Array, inputs: ConvInputs, batch: Batch, y: Ref, pool: Ref) -> None:
        worker, number = divide(program, blocks)
        channels = block(number, size, width)

        def run(convolve: Filter, item: Array) -> None:
            request, tile = find_tile(batch, item, stride)
            start, end = batch.rows(request)
            slots = batch.slots(request)
            first = start + tile * stride
            stop = jnp.clip(end, first, first + stride)

            def load_x(row: Array, where: Array) -> Array:
                return load(inputs.x, row, channels, where=where).astype(pool.dtype)

            def inputs_before(after: Array) -> list[Array]:
                """Loads the W − 1 inputs before a row, from x or from the request's slot."""
                window = []
                for row in (after - back for back in range(history, 0, -1)):
                    is_old = row < start
                    column = row - start + history
                    old = load(pool, slots.source, column, channels, where=is_old & slots.resumes)
                    window.append(jnp.where(is_old, old, load_x(row, ~is_old)))
                return window

            def slide(i: Array, window: list[Array]) -> list[Array]:
                """Convolves the next `tiling.rows` tokens, and returns the last W − 1 inputs."""
                rows = [first + i * tiling.rows + j for j in range(tiling.rows)]
                window = window + [load_x(row, row < stop).astype(jnp.float32) for row in rows]
                for j, row in enumerate(rows):
                    output = convolve(window[j : j + history + 1]).astype(pool.dtype)
                    store(y, row, channels, value=output, where=row < stop)
                return window[-history:]

            @pl.when(slots.live & (first < end))
            def _() -> None:
                window = [x.astype(jnp.float32) for x in inputs_before(first)]

                @pl.when(tile == 0)
                def _() -> None:
                    # The history is saved at the request's end, and at its checkpoint.
                    saved = [(slots.target, end, slots.live)]
                    if batch.checkpoints:
                        saved.append(batch.checkpoint(request))
                    histories = [inputs_before(row) for _, row, _ in saved]
                    pool.finish_reads()
                    for (slot, _, wanted), rows in zip(saved, histories, strict=True):
                        for j, x in enumerate(rows):
                            store(pool, slot, j, channels, value=x, where=wanted)

                lax.fori_loop(jnp.int32(0), cdiv(stop - first, tiling.rows), slide, window)

            fill_rows(y, first, jnp.where(slots.live, first, stop), channels, value=slots.blank)

        @pl.when(worker < count_tiles(batch, stride))  # An idle program loads no filter.
        def _() -> None:
            convolve = Filter.load(inputs, channels, activation)
            for_each(worker, workers, count_tiles(batch, stride), functools.partial(run, convolve))

        fill_rows(y, batch.tokens, tokens, channels, worker=worker, workers=workers)

    return _launch(kernel, "conv_prefill", inputs, pool, batch, workers * blocks, tiling)


def decode(
    inputs: ConvInputs,
    pool: Float[Array, "slots history channels"],
    batch: Batch,
    *,
    activation: str | None,
    y: Array | None = None,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "slots history channels"]]:
    """Convolves requests of at most one token, several to a tile, in place in the pool.

    Given the `y` of a prefill, it writes only its own requests' rows of that.
    """
    (tokens, width), is_mixed = inputs.x.shape, y is not None
    history = inputs.weight.shape[1] - 1
    tiling = DECODE
    size = tile_size(width, most=tiling.channels)
    blocks = pl.cdiv(width, size)
    workers = count_workers(pl.cdiv(batch.requests, tiling.rows), blocks, tiling.programs_per_sm)

    def kernel(program: Array, inputs: ConvInputs, batch: Batch, y: Ref, pool: Ref) -> None:
        worker, number = divide(program, blocks)
        channels = block(number, size, width)
        convolve = Filter.load(inputs, channels, activation)

        def run(item: Array) -> None:
            requests = jnp.minimum(item * tiling.rows + iota(tiling.rows), batch.requests)
            start, end = batch.rows(requests)
            slots = batch.slots(requests)
            source, target = Axis(slots.source, slots.resumes), Axis(slots.target, slots.live)
            window = [load(pool, source, j, channels) for j in range(history)]
            window.append(load(inputs.x, Axis(start, slots.live), channels).astype(pool.dtype))
            output = jnp.where(slots.live[:, None], convolve(window), slots.blank[:, None])
            pool.finish_reads()
            store(y, Axis(start, end > start), channels, value=output.astype(pool.dtype))
            for j in range(history):
                store(pool, target, j, channels, value=window[j + 1])

        for_each(worker, workers, cdiv(batch.count, tiling.rows), run)
        if not is_mixed:
            fill_rows(y, batch.tokens, tokens, channels, worker=worker, workers=workers)

    return _launch(kernel, "conv_decode", inputs, pool, batch, workers * blocks, tiling, y)


def verify(
    inputs: ConvInputs,
    pool: Float[Array, "slots history channels"],
    batch: Batch,
    *,
    activation: str | None,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "requests width channels"]]:
    """Convolves speculative requests, and writes no slot.

    Returns the outputs, and each request's window of history ‖ x ‖ zeros, from which
    `recurrence.commit` later takes the accepted history.
    """
    tokens, width = inputs.x.shape
    history, steps = inputs.weight.shape[1] - 1, batch.speculative_tokens
    tiling = DECODE  # An item is one request, so a tile of the same size has more channels.
    size = tile_size(width, most=tiling.rows * tiling.channels)
    blocks = pl.cdiv(width, size)
    workers = count_workers(batch.requests, blocks, tiling.programs_per_sm)

    def kernel(
        program: Array, inputs: ConvInputs, batch: Batch, pool: Ref, y: Ref, out: Ref
    ) -> None:
        worker, number = divide(program, blocks)
        channels = block(number, size, width)
        convolve = Filter.load(inputs, channels, activation)

        def run(request: Array) -> None:
            (start, end), slots = batch.rows(request), batch.slots(request)
            real = [slots.live & (start + t < end) for t in range(steps)]
            window = [
                load(pool, slots.source, j, channels, where=slots.resumes) for j in range(history)
            ]
            for t in range(steps):
                window.append(load(inputs.x, start + t, channels, where=real[t]).astype(pool.dtype))
            for j, x in enumerate(window):
                store(out, request, j, channels, value=x)
            for t in range(steps):
                output = convolve(window[t : t + history + 1]).astype(pool.dtype)
                store(y, start + t, channels, value=output, where=real[t])
            fill_rows(y, start, jnp.where(slots.live, start, end), channels, value=slots.blank)

        for_each(worker, workers, batch.requests, run)
        fill_rows(y, batch.tokens, tokens, channels, worker=worker, workers=workers)

    results = launch(
        kernel,
        name="conv_verify",
        inputs={"inputs": inputs, "batch": batch, "pool": pool},
        outputs={
            "y": jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype),
            "out": jax.ShapeDtypeStruct((batch.requests, history + steps, width), pool.dtype),
        },
        programs=workers * blocks,
        warps=tiling.warps,
    )
    return results["y"], results["out"]


def _launch(
    kernel: Callable[..., None],
    name: str,
    inputs: ConvInputs,
    pool: Array,
    batch: Batch,
    programs: int,
    tiling: ConvTiling,
    y: Array | None = None,
) -> tuple[Array, Array]:
    """Launches a kernel that updates the pool in place, and writes y, which is new unless given."""
    output = jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype) if y is None else y
    results = launch(
        kernel,
        name=name,
        inputs={"inputs": inputs, "batch": batch},
        outputs={"y": output, "pool": pool},
        programs=programs,
        warps=tiling.warps,
    )
    return results["y"], results["pool"]
