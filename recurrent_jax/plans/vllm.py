"""Builds a plan from vLLM's metadata."""

import numpy as np

from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.checkpoints import CheckpointPolicy
from recurrent_jax.plans.metadata import Ints, Table, counts, first_where, vector
from recurrent_jax.plans.pages import read_page_table
from recurrent_jax.plans.plan import Plan
from recurrent_jax.plans.planner import plan_batch
from recurrent_jax.plans.speculation import Flags


def plan_from_vllm(
    cu_seqlens: Ints,
    seq_lens: Ints,
    *,
    capacity: Capacity,
    block_table: Table | None = None,
    slots: Ints | None = None,
    source_slots: Ints | None = None,
    slot_table: Table | None = None,
    checkpoint_policy: CheckpointPolicy | None = None,
    checkpoint_offsets: Ints | None = None,
    checkpoint_slots: Ints | None = None,
    speculative: Flags | bool | None = None,
) -> Plan:
    """Plans a batch from vLLM's metadata, in which slots of 0 and below are null.

    Arguments that are not described here are those of `plan_batch`.

    Args:
        cu_seqlens: `query_start_loc`: request i owns the rows from entry i up to entry i + 1.
        seq_lens: Each request's length, its new tokens included. 0 marks a padding request, whose
            output is zero and which writes nothing.
        block_table: The attention layers' block table: each request's cache pages.
        slots: `state_indices`.
        slot_table: The recurrent layers' block table, in align mode.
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
    return plan_batch(
        lengths,
        capacity=capacity,
        computed=np.where(real, totals - lengths, 0),
        slots=None if slots is None else np.where(real, vector("slots", slots, len(real)), -1),
        source_slots=source_slots,
        page_table=_without_padding("block_table", block_table, real),
        slot_table=_without_padding("slot_table", slot_table, real),
        checkpoint_policy=checkpoint_policy,
        checkpoint_offsets=checkpoint_offsets,
        checkpoint_slots=checkpoint_slots,
        speculative=speculative,
        null_slot=0,
    )


def _without_padding(name: str, table: Table | None, real: np.ndarray) -> Table | None:
    """The table with null rows for the padding requests."""
    if table is None or real.all():
        return table
    entries, widths = read_page_table(name, table, len(real))
    entries = np.where(real[:, None], entries.astype(np.int64), -1)
    widths = np.where(real, widths, entries.shape[1])
    if (widths == entries.shape[1]).all():
        return entries
    return [row[:width] for row, width in zip(entries, widths, strict=True)]
