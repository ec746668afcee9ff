"""Checkpoint export in Triton. Importing this module needs the `cuda` extra."""

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.recurrence.export import TILE, ExportInputs, ExportSizes, within_request
from pallas_kernels.triton_lib.call import call


@triton.jit
def checkpoint_export(
    raw: tl.tensor,
    checkpoint: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    layer: tl.tensor,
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
    KEEP_STALE_HISTORY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copies one tile of a request's state or of its history."""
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
        inside, covered = (start >= 0) & (start + offset <= TOKENS), offset >= HISTORY
        if KEEP_STALE_HISTORY:
            inside = inside & covered
        row = (number - state_blocks) // conv_blocks
        columns = (number - state_blocks) % conv_blocks * TILE + tl.arange(0, TILE)
        mask = saves & inside & (columns < CHANNELS)
        x = tl.load(raw + (start + offset - HISTORY + row) * CHANNELS + columns, mask & covered)
        x = tl.where(covered, x.to(tl.float32), float("nan"))
        tl.store(conv_pool + (slot * WIDTH + row) * CHANNELS + columns, x, mask=mask)


def export(
    inputs: ExportInputs, conv_pool: Array, pool: Array, *, sizes: ExportSizes
) -> tuple[Array, Array]:
    """Does the same as `recurrence.export.export`, on the same grid."""
    (requests, size), (tokens, channels) = inputs.checkpoint.shape, inputs.raw.shape
    blocks = triton.cdiv(size, TILE) + sizes.history * triton.cdiv(channels, TILE)
    # The kernel reads only where a request starts, so offsets past its end are dropped here.
    inside = within_request(inputs.offsets, inputs.starts[:-1], inputs.starts[1:], tokens)
    inputs = inputs._replace(offsets=jnp.where(inside, inputs.offsets, 0))
    # For a lone pool LAYERS is 0, and the stand-in is never read.
    layer = inputs.slots if inputs.layer is None else inputs.layer
    (conv_pool, pool), _ = call(
        checkpoint_export,
        name="checkpoint_export",
        inputs=(inputs.raw, inputs.checkpoint, inputs.starts, inputs.offsets, inputs.slots, layer),
        updated=(conv_pool, pool),
        constants={
            "TOKENS": tokens,
            "CHANNELS": channels,
            "SIZE": size,
            "WIDTH": conv_pool.shape[1],
            "HISTORY": sizes.history,
            "NULL_SLOT": sizes.null_slot,
            "LAYERS": 0 if inputs.layer is None else sizes.layers,
            "PER_LAYER": sizes.per_layer,
            "KEEP_STALE_HISTORY": sizes.keep_stale_history,
            "TILE": TILE,
        },
        programs=requests * blocks,
        warps=4,
    )
    return conv_pool, pool
