"""Cuts the rows of a dense batch into documents, which are runs of equal `segment_ids`.

An op gets `starts`, booleans `[batch, time]` that mark the first token of every document but a
row's first. It is None where each row is one document.

Kernels take documents as the requests of a packed batch, whose capacity is static. A row may hold
as many documents as tokens, so they run in groups, and a loop on the device takes any beyond the
first group.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import table as fields
from pallas_kernels.batch.sums import RowSums
from pallas_kernels.batch.table import Batch, dense_batch
from pallas_kernels.common.indexing import cdiv, iota
from recurrent_jax.ops.checks import INTEGERS, Shapes
from recurrent_jax.ops.packed import keep

# One group holds a document for so many tokens, and one more for each row.
_TOKENS_PER_DOCUMENT = 128


def checked_starts(shapes: Shapes, segment_ids: Any, sequence_axis: Any = None) -> Array | None:
    """Checks `segment_ids` against a call's batch and time, and returns its `starts`."""
    if segment_ids is None:
        return None
    ids = shapes.array("segment_ids", segment_ids, "batch time", INTEGERS)
    if sequence_axis is not None:
        raise NotImplementedError("segment_ids is not implemented together with sequence_axis")
    return starts_of(ids) if shapes["time"] > 1 else None


def starts_of(segment_ids: Array) -> Array:
    starts = jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)))
    # With constant ids, XLA would fold the running sums of these, in time quadratic in the tokens.
    return jnp.asarray(lax.optimization_barrier(starts))


def bounds(starts: Array) -> tuple[Array, Array]:
    """Returns the times [first, end) of each token's document, as two arrays `[batch, time]`."""
    time = iota(starts.shape[1])[None]
    ends = jnp.pad(starts[:, 1:], ((0, 0), (0, 1)))
    first = lax.cummax(jnp.where(starts, time, 0), axis=1)
    return first, lax.cummin(jnp.where(ends, time + 1, time.size), axis=1, reverse=True)


class Group(NamedTuple):
    """Consecutive documents of a dense batch, as a packed batch.

    Attributes:
        shift: The flattened batch's row at which the group begins; None for the first group.
        has_documents: Otherwise request i is dense row i, and has slot i. With documents, the slots
            are the rows' initial states, their final states, and two that all the other documents
            share: one of zeros to start from, and one to end in, which nothing reads.
    """

    batch: Batch
    size: int
    shift: Array | None = None
    has_documents: bool = False

    @classmethod
    def of(
        cls,
        starts: Array | None,
        shape: tuple[int, ...],
        number: Array | None = None,
        capacity: int | None = None,
    ) -> "Group":
        """Makes a group of a batch of `(size, time[, key_time])`; by default the first group."""
        size, time, *_ = shape
        if starts is None:
            return cls(dense_batch(*shape), size)
        capacity = capacity or size + -(-size * time // _TOKENS_PER_DOCUMENT)
        request = jnp.cumsum(starts.at[:, 0].set(True), dtype=jnp.int32) - 1
        request -= 0 if number is None else number * capacity
        edges = jnp.searchsorted(request, iota(capacity + 2), method="scan_unrolled")
        edges = jnp.minimum(edges, edges[capacity])  # The table's last column is empty.
        start, end = edges[:-1] - edges[0], edges[1:] - edges[0]
        row, opens_row = edges[:-1] // time, edges % time == 0
        batch = dense_batch(capacity, 0)
        batch = dataclasses.replace(
            batch, longest=time, dense_rows=size, per_layer=2 * size + 2, scratch_slots=2
        )
        batch = batch.with_fields(
            {
                **dict.fromkeys((fields.START, fields.KEY_START), start),
                **dict.fromkeys((fields.END, fields.KEY_END), end),
                fields.SOURCE: jnp.where(opens_row[:-1], row, 2 * size),
                fields.TARGET: jnp.where(opens_row[1:], size + row, 2 * size + 1),
                fields.COUNT: jnp.full_like(start, jnp.sum(end > start, dtype=jnp.int32)),
            }
        )
        shift = None if number is None else edges[0]
        return cls(batch, size, shift, has_documents=True)

    @property
    def sums(self) -> RowSums:
        is_first = self.has_documents and self.shift is None  # It gets one too; see `traced_once`.
        return RowSums(self.size, jnp.int32(0) if is_first else self.shift)

    def rows(self, x: Array) -> Array:
        """Packs `[batch, time, ...]`. The rows of the other groups become padding."""
        x = lax.collapse(x, 0, 2)
        return x if self.shift is None else jnp.roll(x, -self.shift, axis=0)

    def to_pool(self, states: Array, *, final: bool) -> Array:
        """Makes a pool of zeros, in which these are the dense rows' initial or final states."""
        if not self.has_documents:
            return states
        before = self.size * final
        slots = before, self.batch.per_layer - self.size - before
        return jnp.pad(states, [slots] + [(0, 0)] * (states.ndim - 1))

    def from_pool(self, pool: Array, *, final: bool) -> Array:
        """Takes the dense rows' initial or final states out of such a pool."""
        return pool[self.size * final :][: self.size] if self.has_documents else pool


def traced_once(kernels: Callable[..., Any], starts: Array | None, **options: Any) -> Any:
    """Gives the kernels their options, so the first group and the loop share one compilation."""
    run = functools.partial(kernels, **options)
    return run if starts is None else jax.jit(run)


def over_groups(
    run: Callable[[Group], Any], has_rows: Any, starts: Array | None, shape: tuple[int, ...]
) -> Any:
    """Runs every group, and joins the results.

    Args:
        has_rows: Flags the results that are packed rows. The others are summed over the groups.
    """
    results = run(first := Group.of(starts, shape))
    if starts is None:
        return results

    def add_group(number: Array, results: Any) -> Any:
        group = Group.of(starts, shape, number)
        shift = jnp.asarray(group.shift)

        def join(is_rows: bool, old: Array | None, new: Array) -> Array | None:
            if old is None or not is_rows:
                return None if old is None else old + new
            # Rows past this group are overwritten by the later ones.
            is_done = iota(len(old)) < shift
            return keep(is_done, old, jnp.roll(new, shift, axis=0))

        return jax.tree.map(join, has_rows, results, run(group))

    documents = len(starts) + jnp.sum(starts, dtype=jnp.int32)
    return lax.fori_loop(jnp.int32(1), cdiv(documents, first.batch.requests), add_group, results)


def tile_bounds(starts: Array | None, size: int) -> tuple[Any, Array | None]:
    """Cuts `bounds` into `[batch, tiles, size]`, and flags the tiles that mix documents in any row.

    The spare places of the last tile belong to the last document.
    """
    if starts is None:
        return None, None
    padded = (jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)), mode="edge") for x in bounds(starts))
    first, end = (x.reshape(len(x), -1, size) for x in padded)
    return (first, end), (first[..., 0] != first[..., -1]).any(axis=0)


def map_tiles(attend: Callable[[Any], Any], tiles: Any, mixed: Array | None) -> Any:
    """Maps `attend` over tiles of queries, `[tiles, size, ...]`. Gradients recompute each tile.

    A `mixed` tile runs a query at a time, so that `attend` always sees one document. Masking a
    product of several would not do, since 0 × NaN would pass from one to the next.
    """
    attend = jax.checkpoint(attend)
    if mixed is None:
        return lax.map(attend, tiles)

    def singly(tile: Any) -> Any:
        results = lax.map(attend, jax.tree.map(lambda x: x[:, None], tile))
        return jax.tree.map(lambda x: x[:, 0], results)

    return lax.map(jax.checkpoint(lambda x: lax.cond(x[1], singly, attend, x[0])), (tiles, mixed))
