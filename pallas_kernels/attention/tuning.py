"""The tiles of each attention kernel: the fastest that were measured, among those that fit."""

import dataclasses

from pallas_kernels.attention.bias import feature_width
from pallas_kernels.attention.call import AttentionCall, Tiling
from pallas_kernels.attention.two_pass import PassTiling, TwoPassTiling
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import tile_size
from pallas_kernels.common.maths import float32_bytes

_SMALLER = (Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(16, 16, 4, 2), Tiling(16, 16, 4, 1))
_ACCUMULATOR = 128  # Registers of a thread that the output may take.
_WEIGHT_BYTES = 24 << 20
_FLOAT32_WEIGHT_BYTES = 1 << 30  # Two passes are ten times as fast there, and worth more memory.
_MOST_BLOCKS = 64
_LONG_WINDOW = 2048


def choose_tiling(call: AttentionCall, longest: int) -> Tiling | None:
    """The tiles of the online softmax, for requests of at most so many queries, if any fit."""
    rows = longest * call.group
    is_float32 = call.dtype.itemsize == 4
    options = (_float32_tilings if is_float32 else _half_tilings)(call, rows)
    shared_bytes = _float32_shared_bytes if is_float32 else _half_shared_bytes

    def fits(t: Tiling) -> bool:
        in_registers = t.rows * call.v_width <= _ACCUMULATOR * 32 * t.warps
        needed = shared_bytes(call, t, feature_width(call, t.rows, longest))
        return in_registers and needed <= current_device().shared_bytes

    sized = (dataclasses.replace(t, rows=tile_size(rows, 16, t.rows)) for t in options)
    return next(filter(fits, sized), None)


def _half_tilings(call: AttentionCall, rows: int) -> tuple[Tiling, ...]:
    """The tiles to try for 16-bit products, fastest first."""
    if call.v_width > 512:
        best = Tiling(16, 32, 4, 2)
    elif call.v_width > 256:
        best = Tiling(64, 64, 8, 2) if call.latent else Tiling(32, 32, 8, 2)
    elif rows <= 64 or (call.extent and not call.features):
        best = Tiling(64, 64, 4, 2)
    elif max(call.qk_width, call.v_width) <= 128 and not call.features:
        # The taller tile spills, and pays for that only where every tile has many blocks of keys.
        is_long = (call.mask.behind or 0) >= _LONG_WINDOW - 1
        best = Tiling(128, 64, 4, 2) if is_long else Tiling(64, 64, 4, 3)
    else:
        best = Tiling(128, 64, 8, 3)
    return best, dataclasses.replace(best, stages=2), *_SMALLER


def _half_shared_bytes(call: AttentionCall, t: Tiling, features: int) -> int:
    depth = call.qk_width + features
    key = depth + (0 if call.latent else call.v_width)
    # Scores pass through shared memory unless each warp has its own rows and no bias is loaded.
    scores = t.keys if t.rows < 16 * t.warps or (call.extent and not call.features) else 0
    elements = t.rows * (depth + scores) + t.stages * t.keys * key
    if call.stored != call.dtype and t.rows >= 64:  # Such tiles are converted through memory.
        elements += t.keys * (depth + call.v_width)
    return elements * call.itemsize


def _float32_tilings(call: AttentionCall, rows: int) -> tuple[Tiling, ...]:
    """The tiles to try for split products, fastest first."""
    if call.features:  # Their product gets deeper with each token of the tile.
        options = Tiling(64, 32, 4, 1), Tiling(16, 32, 4, 1)
    elif call.v_width > 512:
        options = Tiling(16, 32, 16, 2), Tiling(16, 16, 8, 2)
    elif call.v_width > 128:
        options = Tiling(64 if call.v_width == 256 else 32, 32, 8, 2), Tiling(16, 16, 8, 2)
    elif rows <= 32 or call.qk_width > 128:
        options = Tiling(64, 64, 4, 2), Tiling(32, 32, 4, 2)
    else:  # With one stage, two programs share an SM.
        options = Tiling(64, 64, 4, 1), Tiling(64, 32, 4, 1)
    depth = 64 if call.qk_width > 128 else 0
    return tuple(dataclasses.replace(t, depth=depth) for t in (*options, Tiling(16, 16, 4, 1)))


def _float32_shared_bytes(call: AttentionCall, t: Tiling, features: int) -> int:
    """What one stage takes. The launch drops further stages that do not fit."""
    held = features + (call.qk_dim - call.own_dim + t.depth if t.depth else call.qk_width)
    elements = t.rows * held + t.keys * max(held, call.v_width)
    return elements * float32_bytes(t.rows)


def choose_passes(call: AttentionCall, batch: Batch) -> TwoPassTiling | None:
    """The tiles of the two-pass form, for latent attention whose weights take little memory."""
    if not call.latent:
        return None
    passes = _float32_passes(call, batch) if call.itemsize == 4 else _half_passes(call, batch)
    blocks = passes.blocks(call, batch)
    keys = blocks * passes.keys
    room = _FLOAT32_WEIGHT_BYTES if call.itemsize == 4 else _WEIGHT_BYTES
    small = keys <= call.v_dim or call.itemsize * call.tokens * call.heads * keys <= room
    return passes if small and blocks <= _MOST_BLOCKS else None


def _float32_passes(call: AttentionCall, batch: Batch) -> TwoPassTiling:
    rows = tile_size(batch.longest * call.group, 16, 64)
    return TwoPassTiling(rows, 64, PassTiling(32, 4, 2), PassTiling(min(64, call.v_width), 4, 2))


def _half_passes(call: AttentionCall, batch: Batch) -> TwoPassTiling:
    device = current_device()
    roomy, rows = device.is_roomy, batch.longest * call.group
    most = min(call.tokens * call.heads, batch.requests * rows)
    rows = tile_size(rows, 16, 128 if most >= 64 * device.sm_count else 64)
    tiles = -(-most // rows)
    if tiles * call.v_width >= 256 * device.sm_count:
        values = PassTiling(256, max(4, rows // 16), 5 if roomy else 3)
    else:  # Few tiles: narrow slices fill more SMs, and deep pipelines hide the latency.
        values = (
            PassTiling(128, 4, 4)
            if tiles * call.v_width >= 128 * device.sm_count
            else PassTiling(64, 4, 7)
        )
    values = values._replace(columns=min(values.columns, call.v_width))
    passes = TwoPassTiling(rows, 64, PassTiling(64, 4, 4), values)
    blocks = passes.blocks(call, batch)
    if roomy and tiles * blocks <= device.sm_count and rows <= 64:
        passes = dataclasses.replace(
            passes, weights=PassTiling(tile_size(call.v_dim, 16, 128), 4, 6)
        )
    return passes
