"""The producer: it takes the worker's items, and fetches their queries and keys into the ring."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.inputs import AttentionInputs, key_count
from pallas_kernels.attention.schedule import Item, Schedule
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, div, divide
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mla.hopper import items
from pallas_kernels.mla.hopper.fetch import Fetcher
from pallas_kernels.mla.hopper.smem import BlockNotes, ItemNotes, LatentSmem
from pallas_kernels.mla.hopper.tiling import BLOCK_KEYS, QUERY_SLOTS, LatentTiling
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.gmem import claim
from pallas_kernels.mosaic_lib.launch import in_one_warp
from pallas_kernels.mosaic_lib.ptx import thread
from pallas_kernels.mosaic_lib.sync import sync_warpgroup

_ALL_VISIBLE = -1  # `BlockNotes.visible`, with all 32 bits set.


def produce(
    tiling: LatentTiling,
    program: Array,
    _: Array,
    smem: LatentSmem,
    inputs: AttentionInputs,
    batch: Batch,
    schedule: Schedule | None,
    counter: Ref,
    **unused: Ref,
) -> None:
    """Sends every item that this worker takes, and then tells the other roles to stop."""
    worker, member = divide(program, tiling.cluster)
    fetch = Fetcher(tiling, smem, first_column=member * tiling.program_width)
    own = _Producer(tiling, smem, fetch, inputs, batch)

    def has_item(carry: tuple[Array, Array, Array]) -> Array:
        return carry[0] < items.count_items(tiling.cut, schedule, batch)

    def send_item(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, announced, sent = carry
        sent = own.send(items.locate(tiling.cut, schedule, batch, number), announced, sent)
        return own.next_item(counter, number, announced), announced + 1, sent

    def run() -> None:
        zero = jnp.int32(0)
        _, announced, sent = lax.while_loop(has_item, send_item, (worker, zero, zero))
        fetch.flush(sent)
        own.announce(announced, ItemNotes(*[zero] * len(ItemNotes._fields)))
        smem.item_ring.drain(announced + 1)
        smem.ring.drain(sent)

    if smem.exchange:
        smem.exchange.initialise(is_leader=False)
    if tiling.copy_rows:
        in_one_warp(run)
    else:
        run()


@dataclasses.dataclass(frozen=True, eq=False)
class _Producer:
    """The steps of the producer."""

    tiling: LatentTiling
    smem: LatentSmem
    fetch: Fetcher
    inputs: Ref  # `AttentionInputs`, of matrices in gmem.
    batch: Batch

    def next_item(self, counter: Ref, last: Array, announced: Array) -> Array:
        """Claims an item from the counter. Without one, the workers take items in turn.

        It is claimed only now, so that it does not wait here while other workers are idle.
        """
        workers, claims = self.tiling.workers, self.smem.claims
        if counter is None:
            return last + workers
        if self.tiling.copy_rows or not compiling_mosaic():
            return claim(counter, last, workers)

        @pl.when(thread() < warp.LANES)
        def _() -> None:
            claims[announced & 1] = claim(counter, last, workers)

        sync_warpgroup()
        return jnp.asarray(claims[announced & 1])

    def announce(self, number: Array, notes: ItemNotes) -> None:
        """Tells the other roles what this worker's item `number` is."""
        slot = self.smem.item_ring.reserve(number)
        self.smem.write_notes(slot, notes)
        self.smem.item_ring.publish(slot)

    def send(self, item: Item, announced: Array, sent: Array) -> Array:
        """Sends an item's notes, queries and keys, after `sent` slots. Returns the new count.

        An item that sees no key gets one empty block.
        """
        tiling, batch, request = self.tiling, self.batch, item.request
        heads, mask = tiling.call.heads, tiling.call.mask
        start, end = batch.rows(request)
        keys = key_count(batch, request)
        first_row = start * heads + item.first_row
        rows = jnp.minimum(end * heads - first_row, ROWS)
        token, head = divide(item.first_row, heads)
        oldest = newest = keys - (end - start) + token  # The first and last tokens' positions.
        if tiling.mixes_tokens:
            newest += div(head + rows - 1, heads)
        low, high = mask.visible_range(oldest, newest, keys)
        origin = div(low, tiling.copy_rows) * tiling.copy_rows if tiling.copy_rows else low
        origin, high = item.key_range(origin, jnp.where(rows > 0, high, origin), BLOCK_KEYS)
        blocks = jnp.maximum(cdiv(jnp.maximum(high - origin, 0), BLOCK_KEYS), 1)

        is_only_tile = (end - start) * heads <= ROWS
        is_piece = item.pieces > 1
        target = first_row + jnp.where(is_piece, item.shift * heads, 0)
        self.announce(
            announced, ItemNotes(blocks, target, rows, is_piece, batch.failed(request), head)
        )

        def look_up(first: Array) -> Array:
            """Each lane's cache row in the block from position `first`, or −1 if it has none."""
            position = first + warp.lane_id()
            row, present = warp.readable(batch).cache_rows(request, position)
            return jnp.where(present & (position < high), row, -1)

        def send_queries(half: Array, _: None) -> None:
            own = half * BLOCK_KEYS + warp.lane_id()
            slot = self.fetch.reserve(sent + half)
            self.fetch.fill(slot, self.inputs.q, jnp.where(own < rows, first_row + own, -1))

        def send_block(i: Array, row: Array) -> Array:
            first = origin + i * BLOCK_KEYS
            slot = self.fetch.reserve(sent + QUERY_SLOTS + i)
            visible = warp.ballot((row >= 0) & (first + warp.lane_id() >= low))
            is_edge = visible != _ALL_VISIBLE
            if tiling.mixes_tokens:
                all_low, all_high = mask.visible_range(newest, oldest, high)
                is_edge |= (first < all_low) | (first + BLOCK_KEYS > all_high)
            notes = BlockNotes(is_edge, visible, oldest - first, low - first, high - first)
            self.smem.write_notes(slot, notes)
            next_row = look_up(first + BLOCK_KEYS)
            self.fetch.prefetch(self.inputs.k, row, is_only_tile)
            self.fetch.fill(slot, self.inputs.k, row)
            return next_row

        row = look_up(origin)
        lax.fori_loop(jnp.int32(0), jnp.int32(QUERY_SLOTS), send_queries, None)
        lax.fori_loop(jnp.int32(0), blocks, send_block, row)
        return sent + QUERY_SLOTS + blocks
