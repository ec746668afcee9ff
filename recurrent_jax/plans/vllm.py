"""Builds a plan from vLLM's metadata."""

import re
from collections.abc import Sequence

import numpy as np

from recurrent_jax.plans.arguments import PLANNING
from recurrent_jax.plans.capacity import Capacity, check_bound, check_fits
from recurrent_jax.plans.checkpoints import CheckpointPolicy
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import (
    MAX_POSITION,
    IntArray,
    Ints,
    Table,
    counts,
    first_where,
    integer,
    integer_array,
    vector,
)
from recurrent_jax.plans.plan import Plan
from recurrent_jax.plans.planner import plan_batch
from recurrent_jax.plans.speculation import Flags
from recurrent_jax.plans.tables import SIZE_FIELDS, check_row_count, read_table

_OUR_NAMES = {"page_table": "block_table", "lengths": "diff(cu_seqlens)", "key_lengths": "seq_lens"}


@documented(PLANNING)
def plan_from_vllm(
    cu_seqlens: Ints,
    seq_lens: Ints,
    *,
    capacity: Capacity,
    block_table: Table | None = None,
    conv_table: Table | None = None,
    slots: Ints | None = None,
    source_slots: Ints | None = None,
    slot_table: Table | None = None,
    checkpoint_policy: CheckpointPolicy | None = None,
    checkpoint_offsets: Ints | None = None,
    checkpoint_slots: Ints | None = None,
    speculative: Flags | bool | None = None,
    lookahead: int | None = None,
) -> Plan:
    """Plans a batch from vLLM's metadata, in which pages and slots of 0 and below are null.

    So an evicted page is a hole, and a dummy batch, whose tables are zeros, holds null requests. A
    table may be wider than the capacity's, as long as the columns in use fit.

    $host

    Args:
        cu_seqlens: Integers `[requests + 1]`, vLLM's `query_start_loc`: request i owns the rows
            from entry i up to entry i + 1.
        seq_lens: Integers `[requests]`: each request's length, its new tokens included. 0 marks a
            padding request, whose output is zero and which writes nothing. With
            `capacity.key_tokens`, these are also the key lengths.
        $capacity
        block_table: Integers `[requests, width]`: each request's pages of the attention caches, in
            order. None by default.
        $conv_table
        slots: Integers `[requests]`, vLLM's `state_indices`: the pool slot that each request
            writes. None by default.
        $source_slots
        $slot_table
        $checkpoints
        $speculative
        lookahead: How many tokens past `seq_lens` the tables cover, if stale numbers may follow
            those. Only `Plan.advance` goes so far. By default every positive entry is the
            request's, unless another request of the batch has it in use.

    $result
    """
    starts = counts("cu_seqlens", cu_seqlens)
    if len(starts) == 0 or starts[0] != 0:
        raise ValueError(f"cu_seqlens must start with 0, got {starts[:1].tolist()}")
    lengths = np.diff(starts)
    if (i := first_where(lengths < 0)) is not None:
        raise ValueError(f"cu_seqlens must not decrease, got {starts[i]} then {starts[i + 1]}")
    totals = counts("seq_lens", seq_lens, len(lengths))
    real = totals > 0
    if (i := first_where(real & (totals < lengths))) is not None:
        raise ValueError(
            f"seq_lens[{i}] must include the request's {lengths[i]} new tokens, got {totals[i]}"
        )
    ahead = MAX_POSITION if lookahead is None else integer("lookahead", lookahead, 0, MAX_POSITION)
    reach = np.where(real, totals + ahead, 0)

    def in_use(name: str, table: Table | None) -> Table | None:
        if table is None or getattr(capacity, SIZE_FIELDS[name][0]) is None:
            return table  # The planner says what is missing.
        return _in_use(name, table, totals, reach, capacity)

    try:
        check_fits(lengths, capacity)
        return plan_batch(
            lengths,
            capacity=capacity,
            computed=np.where(real, totals - lengths, 0),
            slots=None if slots is None else np.where(real, vector("slots", slots, len(real)), -1),
            source_slots=source_slots,
            page_table=in_use("page_table", block_table),
            conv_table=in_use("conv_table", conv_table),
            key_lengths=totals if capacity.key_tokens else np.where(real, lengths, 0),
            slot_table=in_use("slot_table", slot_table),
            checkpoint_policy=checkpoint_policy,
            checkpoint_offsets=checkpoint_offsets,
            checkpoint_slots=checkpoint_slots,
            speculative=speculative,
            null_slot=0,
        )
    except (TypeError, ValueError) as error:
        message = re.sub(r"\b\w+", lambda word: _OUR_NAMES.get(word[0], word[0]), str(error))
        raise type(error)(message) from None


def _in_use(
    name: str, table: Table, totals: IntArray, reach: IntArray, capacity: Capacity
) -> Table:
    """Cuts a table to the capacity's width, with −1 for the null block and past each `reach`."""
    size_field, width_field = SIZE_FIELDS[name]
    size, width = getattr(capacity, size_field), getattr(capacity, width_field)
    rows: Sequence[np.ndarray] | np.ndarray
    if isinstance(table, Sequence):
        rows = [integer_array(f"{name}[{i}]", row, 1) for i, row in enumerate(table)]
    else:
        rows = integer_array(name, table, 2)
    check_row_count(name, rows, len(totals))
    for i in np.flatnonzero(totals > width * size):
        needed = -(-totals[i] // size)
        if rows[i][:needed].max(initial=0) > 0:  # A dummy request may have any length.
            check_bound(f"the width that {name}[{i}] uses", needed, width_field, width)

    cut = rows[:, :width] if isinstance(rows, np.ndarray) else [row[:width] for row in rows]
    entries, widths = read_table(name, cut, len(totals), capacity)
    if (empty := first_where((widths == 0) & (totals > 0))) is not None:
        raise ValueError(f"{name}[{empty}] is empty, but seq_lens[{empty}] is {totals[empty]}")
    if not entries.shape[1]:
        return np.full((len(totals), 1), -1)
    if entries.dtype.kind == "u":
        entries = entries.astype(np.int64)
    columns = ((reach + (size - 1)) // size).astype(np.int32)
    used = np.arange(entries.shape[1], dtype=np.int32) < columns[:, None]
    used &= entries > 0
    return entries * used - ~used
