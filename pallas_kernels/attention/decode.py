"""Attention for requests of one query, with the keys of long requests split among workers.

A request that holds at least two workers' worth of the batch's keys is split over that many
workers, and `merge` then combines its pieces. Lengths are read on the device, so one long request
among short ones, or alone in a large capacity, still fills the GPU.

The grid is (worker, KV head, tile of that head's query heads).
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import AttentionCall, Outputs, QueryTile, Tiling
from pallas_kernels.attention.inputs import AttentionInputs, key_count
from pallas_kernels.attention.merge import Pieces, merge
from pallas_kernels.attention.results import write_padding, write_rows
from pallas_kernels.attention.softmax import attend
from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import cdiv, div, divide, iota, tile_size
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, store

MAX_REQUESTS = 8192  # Each program holds every request's length while it finds its piece.
_LEAST_PIECE_KEYS = 128
_PROGRAMS_PER_SM = 6  # This makes two full waves, as an SM runs three at once.
_WORKSPACE_BYTES = 24 << 20
_DECODE_TOKENS = 4  # A capacity with no more tokens for each request counts as decode.


def decode(
    call: AttentionCall,
    tiling: Tiling,
    inputs: AttentionInputs,
    batch: Batch,
    outputs: Outputs,
) -> Outputs:
    """Writes the rows of one-query requests, and also the padding unless prefill ran before."""
    allocates = isinstance(outputs.out, jax.ShapeDtypeStruct)
    batch = dataclasses.replace(batch, longest=1)
    tiles = pl.cdiv(call.group, tiling.rows)
    programs_per_worker = call.kv_heads * tiles
    budget_bytes = _WORKSPACE_BYTES
    if not allocates and call.tokens > _DECODE_TOKENS * batch.requests:
        # A prefill's workspace is no larger than its output.
        budget_bytes = min(budget_bytes, outputs.out.nbytes)
    workers, most_pieces = _choose_grid(call, batch.requests, programs_per_worker, budget_bytes)

    def kernel(
        program: Array,
        inputs: AttentionInputs,
        batch: Batch,
        outputs: Outputs,
        pieces: Pieces | None,
    ) -> None:
        worker, member = divide(program, programs_per_worker)
        kv_head, tile = divide(member, tiles)

        # Every program works out the same split. Worker w takes piece w, if there is one.
        requests = jnp.minimum(iota(tile_size(batch.requests)), batch.requests)
        counts = jnp.zeros_like(requests)
        if pieces is not None:
            counts = _count_pieces(call, batch, requests, most_pieces)
        ends = jnp.cumsum(counts, dtype=jnp.int32)
        all_pieces = jnp.max(ends)
        piece_owner = jnp.sum((ends <= worker).astype(jnp.int32), dtype=jnp.int32)

        def run(item: Array) -> None:
            """Attends one item. The pieces come first, and then the requests.

            The item of a request that was split only tells `merge` where its pieces are.
            """
            is_piece = item < all_pieces
            request = jnp.where(is_piece, piece_owner, item - all_pieces)
            count = jnp.max(jnp.where(requests == request, counts, jnp.int32(0)))
            first = jnp.max(jnp.where(requests == request, ends - counts, jnp.int32(0)))
            start, end = batch.rows(request)
            if pieces is not None:
                store(pieces.first, request, value=first, where=~is_piece & (member == 0))
                store(pieces.counts, request, value=count, where=~is_piece & (member == 0))

            @pl.when((end - start == 1) & (is_piece | (count == 0)))
            def _() -> None:
                # Pieces are equal runs of whole blocks. An unsplit request is one such run.
                low, high = _visible_keys(call, batch, request)
                origin = div(low, tiling.keys) * tiling.keys
                blocks = cdiv(high - origin, tiling.keys)
                piece_keys = cdiv(blocks, jnp.maximum(count, 1)) * tiling.keys
                origin += jnp.where(is_piece, item - first, jnp.int32(0)) * piece_keys
                low, high = jnp.maximum(low, origin), jnp.minimum(high, origin + piece_keys)

                first_row = tile * tiling.rows
                queries = QueryTile.locate(call, batch, request, kv_head, first_row, tiling.rows)
                softmax = attend(call, tiling, inputs, batch, queries, low, high)
                is_final = queries.valid & ~is_piece
                write_rows(call, outputs, queries.token, queries.head, is_final, softmax)
                if pieces is not None:
                    heads = Axis(queries.head, queries.valid & is_piece)
                    columns = block(0, call.v_width, call.v_dim)
                    store(pieces.out, worker, heads, columns, value=softmax.output)
                    store(pieces.maximum, worker, heads, value=softmax.maximum)
                    store(pieces.total, worker, heads, value=softmax.total)

        for_each(worker, workers, all_pieces + batch.count, run)
        if allocates:
            write_padding(call, outputs, batch, program, workers * programs_per_worker)

    workspace = Pieces.of(call, most_pieces, batch.requests) if most_pieces else None
    results = launch(
        kernel,
        name="attention_decode",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"outputs": outputs, "pieces": workspace},
        programs=workers * programs_per_worker,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    outputs = Outputs(*results["outputs"])
    return merge(call, batch, results["pieces"], outputs) if most_pieces else outputs


def _choose_grid(
    call: AttentionCall, requests: int, programs_per_worker: int, budget_bytes: int
) -> tuple[int, int]:
    """Returns the number of workers, and the most pieces of a batch: 0 if it is never split."""
    workers = max(1, _PROGRAMS_PER_SM * current_device().sm_count // programs_per_worker)
    if workers / 2 < requests < workers:
        workers *= 2  # Unsplit, a full batch would leave the last wave part empty.
    most_pieces = min(workers, Pieces.capacity(call, requests, budget_bytes))
    if most_pieces < 2:
        most_pieces = 0
    return min(workers, max(most_pieces, requests)), most_pieces


def _count_pieces(call: AttentionCall, batch: Batch, requests: Array, most_pieces: int) -> Array:
    """Gives each request pieces in proportion to its keys, or 0 if it would get fewer than two."""
    low, high = _visible_keys(call, batch, requests)
    lengths = (high - low).astype(jnp.float32)  # Their sum can pass 2³¹.
    # The counts are rounded down, and so sum to at most most_pieces + ½, give or take rounding.
    # That sum is whole, so it cannot pass `most_pieces`.
    piece_keys = jnp.maximum(jnp.sum(lengths) / (most_pieces + 0.5), _LEAST_PIECE_KEYS)
    counts = (lengths / piece_keys).astype(jnp.int32)
    return jnp.where(counts > 1, counts, jnp.int32(0))


def _visible_keys(call: AttentionCall, batch: Batch, request: Array) -> tuple[Array, Array]:
    """The keys [low, high) that a request's one query sees; none for any other request."""
    start, end = batch.rows(request)
    keys = key_count(batch, request)
    low, high = call.mask.visible_range(keys - 1, keys - 1, keys)
    return low, jnp.where(end - start == 1, high, low)
