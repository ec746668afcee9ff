"""Attention for requests of one query.

A request that holds at least two workers' worth of the batch's keys is split over that many
workers, and a second kernel merges its pieces. Lengths are read on the device, so one long request
among short ones, or alone in a large capacity, still fills the GPU.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import AttentionCall, Outputs, QueryTile, Tiling
from pallas_kernels.attention.inputs import AttentionInputs, key_count
from pallas_kernels.attention.softmax import (
    RunningSoftmax,
    attend,
    empty_softmax,
    normalise,
    write,
    write_padding,
)
from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import cdiv, div, divide, iota, tile_size
from pallas_kernels.common.maths import exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, span, store

MAX_REQUESTS = 8192  # Each program holds every request's length while it finds its piece.
_SHORTEST_PIECE = 128
_PROGRAMS_PER_SM = 6  # Two full waves, as an SM runs three at once.
_WORKSPACE_BYTES = 24 << 20
_DECODE_TOKENS = 4  # A capacity with no more tokens for each request counts as decode.
_MERGE_PIECES, _MERGE_ELEMENTS = 16, 256


class Pieces(NamedTuple):
    """Worker l's piece of a split request, and the workers that each request was split over."""

    out: Ref  # [workers, heads, v_dim]
    peak: Ref  # [workers, heads], like `total`. As one LSE, a large peak would swamp the total.
    total: Ref
    first: Ref  # [requests]
    parts: Ref  # [requests]; 0 for a request that was not split.


def decode(
    call: AttentionCall,
    tiling: Tiling,
    inputs: AttentionInputs,
    batch: Batch,
    outputs: Outputs,
) -> Outputs:
    """Writes the rows of one-query requests; and the padding, unless prefill ran before."""
    alone = isinstance(outputs.out, jax.ShapeDtypeStruct)
    batch = dataclasses.replace(batch, longest=1)
    tiles = pl.cdiv(call.group, tiling.rows)
    width = call.kv_heads * tiles
    budget = _WORKSPACE_BYTES
    if not alone and call.tokens > _DECODE_TOKENS * batch.requests:
        budget = min(budget, outputs.out.nbytes)  # A prefill takes no more than its output's size.
    spare = (budget - 8 * batch.requests - 1024) // (4 * call.heads * (call.v_dim + 2))
    workers = max(1, _PROGRAMS_PER_SM * current_device().sm_count // width)
    if (
        workers / 2 < batch.requests < workers
    ):  # Unsplit, a full batch leaves the last wave part empty.
        workers *= 2
    splits = min(workers, spare)
    if splits < 2:
        splits = 0
    workers = min(workers, max(splits, batch.requests))

    def visible_keys(batch: Batch, request: Array) -> tuple[Array, Array]:
        start, end = batch.rows(request)
        keys = key_count(batch, request)
        low, high = call.mask.reach(keys - 1, keys - 1, keys)
        return low, jnp.where(end - start == 1, high, low)

    def kernel(
        program: Array,
        inputs: AttentionInputs,
        batch: Batch,
        outputs: Outputs,
        pieces: Pieces | None,
    ) -> None:
        worker, rest = divide(program, width)
        kv_head, tile = divide(rest, tiles)
        requests = jnp.minimum(iota(tile_size(batch.requests)), batch.requests)
        counts = jnp.zeros_like(requests)
        if pieces is not None:
            # In float32, as the sum can pass 2³¹. The margin keeps the pieces within `splits`.
            low, high = visible_keys(batch, requests)
            lengths = (high - low).astype(jnp.float32)
            share = jnp.maximum(jnp.sum(lengths) / (splits + 0.5), _SHORTEST_PIECE)
            counts = (lengths / share).astype(jnp.int32)
            counts = jnp.where(counts > 1, counts, jnp.int32(0))
        ends = jnp.cumsum(counts, dtype=jnp.int32)
        taken = jnp.max(ends)
        owner = jnp.sum((ends <= worker).astype(jnp.int32), dtype=jnp.int32)

        def run(item: Array) -> None:
            """Items are the pieces, and then every request; a split one only records its range."""
            is_piece = item < taken
            request = jnp.where(is_piece, owner, item - taken)
            count = jnp.max(jnp.where(requests == request, counts, jnp.int32(0)))
            first = jnp.max(jnp.where(requests == request, ends - counts, jnp.int32(0)))
            start, end = batch.rows(request)
            if pieces is not None:
                store(pieces.first, request, value=first, where=~is_piece & (rest == 0))
                store(pieces.parts, request, value=count, where=~is_piece & (rest == 0))

            @pl.when((end - start == 1) & (is_piece | (count == 0)))
            def _() -> None:
                low, high = visible_keys(batch, request)
                origin = div(low, tiling.keys) * tiling.keys
                size = cdiv(cdiv(high - origin, tiling.keys), jnp.maximum(count, 1)) * tiling.keys
                origin += jnp.where(is_piece, item - first, jnp.int32(0)) * size
                low, high = jnp.maximum(low, origin), jnp.minimum(high, origin + size)
                rows = tile * tiling.rows
                queries = QueryTile.locate(call, batch, request, kv_head, rows, tiling.rows)
                result = attend(call, tiling, inputs, batch, queries, low, high)
                write(call, outputs, queries.token, queries.head, queries.valid & ~is_piece, result)
                if pieces is not None:
                    heads = Axis(queries.head, queries.valid & is_piece)
                    columns = block(0, call.v_width, call.v_dim)
                    store(pieces.out, worker, heads, columns, value=result[0])
                    store(pieces.peak, worker, heads, value=result[1])
                    store(pieces.total, worker, heads, value=result[2])

        for_each(worker, workers, taken + batch.count, run)
        if alone:
            write_padding(call, outputs, batch, program, workers * width)

    space = Pieces(
        jax.ShapeDtypeStruct((splits, call.heads, call.v_dim), jnp.float32),
        jax.ShapeDtypeStruct((splits, call.heads), jnp.float32),
        jax.ShapeDtypeStruct((splits, call.heads), jnp.float32),
        jax.ShapeDtypeStruct((batch.requests,), jnp.int32),
        jax.ShapeDtypeStruct((batch.requests,), jnp.int32),
    )
    results = launch(
        kernel,
        name="attention_decode",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"outputs": outputs, "pieces": space if splits else None},
        programs=workers * width,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    outputs = Outputs(*results["outputs"])
    return _merge(call, batch, results["pieces"], outputs) if splits else outputs


def _merge(call: AttentionCall, batch: Batch, pieces: Pieces, outputs: Outputs) -> Outputs:
    """Averages each split request's pieces, weighted by their sums."""
    height = max(1, _MERGE_ELEMENTS // call.v_width)
    blocks = pl.cdiv(call.heads, height)
    workers = count_workers(batch.requests, blocks, 8)

    def kernel(program: Array, batch: Batch, pieces: Pieces, outputs: Outputs) -> None:
        worker, number = divide(program, blocks)
        heads, columns = block(number, height, call.heads), block(0, call.v_width, call.v_dim)

        def run(request: Array) -> None:
            first, count = pieces.first[request], pieces.parts[request]

            def fold(i: Array, carry: RunningSoftmax) -> RunningSoftmax:
                output, maximum, total = carry
                some = span(first + i * _MERGE_PIECES, _MERGE_PIECES, first + count)
                peaks = load(pieces.peak, some, heads, other=-jnp.inf)
                totals = load(pieces.total, some, heads)
                parts = load(pieces.out, some, heads, columns)
                peak = jnp.maximum(maximum, jnp.max(peaks, axis=0))
                weights, shrink = totals * exp2(peaks - peak), exp2(maximum - peak)
                output = output * shrink[:, None] + jnp.sum(weights[:, :, None] * parts, axis=0)
                return output, peak, total * shrink + jnp.sum(weights, axis=0)

            @pl.when(count > 0)
            def _() -> None:
                empty = empty_softmax(height, call.v_width)
                state = lax.fori_loop(jnp.int32(0), cdiv(count, _MERGE_PIECES), fold, empty)
                token, _ = batch.rows(request)
                valid = heads.index < call.heads
                write(call, outputs, token, heads.index, valid, normalise(state))

        for_each(worker, workers, batch.count, run)

    results = launch(
        kernel,
        name="attention_merge",
        inputs={"batch": batch, "pieces": pieces},
        outputs={"outputs": outputs},
        programs=workers * blocks,
        warps=4,
    )
    return Outputs(*results["outputs"])
