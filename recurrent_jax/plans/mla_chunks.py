"""Packs the prefills of a batch into a workspace of key rows, for the expanded form of MLA."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from pallas_kernels.common.indexing import iota
from recurrent_jax.plans.arguments import PLANNING
from recurrent_jax.plans.capacity import MAX_TOKENS, Capacity, check_fits
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import (
    MAX_POSITION,
    Ints,
    check_unjoined,
    counts,
    device_vector,
    first_where,
    integer,
    window_size,
)

# The rows of the table. BOUNDS holds each chunk's first request, and then the number of requests.
_BOUNDS, _LENGTHS, _COMPUTED, _PLANNED, _COUNT = range(5)
_DEFAULT_ROWS = 65536
# By default, a request of so few tokens with so many cached rows for each is a decode.
_MOST_ABSORBED, _ROWS_PER_ABSORBED = 32, 16


class MLAChunk(NamedTuple):
    """One chunk of an `MLAChunkPlan`, with vLLM's fields.

    It holds consecutive requests, numbered from the chunk's first. The later entries are empty.

    Attributes:
        requests: int32 `[2]`: the chunk's first request in the batch, and the one after its last.
        query_rows: int32 `[2]`: its first packed row, and the one after its last.
        cu_q: int32 `[requests + 1]`. Request i owns the chunk's query rows from entry i up to entry
            i + 1.
        cu_k: int32 `[requests + 1]`: the same for the rows of the workspace. A decode has none.
        starts: int32 `[requests]`: the position of each request's first key.
        token_to_seq: int32 `[workspace]`: the request of each row of the workspace. Surplus rows
            get the last.
        key_rows, max_q, max_k: int32 `[]`, as planned: the rows in use, and the most queries and
            keys of a request.
    """

    requests: Int[Array, " 2"]
    query_rows: Int[Array, " 2"]
    cu_q: Int[Array, " requests+1"]
    cu_k: Int[Array, " requests+1"]
    starts: Int[Array, " requests"]
    token_to_seq: Int[Array, " workspace"]
    key_rows: Int[Array, ""]
    max_q: Int[Array, ""]
    max_k: Int[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MLAChunkPlan:
    """The groups of requests whose keys are expanded together, from `plan_mla_chunks`.

    It is a pytree, whose shapes do not depend on how a batch falls into chunks. `mla_prefill` takes
    its `workspace` and any `decode_tokens` that was given, and packs the true lengths itself.

    Attributes:
        capacity: The capacity that it was planned for.
        window: The attention window that it was planned for, or None.
        workspace: The most key rows in a chunk.
        decode_tokens: Requests of at most so many new tokens are absorbed, and take no rows.
    """

    _table: Array | np.ndarray = dataclasses.field(repr=False)
    capacity: Capacity = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})
    workspace: int = dataclasses.field(metadata={"static": True})
    decode_tokens: int = dataclasses.field(metadata={"static": True})
    _by_cost: bool = dataclasses.field(repr=False, metadata={"static": True})

    @property
    def count(self) -> Int[Array, ""]:
        """The number of chunks, as an int32 scalar."""
        return _table_of(self)[_COUNT, 0]

    def refine(self, computed: Ints) -> "MLAChunkPlan":
        """Replaces the planned upper bounds of `computed` with true values. It works under `jit`.

        Args:
            computed: Integers `[capacity.requests]`: each request's tokens before this step.

        Returns:
            The same chunks. A request that needs more rows than were planned for it gets none.
        """
        true = device_vector("computed", computed, self.capacity.requests, "capacity.requests")
        table = _table_of(self).at[_COMPUTED, :-1].set(jnp.clip(true, 0, MAX_POSITION))
        return dataclasses.replace(self, _table=table)

    def chunk(self, index: int | Array) -> MLAChunk:
        """Works out one chunk's fields. It works under `jit`.

        Args:
            index: The chunk's number, which may be traced. From `count` on, chunks are empty.

        Returns:
            The `MLAChunk`.
        """
        table, size = _table_of(self), self.capacity.requests
        bounds = table[_BOUNDS, jnp.clip(index + iota(2), 0, size)]
        request = jnp.minimum(bounds[0] + iota(size), size)
        lengths, computed, planned = (
            jnp.where(request < bounds[1], table[row, request], 0)
            for row in (_LENGTHS, _COMPUTED, _PLANNED)
        )
        keys = _keys(lengths, computed, self.window)
        keys = jnp.where(keys <= planned, keys, 0)
        cu_q, cu_k = (jnp.cumulative_sum(x, include_initial=True) for x in (lengths, keys))
        first_row = jnp.sum(table[_LENGTHS], where=iota(size + 1) < bounds[0])
        owners = jnp.searchsorted(cu_k[1:], iota(self.workspace), "right", method="scan_unrolled")
        chunk = MLAChunk(
            requests=bounds,
            query_rows=first_row + cu_q[::size],
            cu_q=cu_q,
            cu_k=cu_k,
            starts=computed + lengths - keys,
            token_to_seq=jnp.minimum(owners, jnp.maximum(bounds[1] - bounds[0] - 1, 0)),
            key_rows=planned.sum(),
            max_q=lengths.max(),
            max_k=planned.max(),
        )
        return MLAChunk(*(x.astype(jnp.int32) for x in chunk))


@documented(PLANNING)
def plan_mla_chunks(
    lengths: Ints,
    *,
    capacity: Capacity,
    computed: Ints | None = None,
    window: int | None = None,
    workspace: int | None = None,
    decode_tokens: int | None = None,
) -> MLAChunkPlan:
    """Groups a batch's prefills into chunks whose keys fit a workspace, as vLLM does.

    `mla_prefill` needs no chunks. Give it these to set its workspace or its threshold for decodes.

    Requests stay in order, and none is split. A request needs a row of the workspace for each new
    token, and for each computed token in their window.

    $host

    Args:
        $lengths
        capacity: The capacity of the batch's `Plan`.
        computed: Integers `[requests]`: each request's tokens before this step, or upper bounds of
            those. Zeros by default.
        window: The window that `mla_prefill` will be given. No bound by default.
        workspace: The most key rows in a chunk; it is cut to what the capacity can fill. By default
            twice `capacity.tokens` or the longest request's need, within 65,536. A request that
            passes the default takes no rows, and is absorbed.
        decode_tokens: A request of at most so many new tokens is a decode, and takes no rows. By
            default that is one token, or up to 32 after 16 cached keys for each; and `mla_prefill`
            also absorbs any longer request that costs less so.

    Returns:
        The `MLAChunkPlan`.

    Raises:
        ValueError: If a request needs more rows than a given workspace has.
    """
    new = counts("lengths", lengths)
    check_fits(new, capacity)
    before = np.zeros_like(new) if computed is None else counts("computed", computed, len(new))
    window = window_size(window)
    if (i := first_where(new > _context(capacity))) is not None:
        raise ValueError(f"lengths[{i}] is {new[i]}, past the page table's {_context(capacity)}")
    before = np.minimum(before, _context(capacity) - new)  # No true length passes the table.
    seen = np.minimum(before, (window or 2 * MAX_POSITION) - 1)
    if by_cost := decode_tokens is None:
        decode_tokens, longest = 1, np.clip(seen // _ROWS_PER_ABSORBED, 1, _MOST_ABSORBED)
    else:
        decode_tokens = integer("decode_tokens", decode_tokens, 0)
        longest = np.full_like(new, min(decode_tokens, MAX_POSITION))
    decodes = (new > 0) & (new <= longest)
    keys = np.where(decodes, 0, new + seen)
    if workspace is None:
        workspace = _default_workspace(capacity, window)
        keys = np.where(keys > workspace, 0, keys)
    workspace = integer("workspace", workspace, 1, MAX_TOKENS)
    if (i := first_where(keys > workspace)) is not None:
        raise ValueError(
            f"request {i} needs {keys[i]} key rows, but the workspace holds {workspace}"
        )
    workspace = min(workspace, _most_rows(capacity, window, capacity.requests))
    cu_k, bounds = np.cumsum([0, *keys.tolist()]), [0]
    while bounds[-1] < len(new) and not decodes.all():
        bounds.append(int(cu_k.searchsorted(cu_k[bounds[-1]] + workspace, "right")) - 1)

    table = np.zeros((_COUNT + 1, capacity.requests + 1), np.int32)
    table[_BOUNDS], table[_COUNT] = bounds[-1], len(bounds) - 1
    table[_BOUNDS, : len(bounds)] = bounds
    table[_LENGTHS : _PLANNED + 1, : len(new)] = new, before, keys
    return MLAChunkPlan(table, capacity, window, workspace, decode_tokens, by_cost)


def prefill_options(
    capacity: Capacity, window: int | None, chunks: MLAChunkPlan | None
) -> dict[str, Any]:
    """Checks a call's chunks, and returns the static options of `mla_prefill`'s backends."""
    if chunks is None:
        workspace, decode_tokens = _default_workspace(capacity, window), None
    elif not isinstance(chunks, MLAChunkPlan):
        raise TypeError(f"chunks must come from plan_mla_chunks, got {type(chunks).__name__}")
    else:
        check_unjoined("chunks", chunks._table, _COUNT + 1)
        for name, ours in (("capacity", capacity), ("window", window)):
            if (theirs := getattr(chunks, name)) != ours:
                raise ValueError(
                    f"chunks were planned for {name} {theirs}, but this call's is {ours}"
                )
        workspace = chunks.workspace
        decode_tokens = None if chunks._by_cost else chunks.decode_tokens
    fits_all = _most_rows(capacity, window, capacity.requests) <= workspace
    return {"workspace": workspace, "fits_all": fits_all, "decode_tokens": decode_tokens}


def _most_rows(capacity: Capacity, window: int | None, requests: int) -> int:
    """Returns the most key rows that so many requests of a capacity can need."""
    tokens = min(capacity.tokens, requests * (capacity.tokens_per_request or capacity.tokens))
    return min(requests * _context(capacity), tokens + requests * ((window or MAX_POSITION) - 1))


def _default_workspace(capacity: Capacity, window: int | None) -> int:
    wanted = max(2 * capacity.tokens, _most_rows(capacity, window, 1))
    return min(wanted, _most_rows(capacity, window, capacity.requests), _DEFAULT_ROWS)


def _context(capacity: Capacity) -> int:
    return (capacity.pages_per_request or MAX_POSITION) * (capacity.page_size or 1)


def _keys(lengths: Array, computed: Array, window: int | None) -> Array:
    return lengths + (computed if window is None else jnp.minimum(computed, window - 1))


def _table_of(chunks: MLAChunkPlan) -> Array:
    check_unjoined("chunks", chunks._table, _COUNT + 1)
    return jnp.asarray(chunks._table)
