"""Where a speculative request's accepted tokens go. Kernels and XLA both run this."""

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
    """The final state's, and the block boundary's. With nothing accepted both are (−1, 0)."""
    start, end = batch.rows(request)
    final = batch.field(SPECULATIVE_TARGET, request)
    null, zero = jnp.full_like(final, -1), jnp.zeros_like(final)
    count = jnp.where(final >= 0, jnp.clip(accepted, 0, end - start), zero)
    if not batch.block_size:
        return Destination(jnp.where(count > 0, final, null), count), Destination(null, zero)

    computed = batch.field(COMPUTED, request)
    final = batch.block_slot(request, last_column(batch, computed + count))
    column, offset = divide(computed, batch.block_size)
    room = batch.block_size - offset
    boundary = jnp.where(count >= room, batch.block_slot(request, column), null)
    return (
        Destination(jnp.where(count > 0, final, null), count),
        Destination(boundary, jnp.where(count > 0, room, zero)),
    )


def last_column(batch: Batch, length: Array) -> Array:
    """The slot table's column for the state after `length` tokens."""
    column = div(jnp.maximum(length - 1, 0), batch.block_size)
    return jnp.minimum(column, batch.blocks_per_request - 1)


def writes(batch: Batch, request: Index, accepted: Array) -> list[tuple[Array, Array, Array]]:
    """(pool row, tokens, whether to write) of the boundary, in align mode, and the final state."""
    final, boundary = destinations(batch, request, accepted)
    row, valid = batch.in_stack(final.slot)
    if not batch.block_size:
        return [(row, final.length, valid)]
    other, exists = batch.in_stack(boundary.slot)
    return [(other, boundary.length, valid & exists & (other != row)), (row, final.length, valid)]
