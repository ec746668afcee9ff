"""Builds a plan from host metadata, and checks every value on the way."""

import numpy as np

from pallas_kernels.batch import table as batch
from recurrent_jax.plans.arguments import PLANNING
from recurrent_jax.plans.capacity import Capacity, check_bound, check_fits
from recurrent_jax.plans.checkpoints import (
    CheckpointPolicy,
    check_offsets,
    chosen_checkpoints,
    given_checkpoints,
)
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import IntArray, Ints, Table, counts, first_where
from recurrent_jax.plans.pages import plan_pages
from recurrent_jax.plans.plan import Plan
from recurrent_jax.plans.slots import (
    Numbering,
    boundary_slots,
    check_against_table,
    check_conflicts,
    plan_slot_table,
)
from recurrent_jax.plans.speculation import Flags, plan_speculative
from recurrent_jax.plans.tables import check_covers, entries_at, read_table
from recurrent_jax.plans.tokens import count_entries, plan_tokens


@documented(PLANNING)
def plan_batch(
    lengths: Ints,
    *,
    capacity: Capacity,
    computed: Ints | None = None,
    slots: Ints | None = None,
    source_slots: Ints | None = None,
    page_table: Table | None = None,
    conv_table: Table | None = None,
    key_lengths: Ints | None = None,
    slot_table: Table | None = None,
    checkpoint_policy: CheckpointPolicy | None = None,
    checkpoint_offsets: Ints | None = None,
    checkpoint_slots: Ints | None = None,
    speculative: Flags | bool | None = None,
    null_slot: int | None = None,
) -> Plan:
    """Plans one step of a ragged batch, once for all layers, and checks every value.

    A plan says which rows of the packed arrays belong to which request, and where each request
    keeps its past: in a slot of the state pools for recurrent ops, and in pages of the caches for
    attention. Give the slots and tables that the capacity has sizes for.

    $host

    Args:
        $lengths
        $capacity
        computed: Integers `[requests]`: each request's tokens before this step; 0 starts from a
            zero state. That is the default, but a decode step or a speculative one must state it.
        slots: Integers `[requests]`: the pool slot that each request writes. A negative slot is
            null: the request's output from a recurrent op is zero, and nothing is written. None by
            default.
        $source_slots
        page_table: Integers `[requests, width]`: each request's cache pages, in order; rows may
            differ in length. A negative page is a hole, which is neither written nor attended. The
            last new token needs a page, unless the row is negative throughout. A written page may
            stand in no other column in use. None by default.
        $conv_table
        key_lengths: Integers `[requests]`: each request's rows of `k` and `v` in
            `packed_attention`; `lengths` by default.
        $slot_table
        $checkpoints
        $speculative
        null_slot: One more slot number that means null; vLLM's is 0. None by default.

    $result

    Example:
        A prefill of three tokens and a decode take four rows, and the fifth is padding.

        >>> capacity = rj.Capacity(tokens=5, requests=2, slots=8)
        >>> plan = rj.plan_batch([3, 1], computed=[0, 40], slots=[6, 2], capacity=capacity)
        >>> plan.owners.tolist(), plan.positions.tolist()
        ([0, 0, 0, 1, -1], [0, 1, 2, 40, 0])
    """
    new = counts("lengths", lengths)
    check_fits(new, capacity)
    size, requests = len(new), capacity.requests
    before = np.zeros_like(new) if computed is None else counts("computed", computed, size)
    _check_paired(capacity, "pages", page_table=page_table)
    _check_paired(capacity, "conv_pages", conv_table=conv_table)
    _check_paired(capacity, "slots", slots=slots, slot_table=slot_table)
    _check_paired(capacity, "block_size", slot_table=slot_table)
    _check_paired(capacity, "speculative_tokens", speculative=speculative)
    _check_optional(capacity, "slots", source_slots=source_slots)
    if capacity.key_tokens and key_lengths is None:
        raise ValueError("capacity.key_tokens is set, so key_lengths must be given")
    if source_slots is not None and computed is None:
        raise ValueError("source_slots needs computed: a request with none starts from zeros")
    _check_optional(
        capacity,
        "checkpoints",
        checkpoint_policy=checkpoint_policy,
        checkpoint_offsets=checkpoint_offsets,
        checkpoint_slots=checkpoint_slots,
    )
    verified = np.zeros(size, np.bool_)
    if speculative is not None:
        verified = plan_speculative(speculative, new, capacity.speculative_tokens or 0)
    if computed is None:
        _check_may_start_afresh(new, verified, capacity)
    given_pages, given_conv_pages, given_blocks = (
        None if rows is None else read_table(name, rows, size, capacity)
        for name, rows in (
            ("page_table", page_table),
            ("conv_table", conv_table),
            ("slot_table", slot_table),
        )
    )

    pages, blocks = capacity.pages_per_request or 0, capacity.blocks_per_request or 0
    table, fields = batch.blank_table(
        requests, requests * (pages + blocks) + count_entries(capacity)
    )
    slots_start = fields.size + requests * pages
    page_rows, slot_rows = table[fields.size : slots_start], table[slots_start:]
    _pack(fields[batch.START], fields[batch.END], new)
    if key_lengths is None:
        fields[batch.KEY_START], fields[batch.KEY_END] = fields[batch.START], fields[batch.END]
    else:
        keys = counts("key_lengths", key_lengths, size)
        check_bound(
            "sum(key_lengths)", keys.sum(), "key_tokens", capacity.key_tokens or capacity.tokens
        )
        _pack(fields[batch.KEY_START], fields[batch.KEY_END], keys)
    (busy,) = new.nonzero()
    fields[batch.COUNT] = busy[-1] + 1 if len(busy) else 0
    used = fields[:, :size]
    used[batch.COMPUTED] = before
    if given_pages is not None:
        page_rows = page_rows.reshape(requests, pages)
        plan_pages(page_rows, given_pages, new, before, capacity)
        if given_conv_pages is not None:
            plan_tokens(table, given_conv_pages, page_rows, new, before, capacity)
    if capacity.slots is None:
        return Plan(table, capacity)

    numbering, block_size = Numbering(capacity.slots, null_slot), capacity.block_size or 1
    own = None if slots is None else numbering.vector("slots", slots, size)
    by_block = None
    if given_blocks is not None:
        slot_rows = slot_rows[: requests * blocks].reshape(requests, blocks)
        given_blocks = plan_slot_table(slot_rows, given_blocks, numbering)
        by_block = given_blocks.entries
        writing = new > 0 if own is None else (new > 0) & (own >= 0)
        check_covers("slot_table", given_blocks, (before + new) * writing, block_size)
        source, target = (
            entries_at(by_block, (n - 1) // block_size) for n in (before, before + new)
        )
    if own is not None:
        if by_block is not None:
            check_against_table(own, target, new)
        source = target = own
    if source_slots is not None:
        source = numbering.vector("source_slots", source_slots, size)
    live = (target >= 0) & (new > 0)
    used[batch.SOURCE], used[batch.TARGET] = source, target
    if speculative is not None:
        used[batch.SPECULATIVE] = verified
        used[batch.TARGET] = np.where(verified, -1, target)
        used[batch.SPECULATIVE_TARGET] = np.where(verified, target, -1)

    writes = {"slot_table" if slots is None else "slots": np.where(live, target, -1)}
    if by_block is not None and speculative is not None:
        writes["slot_table's boundary slots"] = boundary_slots(
            by_block, new, before, verified & live, block_size
        )
    if capacity.checkpoints:
        if checkpoint_policy is None:
            offsets, saved = given_checkpoints(
                checkpoint_offsets, checkpoint_slots, numbering, size
            )
        elif checkpoint_offsets is None and checkpoint_slots is None:
            prefills = np.where(verified, 0, new)
            offsets, saved = chosen_checkpoints(
                checkpoint_policy, by_block, prefills, before, block_size
            )
        else:
            raise ValueError("checkpoint_policy excludes checkpoint_offsets and checkpoint_slots")
        check_offsets(np.where(saved >= 0, offsets, 0), new, verified)
        offsets = np.where(live & (saved >= 0), offsets, 0)
        writes["checkpoint_slots"] = np.where(offsets > 0, saved, -1)
        used[batch.CHECKPOINT], used[batch.CHECKPOINT_SLOT] = offsets, writes["checkpoint_slots"]
    origin = next(iter(writes)) if source_slots is None else "source_slots"
    check_conflicts(writes, source, origin, reads=live & (before > 0))
    return Plan(table, capacity)


def _check_may_start_afresh(lengths: IntArray, verified: np.ndarray, capacity: Capacity) -> None:
    """Refuses a decode or a draft without `computed`, whose default of 0 would wipe its state."""
    decodes = 1 in (capacity.tokens, capacity.tokens_per_request)
    if decodes and (capacity.slots or capacity.pages):
        resumes, kind = lengths > 0, "a decode"
    else:
        resumes, kind = verified & (lengths > 0), "speculative"
    if (i := first_where(resumes)) is not None:
        raise ValueError(
            f"computed must be given, since request {i} is {kind}: without it the request would "
            "start again and overwrite its history. Give 0 for a request that is new"
        )


def _check_optional(capacity: Capacity, field: str, **arguments: object) -> None:
    """Refuses arguments that the capacity does not announce by setting `field`.

    The capacity says statically what a plan holds, so that ops can check it while tracing.
    """
    for name, value in arguments.items():
        if value is not None and not getattr(capacity, field):
            raise ValueError(f"{name} was given, so capacity.{field} must be set")


def _check_paired(capacity: Capacity, field: str, **arguments: object) -> None:
    """Requires one of the arguments if the capacity sets `field`, and refuses them otherwise."""
    if not getattr(capacity, field):
        _check_optional(capacity, field, **arguments)
    elif all(value is None for value in arguments.values()):
        raise ValueError(f"capacity.{field} is set, so {next(iter(arguments))} must be given")


def _pack(starts: np.ndarray, ends: np.ndarray, lengths: IntArray) -> None:
    """Fills in each request's first row, and the row after its last. `ends` starts as zeros."""
    ends[: len(lengths)] = lengths
    np.add.accumulate(ends, out=ends)
    starts[1:] = ends[:-1]
