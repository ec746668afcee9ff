"""Stops requests on the device: those that have finished, and those that outrun their tables.

`Plan.advance` runs under `jit` and cannot raise, so this module stands in for the planner's checks.
The planner has checked the pages and slots of the first step. After that, only a table entry that a
request newly enters needs a check: it must exist, and it must not be in use anywhere else.
Otherwise the request overflows. A stopped request of either kind is made null in every table.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import table as fields
from pallas_kernels.batch.table import Batch
from pallas_kernels.batch.tokens import CONV_SLOT, CONV_TABLE, REQUEST
from pallas_kernels.common.indexing import iota
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.tokens import offsets, recomputed


class _Step(NamedTuple):
    """Each request's place in the next step, in tokens. All are `[requests, 1]`."""

    start: Array
    end: Array
    reached: Array  # The last step's end, up to which the tables are known to be sound.


def overflowed(batch: Batch) -> Array:
    return batch.column(fields.TARGET) == fields.OVERFLOWED


def retired(batch: Batch) -> Array:
    return batch.column(fields.TARGET) == fields.FINISHED


def stop_requests(before: Batch, after: Batch, capacity: Capacity, finished: Array) -> Batch:
    """Returns `after`, the step that follows `before`, with the stopped requests made null.

    A request that finishes needs no next step, and so cannot overflow. One that has overflowed
    gave NaN, and so cannot have finished.
    """
    finished = retired(before) | finished & ~overflowed(before)
    stopped = overflowed(before) | finished
    lengths = jnp.where(stopped, 0, after.column(fields.END) - after.column(fields.START))
    start = after.column(fields.COMPUTED)
    reached = jnp.where(stopped, start, before.column(fields.COMPUTED) + lengths)
    step = _Step(*(x[:, None] for x in (start, start + lengths, reached)))
    pages_start, tables = fields.FIELDS * (after.requests + 1), {}
    if capacity.block_size:
        stopped |= _outruns_slots(before, step)
    if capacity.page_size:
        pages = tables[pages_start] = _pages(after, pages_start, after.pages_per_request)
        ids = iota(pages.size).reshape(pages.shape)
        stopped |= _outruns_pages(pages, ids, step, capacity.page_size, capacity.window, after)
    if capacity.conv_pages_per_request:
        assert capacity.conv_page_size
        first = offsets(capacity)[CONV_TABLE]
        pages = tables[first] = _pages(after, first, capacity.conv_pages_per_request)
        # A request may go round its own ring, which is checked token by token.
        ids = jnp.broadcast_to(iota(after.requests)[:, None], pages.shape)
        size, width = capacity.conv_page_size, capacity.conv_width
        stopped |= _outruns_pages(pages, ids, step, size, width, after)
        stopped |= _outruns_ring(pages, step, stopped, after, capacity)

    null = jnp.where(finished, fields.FINISHED, fields.OVERFLOWED)
    after = after.with_fields(
        {
            fields.TARGET: jnp.where(stopped, null, after.column(fields.TARGET)),
            fields.SPECULATIVE_TARGET: jnp.where(
                stopped, -1, after.column(fields.SPECULATIVE_TARGET)
            ),
        }
    )
    for first, pages in tables.items():
        after = after.with_entries(first, jnp.where(stopped[:, None], -2 - pages, pages).ravel())
    return after


def _pages(batch: Batch, first: int, width: int) -> Array:
    """Returns a page table as it was planned, with the pages of stopped requests restored.

    A stopped request's page p is stored as −2 − p. Kernels see that as a hole, while the checks
    here still keep other requests off that request's tokens.
    """
    stored = batch.table[first : first + batch.requests * width].reshape(-1, width)
    return jnp.maximum(stored, -2 - stored)


def _outruns_pages(
    pages: Array, ids: Array, step: _Step, size: int, window: int | None, batch: Batch
) -> Array:
    """Flags each request that enters a hole, or a page in use by an entry of another id."""
    column, end = iota(pages.shape[1])[None], -(-step.end // size)
    in_use = column < end
    if window:
        in_use &= column >= (step.start - (window - 1)) // size
    most = min(-(-batch.longest // size), pages.shape[1] + 1)
    columns = -(-step.reached // size) + iota(most)[None]
    enters = (columns < end) & (pages >= 0).any(axis=1, keepdims=True)
    entered = jnp.where(enters, _at(pages, columns), -1)
    taken = _is_taken(entered, _at(ids, columns), jnp.where(in_use, pages, -1), ids)
    return (enters & (entered < 0) | taken).any(axis=1)


def _outruns_slots(before: Batch, step: _Step) -> Array:
    """Flags each request whose last token enters a block with no slot, or with one in use."""
    width, size = before.blocks_per_request, before.block_size
    slots = before.block_slot(iota(before.requests)[:, None], iota(width)[None])
    ids, last = iota(slots.size).reshape(slots.shape), (step.end - 1) // size
    target = jnp.maximum(before.column(fields.TARGET), before.column(fields.SPECULATIVE_TARGET))
    enters = (target[:, None] >= 0) & (last > (step.reached - 1) // size)
    entered = jnp.where(enters, _at(slots, last), -1)

    # A prefix that a request resumed from, and a checkpoint, need not stand in any table.
    source = jnp.where(before.column(fields.COMPUTED) > 0, before.column(fields.SOURCE), -1)
    others = jnp.stack([source, before.column(fields.CHECKPOINT_SLOT)], axis=1)
    held = jnp.concatenate([jnp.where(iota(width)[None] <= last, slots, -1), others], axis=1)
    holders = jnp.concatenate([ids, jnp.full_like(others, -1)], axis=1)
    return (enters & (entered < 0) | _is_taken(entered, _at(ids, last), held, holders))[:, 0]


def _outruns_ring(
    pages: Array, step: _Step, stopped: Array, batch: Batch, capacity: Capacity
) -> Array:
    """Flags each request that reads a hole of the conv cache, or writes a slot the step uses."""
    assert capacity.conv_page_size
    assert capacity.conv_width
    size, tokens = capacity.conv_page_size, recomputed(batch, capacity).reshape(CONV_TABLE, -1)
    request, row = tokens[REQUEST], iota(capacity.tokens)
    written = jnp.where(stopped[request], -1, tokens[CONV_SLOT])

    position = step.start - 1 - iota(capacity.conv_width - 1)[None]
    reads = (position >= 0) & (step.end > step.start) & (pages >= 0).any(axis=1, keepdims=True)
    page = _at(pages, jnp.maximum(position, 0) // size)
    read = jnp.where(reads & (page >= 0), page * size + position % size, -1).ravel()

    held, holders = jnp.concatenate([written, read]), jnp.concatenate([row, 0 * read - 1])
    writers = jnp.where(_is_taken(written, row, held, holders), request, batch.requests)
    return (reads & (page < 0)).any(axis=1).at[writers].set(True, mode="drop")


def _at(table: Array, columns: Array) -> Array:
    """Gathers some entries of each row, with −1 for a column past the table."""
    entries = jnp.take_along_axis(table, columns, axis=1, mode="clip")
    return jnp.where(columns < table.shape[1], entries, -1)


def _is_taken(claims: Array, claimants: Array, held: Array, holders: Array) -> Array:
    """Flags each claim that is also held under another id. Negative claims never are.

    Every claim must be among `held`, under its own id. Only the claims are sorted, since they are
    few, and the memory does not depend on the size of the pool.
    """
    ordered, ids = lax.sort((claims.ravel(), claimants.ravel()), num_keys=1)

    def find(values: Array) -> Array:
        return jnp.minimum(jnp.searchsorted(ordered, values, method="scan_unrolled"), len(ids) - 1)

    place = find(held)
    other = (ordered[place] == held) & (ids[place] != holders) & (held >= 0)
    taken = jnp.zeros(len(ids), bool).at[jnp.where(other, place, len(ids))].set(True, mode="drop")
    return taken[find(claims)] & (claims >= 0)
