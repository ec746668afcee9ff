"""QKVR preparation in Triton, with the formulas, roles and tiles of `qkvr.prepare`.

Importing this module needs the `triton` extra. All sizes travel as one constant, `S`, of `_Sizes`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from jax import Array

from pallas_kernels.batch.tokens import (
    CONV_SLOT,
    CONV_TABLE,
    FIRST_ROW,
    POSITION,
    REQUEST,
    SLOT,
    Tokens,
)
from pallas_kernels.common.indexing import tile_size
from pallas_kernels.qkvr.inputs import Caches, QKVRInputs, QKVRSizes
from pallas_kernels.qkvr.tiling import UNROLLED_TAPS, QKVRTiling
from pallas_kernels.triton_lib.call import call


@triton.jit
def _in_stack(
    index: tl.tensor, layer: tl.tensor, PER_LAYER: tl.constexpr, LAYERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns an index's place in a stack of layers' caches, and whether it exists.

    For a lone layer's cache LAYERS is 0, and `layer` is never read.
    """
    valid = (index >= 0) & (index < PER_LAYER)
    if LAYERS > 0:
        number = tl.load(layer)
        valid = valid & (number >= 0) & (number < LAYERS)
        index += number * PER_LAYER
    return index.to(tl.int64), valid


@triton.jit
def _rms_norm(x: tl.tensor, gain: tl.tensor, DIM: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, axis=1) / DIM + EPS)[:, None] * gain.to(tl.float32)[None, :]


@triton.jit
def _store_scaled(
    out: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    used: tl.tensor,
    scaling: tl.tensor,
    SCALED: tl.constexpr,
) -> None:
    """Rounds y, multiplies it by τ if there is one, and stores it rounded again. Padding gets 0."""
    y = y.to(out.dtype.element_ty)
    if SCALED:
        y = y.to(tl.float32) * tl.load(scaling).to(tl.float32)[:, None]
    tl.store(out, tl.where(used[:, None], y, 0.0).to(out.dtype.element_ty), mask=mask)


@triton.jit
def qkvr_prep(
    x: tl.tensor,
    k_weight: tl.tensor,
    v_weight: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rel_proj: tl.tensor,
    log_scaling: tl.tensor,
    layer: tl.tensor,
    positions: tl.tensor,
    requests: tl.tensor,
    first_rows: tl.tensor,
    conv_slots: tl.tensor,
    slots: tl.tensor,
    conv_table: tl.tensor,
    conv_cache: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    q: tl.tensor,
    rel: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Takes the pointers of `QKVRInputs`, `Tokens` and `Caches`, and then the two outputs."""
    program = tl.program_id(0)
    dims = tl.arange(0, S.dim_tile)
    in_use = tl.load(positions + S.used) if S.used >= 0 else S.tokens
    if program < 2 * S.kv_programs:
        for stream in tl.static_range(2):  # Stream 0 is the keys, and 1 the values.
            item = program - stream * S.kv_programs
            if (program // S.kv_programs == stream) & (item // S.kv_heads * S.kv_rows < in_use):
                head = item % S.kv_heads
                row = item // S.kv_heads * S.kv_rows + tl.arange(0, S.kv_rows)
                token = tl.minimum(row, S.tokens - 1)
                in_head = dims < S.dim
                position = tl.load(positions + S.positions + token)
                request = tl.load(requests + S.requests + token)
                first_row = tl.maximum(tl.load(first_rows + S.first_rows + token), 0)
                conv_slot = tl.load(conv_slots + S.conv_slots + token)
                slot = tl.load(slots + S.slots + token)
                target, convolves = _in_stack(conv_slot, layer, S.conv_slot_count, S.layers)
                convolves = convolves & (row < S.tokens)

                # Point at the head's part of x, of the conv cache and of the weights.
                channels = head * S.dim + dims
                column = (S.heads + stream * S.kv_heads) * S.dim + channels
                x_tile = x + token.to(tl.int64)[:, None] * S.width + column[None, :]
                conv_offset = S.v_offset if stream else S.k_offset
                history = conv_cache + head.to(tl.int64) * S.page_size * S.conv_dim + conv_offset
                page_stride = S.kv_heads * S.page_size
                weight = (v_weight if stream else k_weight) + channels * S.taps
                known = (request >= 0) & (request < S.table_rows)
                pages = conv_table + S.conv_table + request * S.table_width

                # Each tap reads x if its token is fresh in this call, or else the conv cache.
                raw = tl.load(x_tile, mask=in_head[None, :], other=0.0)
                total = tl.zeros(raw.shape, tl.float32)
                for tap in tl.range(0, S.taps, loop_unroll_factor=S.unroll):
                    back = S.taps - 1 - tap
                    earlier = position - back
                    fresh = token - back >= first_row
                    used = convolves & (earlier >= 0)
                    entry = tl.minimum(earlier // S.page_size, S.table_width - 1)
                    page = tl.load(pages + entry, mask=used & ~fresh & known, other=-1)
                    page, cached = _in_stack(page, layer, S.conv_pages, S.layers)
                    source = (page * page_stride + earlier % S.page_size) * S.conv_dim
                    in_x = (used & fresh)[:, None] & in_head[None, :]
                    u = tl.load(x_tile - back * S.width, mask=in_x, other=0.0).to(tl.float32)
                    u += tl.load(
                        history + source[:, None] + dims[None, :],
                        mask=cached[:, None] & in_head[None, :],
                        other=0.0,
                    ).to(tl.float32)
                    w = tl.load(weight + tap, mask=in_head, other=0.0)
                    total += w.to(tl.float32)[None, :] * u

                y = (total + raw.to(tl.float32)).to(raw.dtype)
                if stream == 0:
                    gain = tl.load(k_norm + dims, mask=in_head, other=0.0)
                    y = _rms_norm(y.to(tl.float32), gain, S.dim, S.eps).to(raw.dtype)

                # The raw input goes to the conv cache, and the result to the KV cache.
                target = (target // S.page_size * page_stride + target % S.page_size) * S.conv_dim
                mask = convolves[:, None] & in_head[None, :]
                tl.store(history + target[:, None] + dims[None, :], raw.to(tl.float32), mask=mask)
                slot, stores = _in_stack(slot, layer, S.slot_count, S.layers)
                cache = (v_cache if stream else k_cache) + slot[:, None] * (S.kv_heads * S.dim)
                mask = (stores & (row < S.tokens))[:, None] & in_head[None, :]
                tl.store(cache + channels[None, :], y.to(tl.float32), mask=mask)
    elif program < 2 * S.kv_programs + S.q_programs:
        _queries(program - 2 * S.kv_programs, x, q_norm, log_scaling, q, in_use, S)
    else:
        _relative(
            program - 2 * S.kv_programs - S.q_programs, x, rel_proj, log_scaling, rel, in_use, S
        )


@triton.jit
def _queries(
    item: tl.tensor,
    x: tl.tensor,
    q_norm: tl.tensor,
    log_scaling: tl.tensor,
    q: tl.tensor,
    in_use: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Normalises and scales a tile of queries."""
    row = item * S.q_rows + tl.arange(0, S.q_rows)
    dims = tl.arange(0, S.dim_tile)
    token = tl.minimum(row // S.heads, S.tokens - 1).to(tl.int64)
    first = token * S.width + row % S.heads * S.dim
    used = token < in_use
    in_x = used[:, None] & (dims < S.dim)[None, :]
    raw = tl.load(x + first[:, None] + dims[None, :], mask=in_x, other=0.0)
    gain = tl.load(q_norm + dims, mask=dims < S.dim, other=0.0)
    y = _rms_norm(raw.to(tl.float32), gain, S.dim, S.eps)
    mask = (row < S.tokens * S.heads)[:, None] & (dims < S.dim)[None, :]
    out = q + row.to(tl.int64)[:, None] * S.dim + dims[None, :]
    _store_scaled(out, y, mask, used, log_scaling + token, S.scaled)


@triton.jit
def _relative(
    item: tl.tensor,
    x: tl.tensor,
    rel_proj: tl.tensor,
    log_scaling: tl.tensor,
    rel: tl.tensor,
    in_use: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Projects a tile of relative features to logits, if there is a projection, and scales it."""
    row = item // S.rel_blocks * S.rel_rows + tl.arange(0, S.rel_rows)
    columns = item % S.rel_blocks * S.rel_columns + tl.arange(0, S.rel_columns)
    token = tl.minimum(row // S.heads, S.tokens - 1).to(tl.int64)
    features = tl.arange(0, S.depth)
    first = token * S.width + (S.heads + 2 * S.kv_heads) * S.dim + row % S.heads * S.features
    real = features < S.features
    inside = (columns < S.rel_dim)[None, :]
    used = token < in_use
    y = tl.load(
        x + first[:, None] + features[None, :], mask=used[:, None] & real[None, :], other=0.0
    )
    if S.projects:
        table = rel_proj + features[:, None] * S.rel_dim + columns[None, :]
        weights = tl.load(table, mask=real[:, None] & inside, other=0.0)
        y = tl.dot(y, weights, input_precision="bf16x6" if y.dtype == tl.float32 else "ieee")
    out = rel + row.to(tl.int64)[:, None] * S.rel_dim + columns[None, :]
    mask = (row < S.tokens * S.heads)[:, None] & inside
    _store_scaled(out, y, mask, used, log_scaling + token, S.scaled)


class _Sizes(NamedTuple):
    """The kernel's constants. Most are the fields of `QKVRSizes` and `QKVRTiling`, flattened."""

    positions: int  # This and the next five are the offsets of `Tokens`.
    requests: int
    first_rows: int
    conv_slots: int
    slots: int
    conv_table: int
    used: int  # `Tokens.used_offset`, or −1.
    table_rows: int
    table_width: int
    tokens: int
    width: int  # The columns of x.
    heads: int
    kv_heads: int
    dim: int
    dim_tile: int
    features: int
    depth: int  # The columns of a tile of relative features.
    taps: int
    unroll: int
    eps: float
    k_offset: int
    v_offset: int
    conv_dim: int
    page_size: int
    conv_pages: int
    conv_slot_count: int
    slot_count: int
    layers: int
    scaled: bool
    projects: bool
    rel_dim: int
    kv_rows: int
    q_rows: int
    rel_rows: int
    rel_columns: int
    rel_blocks: int
    kv_programs: int
    q_programs: int


def prepare(
    inputs: QKVRInputs, tokens: Tokens, caches: Caches, *, sizes: QKVRSizes
) -> tuple[Array, Array, Caches]:
    """Returns q and rel, with a row for each (token, head) pair, and the updated caches."""
    tiling = QKVRTiling.of(sizes, inputs)
    # An absent operand gets a stand-in, which is never read.
    given = [inputs.q_norm if operand is None else operand for operand in inputs]
    written, (q, rel) = call(
        qkvr_prep,
        name="qkvr_prep",
        inputs=(*given, *tokens.arrays),
        updated=caches,
        allocated=tiling.outputs(inputs),
        constants={"S": _constants(inputs, tokens, caches, tiling)},
        programs=tiling.programs,
        warps=tiling.warps,
    )
    return q, rel, Caches(*written)


def _constants(inputs: QKVRInputs, tokens: Tokens, caches: Caches, tiling: QKVRTiling) -> _Sizes:
    sizes = tiling.sizes
    projects = inputs.rel_proj is not None
    return _Sizes(
        positions=tokens.offsets[POSITION],
        requests=tokens.offsets[REQUEST],
        first_rows=tokens.offsets[FIRST_ROW],
        conv_slots=tokens.offsets[CONV_SLOT],
        slots=tokens.offsets[SLOT],
        conv_table=tokens.offsets[CONV_TABLE],
        used=-1 if tokens.used_offset is None else tokens.used_offset,
        table_rows=tokens.requests,
        table_width=tokens.table_width,
        tokens=sizes.tokens,
        width=inputs.x.shape[1],
        heads=sizes.heads,
        kv_heads=sizes.kv_heads,
        dim=sizes.dim,
        dim_tile=tile_size(sizes.dim),
        features=sizes.features,
        depth=tile_size(sizes.features, 16) if projects else tiling.rel_columns,
        taps=sizes.taps,
        unroll=min(sizes.taps, UNROLLED_TAPS),
        eps=sizes.eps,
        k_offset=sizes.k_offset,
        v_offset=sizes.v_offset,
        conv_dim=caches.conv.shape[1],
        page_size=sizes.conv_page_size,
        conv_pages=sizes.conv_pages,
        conv_slot_count=sizes.conv_pages * sizes.conv_page_size,
        slot_count=sizes.slots,
        layers=0 if inputs.layer is None else sizes.layers,
        scaled=inputs.log_scaling is not None,
        projects=projects,
        rel_dim=tiling.rel_dim,
        kv_rows=tiling.kv_rows,
        q_rows=tiling.q_rows,
        rel_rows=tiling.rel_rows,
        rel_columns=tiling.rel_columns,
        rel_blocks=tiling.rel_blocks,
        kv_programs=tiling.kv_programs,
        q_programs=tiling.q_programs,
    )
