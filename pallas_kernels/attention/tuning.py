"""The tiles of each attention kernel: the fastest that were measured, among those that fit."""

import dataclasses

from pallas_kernels.attention.bias import feature_width
from pallas_kernels.attention.call import Attention, Tiling
from pallas_kernels.attention.two_pass import Pass, Passes
from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device
from pallas_kernels.tiles import tile_size

_SMALLER = (Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(16, 16, 4, 2), Tiling(16, 16, 4, 1))
_ACCUMULATOR = 128  # Registers of a thread that the output may take.
_WEIGHT_BYTES = 24 << 20
_MOST_BLOCKS = 64
_SMALL_SHARED_BYTES = 200 << 10


def choose_tiling(call: Attention, longest: int) -> Tiling | None:
    """The tiles of the online softmax, for requests of at most so many queries, if any fit."""
    rows, qk_width = longest * call.group, sum(part.width for part in call.qk_parts)
    if call.itemsize == 4:  # No tensor cores: every product is unrolled, so tiles stay small.
        narrow = qk_width + call.v_width <= 256 and not call.features
        best = Tiling(32 if narrow else 16, 16, 8 if call.v_width > 512 else 4, 1)
    elif call.v_width > 512:
        best = Tiling(16, 32, 4, 2)
    elif call.v_width > 256:
        best = Tiling(64, 64, 8, 2) if call.latent else Tiling(32, 32, 8, 2)
    elif rows <= 64:
        best = Tiling(64, 64, 4, 3)
    elif call.extent and not call.features:
        best = Tiling(64, 64, 4, 2)
    elif max(qk_width, call.v_width) <= 128 and not call.features:
        best = Tiling(128, 64, 4, 2)
    else:
        best = Tiling(128, 64, 8, 3)

    def fits(t: Tiling) -> bool:
        depth = qk_width + feature_width(call, t.rows, longest)
        key = depth + (0 if call.latent else call.v_width)
        # Scores pass through shared memory unless each warp has its own rows and no bias is loaded.
        scores = t.keys if t.rows < 16 * t.warps or (call.extent and not call.features) else 0
        elements = t.rows * (depth + scores) + t.stages * t.keys * key
        if call.stored != call.dtype and t.rows >= 64:  # Such tiles are converted through memory.
            elements += t.keys * (depth + call.v_width)
        in_registers = t.rows * call.v_width <= _ACCUMULATOR * 32 * t.warps
        return in_registers and elements * call.itemsize <= current_device().shared_bytes

    options = (
        (best, dataclasses.replace(best, stages=2), *_SMALLER) if call.itemsize < 4 else (best,)
    )
    sized = (dataclasses.replace(t, rows=tile_size(rows, 16, t.rows)) for t in options)
    return next(filter(fits, sized), None)


def choose_passes(call: Attention, batch: Batch) -> Passes | None:
    """The tiles of the two-pass form, for latent attention whose weights take little memory."""
    if not call.latent or call.itemsize == 4:
        return None
    device = current_device()
    roomy, rows = device.shared_bytes > _SMALL_SHARED_BYTES, batch.longest * call.group
    most = min(call.tokens * call.heads, batch.requests * rows)
    rows = tile_size(rows, 16, 128 if most >= 64 * device.cores else 64)
    tiles = -(-most // rows)
    if tiles * call.v_width >= 256 * device.cores:
        values = Pass(256, max(4, rows // 16), 5 if roomy else 3)
    else:  # Few tiles: narrow slices fill more cores, and deep pipelines hide the latency.
        values = Pass(128, 4, 4) if tiles * call.v_width >= 128 * device.cores else Pass(64, 4, 7)
    values = values._replace(columns=min(values.columns, call.v_width))
    passes = Passes(rows, 64, Pass(64, 4, 4), values)
    blocks = passes.blocks(call, batch)
    if roomy and tiles * blocks <= device.cores and rows <= 64:
        passes = dataclasses.replace(passes, weights=Pass(tile_size(call.v_dim, 16, 128), 4, 6))
    keys = blocks * passes.keys
    small = keys <= call.v_dim or 2 * call.tokens * call.heads * keys <= _WEIGHT_BYTES
    return passes if small and blocks <= _MOST_BLOCKS else None
