"""Checks a page table against a batch, and pads it to the capacity."""

import numpy as np
from numpy.typing import NDArray

from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.metadata import IntArray, first_repeat, first_where, largest, smallest
from recurrent_jax.plans.tables import Rows, check_covers

_BUCKETS_PER_PAGE = 256  # The size of the filter in `_candidates`, for each written page.
_MOST_BUCKETS = 2**24


def fill_page_table(out: NDArray[np.int32], name: str, rows: Rows, capacity: Capacity) -> Rows:
    """Copies the `page_table` or the `conv_table` into `out`, in which every hole is −1."""
    prefix = "conv_" if name == "conv_table" else ""
    count, pages = getattr(capacity, f"{prefix}pages"), rows.entries
    if largest(pages) >= count:
        i, j = np.argwhere(pages >= count)[0]
        raise ValueError(
            f"{name}[{i}][{j}] is {pages[i, j]}, past the cache's {count} pages "
            f"(capacity.{prefix}pages)"
        )
    if smallest(pages) < -1:
        pages = np.maximum(pages, -1)  # A hole must not wrap to a real page in 32 bits.
    out[: len(pages), : pages.shape[1]] = pages
    return Rows(out[: len(pages)], rows.widths)


def plan_pages(
    out: NDArray[np.int32], rows: Rows, lengths: IntArray, computed: IntArray, capacity: Capacity
) -> None:
    """Fills `out`, and refuses a step whose new tokens would overwrite any that are still seen."""
    assert capacity.page_size
    size, totals = capacity.page_size, computed + lengths
    ends = totals * (lengths > 0)
    filled = fill_page_table(out, "page_table", rows, capacity)
    pages = out[: len(lengths), : rows.entries.shape[1]]

    # Request i writes its columns from first[i] up to end[i]. The table can be short only if those
    # pass its width or hold a hole, so most batches skip `check_covers`.
    first, end = computed // size, (ends + (size - 1)) // size
    if largest(end) > pages.shape[1]:
        check_covers("page_table", filled, ends, size)
        end = np.minimum(end, pages.shape[1])
    spans = np.maximum(end - first, 0)
    writer = np.arange(len(spans)).repeat(spans)
    column = np.arange(len(writer)) + (end - np.add.accumulate(spans))[writer]
    written = out.take(writer * out.shape[1] + column)
    if smallest(written) < 0:
        check_covers("page_table", filled, ends, size)
        writer, column, written = (x[written >= 0] for x in (writer, column, written))
    if (page := first_repeat(written)) is not None:
        a, b = writer[written == page][:2]
        who = f"request {a} writes" if a == b else f"requests {a} and {b} write"
        raise ValueError(f"page_table: {who} page {page} twice")

    suspects = _candidates(pages, written, capacity)
    if np.count_nonzero(suspects) == len(written):  # No written page stands anywhere else.
        return
    # Entries past a request's tokens may be padding, and those behind the window are free again.
    places = np.arange(pages.shape[1], dtype=np.int32)
    suspects &= places < ((totals + (size - 1)) // size).astype(np.int32)[:, None]
    if capacity.window:
        suspects &= places >= ((computed - capacity.window + 1) // size).astype(np.int32)[:, None]
    suspects[writer, column] = False
    holder, place = np.divmod(np.flatnonzero(suspects), pages.shape[1])
    held, order = pages[holder, place], written.argsort()
    match = order[written[order].searchsorted(held).clip(max=len(written) - 1)]
    # At the same position, one request may fill a page of a prefix that another one reads.
    if (i := first_where((held == written[match]) & (place != column[match]))) is not None:
        j = match[i]
        raise ValueError(
            f"page_table: request {writer[j]} writes page {held[i]} at its column {column[j]}, "
            f"but request {holder[i]} still has tokens there, at its column {place[i]}. To recycle "
            "the pages behind a sliding window, make them holes or set capacity.window"
        )


def _candidates(
    pages: NDArray[np.int32], written: NDArray[np.int32], capacity: Capacity
) -> NDArray[np.bool_]:
    """Marks each entry of the table that is a written page, and in a large cache a few others.

    It looks up a page's low bits. So it takes one pass over the table and no sort, and its memory
    does not grow with the cache.
    """
    assert capacity.pages
    buckets = min(capacity.pages, _BUCKETS_PER_PAGE * len(written), _MOST_BUCKETS)
    mask = (1 << buckets.bit_length()) - 1
    marked = np.zeros(mask + 1, np.bool_)
    if capacity.pages > mask:  # Otherwise each page has a bucket, and holes take the last.
        pages, written = pages & mask, written & mask
    marked.put(written, True)
    return marked.take(pages)
