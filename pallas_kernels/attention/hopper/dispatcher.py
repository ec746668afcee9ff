"""The dispatcher: one warp that claims items from a counter, and announces them as tiles.

Finding a tile takes several trips to L2, during which the producer keeps fetching the previous one.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.hopper.smem import AttentionSmem, FetchNotes, TileNotes
from pallas_kernels.attention.hopper.tiling import HopperTiling
from pallas_kernels.attention.inputs import failed, key_count
from pallas_kernels.attention.schedule import ITEMS, Item, Schedule
from pallas_kernels.batch.schedule import bisect_request, count_tiles, first_tile
from pallas_kernels.batch.table import START, Batch
from pallas_kernels.common.indexing import cdiv, div, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.gmem import claim


def dispatch(
    tiling: HopperTiling,
    smem: AttentionSmem,
    batch: Batch,
    schedule: Schedule | None,
    counter: Ref,
    program: Array,
) -> None:
    """Announces every tile that this program claims, and then the end."""
    smem.landing.initialise()
    items = (_WholeTiles if schedule is None else _Scheduled)(tiling, batch, schedule)
    count = items.count()

    def run(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        number, tile = carry
        notes, fetch_notes = _describe(tiling, batch, items.locate(number))
        has_rows = notes.token < notes.end

        @pl.when(has_rows)
        def _() -> None:
            slot = smem.tile_ring.reserve(tile)
            smem.write_notes(slot, notes)
            smem.write_notes(slot, fetch_notes)
            smem.tile_ring.publish(slot)
            # An item that is claimed early may wait here while other programs are idle.
            plgpu.barrier_wait(smem.wants_tile)

        return claim(counter, number, tiling.cut.workers), tile + has_rows.astype(jnp.int32)

    zero = jnp.int32(0)
    _, tiles = lax.while_loop(lambda carry: carry[0] < count, run, (program, zero))
    slot = smem.tile_ring.reserve(tiles)
    smem.write_notes(slot, TileNotes(*[zero] * len(TileNotes._fields)))
    smem.tile_ring.publish(slot)
    smem.tile_ring.drain(tiles + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class _Scheduled:
    """The items of a schedule."""

    tiling: HopperTiling
    batch: Batch
    schedule: Ref

    def count(self) -> Array:
        return jnp.asarray(self.schedule.counts[ITEMS])

    def locate(self, number: Array) -> Item:
        return self.tiling.cut.locate(self.schedule, self.batch, number, warp.lanes())


class _WholeTiles(_Scheduled):
    """The items of a batch that is never split. Some lie past a request's end.

    They are ordered by section of heads, and within it from the last tokens to the first: later
    tiles see more keys, so they should start first.
    """

    def count(self) -> Array:
        return self._token_tiles() * self.tiling.cut.head_tiles

    def locate(self, number: Array) -> Item:
        tiling, batch, token_tiles = self.tiling, self.batch, self._token_tiles()
        size = tiling.tile_tokens

        def first_tile_of(request: Array, start: Array) -> Array:
            return first_tile(request, start, size)

        rest, member = divide(number, tiling.section_tiles)
        if batch.longest <= size:  # A request's heads lie side by side in the cache.
            request, section = divide(rest, tiling.cut.head_tiles // tiling.section_tiles)
            own_tile = jnp.int32(0)
        else:
            section, from_end = divide(rest, token_tiles)
            token_tile = count_tiles(batch, size) - 1 - from_end
            request = bisect_request(batch, first_tile_of, token_tile)
            own_tile = token_tile - first_tile_of(request, batch.field(START, request))
        return Item(
            request=request,
            head_tile=section * tiling.section_tiles + member,
            first_row=own_tile * tiling.cut.rows,
            piece=jnp.int32(0),
            pieces=jnp.int32(1),
            shift=jnp.int32(0),
        )

    def _token_tiles(self) -> Array:
        batch, size = self.batch, self.tiling.tile_tokens
        if batch.longest <= size:
            return batch.count
        return count_tiles(batch, size) - first_tile(0, batch.field(START, 0), size)


def _describe(tiling: HopperTiling, batch: Batch, item: Item) -> tuple[TileNotes, FetchNotes]:
    mask, request = tiling.call.mask, item.request
    start, end = batch.rows(request)
    token = start + div(item.first_row, tiling.heads)
    keys = key_count(batch, request)
    oldest = keys - (end - token)  # The positions of the first and last queries.
    newest = jnp.minimum(oldest + tiling.tile_tokens, keys) - 1
    low, high = mask.visible_range(oldest, newest, keys)
    origin = div(low, tiling.copy_keys) * tiling.copy_keys if tiling.paged else low
    first, high = item.key_range(origin, high, tiling.keys)
    notes = TileNotes(
        blocks=jnp.maximum(cdiv(jnp.maximum(high - first, 0), tiling.keys), 1),
        token=token,
        end=jnp.minimum(end, token + tiling.tile_tokens),
        head=item.head_tile * tiling.heads,
        failed=failed(batch, request),
        partial_token=jnp.where(item.pieces > 1, token + item.shift, -1),
    )
    inner = mask.visible_range(newest, oldest, keys)
    request_low, _ = mask.visible_range(keys - (end - start), keys - 1, keys)
    return notes, FetchNotes(request, first, high, oldest, keys, *inner, request_low)
