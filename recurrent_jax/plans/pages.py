"""Checks a page table against a batch, and pads it to the capacity."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recurrent_jax.plans.capacity import Capacity, check_bound
from recurrent_jax.plans.metadata import IntArray, Table, first_repeat, first_where, integer_array


def read_page_table(name: str, table: Table, size: int) -> tuple[NDArray[np.integer], IntArray]:
    """The table as a rectangle, with short rows padded by holes, and each row's own length."""
    pages: NDArray[np.integer]
    if isinstance(table, Sequence):
        rows = [integer_array(f"{name}[{i}]", row, 1) for i, row in enumerate(table)]
        widths = np.array([len(row) for row in rows], np.int64)
        pages = np.full((len(rows), widths.max(initial=0)), -1, np.int64)
        for padded, row in zip(pages, rows, strict=True):
            padded[: len(row)] = row
    else:
        pages = integer_array(name, table, 2)
        widths = np.full(len(pages), pages.shape[1], np.int64)
    if len(pages) != size:
        raise ValueError(f"{name} must have one row per request ({size}), got {len(pages)}")
    return pages, widths


def read_covering_table(
    name: str, table: Table, ends: IntArray, size: int, field: str, limit: int
) -> NDArray[np.integer]:
    """A table whose entries stand for `size` tokens each, and cover each request up to its end."""
    entries, widths = read_page_table(name, table, len(ends))
    check_bound(f"{name}'s width", entries.shape[1], field, limit)
    if (i := first_where(ends > widths * size)) is not None:
        needed = -(-ends // size)
        raise ValueError(
            f"{name}[{i}] is short: {ends[i]} tokens need {needed[i]} {field.split('_')[-3]} "
            f"of {size}, got {widths[i]}"
        )
    return entries


def fill_page_table(
    out: NDArray[np.int32],
    name: str,
    table: Table,
    ends: IntArray,
    capacity: Capacity,
    prefix: str = "",
) -> None:
    """Fills `out`, which starts as holes. `prefix` begins the names of the capacity's fields."""
    count, size = getattr(capacity, f"{prefix}pages"), getattr(capacity, f"{prefix}page_size")
    pages = read_covering_table(name, table, ends, size, f"{prefix}pages_per_request", out.shape[1])
    if pages.max(initial=0) >= count:
        i, j = np.argwhere(pages >= count)[0]
        raise ValueError(
            f"{name}[{i}][{j}] is {pages[i, j]}, past the cache's {count} pages "
            f"(capacity.{prefix}pages)"
        )
    if pages.dtype == np.int64 and pages.min(initial=0) < -1:
        pages = np.maximum(pages, -1)  # A hole must not wrap to a real page in 32 bits.
    out[: len(pages), : pages.shape[1]] = pages


def plan_pages(
    out: NDArray[np.int32], table: Table, lengths: IntArray, computed: IntArray, capacity: Capacity
) -> None:
    assert capacity.page_size
    ends, size = (computed + lengths) * (lengths > 0), capacity.page_size
    fill_page_table(out, "page_table", table, ends, capacity)
    _check_writes(out, computed // size, (ends + (size - 1)) // size)


def _check_writes(pages: NDArray[np.int32], first: IntArray, end: IntArray) -> None:
    """Request i's new tokens go to its columns from first[i] up to end[i]."""
    spans = np.maximum(end - first, 0)
    request = np.arange(len(spans)).repeat(spans)
    written = pages[request, np.arange(len(request)) + (end - spans.cumsum())[request]]
    if (page := first_repeat(written[written >= 0])) is not None:
        a, b = request[written == page][:2]
        who = f"request {a} writes" if a == b else f"requests {a} and {b} write"
        raise ValueError(f"page_table: {who} page {page} twice")
