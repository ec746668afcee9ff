"""The chunk plan of the staged SSD form, which feeds `ssd_state_passing`."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Int

from recurrent_jax.plans.arguments import PLANNING
from recurrent_jax.plans.capacity import MAX_TOKENS, Capacity, check_fits
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import Ints, counts, first_where, integer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ChunkPlan:
    """A batch cut into chunks, each within one request, as `plan_chunks` makes it.

    Attributes:
        cu_chunk_seqlens: int32 `[chunks + 1]`. Chunk c owns the packed rows from entry c up to
            entry c + 1.
        seq_idx: int32 `[chunks]`: each chunk's request; −1 for a padding chunk, which is empty.
        last_chunk_indices: int32 `[requests]`: each request's last chunk; −1 if it has no tokens.
        checkpoint_chunk_indices: int32 `[requests]`: the chunk that ends at each request's
            checkpoint, or −1.
    """

    cu_chunk_seqlens: Int[np.ndarray, " chunks+1"]
    seq_idx: Int[np.ndarray, " chunks"]
    last_chunk_indices: Int[np.ndarray, " requests"]
    checkpoint_chunk_indices: Int[np.ndarray, " requests"]


@documented(PLANNING)
def plan_chunks(
    lengths: Ints,
    *,
    chunk_size: int,
    computed: Ints | None = None,
    checkpoint_offsets: Ints | None = None,
    capacity: Capacity | None = None,
) -> ChunkPlan:
    """Cuts each request where its position is a multiple of `chunk_size`, and at its checkpoint.

    This is vLLM's chunk metadata, for `ssd_state_passing`. An empty request gets no chunk.

    $host

    Args:
        $lengths
        chunk_size: The most tokens in a chunk; a power of two.
        computed: Integers `[requests]`: each request's tokens before this step. Zeros by default.
        checkpoint_offsets: Integers `[requests]`: after how many new tokens each request is also
            cut. 0, the default, adds no cut.
        capacity: If given, the result is padded to shapes that hold any batch of this capacity. By
            default it is not padded.

    Returns:
        The `ChunkPlan`.
    """
    size = integer("chunk_size", chunk_size, 1, MAX_TOKENS)
    if size & (size - 1):
        raise ValueError(f"chunk_size must be a power of two, got {size}")
    new = counts("lengths", lengths)
    before, offsets = (
        np.zeros_like(new) if values is None else counts(name, values, len(new))
        for name, values in (("computed", computed), ("checkpoint_offsets", checkpoint_offsets))
    )
    if (i := first_where(offsets > new)) is not None:
        raise ValueError(
            f"checkpoint_offsets[{i}] is {offsets[i]}, past the request's {new[i]} tokens"
        )
    if capacity is None:
        integer("sum(lengths)", new.sum(), 0, MAX_TOKENS)
    else:
        check_fits(new, capacity)

    ends = np.cumsum(new)
    starts = ends - new
    aligned = [
        np.arange(s + -b % size, e, size) for s, b, e in zip(starts, before, ends, strict=True)
    ]
    bounds = np.unique(np.concatenate([[0], ends, starts + offsets, *aligned]))
    owners = np.searchsorted(ends, bounds[:-1], side="right")
    last = np.where(new > 0, np.searchsorted(bounds, ends) - 1, -1)
    checkpoint = np.where(offsets > 0, np.searchsorted(bounds, starts + offsets) - 1, -1)

    chunks, requests = len(owners), len(new)
    if capacity is not None:
        # Besides its whole chunks, a request has a short one at each end and one more cut.
        requests = capacity.requests
        chunks = min(capacity.tokens, capacity.tokens // size + 3 * requests)

    def pad(values: np.ndarray, length: int, fill: int) -> np.ndarray:
        return np.pad(values, (0, length - len(values)), constant_values=fill).astype(np.int32)

    return ChunkPlan(
        pad(bounds, chunks + 1, bounds[-1]),
        pad(owners, chunks, -1),
        pad(last, requests, -1),
        pad(checkpoint, requests, -1),
    )
