"""Selects and checks the speculative requests of a batch."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from recurrent_jax.plans.metadata import (
    IntArray,
    Ints,
    counts,
    first_where,
    host_array,
    integer,
    integer_array,
)

Flags: TypeAlias = Sequence[bool] | NDArray[np.bool_] | jax.Array


def recoverssm_spec_rows(
    is_prefilling: Flags, query_start_loc: Ints, draft_counts: Ints, num_reqs: int
) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
    """Selects the requests that vLLM verifies: those with drafts, and decodes without any.

    It runs on the host. As in vLLM, a row here is a request of the batch.

    Args:
        is_prefilling: Booleans `[rows]`: whether each row is still in its prompt.
        query_start_loc: Integers `[rows + 1]`. Row i owns the tokens from entry i up to entry i +
            1.
        draft_counts: Signed integers `[rows]`: each row's drafts; negative if it has none.
        num_reqs: The number of real rows. Those after them are padding.

    Returns:
        Flags like `draft_counts`, with 1 for a speculative row and −1 for another; and the
        speculative rows' numbers, as int64. `plan_batch` takes `speculative=flags > 0`.
    """
    drafts = integer_array("draft_counts", draft_counts, 1)
    if drafts.dtype.kind != "i":
        raise TypeError(f"draft_counts must hold signed integers, got {drafts.dtype}")
    size = integer("num_reqs", num_reqs, 0, len(drafts))
    prefilling = _flags("is_prefilling", is_prefilling)
    starts = counts("query_start_loc", query_start_loc)
    for name, array, least in (
        ("is_prefilling", prefilling, size),
        ("query_start_loc", starts, size + 1),
    ):
        if len(array) < least:
            raise ValueError(f"{name} must have at least {least} entries, got {len(array)}")
    decodes = ~prefilling[:size] & (np.diff(starts[: size + 1]) > 0)
    rows = np.flatnonzero((drafts[:size] >= 0) | decodes).astype(np.int64)
    flags = np.full_like(drafts, -1)
    flags[rows] = 1
    return flags, rows


def recoverssm_request_indices(rows: Ints, count: int) -> NDArray[np.int32] | None:
    """Gives each speculative row's place in the batch, in vLLM's form. It runs on the host.

    `Plan.speculative_rows` is the same with a static shape.

    Args:
        rows: Ascending integers `[count]`, from `recoverssm_spec_rows`.
        count: The number of speculative rows.

    Returns:
        `rows` as int32, or None if they are simply the batch's first `count` rows.
    """
    numbers = counts("rows", rows)
    if len(numbers) != integer("count", count, 0):
        raise ValueError(f"rows must have count={count} entries, got {len(numbers)}")
    if (i := first_where(np.diff(numbers) <= 0)) is not None:
        raise ValueError(f"rows must ascend, got {numbers[i]} then {numbers[i + 1]}")
    return None if count == 0 or numbers[-1] == count - 1 else numbers.astype(np.int32)


def plan_speculative(speculative: Flags | bool, lengths: IntArray, limit: int) -> NDArray[np.bool_]:
    if isinstance(speculative, bool | np.bool_):
        speculative = np.full(len(lengths), speculative)
    flags = _flags("speculative", speculative)
    if len(flags) != len(lengths):
        raise ValueError(
            f"speculative must have one entry per request ({len(lengths)}), got {len(flags)}"
        )
    if (i := first_where(flags & (lengths > limit))) is not None:
        raise ValueError(
            f"lengths[{i}] is {lengths[i]}, more than a speculative request's window: "
            f"capacity.speculative_tokens is {limit}"
        )
    return flags


def _flags(name: str, values: Flags) -> NDArray[np.bool_]:
    array = host_array(name, values, 1)
    if array.size and array.dtype != np.bool_:
        raise TypeError(f"{name} must hold True or False, got {array.dtype}")
    return array.astype(np.bool_)
