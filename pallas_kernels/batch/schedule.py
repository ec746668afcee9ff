"""Shares a ragged batch among a fixed number of programs.

Grids are static, but the work is only known on the device. So a grid has some number of *workers*,
and worker w takes items w, w + workers, … until the real work ends. Unused capacity launches no
extra programs, and programs find their request from the batch's table with no table of tiles.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import START, Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import Index, cdiv, div, divide, iota, tile_size
from pallas_kernels.common.tracing import Ref

_SEARCH_WIDTH = 256  # One round of `find_request` probes so many requests.


def count_workers(most_items: int, programs_per_item: int, programs_per_sm: int) -> int:
    """Counts a worker for each item that the capacity allows, up to a bound on the grid's size."""
    bound = programs_per_sm * current_device().sm_count // programs_per_item
    return max(1, min(most_items, bound))


def for_each(
    worker: Index,
    workers: int,
    count: Index,
    body: Callable[[Array], None],
    most: int | None = None,
) -> None:
    """Calls `body` on this worker's share of the items 0 … count − 1; `most` bounds the count."""
    if most is not None and most <= workers:
        # No loop is needed, and without one the compiler hoists values into fewer registers.
        pl.when(worker < count)(lambda: body(jnp.asarray(worker)))
        return
    steps = cdiv(jnp.maximum(count - worker, 0), workers)
    lax.fori_loop(jnp.int32(0), steps, lambda i, _: body(worker + i * workers), None)


def find_request(batch: Batch, first_item: Callable[[Array, Array], Array], item: Array) -> Array:
    """Finds the last request r with `first_item(r, START[r]) <= item`.

    `first_item` must never decrease. Each round of the search probes a whole vector of requests.
    """
    width = tile_size(batch.requests, 2, _SEARCH_WIDTH)
    found = jnp.int32(0)
    for stride in _strides(batch.requests, width):
        probes = found + stride * iota(width)
        request = jnp.minimum(probes, batch.requests)
        reached = first_item(request, batch.field(START, request)) <= item
        found = jnp.max(jnp.where(reached & (probes < batch.requests), probes, found))
    return found


def find_owner(batch: Batch, row: Array) -> Array:
    """Finds the request that a packed row belongs to."""
    return find_request(batch, lambda _, start: start, row)


def bisect_request(batch: Batch, first_item: Callable[[Array, Array], Array], item: Array) -> Array:
    """Does what `find_request` does by bisection, for Hopper's producers, which hold scalars."""
    found = jnp.int32(0)
    for bit in reversed(range((batch.requests - 1).bit_length())):
        probe = jnp.minimum(found + (1 << bit), batch.requests - 1)
        found = jnp.where(first_item(probe, batch.field(START, probe)) <= item, probe, found)
    return found


class Lanes(NamedTuple):
    """The probes that a kernel makes at once: the elements of a tile, or the lanes of a warp.

    Attributes:
        width: How many there are.
        read: Takes a table and each lane's index, and returns each lane's entry.
        number: Each lane's number.
        count_set: Counts the lanes whose flag is set.
    """

    width: int
    read: Callable[[Ref, Array], Array]
    number: Array
    count_set: Callable[[Array], Array]

    @classmethod
    def of_tile(cls, entries: int) -> "Lanes":
        """The lanes with which a Triton kernel searches a table of so many entries."""
        width = tile_size(entries, 2, _SEARCH_WIDTH)

        def count_set(flags: Array) -> Array:
            return jnp.sum(flags.astype(jnp.int32), dtype=jnp.int32)

        return cls(width, operator.getitem, iota(width), count_set)


def search(table: Ref, used: Array, value: Array, lanes: Lanes) -> tuple[Array, Array]:
    """Returns the index and the entry of the last of a table's `used` entries that is ≤ `value`.

    The entries must start at 0, and never decrease. With none in use, the index is 0.
    """
    found = jnp.int32(0)
    for stride in _strides(len(table), lanes.width):
        probes = found + stride * lanes.number
        entries = lanes.read(table, jnp.minimum(probes, len(table) - 1))
        reached = ((entries <= value) & (probes < used)) | (lanes.number == 0)
        found += stride * (lanes.count_set(reached) - 1)
    return found, table[found]


def _strides(entries: int, width: int) -> list[int]:
    """The distances between the probes of each round of a search, from the first round."""
    strides = [1]
    while strides[0] * width < entries:
        strides.insert(0, strides[0] * width)
    return strides


def tile_workers(whole_tiles: int, partial_tiles: int) -> int:
    """Counts a worker for each whole tile, and for each partial one unless they are very many."""
    return whole_tiles + min(partial_tiles, max(whole_tiles // 2, 16))


def first_tile(request: Index, first_row: Array, size: Index, spare: int = 1) -> Array:
    """Numbers a request's first tile. This leaves room for all its tiles without a prefix sum.

    Items that are left over lie past a request's end. `spare=2` has room for one more partial tile.
    """
    return div(first_row, size) + spare * request


def count_tiles(batch: Batch, size: Index, rows_per_token: int = 1, spare: int = 1) -> Array:
    """The number of items that `find_tile` needs to cover the batch."""
    return first_tile(batch.count, batch.tokens * rows_per_token, size, spare)


def find_tile(
    batch: Batch, item: Array, size: Index, rows_per_token: int = 1, spare: int = 1
) -> tuple[Array, Array]:
    """The request that owns an item, and which of its tiles of `size` rows the item is."""

    def first_item(request: Array, start: Array) -> Array:
        return first_tile(request, start * rows_per_token, size, spare)

    request = find_request(batch, first_item, item)
    return request, item - first_item(request, batch.field(START, request))


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Each request's rows, cut into tiles. A batch need not begin at its first token row."""

    size: int  # The rows of a tile.
    rows_per_token: int
    workers: int
    # If requests are short, each gets so many items, and no search is needed. Otherwise it is 0.
    per_request: int

    @classmethod
    def of(cls, batch: Batch, tokens: int, size: int, rows_per_token: int) -> "Tiles":
        """Chooses the workers for a batch of at most so many tokens."""
        workers = tile_workers(pl.cdiv(tokens * rows_per_token, size), batch.requests)
        per_request = pl.cdiv(batch.longest * rows_per_token, size)
        if per_request * batch.requests <= workers:
            return cls(size, rows_per_token, per_request * batch.requests, per_request)
        return cls(size, rows_per_token, workers, per_request=0)

    def visit(
        self,
        batch: Batch,
        worker: Array,
        body: Callable[[Array, Array], None],
        *,
        backwards: bool = False,
    ) -> None:
        """Calls `body(request, first row)` on this worker's tiles.

        The row counts from the request's first. `backwards` starts from the batch's last tile.
        """
        if self.per_request:
            skipped = jnp.int32(0)
            items = batch.count * self.per_request
        else:
            skipped = first_tile(0, batch.field(START, 0) * self.rows_per_token, self.size)
            items = count_tiles(batch, self.size, self.rows_per_token) - skipped

        def run(item: Array) -> None:
            item = items - 1 - item if backwards else item
            if self.per_request:
                request, tile = divide(item, self.per_request)
            else:
                request, tile = find_tile(batch, skipped + item, self.size, self.rows_per_token)
            start, end = batch.rows(request)
            first = tile * self.size
            wanted = first < (end - start) * self.rows_per_token
            pl.when(wanted)(lambda: body(request, first))

        for_each(worker, self.workers, items, run, most=self.workers if self.per_request else None)
