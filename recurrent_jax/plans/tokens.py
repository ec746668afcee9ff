"""Works out each token's position, request and cache slots, which `qkvr_prep` reads."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from pallas_kernels.batch.table import COMPUTED, FIELDS, Batch, owners
from pallas_kernels.batch.tokens import CONV_SLOT, CONV_TABLE, FIRST_ROW, POSITION, REQUEST, SLOT
from pallas_kernels.common.indexing import divide, iota
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.metadata import (
    IntArray,
    Ints,
    Table,
    first_repeat,
    first_where,
    is_among,
    smallest,
)
from recurrent_jax.plans.pages import fill_page_table
from recurrent_jax.plans.tables import Rows, check_covers


class TokenMetadata(NamedTuple):
    """vLLM's per-token arrays, which `qkvr_prep` takes in place of a plan. They may be traced.

    A slot here is one token's place in a cache: its page × the page size + its offset.

    `qkvr_prep` checks that the slots are distinct and inside their caches, that the conv slots
    follow `conv_table`, that a request's rows hold consecutive positions, and that its conv history
    has pages and is not overwritten. It refuses concrete arrays that fail. If they are traced, the
    requests involved write nothing and get NaN for q.

    Attributes:
        positions: Integers `[tokens]`: each token's position in its request.
        seq_idx: Integers `[tokens]`: each token's request, as a row of `conv_table`.
        query_start: Integers `[tokens]`: the first packed row of each token's request.
        conv_slots: Integers `[tokens]`: each token's slot of the conv cache. If it is negative, the
            token is neither convolved nor written there.
        attention_slots: Integers `[tokens]`: each token's slot of the key and value caches. If it
            is negative, the token is not written there.
        conv_table: Integers `[requests, width]`: each request's pages of the conv cache.
    """

    positions: Ints
    seq_idx: Ints
    query_start: Ints
    conv_slots: Ints
    attention_slots: Ints
    conv_table: Table


def offsets(capacity: Capacity) -> tuple[int, ...]:
    """Returns where each field of `TokenMetadata` begins in a plan's table."""
    width = (capacity.pages_per_request or 0) + (capacity.blocks_per_request or 0)
    first = FIELDS * (capacity.requests + 1) + capacity.requests * width
    return tuple(first + field * capacity.tokens for field in range(CONV_TABLE + 1))


def count_entries(capacity: Capacity) -> int:
    """Returns how many entries of a plan's table the `TokenMetadata` takes."""
    width = capacity.conv_pages_per_request
    return 0 if width is None else CONV_TABLE * capacity.tokens + capacity.requests * width


def plan_tokens(
    table: NDArray[np.int32],
    conv_table: Rows,
    pages: NDArray[np.int32],
    lengths: IntArray,
    computed: IntArray,
    capacity: Capacity,
) -> None:
    """Fills the last `count_entries` entries of a plan's table, which start as holes."""
    assert capacity.page_size
    assert capacity.conv_page_size
    first, *_, last = offsets(capacity)
    fields = table[first:last].reshape(CONV_TABLE, -1)
    conv_pages = table[last:].reshape(capacity.requests, -1)
    ends = (computed + lengths) * (lengths > 0)
    filled = fill_page_table(conv_pages, "conv_table", conv_table, capacity)
    check_covers("conv_table", filled, ends, capacity.conv_page_size)

    request = np.arange(len(lengths)).repeat(lengths)
    first_row = (lengths.cumsum() - lengths)[request]
    position = computed[request] + np.arange(len(request)) - first_row
    fields[:CONV_SLOT] = 0
    used = fields[:, : len(request)]
    used[POSITION], used[REQUEST], used[FIRST_ROW] = position, request, first_row
    used[CONV_SLOT] = _slots(conv_pages, request, position, capacity.conv_page_size)
    used[SLOT] = _slots(pages, request, position, capacity.page_size)
    _check_hazards(used, conv_pages, computed, capacity)


def recomputed(batch: Batch, capacity: Capacity) -> Array:
    """Computes the five per-token fields on the device, and returns them end to end."""
    assert capacity.page_size
    assert capacity.conv_page_size
    assert capacity.conv_pages_per_request
    row = iota(capacity.tokens)
    real, request = row < batch.tokens, jnp.minimum(owners(batch, row), batch.requests - 1)
    first_row, _ = batch.rows(request)
    position = batch.field(COMPUTED, request) + row - first_row

    def slots(first: int, width: int, size: int) -> Array:
        column, offset = divide(position, size)
        page = batch.table[first + request * width + jnp.minimum(column, width - 1)]
        return jnp.where(real & (column < width) & (page >= 0), page * size + offset, -1)

    conv = slots(offsets(capacity)[-1], capacity.conv_pages_per_request, capacity.conv_page_size)
    attention = slots(FIELDS * (batch.requests + 1), batch.pages_per_request, capacity.page_size)
    places = (jnp.where(real, x, 0) for x in (position, request, first_row))
    return jnp.concatenate([*places, conv, attention], dtype=jnp.int32)


def _slots(pages: NDArray[np.int32], request: Any, position: Any, size: int) -> IntArray:
    """Returns each position's cache row, or −1. Only a null request reaches past the table."""
    column, width = position // size, pages.shape[1]
    page = pages.take(request * width + np.minimum(column, width - 1)).astype(np.int64)
    return np.where(page >= 0, position + (page - column) * size, -1)


def _check_hazards(
    tokens: NDArray[np.int32], pages: NDArray[np.int32], computed: IntArray, capacity: Capacity
) -> None:
    """Refuses a conv slot that is written twice, or read and written: tokens run in any order."""
    assert capacity.conv_page_size
    assert capacity.conv_width
    size, history = capacity.conv_page_size, capacity.conv_width - 1
    if smallest(tokens[CONV_SLOT]) < 0:
        tokens = tokens.compress(tokens[CONV_SLOT] >= 0, axis=1)
    position, request, written = tokens[POSITION], tokens[REQUEST], tokens[CONV_SLOT]

    def place(slot: int) -> str:
        return f"offset {slot % size} of page {slot // size}"

    def writers(slot: int) -> list[str]:
        rows = np.flatnonzero(written == slot)
        return [f"position {position[i]} of request {request[i]}" for i in rows]

    if (slot := first_repeat(written)) is not None:
        first, second, *_ = writers(slot)
        raise ValueError(f"conv_table: {first} and {second} both write {place(slot)}")

    # A request's first convolved token reads the furthest back.
    leads = np.ones(len(request), np.bool_)
    leads[1:] = request[1:] != request[:-1]
    readers = request[leads]
    earlier = position[leads][:, None] - np.arange(history, 0, -1)
    reads = (earlier >= 0) & (earlier < computed[readers][:, None])
    reader, earlier = readers.repeat(history)[reads.ravel()], earlier[reads]
    read = _slots(pages, reader, earlier, size)
    if (i := first_where((read < 0) | is_among(read, written))) is not None:
        cause = (
            "its page is a hole"
            if read[i] < 0
            else f"{writers(read[i])[0]} overwrites it, at {place(read[i])}"
        )
        raise ValueError(
            f"conv_table: request {reader[i]} reads its position {earlier[i]}, but {cause}"
        )
