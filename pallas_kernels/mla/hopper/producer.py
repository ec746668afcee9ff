"""The producer: the warpgroup that looks up each tile's keys, and gathers them into the ring."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.inputs import AttentionInputs, key_count
from pallas_kernels.batch.schedule import bisect_request
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import Index, cdiv, div, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.hopper.gather import BLOCK_KEYS, Gather
from pallas_kernels.mla.hopper.tiling import (
    FAILED,
    LAST,
    MORE,
    STATUS,
    VISIBLE,
    LatentSmem,
    LatentTiling,
)
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.sync import proxy_fence


def produce(
    tiling: LatentTiling,
    program: Array,
    _: Array,
    smem: LatentSmem,
    inputs: AttentionInputs,
    batch: Batch,
    out: Ref,
) -> None:
    """Sends every block of this worker's tiles. A tile that sees no key gets one empty block.

    A block is published only as the next one begins, so its copies overlap the work in between.
    """
    call, ring = tiling.call, smem.kv_ring
    worker, member = divide(program, tiling.cluster)
    width = tiling.program_width
    gather = Gather(cache=inputs.k, first=member * width, width=width, rope_first=call.v_dim)
    smem.exchange.initialise(is_leader=True)

    def publish(block: Array) -> None:
        @pl.when(block >= 0)
        def _() -> None:
            gather.wait(ring.buffers.at[ring.slot(block)])
            proxy_fence()
            ring.publish(ring.slot(block))

    def send_tile(tile: Array, sent: Array) -> Array:
        token, head = tiling.locate(tile)
        request, low, high = _visible_keys(call, batch, token)
        blocks = jnp.maximum(cdiv(high - low, BLOCK_KEYS), 1)
        has_failed = batch.failed(request) & (token < batch.tokens)
        final_status = jnp.where(has_failed, jnp.int32(FAILED), LAST)

        def look_up(i: Index) -> Array:
            """Each lane's cache row in the tile's block i, or −1 if it has none."""
            position = low + i * BLOCK_KEYS + warp.lane_id()
            row, present = warp.readable(batch).cache_rows(request, position)
            return jnp.where(present & (position < high), row, -1)

        def send_block(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            sent, row = carry
            publish(sent - 1)
            slot = ring.reserve(sent)
            next_row = look_up(i + 1)
            gather.start(row, ring.buffers.at[slot])
            smem.notes[slot, VISIBLE] = warp.ballot(row >= 0)
            smem.notes[slot, STATUS] = jnp.where(i == blocks - 1, final_status, MORE)
            return sent + 1, next_row

        # The consumers load the queries themselves, and will find them in L2.
        q_rows = min(ROWS, call.heads)
        q_first = jnp.minimum(token * call.heads + head, len(inputs.q) - q_rows)
        pl.when(high > low)(lambda: warp.prefetch(inputs.q.at[pl.ds(q_first, q_rows)]))

        sent, _ = lax.fori_loop(jnp.int32(0), blocks, send_block, (sent, look_up(0)))
        return sent

    sent = tiling.for_each_tile(worker, send_tile)
    publish(sent - 1)
    ring.drain(sent)


def _visible_keys(call: AttentionCall, batch: Batch, token: Array) -> tuple[Array, Array, Array]:
    """Returns a token's request, and the keys [low, high) that it sees. Padding sees none."""
    # The guess is right, and saves the search, when every request is as long as the longest.
    guess = jnp.minimum(div(token, batch.longest), batch.requests - 1)
    start, end = batch.rows(guess)
    request = lax.cond(
        (start <= token) & (token < end),
        lambda: guess,
        lambda: bisect_request(batch, lambda _, start: start, token),
    )
    start, end = batch.rows(request)
    keys = key_count(batch, request)
    position = keys - (end - token)
    low, high = call.mask.visible_range(position, position, keys)
    return request, low, jnp.where((start <= token) & (token < end), high, low)
