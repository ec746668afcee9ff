"""Where a speculative request's accepted tokens go. Kernels and the XLA backend share this."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.table import COMPUTED, SPECULATIVE_TARGET, Batch
from pallas_kernels.common.indexing import Index, div, divide


class Destination(NamedTuple):
    """A slot, or −1, that takes the state after `length` of the request's tokens."""

    slot: Array
    length: Array


def destinations(batch: Batch, request: Index, accepted: Array) -> tuple[Destination, Destination]:
    """Returns where the final state goes, and where that at a block boundary does.

    Only a batch with a slot table has boundaries. With nothing accepted both are (−1, 0).
    """
    start, end = batch.rows(request)
    final = batch.field(SPECULATIVE_TARGET, request)
    null, zero = jnp.full_like(final, -1), jnp.zeros_like(final)
    count = jnp.where(final >= 0, jnp.clip(accepted, 0, end - start), zero)
    if not batch.block_size:
        return Destination(jnp.where(count > 0, final, null), count), Destination(null, zero)

    computed = batch.field(COMPUTED, request)
    final = batch.block_slot(request, last_column(batch, computed + count))
    column, offset = divide(computed, batch.block_size)
    room = batch.block_size - offset  # The tokens up to the next boundary.
    boundary = jnp.where(count >= room, batch.block_slot(request, column), null)
    return (
        Destination(jnp.where(count > 0, final, null), count),
        Destination(boundary, jnp.where(count > 0, room, zero)),
    )


def last_column(batch: Batch, length: Array) -> Array:
    """The slot table's column for the state after `length` tokens."""
    column = div(jnp.maximum(length - 1, 0), batch.block_size)
    return jnp.minimum(column, batch.blocks_per_request - 1)


def commit_stores(
    batch: Batch, request: Index, accepted: Array
) -> list[tuple[Array, Array, Array]]:
    """Lists a commit's stores as (pool row, tokens, whether to write).

    The final state's comes last. With a slot table the boundary's comes before it, and is skipped
    if both go to one row.
    """
    final, boundary = destinations(batch, request, accepted)
    row, valid = batch.in_stack(final.slot)
    if not batch.block_size:
        return [(row, final.length, valid)]
    boundary_row, has_boundary = batch.in_stack(boundary.slot)
    saves_boundary = valid & has_boundary & (boundary_row != row)
    return [(boundary_row, boundary.length, saves_boundary), (row, final.length, valid)]
