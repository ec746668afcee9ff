"""The part of a batch that is laid out by token, which QKVR preparation reads."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tracing import Ref

POSITION = 0  # The token's position in its request.
REQUEST = 1  # Its request, which is a row of the conv cache's page table.
FIRST_ROW = 2  # The first packed token row of that request.
CONV_SLOT = 3  # The row of the conv cache that it writes; negative for none.
SLOT = 4  # The row of the KV cache that it writes; negative for none.
CONV_TABLE = 5  # The conv cache's page table, which is not laid out by token.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """Five int32 fields of each token, and the conv cache's page table by rows.

    Each lies in its own array from its own offset, so a plan's table can stand for all, unsliced.
    """

    arrays: tuple[Ref, ...]
    offsets: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    requests: int = dataclasses.field(metadata={"static": True})
    table_width: int = dataclasses.field(metadata={"static": True})
    # Where the first array holds the number of rows in use. None if all count as such.
    used_offset: int | None = dataclasses.field(default=None, metadata={"static": True})

    def is_used(self, row: Array) -> Array:
        """Whether a row comes before a plan's padding."""
        if self.used_offset is None:
            return jnp.ones_like(row, jnp.bool_)
        return jnp.asarray(row < self.arrays[0][self.used_offset])

    def field(self, field: int, index: Array) -> Array:
        return jnp.asarray(self.arrays[field][self.offsets[field] + index])

    def conv_page(self, request: Array, column: Array) -> Array:
        """Gives −1 for a request that the table lacks. A column past its end reads as its last."""
        row = jnp.clip(request, 0, self.requests - 1)
        entry = row * self.table_width + jnp.minimum(column, self.table_width - 1)
        return jnp.where(row == request, self.field(CONV_TABLE, entry), jnp.int32(-1))
