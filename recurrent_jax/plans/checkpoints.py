"""Chooses and checks where prefills save a state for the prefix cache."""

import dataclasses

import numpy as np

from pallas_kernels.batch import CHECKPOINT_ALIGNMENT
from recurrent_jax.plans.metadata import MAX_POSITION, IntArray, Ints, counts, first_where, integer


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointPolicy:
    """vLLM's choice of checkpoint: the last position of a prefill at which a cache hit could end.

    Attributes:
        hash_block_size: Tokens in a block of the prefix cache's hash.
        granularity: Cache hits end at multiples of this; `hash_block_size` by default.
        lookahead: Tokens past a block that its hash also covers.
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
        """Each request's offset, and the slot table's column for it; 0 and −1 where it gets none."""
        new = counts("lengths", lengths)
        start = counts("computed", computed, len(new))
        size = integer("block_size", block_size, 1, MAX_POSITION)
        end, step = start + new, self.granularity or self.hash_block_size
        offset = np.maximum(end - max(1, self.lookahead), 0) // step * step - start
        column = -(-end // size) - 2
        valid = (start % self.hash_block_size == 0) & (column >= start // size)
        valid &= (offset >= self.hash_block_size) & (offset % CHECKPOINT_ALIGNMENT == 0)
        return np.where(valid, offset, 0), np.where(valid, column, -1)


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
