"""Works out the pool slots that each request reads and writes, and checks that none collide."""

import dataclasses

import numpy as np

from recurrent_jax.plans.metadata import (
    IntArray,
    Ints,
    first_repeat,
    first_where,
    integer,
    is_among,
    largest,
    smallest,
    vector,
)
from recurrent_jax.plans.tables import Rows, entries_at


@dataclasses.dataclass(frozen=True)
class Numbering:
    """Reads slot numbers: checks them against the pool, and makes every null −1."""

    slots: int
    null_slot: int | None
    origin: str = "capacity.slots"

    def vector(self, name: str, values: Ints, size: int) -> IntArray:
        return self.clean(name, vector(name, values, size))

    def clean(self, name: str, values: np.ndarray) -> np.ndarray:
        """Checks slots of any shape. A signed table keeps its dtype, since widening it is slow."""
        slots = values.astype(np.int64) if values.dtype.kind == "u" else values
        if smallest(slots) < -1:
            slots = np.maximum(slots, -1)
        if self.null_slot is not None:
            slots = np.where(slots == integer("null_slot", self.null_slot, -(2**63)), -1, slots)
        if largest(slots) >= self.slots:
            place = np.argwhere(slots >= self.slots)[0]
            raise ValueError(
                f"{name}{''.join(f'[{i}]' for i in place)} is {slots[tuple(place)]}, past the "
                f"pool's {self.slots} slots ({self.origin})"
            )
        return slots


def plan_slot_table(out: np.ndarray, rows: Rows, numbering: Numbering) -> Rows:
    """Fills `out`, which starts as null, and gives the rows of the batch's requests."""
    requests, width = rows.entries.shape
    out[:requests, :width] = numbering.clean("slot_table", rows.entries)
    return Rows(out[:requests], rows.widths)


def boundary_slots(
    table: np.ndarray, lengths: IntArray, computed: IntArray, verified: np.ndarray, size: int
) -> IntArray:
    """Returns the first new token's slot, for each verified request that ends in the next block.

    A commit writes that slot too. It is the state's only slot if the accepted tokens end there.
    """
    column = computed // size
    crosses = verified & (column < (computed + lengths - 1) // size)
    slots = entries_at(table, column)
    if (i := first_where(crosses & (slots < 0))) is not None:
        raise ValueError(
            f"slot_table[{i}][{column[i]}] is null, but request {i} is speculative and starts in "
            f"that block, so its state has no slot if it accepts {size - computed[i] % size} "
            "tokens or fewer"
        )
    return np.where(crosses, slots, -1)


def check_against_table(slots: IntArray, last: IntArray, lengths: IntArray) -> None:
    """Refuses `slots` that differ from the slot table, which commits and `advance` follow."""
    if (i := first_where((slots >= 0) & (lengths > 0) & (slots != last))) is not None:
        raise ValueError(
            f"slots[{i}] is {slots[i]}, but slot_table[{i}] has {last[i]} for the request's last "
            "token; to read from another slot, use source_slots"
        )


def check_conflicts(
    writes: dict[str, IntArray], source: IntArray, origin: str, reads: np.ndarray
) -> None:
    """Refuses a slot that is written twice, or written by one request while another reads it.

    Args:
        writes: The slot, or −1, that each request writes, by the argument that chose it. The first
            entry is for the request's final state.
        source: The slot that each request resumes from.
        origin: The argument that chose `source`.
        reads: Which requests read their `source`.
    """
    names, written = list(writes), np.array(list(writes.values()))
    if (slot := first_repeat(written[written >= 0])) is not None:
        (m, a), (n, b) = np.argwhere(written == slot)[:2]
        what = names[m] if m == n else f"{names[m]} and {names[n]}"
        who = f"requests {a} and {b} both write" if a != b else f"request {a} twice writes"
        raise ValueError(f"{what}: {who} slot {slot}")
    if not np.count_nonzero(reads & ((source != written[0]) | (source < 0))):
        return
    foreign = reads & ((written != source).all(axis=0) | (source < 0))
    if (i := first_where(foreign & (source < 0))) is not None:
        raise ValueError(f"{origin}[{i}] is null where the request resumes: computed[{i}] > 0")
    if (i := first_where(foreign & is_among(source, written.ravel()))) is not None:
        raise ValueError(
            f"{origin}[{i}] reads slot {source[i]}, which another request writes "
            f"({names[np.argwhere(written == source[i])[0, 0]]})"
        )
