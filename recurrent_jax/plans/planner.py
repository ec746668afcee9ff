"""Builds a plan from host metadata, and checks every value on the way."""

import numpy as np

from pallas_kernels import batch
from recurrent_jax.plans.capacity import Capacity, check_bound, check_fits
from recurrent_jax.plans.metadata import (
    IntArray,
    Ints,
    Table,
    counts,
    first_repeat,
    first_where,
    integer,
    vector,
)
from recurrent_jax.plans.pages import plan_pages, read_page_table
from recurrent_jax.plans.plan import Plan


def plan_batch(
    lengths: Ints,
    *,
    capacity: Capacity,
    computed: Ints | None = None,
    slots: Ints | None = None,
    source_slots: Ints | None = None,
    page_table: Table | None = None,
    key_lengths: Ints | None = None,
    null_slot: int | None = None,
) -> Plan:
    """Plans a prefill, decode or mixed batch, once for all layers, in NumPy on the host.

    Args:
        lengths: Each request's new tokens, in the order of the packed rows. 0 is allowed.
        capacity: The static sizes of the plan.
        computed: Each request's tokens before this step; 0, the default, starts from a zero state.
        slots: The pool slot that each request writes. A negative slot is null: the request's
            output from a recurrent op is zero, and nothing is written.
        source_slots: The slots to read, if not `slots`. Many may read a slot that none writes.
        page_table: Each request's cache pages, in order; rows may differ in length. A negative
            page is a hole, which is neither written nor attended.
        key_lengths: Each request's rows of `k` and `v` in `packed_attention`, if not `lengths`.
        null_slot: One more slot number that means null; vLLM's is 0.

    Raises:
        TypeError, ValueError: For metadata that is malformed, over capacity or in conflict.
    """
    new = counts("lengths", lengths)
    check_fits(new, capacity)
    size = len(new)
    before = np.zeros_like(new) if computed is None else counts("computed", computed, size)

    table = np.zeros((batch.FIELDS, capacity.requests + 1), np.int32)
    _pack(table[batch.START], table[batch.END], new)
    keys = new if key_lengths is None else counts("key_lengths", key_lengths, size)
    check_bound(
        "sum(key_lengths)", keys.sum(), "key_tokens", capacity.key_tokens or capacity.tokens
    )
    _pack(table[batch.KEY_START], table[batch.KEY_END], keys)
    table[batch.COMPUTED, :size] = before
    table[batch.COUNT] = np.flatnonzero(new).max(initial=-1) + 1
    table[batch.SOURCE] = table[batch.TARGET] = -1

    _check_paired("slots", slots, "slots", capacity.slots)
    _check_paired("page_table", page_table, "pages", capacity.pages)
    if slots is not None:
        assert capacity.slots is not None
        target = _slot_numbers("slots", slots, size, capacity.slots, null_slot)
        source = target
        if source_slots is not None:
            source = _slot_numbers("source_slots", source_slots, size, capacity.slots, null_slot)
        _check_slot_conflicts(source, target, new, before)
        table[batch.SOURCE, :size], table[batch.TARGET, :size] = source, target
    elif source_slots is not None:
        raise ValueError("source_slots needs slots, the slots to write")
    pages = None if page_table is None else plan_pages(page_table, new, before, capacity)
    return Plan(table, pages, capacity)


def plan_from_vllm(
    cu_seqlens: Ints,
    seq_lens: Ints,
    *,
    capacity: Capacity,
    block_table: Table | None = None,
    slots: Ints | None = None,
    source_slots: Ints | None = None,
) -> Plan:
    """Plans a batch from vLLM's metadata.

    Args:
        cu_seqlens: `query_start_loc`: request i owns the rows from entry i up to entry i + 1.
        seq_lens: Each request's length, its new tokens included. 0 marks a padding request, whose
            output is zero and which writes nothing.
        capacity: The static sizes of the plan.
        block_table: Each request's cache pages.
        slots: `state_indices`; 0 and below are null.
        source_slots: The slots to read, if not `slots`, numbered likewise.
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
    if slots is not None:
        slots = np.where(real, vector("slots", slots, len(lengths)), -1)
    if block_table is not None:
        pages, widths = read_page_table("block_table", block_table, len(lengths))
        if not real.all():
            pages = np.where(real[:, None], pages.astype(np.int64), -1)
        uneven = (widths < pages.shape[1]).any()
        block_table = [row[:n] for row, n in zip(pages, widths, strict=True)] if uneven else pages
    return plan_batch(
        lengths,
        capacity=capacity,
        computed=np.where(real, totals - lengths, 0),
        slots=slots,
        source_slots=source_slots,
        page_table=block_table,
        null_slot=0,
    )


def _check_paired(name: str, value: object, field: str, size: int | None) -> None:
    """The capacity says statically what a plan holds, so that ops can check it while tracing."""
    if value is not None and size is None:
        raise ValueError(f"{name} was given, so capacity.{field} must be set")
    if value is None and size is not None:
        raise ValueError(f"capacity.{field} is set, so {name} must be given")


def _pack(starts: np.ndarray, ends: np.ndarray, lengths: IntArray) -> None:
    ends[: len(lengths)] = lengths
    np.cumsum(ends, out=ends)
    starts[1:] = ends[:-1]


def _slot_numbers(name: str, values: Ints, size: int, pool: int, null: int | None) -> IntArray:
    slots = np.maximum(vector(name, values, size), -1)
    if null is not None:
        slots[slots == integer("null_slot", null, -(2**63))] = -1
    if (i := first_where(slots >= pool)) is not None:
        raise ValueError(
            f"{name}[{i}] is {slots[i]}, past the pool's {pool} slots (capacity.slots)"
        )
    return slots


def _check_slot_conflicts(
    source: IntArray, target: IntArray, lengths: IntArray, computed: IntArray
) -> None:
    writes = (target >= 0) & (lengths > 0)
    if (slot := first_repeat(target[writes])) is not None:
        a, b = np.flatnonzero(writes & (target == slot))[:2]
        raise ValueError(f"slots: requests {a} and {b} both write slot {slot}")
    moves = writes & (computed > 0) & (source != target)
    if not moves.any():
        return
    if (i := first_where(moves & (source < 0))) is not None:
        raise ValueError(
            f"source_slots[{i}] is null, but the request resumes after {computed[i]} tokens"
        )
    if (i := first_where(moves & np.isin(source, target[writes]))) is not None:
        raise ValueError(f"source_slots[{i}] reads slot {source[i]}, which another request writes")
