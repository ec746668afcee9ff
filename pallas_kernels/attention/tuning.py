"""The tiles of each attention kernel: the fastest that were measured, among those that fit."""

import dataclasses

from pallas_kernels.attention.bias import feature_width
from pallas_kernels.attention.call import AttentionCall, Tiling
from pallas_kernels.attention.two_pass import PassTiling, TwoPassTiling
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import tile_size
from pallas_kernels.common.maths import float32_bytes

_FALLBACKS = (
    Tiling(rows=64, keys=32, warps=4, stages=2),
    Tiling(rows=32, keys=32, warps=4, stages=2),
    Tiling(rows=16, keys=16, warps=4, stages=2),
    Tiling(rows=16, keys=16, warps=4, stages=1),
)
_ACCUMULATOR_REGISTERS = 128  # The output may take so many registers of each thread.
_LONG_WINDOW_KEYS = 2048

# These bound the workspace of the two-pass form.
_WEIGHT_BYTES = 24 << 20
_FLOAT32_WEIGHT_BYTES = 1 << 30  # Two passes are ten times as fast there, and worth more memory.
_MOST_BLOCKS = 64


def choose_tiling(call: AttentionCall, longest: int) -> Tiling | None:
    """The tiles of the online softmax, for requests of at most so many queries, if any fit."""
    rows = longest * call.group
    is_float32 = call.dtype.itemsize == 4
    options = (_float32_tilings if is_float32 else _half_tilings)(call, rows)
    shared_bytes = _float32_shared_bytes if is_float32 else _half_shared_bytes

    def needed_bytes(t: Tiling) -> int:
        return shared_bytes(call, t, feature_width(call, t.rows, longest))

    def fits(t: Tiling) -> bool:
        in_registers = t.rows * call.v_width <= _ACCUMULATOR_REGISTERS * 32 * t.warps
        return in_registers and needed_bytes(t) <= current_device().shared_bytes

    sized = (dataclasses.replace(t, rows=tile_size(rows, 16, t.rows)) for t in options)
    tiling = next(filter(fits, sized), None)
    if tiling is None:
        return None
    by_memory = current_device().shared_bytes // needed_bytes(tiling)
    by_registers = (12 if tiling.rows < 64 else 8) // tiling.warps
    return dataclasses.replace(tiling, resident=max(1, min(by_memory, by_registers)))


def _half_tilings(call: AttentionCall, rows: int) -> tuple[Tiling, ...]:
    """The tiles to try for 16-bit products, fastest first."""
    if call.v_width > 512:
        best = Tiling(rows=16, keys=32, warps=4, stages=2)
    elif call.v_width > 256 and call.latent:
        best = Tiling(rows=64, keys=64, warps=8, stages=2)
    elif call.v_width > 256:
        best = Tiling(rows=32, keys=32, warps=8, stages=2)
    elif rows <= 64 or (call.extent and not call.features):
        best = Tiling(rows=64, keys=64, warps=4, stages=2)
    elif max(call.qk_width, call.v_width) <= 128 and not call.features:
        # The taller tile spills, and pays for that only where every tile has many blocks of keys.
        is_long = (call.mask.behind or 0) >= _LONG_WINDOW_KEYS - 1
        if is_long:
            best = Tiling(rows=128, keys=64, warps=4, stages=2)
        else:
            best = Tiling(rows=64, keys=64, warps=4, stages=3)
    else:
        best = Tiling(rows=128, keys=64, warps=8, stages=3)
    return best, dataclasses.replace(best, stages=2), *_FALLBACKS


def _half_shared_bytes(call: AttentionCall, t: Tiling, features: int) -> int:
    """Estimates a tiling's shared memory. `features` is the depth of the bias's product."""
    depth = call.qk_width + features
    kv_width = depth + (0 if call.latent else call.v_width)
    # Scores pass through shared memory unless each warp has its own rows and no bias is loaded.
    scores = t.keys if t.rows < 16 * t.warps or (call.extent and not call.features) else 0
    elements = t.rows * (depth + scores) + t.stages * t.keys * kv_width
    if call.kv_dtype != call.dtype and t.rows >= 64:  # Such tiles are converted through memory.
        elements += t.keys * (depth + call.v_width)
    return elements * call.itemsize


def _float32_tilings(call: AttentionCall, rows: int) -> tuple[Tiling, ...]:
    """The tiles to try for float32 products, fastest first."""
    if call.features:  # Their product gets deeper with each token of the tile.
        options = (
            Tiling(rows=64, keys=32, warps=4, stages=1),
            Tiling(rows=16, keys=32, warps=4, stages=1),
        )
    elif call.v_width > 512:
        options = (
            Tiling(rows=16, keys=32, warps=16, stages=2),
            Tiling(rows=16, keys=16, warps=8, stages=2),
        )
    elif call.v_width > 128:
        height = 64 if call.v_width == 256 else 32
        options = (
            Tiling(rows=height, keys=32, warps=8, stages=2),
            Tiling(rows=16, keys=16, warps=8, stages=2),
        )
    elif rows <= 32 or call.qk_width > 128:
        options = (
            Tiling(rows=64, keys=64, warps=4, stages=2),
            Tiling(rows=32, keys=32, warps=4, stages=2),
        )
    else:  # With one stage, two programs share an SM.
        options = (
            Tiling(rows=64, keys=64, warps=4, stages=1),
            Tiling(rows=64, keys=32, warps=4, stages=1),
        )
    depth = 64 if call.qk_width > 128 else 0
    smallest = Tiling(rows=16, keys=16, warps=4, stages=1)
    return tuple(dataclasses.replace(t, depth=depth) for t in (*options, smallest))


def _float32_shared_bytes(call: AttentionCall, t: Tiling, features: int) -> int:
    """Estimates the shared memory of one stage. The launch drops further ones that do not fit."""
    qk_columns = call.qk_dim - call.own_dim + t.depth if t.depth else call.qk_width
    held = features + qk_columns
    elements = t.rows * held + t.keys * max(held, call.v_width)
    return elements * float32_bytes(t.rows)


def choose_passes(call: AttentionCall, batch: Batch) -> TwoPassTiling | None:
    """The tiles of the two-pass form, for latent attention whose weights take little memory."""
    if not call.latent:
        return None
    passes = _float32_passes(call, batch) if call.itemsize == 4 else _half_passes(call, batch)
    blocks = passes.blocks(call, batch)
    keys = blocks * passes.keys
    budget_bytes = _FLOAT32_WEIGHT_BYTES if call.itemsize == 4 else _WEIGHT_BYTES
    weight_bytes = call.itemsize * call.tokens * call.heads * keys
    is_small = keys <= call.v_dim or weight_bytes <= budget_bytes  # The output is `v_dim` wide.
    return passes if is_small and blocks <= _MOST_BLOCKS else None


def _float32_passes(call: AttentionCall, batch: Batch) -> TwoPassTiling:
    rows = tile_size(batch.longest * call.group, 16, 64)
    weights = PassTiling(columns=32, warps=4, stages=2)
    values = PassTiling(columns=min(64, call.v_width), warps=4, stages=2)
    return TwoPassTiling(rows=rows, keys=64, weights=weights, values=values)


def _half_passes(call: AttentionCall, batch: Batch) -> TwoPassTiling:
    device = current_device()
    request_rows = batch.longest * call.group
    batch_rows = min(call.tokens * call.heads, batch.requests * request_rows)
    rows = tile_size(request_rows, 16, 128 if batch_rows >= 64 * device.sm_count else 64)
    tiles = -(-batch_rows // rows)

    # With few tiles, narrow slices fill more SMs, and deep pipelines hide the latency.
    columns_per_sm = tiles * call.v_width // device.sm_count
    if columns_per_sm >= 256:
        stages = 5 if device.is_roomy else 3
        values = PassTiling(columns=256, warps=max(4, rows // 16), stages=stages)
    elif columns_per_sm >= 128:
        values = PassTiling(columns=128, warps=4, stages=4)
    else:
        values = PassTiling(columns=64, warps=4, stages=7)
    values = values._replace(columns=min(values.columns, call.v_width))

    weights = PassTiling(columns=64, warps=4, stages=4)
    passes = TwoPassTiling(rows=rows, keys=64, weights=weights, values=values)
    has_an_sm_each = tiles * passes.blocks(call, batch) <= device.sm_count
    if device.is_roomy and has_an_sm_each and rows <= 64:
        weights = PassTiling(columns=tile_size(call.v_dim, 16, 128), warps=4, stages=6)
    return dataclasses.replace(passes, weights=weights)
