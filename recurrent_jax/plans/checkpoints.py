"""Chooses and checks where prefills save a state for the prefix cache."""

import dataclasses

import numpy as np

from pallas_kernels.batch.table import CHECKPOINT_ALIGNMENT
from recurrent_jax.plans.metadata import MAX_POSITION, IntArray, Ints, counts, first_where, integer
from recurrent_jax.plans.slots import Numbering
from recurrent_jax.plans.tables import entries_at


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointPolicy:
    """vLLM's choice of checkpoint: the last position of a prefill at which a cache hit could end.

    Pass it to `plan_batch` as `checkpoint_policy`, with a slot table.

    Attributes:
        hash_block_size: The tokens in a block of the prefix cache's hash.
        granularity: Cache hits end at multiples of this; `hash_block_size` by default.
        lookahead: The tokens past a block that its hash also covers; 0 by default.
    """

    hash_block_size: int
    granularity: int | None = None
    lookahead: int = 0

    def __post_init__(self) -> None:
        integer("hash_block_size", self.hash_block_size, 1, MAX_POSITION)
        integer("lookahead", self.lookahead, 0, MAX_POSITION)
        if self.granularity is not None:
            integer("granularity", self.granularity, 1, MAX_POSITION)

    def choose(self, lengths: Ints, computed: Ints, block_size: int) -> tuple[IntArray, IntArray]:
        """Makes the choice on the host, so that a scheduler can allocate the slots for it.

        Args:
            lengths: Integers `[requests]`: each request's new tokens.
            computed: Integers `[requests]`: each request's tokens before this step.
            block_size: The tokens that each entry of the slot table stands for.

        Returns:
            Two int64 `[requests]`: after how many new tokens each checkpoint is saved, and its
            column of the slot table. They are 0 and −1 for a request that saves none.
        """
        new = counts("lengths", lengths)
        start = counts("computed", computed, len(new))
        size = integer("block_size", block_size, 1, MAX_POSITION)
        end, step = start + new, self.granularity or self.hash_block_size
        offset = np.maximum(end - max(1, self.lookahead), 0) // step * step - start
        column = -(-end // size) - 2
        valid = (start % self.hash_block_size == 0) & (column >= start // size)
        valid &= (offset >= self.hash_block_size) & (offset % CHECKPOINT_ALIGNMENT == 0)
        return np.where(valid, offset, 0), np.where(valid, column, -1)


def chosen_checkpoints(
    policy: CheckpointPolicy,
    table: np.ndarray | None,
    lengths: IntArray,
    computed: IntArray,
    size: int,
) -> tuple[IntArray, IntArray]:
    """Returns the offsets and slots that a policy picks from a table with blocks of `size`."""
    if not isinstance(policy, CheckpointPolicy):
        raise TypeError(f"checkpoint_policy must be a CheckpointPolicy, got {policy!r}")
    if table is None:
        raise ValueError("checkpoint_policy takes its slots from slot_table, which must be given")
    offsets, columns = policy.choose(lengths, computed, size)
    return offsets, entries_at(table, columns)


def given_checkpoints(
    offsets: Ints | None, slots: Ints | None, numbering: Numbering, size: int
) -> tuple[IntArray, IntArray]:
    if offsets is None and slots is None:
        return np.zeros(size, np.int64), np.full(size, -1, np.int64)
    if offsets is None or slots is None:
        raise ValueError("checkpoint_offsets and checkpoint_slots must be given together")
    return counts("checkpoint_offsets", offsets, size), numbering.vector(
        "checkpoint_slots", slots, size
    )


def check_offsets(offsets: IntArray, lengths: IntArray, speculative: np.ndarray) -> None:
    least = CHECKPOINT_ALIGNMENT
    for wrong, problem in (
        (offsets > lengths, "past the request's {} tokens"),
        (offsets < least, f"but must be at least {least}, so that it covers the conv history"),
        (offsets % least > 0, f"but must be a multiple of {least} (CHECKPOINT_ALIGNMENT)"),
        (speculative, "but the request is speculative"),
    ):
        if (i := first_where(wrong & (offsets > 0))) is not None:
            raise ValueError(
                f"checkpoint_offsets[{i}] is {offsets[i]}, {problem.format(lengths[i])}"
            )
