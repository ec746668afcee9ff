"""Checkpoint export in Triton. Importing this module needs the `cuda` extra."""

from typing import Any

import jax
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.export import TILE, Inputs, Layout


@triton.jit
def kernel(
    raw: tl.tensor,
    checkpoint: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    layer: tl.tensor,
    old_conv_pool: tl.tensor,
    old_pool: tl.tensor,
    conv_pool: tl.tensor,
    pool: tl.tensor,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,
    NULL_SLOT: tl.constexpr,
    LAYERS: tl.constexpr,
    PER_LAYER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile of a request's state or of its history. The old pools are aliases of the new."""
    state_blocks, conv_blocks = tl.cdiv(SIZE, TILE), tl.cdiv(CHANNELS, TILE)
    blocks = state_blocks + HISTORY * conv_blocks
    request, number = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    slot = tl.load(slots + request).to(tl.int64)
    offset = tl.load(offsets + request).to(tl.int64)
    saves = (slot >= 0) & (slot < PER_LAYER) & (slot != NULL_SLOT) & (offset > 0)
    if LAYERS > 0:
        index = tl.load(layer).to(tl.int64)
        saves = saves & (index >= 0) & (index < LAYERS)
        slot += index * PER_LAYER

    if number < state_blocks:
        columns = number * TILE + tl.arange(0, TILE)
        mask = saves & (columns < SIZE)
        state = tl.load(checkpoint + request * SIZE + columns, mask=mask)
        tl.store(pool + slot * SIZE + columns, state.to(tl.float32), mask=mask)
    else:
        start = tl.load(starts + request).to(tl.int64)
        inside = (start >= 0) & (offset >= HISTORY) & (start + offset <= TOKENS)
        row = (number - state_blocks) // conv_blocks
        columns = (number - state_blocks) % conv_blocks * TILE + tl.arange(0, TILE)
        mask = saves & inside & (columns < CHANNELS)
        x = tl.load(raw + (start + offset - HISTORY + row) * CHANNELS + columns, mask=mask)
        tl.store(conv_pool + (slot * WIDTH + row) * CHANNELS + columns, x.to(tl.float32), mask=mask)


def launch_arguments(
    inputs: Inputs, conv_pool: Array, pool: Array, layout: Layout
) -> tuple[tuple[Array, ...], dict[str, Any]]:
    """What `triton_call` gets. The compile and interpreter tests take the same."""
    (requests, size), (tokens, channels) = inputs.checkpoint.shape, inputs.raw.shape
    blocks = triton.cdiv(size, TILE) + layout.history * triton.cdiv(channels, TILE)
    # For a lone pool LAYERS is 0, and the stand-in is never read.
    layer = inputs.slots if inputs.layer is None else inputs.layer
    return (*inputs[:5], layer, conv_pool, pool), {
        "kernel": kernel,
        "out_shape": [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (conv_pool, pool)],
        "input_output_aliases": {6: 0, 7: 1},
        "grid": (requests * blocks,),
        "num_warps": 4,
        "TOKENS": tokens,
        "CHANNELS": channels,
        "SIZE": size,
        "WIDTH": conv_pool.shape[1],
        "HISTORY": layout.history,
        "NULL_SLOT": layout.null_slot,
        "LAYERS": 0 if inputs.layer is None else layout.layers,
        "PER_LAYER": layout.per_layer,
        "TILE": TILE,
    }


def export(inputs: Inputs, conv_pool: Array, pool: Array, *, layout: Layout) -> tuple[Array, Array]:
    import jax_triton  # It needs JAX's CUDA plugin, which the kernel itself does not.

    operands, options = launch_arguments(inputs, conv_pool, pool, layout)
    conv_pool, pool = jax_triton.triton_call(*operands, **options)
    return conv_pool, pool
