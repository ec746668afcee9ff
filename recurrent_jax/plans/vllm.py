"""Builds a plan from vLLM's metadata."""

import re

import numpy as np

from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.checkpoints import CheckpointPolicy
from recurrent_jax.plans.metadata import (
    MAX_POSITION,
    IntArray,
    Ints,
    Table,
    counts,
    first_where,
    integer,
    vector,
)
from recurrent_jax.plans.pages import read_page_table
from recurrent_jax.plans.plan import Plan
from recurrent_jax.plans.planner import plan_batch
from recurrent_jax.plans.speculation import Flags

_OUR_NAMES = {"page_table": "block_table", "lengths": "diff(cu_seqlens)", "key_lengths": "seq_lens"}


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
    lookahead: int = 0,
) -> Plan:
    """Plans a batch from vLLM's metadata, in which slots of 0 and below are null.

    Arguments that are not described here are those of `plan_batch`.

    Args:
        cu_seqlens: `query_start_loc`: request i owns the rows from entry i up to entry i + 1.
        seq_lens: Each request's length, its new tokens included. 0 marks a padding request, whose
            output is zero and which writes nothing. With `capacity.key_tokens`, these are also the
            key lengths.
        block_table: The attention layers' block table: each request's cache pages.
        slots: `state_indices`.
        slot_table: The recurrent layers' block table, in align mode.
        lookahead: Tokens past `seq_lens` that the tables really cover, for `Plan.advance`.
            vLLM leaves zeros or stale numbers after those, so they are dropped.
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
    if not isinstance(capacity, Capacity):
        raise TypeError(f"capacity must be a Capacity, got {type(capacity).__name__}")
    reach = np.where(real, totals + integer("lookahead", lookahead, 0, MAX_POSITION), 0)
    try:
        return plan_batch(
            lengths,
            capacity=capacity,
            computed=np.where(real, totals - lengths, 0),
            slots=None if slots is None else np.where(real, vector("slots", slots, len(real)), -1),
            source_slots=source_slots,
            page_table=_up_to("block_table", block_table, reach, capacity.page_size),
            conv_table=_up_to("conv_table", conv_table, reach, capacity.conv_page_size),
            key_lengths=totals if capacity.key_tokens else np.where(real, lengths, 0),
            slot_table=_up_to("slot_table", slot_table, reach, capacity.block_size),
            checkpoint_policy=checkpoint_policy,
            checkpoint_offsets=checkpoint_offsets,
            checkpoint_slots=checkpoint_slots,
            speculative=speculative,
            null_slot=0,
        )
    except ValueError as error:
        message = re.sub(r"\b\w+", lambda word: _OUR_NAMES.get(word[0], word[0]), str(error))
        raise ValueError(message) from None


def _up_to(name: str, table: Table | None, reach: IntArray, size: int | None) -> Table | None:
    """The table with null entries past each request's `reach` in tokens."""
    if table is None or size is None:
        return table
    entries, widths = read_page_table(name, table, len(reach))
    used = np.arange(entries.shape[1]) < -(-reach // size)[:, None]
    entries = np.where(used, entries if entries.dtype.kind == "i" else entries.astype(np.int64), -1)
    widths = np.where(reach > 0, widths, entries.shape[1])
    if (widths == entries.shape[1]).all():
        return entries
    return [row[:width] for row, width in zip(entries, widths, strict=True)]
