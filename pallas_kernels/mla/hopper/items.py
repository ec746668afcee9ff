"""Which tiles, and which pieces of their keys, there are for the workers to take.

Most calls get a schedule, which cuts and orders them by the true lengths. Where the capacity alone
shows that this cannot repay its launches, an item is a whole tile, in the batch's order.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.attention.schedule import ITEMS, Cut, Item, Schedule
from pallas_kernels.batch.schedule import bisect_request
from pallas_kernels.batch.selection import Selection
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import div, divide
from pallas_kernels.mosaic_lib import warp

_SHORT_BLOCKS = 20  # Tiles of at most so many blocks cannot be far out of balance.
_FEW_WAVES = 3  # With more rounds of like tiles, a partly empty last one hardly matters.
_SCHEDULE_BLOCKS = 14  # A schedule and a merge take about as long as so many blocks.


def needs_schedule(cut: Cut, inputs: AttentionInputs, batch: Batch) -> bool:
    """Whether whole tiles, dealt out in turn, might leave the workers idle for long."""
    if not _tiles_per_token(cut) and batch.longest * cut.call.heads > cut.rows:
        return True  # Only a prefix sum can number such tiles.
    blocks = cut.most_blocks(inputs, batch)
    are_alike = isinstance(batch, Selection) or blocks <= _SHORT_BLOCKS
    tiles = cut.call.tokens * _tiles_per_token(cut) or batch.requests
    waves = pl.cdiv(tiles, cut.workers)
    idle_blocks = (waves - tiles / cut.workers) * blocks
    return not are_alike or (waves <= _FEW_WAVES and idle_blocks > _SCHEDULE_BLOCKS)


def count_items(cut: Cut, schedule: Schedule | None, batch: Batch) -> Array:
    if schedule is not None:
        return jnp.asarray(schedule.counts[ITEMS])
    return batch.tokens * _tiles_per_token(cut) if _tiles_per_token(cut) else batch.count


def locate(cut: Cut, schedule: Schedule | None, batch: Batch, number: Array) -> Item:
    """Finds an item below `count_items`. Without a schedule, it may be an empty request's."""
    if schedule is not None:
        return cut.locate(schedule, batch, number, warp.lanes())
    zero = jnp.int32(0)
    request, first_row = number, zero
    if tiles := _tiles_per_token(cut):
        token, tile = divide(number, tiles)
        request = _owner(batch, token)
        start, _ = batch.rows(request)
        first_row = ((token - start) * tiles + tile) * cut.rows
    return Item(request, zero, first_row, piece=zero, pieces=jnp.int32(1), shift=zero)


def _tiles_per_token(cut: Cut) -> int:
    """The tiles that a token's heads fill exactly, or else 0."""
    return 0 if cut.call.heads % cut.rows else cut.call.heads // cut.rows


def _owner(batch: Batch, token: Array) -> Array:
    # The guess is right, and saves the search, when every request is as long as the longest.
    guess = jnp.minimum(div(token, batch.longest), batch.requests - 1)
    start, end = batch.rows(guess)
    request: Array = lax.cond(
        (start <= token) & (token < end),
        lambda: guess,
        lambda: bisect_request(batch, lambda _, start: start, token),
    )
    return request
