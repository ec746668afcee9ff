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


def plan_pages(
    table: Table, lengths: IntArray, computed: IntArray, capacity: Capacity
) -> NDArray[np.int32]:
    assert capacity.pages
    assert capacity.page_size
    assert capacity.pages_per_request
    pages, widths = read_page_table("page_table", table, len(lengths))
    check_bound(
        "page_table's width", pages.shape[1], "pages_per_request", capacity.pages_per_request
    )
    needed = np.where(lengths > 0, -(-(computed + lengths) // capacity.page_size), 0)
    if (i := first_where(needed > widths)) is not None:
        raise ValueError(
            f"page_table[{i}] is short: {computed[i] + lengths[i]} tokens need {needed[i]} pages "
            f"of {capacity.page_size}, got {widths[i]}"
        )
    if pages.max(initial=0) >= capacity.pages:
        i, j = np.argwhere(pages >= capacity.pages)[0]
        raise ValueError(
            f"page_table[{i}][{j}] is {pages[i, j]}, past the cache's {capacity.pages} pages "
            "(capacity.pages)"
        )
    if pages.dtype == np.int64:
        pages = np.maximum(pages, -1)  # A hole must not wrap to a real page in 32 bits.
    padded = np.full((capacity.requests, capacity.pages_per_request), -1, np.int32)
    padded[: len(pages), : pages.shape[1]] = pages
    _check_writes(padded, computed // capacity.page_size, needed)
    return padded


def _check_writes(pages: NDArray[np.int32], first: IntArray, end: IntArray) -> None:
    """Request i's new tokens go to its columns from first[i] up to end[i]."""
    spans = np.maximum(end - first, 0)
    request = np.repeat(np.arange(len(spans)), spans)
    written = pages[request, np.arange(len(request)) + (end - np.cumsum(spans))[request]]
    if (page := first_repeat(written[written >= 0])) is not None:
        a, b = request[written == page][:2]
        who = f"request {a} writes" if a == b else f"requests {a} and {b} write"
        raise ValueError(f"page_table: {who} page {page} twice")
