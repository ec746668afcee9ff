"""Reads a table with a row for each request: a page table, a conv table or a slot table."""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recurrent_jax.plans.capacity import Capacity, check_bound
from recurrent_jax.plans.metadata import IntArray, Table, first_where, integer_array

# Each table's fields in the capacity: the tokens that one entry stands for, and the table's width.
SIZE_FIELDS = {
    "page_table": ("page_size", "pages_per_request"),
    "conv_table": ("conv_page_size", "conv_pages_per_request"),
    "slot_table": ("block_size", "blocks_per_request"),
}


class Rows(NamedTuple):
    """A table as a rectangle, in which −1 pads the shorter rows."""

    entries: NDArray[np.integer]
    widths: IntArray  # Each row's length as it was given.


def read_table(name: str, table: Table, requests: int, capacity: Capacity) -> Rows:
    """Reads a table into a rectangle. A huge one is refused before anything is allocated."""
    field = SIZE_FIELDS[name][1]
    limit = getattr(capacity, field)
    if not isinstance(table, Sequence):
        entries = integer_array(name, table, 2)
        check_row_count(name, entries, requests)
        check_bound(f"{name}'s width", entries.shape[1], field, limit)
        return Rows(entries, np.full(requests, entries.shape[1], np.int64))

    check_row_count(name, table, requests)
    rows = []
    for i, row in enumerate(table):
        if isinstance(row, Sequence):  # A range is not yet in memory.
            check_bound(f"{name}[{i}]'s width", len(row), field, limit)
        rows.append(integer_array(f"{name}[{i}]", row, 1))
        check_bound(f"{name}[{i}]'s width", len(rows[-1]), field, limit)
    widths = np.array([len(row) for row in rows], np.int64)
    entries = np.full((requests, widths.max(initial=0)), -1, np.int64)
    for padded, row in zip(entries, rows, strict=True):
        padded[: len(row)] = row
    return Rows(entries, widths)


def check_row_count(name: str, table: Sized, requests: int) -> None:
    if len(table) != requests:
        raise ValueError(f"{name} must have one row per request ({requests}), got {len(table)}")


def entries_at(table: NDArray[np.integer], columns: IntArray) -> IntArray:
    """Gathers one entry of each row, with −1 for a column outside the table."""
    width, unsigned = table.shape[1], columns.view(np.uint64)  # Seen as unsigned, −1 is huge.
    entries = table.take(np.arange(0, table.size, width) + columns, mode="clip").astype(np.int64)
    entries[unsigned >= width] = -1
    return entries


def check_covers(name: str, rows: Rows, ends: IntArray, size: int) -> None:
    """Refuses a request whose last new token has no page or slot, unless its whole row is null.

    Args:
        name: The argument that gave the table.
        rows: The table, with at least one column, and with every null entry negative.
        ends: Each request's tokens after this step, or 0 if it writes nothing.
        size: The tokens that one entry stands for.
    """
    last = (ends - 1) // size
    short = (entries_at(rows.entries, last) < 0) & (ends > 0)
    if not np.count_nonzero(short):
        return
    null = (rows.entries.max(axis=1) < 0) & (rows.widths > 0)
    if (i := first_where(short & ~null)) is not None:
        needed, unit = last[i] + 1, "blocks" if name == "slot_table" else "pages"
        cause = f"got {rows.widths[i]}"
        if rows.widths[i] >= needed:
            cause = f"but entry {last[i]} is null"
        raise ValueError(
            f"{name}[{i}] is short: {ends[i]} tokens need {needed} {unit} of {size}, {cause}"
        )
