"""The backward kernel's producer warp, which claims tiles and fetches their operands."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.hopper.backward.smem import (
    LOG2_SUM,
    MEAN,
    STOP,
    Notes,
    PassGmem,
    PassSmem,
)
from pallas_kernels.attention.hopper.backward.tiling import TILE_ROWS, Pass, strips
from pallas_kernels.batch.schedule import bisect_request, count_tiles, first_tile
from pallas_kernels.batch.table import KEY_END, KEY_START
from pallas_kernels.common.indexing import Index, cdiv, div, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.gmem import claim
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring, prefetch_strips
from pallas_kernels.mosaic_lib.warp import LANES

_SECTION_WAVES = 2  # A section has so many tiles for each program.


class _Sent(NamedTuple):
    tiles: Array
    pairs: Array  # Of streamed operands.


@dataclasses.dataclass(frozen=True, eq=False)
class PassProducer:
    """The steps of the producer."""

    tiling: Pass
    smem: PassSmem
    gmem: PassGmem
    programs: int

    def run(self, program: Array) -> None:
        """Sends tiles until none is left, and then zeroes its share of the padding rows."""
        smem, by_tiles = self.smem, self.gmem.by_tiles

        def send_item(carry: tuple[Array, _Sent]) -> tuple[Array, _Sent]:
            item, sent = carry
            notes = self._locate(item)
            sent = lax.cond(
                notes.row < notes.end, lambda: self._send_tile(notes, sent), lambda: sent
            )
            return claim(self.gmem.counter, item, self.programs), sent

        start = program, _Sent(jnp.int32(0), jnp.int32(0))
        _, sent = lax.while_loop(lambda carry: carry[0] < self._count_items(), send_item, start)
        for consumer in range(CONSUMERS):
            slot = smem.held.reserve(CONSUMERS * sent.tiles + consumer)
            smem.notes[slot, Notes._fields.index("blocks")] = jnp.int32(STOP)
            for _ in range(sum(map(strips, self.tiling.held_dims)) + 1):
                smem.held.publish(slot)
        if self.tiling.parts == 1:
            warp.zero_padding(by_tiles, program, self.programs, *self.gmem.gradients.values())
        smem.held.drain(CONSUMERS * (sent.tiles + 1))
        smem.streamed.drain(2 * sent.pairs)

    @property
    def _tiles_per_request(self) -> int:
        """That of a batch whose requests are equally long."""
        return int(pl.cdiv(len(self.gmem.held[0]) // self.gmem.batch.requests, TILE_ROWS))

    def _count_items(self) -> Index:
        batch = self.gmem.by_tiles
        if batch.is_full:
            return batch.requests * self._tiles_per_request * self.tiling.heads
        return count_tiles(batch, TILE_ROWS) * self.tiling.heads

    def _order(self, item: Array, tiles: Index, heads: int) -> tuple[Array, Array]:
        """Returns an item's head and its tile, out of so many of each.

        The items go by *sections* of a few heads, whose streamed rows then stay in L2. Within one,
        the tiles that a causal mask makes longest come first, so that no SM is left with one at
        the end. For the same reason, a section that is not whole comes first.
        """
        per_section = jnp.clip(cdiv(_SECTION_WAVES * self.programs, tiles), 1, heads)
        section, place = divide(tiles * heads - 1 - item, per_section * tiles)
        rank, member = divide(place, jnp.minimum(per_section, heads - section * per_section))
        return (
            section * per_section + member,
            rank if self.tiling.holds_queries else tiles - 1 - rank,
        )

    def _locate(self, item: Array) -> Notes:
        """Describes an item as its first consumer sees it, but with the whole tile's rows."""
        tiling, batch, by_tiles = self.tiling, self.gmem.batch, self.gmem.by_tiles
        if by_tiles.is_full:
            head, tile = self._order(item, self._tiles_per_request, batch.requests * tiling.heads)
            request, head = divide(head, tiling.heads)
        else:

            def first_item(request: Array, start: Array) -> Array:
                return first_tile(request, start, TILE_ROWS) * tiling.heads

            request = bisect_request(by_tiles, first_item, item)
            first, following = map(first_item, (request, request + 1), by_tiles.rows(request))
            head, tile = self._order(
                item - first, div(following - first, tiling.heads), tiling.heads
            )

        keys = batch.field(KEY_START, request), batch.field(KEY_END, request)
        sides = batch.rows(request), keys
        (start, end), (origin, stop) = sides if tiling.holds_queries else sides[::-1]
        row = start + tile * TILE_ROWS
        position = stop - origin - (end - row)  # The two sides' last rows have the same position.
        end = jnp.minimum(end, row + TILE_ROWS)
        low, high = tiling.mask.visible_range(position, position + end - row - 1, stop - origin)
        blocks = cdiv(jnp.maximum(high - low, 0), tiling.block)
        return Notes(blocks, row, end, head, position, low, high, origin)

    def _send_tile(self, notes: Notes, sent: _Sent) -> _Sent:
        tiling, gmem = self.tiling, self.gmem
        held_head = div(notes.head, tiling.parts)
        if tiling.held_depth == 1:  # The slots are free only when the operands are wanted.
            for source, dim in zip(gmem.held, tiling.held_dims, strict=False):
                prefetch_strips(source, (pl.ds(notes.row, TILE_ROWS), held_head), 0, dim)
        for consumer in range(CONSUMERS):
            skipped = consumer * ROWS
            own = notes._replace(row=notes.row + skipped, position=notes.position + skipped)
            own = own._replace(end=jnp.minimum(own.end, own.row + ROWS))
            self._send_held(own, held_head, CONSUMERS * sent.tiles + consumer)

        pairs = sent.pairs
        if gmem.terms is not None:
            for consumer in range(CONSUMERS):
                row = notes.row + consumer * ROWS
                slot = self._start_streamed(gmem.terms.out, row, notes.head, 2 * pairs + consumer)
                self.smem.streamed.publish(slot)
            pairs += 1

        def send_step(i: Array, _: None) -> None:
            turn, member = divide(i, tiling.members)
            first = notes.low + (notes.blocks - 1 - turn) * tiling.block
            head = notes.head * tiling.members + member
            head = div(head, tiling.call.group) if tiling.holds_queries else head
            self._send_pair(notes.origin + first, notes.high - first, head, pairs + i)

        steps = notes.blocks * tiling.members
        lax.fori_loop(jnp.int32(0), steps, send_step, None)
        return _Sent(sent.tiles + 1, pairs + steps)

    def _send_held(self, notes: Notes, head: Array, number: Array) -> None:
        ring, vectors = self.smem.held, {}
        if self.tiling.holds_queries:
            vectors = self._read_statistics(notes.row, notes.end - notes.row, notes.head, ROWS)
        slot = ring.reserve(number)
        for source, target in zip(self.gmem.held, ring.buffers, strict=False):
            _copy(ring, slot, source, notes.row, head, target.at[slot])
        for (kind, first), value in vectors.items():
            warp.store(self.smem.statistics.at[slot, kind], first, value)
        for i, field in enumerate(notes):
            self.smem.notes[slot, i] = field
        ring.publish(slot)

    def _send_pair(self, row: Array, count: Array, head: Array, number: Array) -> None:
        """Sends a block, of which the first `count` rows are wanted."""
        first_source, second_source = self.gmem.streamed
        vectors = {}
        if not self.tiling.holds_queries:
            vectors = self._read_statistics(row, count, head, self.tiling.block)
        self.smem.streamed.publish(self._start_streamed(second_source, row, head, 2 * number))
        slot = self._start_streamed(first_source, row, head, 2 * number + 1)
        for (kind, first), value in vectors.items():
            warp.store(self.smem.statistics_of(number).at[kind], first, value)
        self.smem.streamed.publish(slot)

    def _start_streamed(self, source: Ref, row: Array, head: Array, number: Array) -> Array:
        """Starts to fill a slot, and returns it. It makes the arrivals for any spare strips."""
        ring, used = self.smem.streamed, strips(source.shape[-1])
        slot = ring.reserve(number)
        _copy(ring, slot, source, row, head, ring.buffers.at[slot, :used])
        for _ in range(self.tiling.slot_strips - used):
            ring.publish(slot)
        return slot

    def _read_statistics(
        self, row: Array, count: Array, head: Array, size: int
    ) -> dict[tuple[int, int], Array]:
        """Reads the statistics of `size` queries, by vector and by a run's first entry.

        Those past `count` get zeros, since what lies there is not the request's.
        """
        tiling, tokens = self.tiling, self.tiling.call.tokens
        sources = {LOG2_SUM: self.gmem.normalisers.log2_sum}
        if tiling.has_d_scores and not tiling.holds_queries:
            sources[MEAN] = self.gmem.mean
        vectors = {}
        for first in range(0, size, LANES):
            own = first + warp.lane_id()
            index = head * tokens + jnp.minimum(row + own, tokens - 1)
            for kind, source in sources.items():
                vectors[kind, first] = jnp.where(own < count, warp.read(source, index), 0)
        return vectors


def _copy(ring: Ring, slot: Array, source: Ref, row: Array, head: Array, target: Ref) -> None:
    """A head's last strip may be partial. Pallas lets that pass if the column is traced."""
    ring.copy_strips(slot, source, (pl.ds(row, target.shape[1]), head), jnp.zeros_like(row), target)
