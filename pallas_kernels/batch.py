"""The table that describes a ragged batch, and how to read it.

The planner writes the table; kernels read it through refs and the XLA backend through arrays, with
the same code. All of it is one int32 array, so that it takes one transfer and no slicing kernel.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.launch import Ref
from pallas_kernels.tiles import Index, divide

# The table is [FIELDS, requests + 1]. Unused columns, the last included, are empty requests that
# start at the batch's end.
START, END = 0, 1  # The request's packed token rows.
KEY_START, KEY_END = 2, 3  # Its rows of packed keys, for attention without a cache.
COMPUTED = 4  # Its tokens before this step.
SOURCE, TARGET = 5, 6  # The slots that it reads and writes; -1 is null.
COUNT = 7  # In every column: the number of requests up to the last one that has tokens.
FIELDS = 8


class Slots(NamedTuple):
    """Rows of a pool whose layer and slot axes are merged."""

    source: Array
    target: Array
    resumes: Array  # Start from the state at `source`, rather than from zeros.
    live: Array  # The request has tokens and a valid target. Otherwise its output is zero.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A batch's tables, and its place in one stack of pools or caches."""

    table: Ref
    page_table: Ref = None  # [requests, width]
    layer: Ref = None  # [1], or None for a lone pool.
    layers: int = dataclasses.field(default=1, metadata={"static": True})
    per_layer: int = dataclasses.field(default=0, metadata={"static": True})  # Slots or pages.
    page_size: int = dataclasses.field(default=0, metadata={"static": True})
    longest: int = dataclasses.field(default=0, metadata={"static": True})  # Bounds new tokens.

    @property
    def requests(self) -> int:
        """The capacity in requests."""
        return int(self.table.shape[1]) - 1

    @property
    def count(self) -> Array:
        return self.field(COUNT, 0)

    @property
    def tokens(self) -> Array:
        """The number of token rows in use."""
        return self.field(START, self.requests)

    def field(self, field: int, request: Index) -> Array:
        return jnp.asarray(self.table[field, request])

    def rows(self, request: Index) -> tuple[Array, Array]:
        return self.field(START, request), self.field(END, request)

    def slots(self, request: Index) -> Slots:
        start, end = self.rows(request)
        source, readable = self._in_stack(self.field(SOURCE, request))
        target, writable = self._in_stack(self.field(TARGET, request))
        live = writable & (end > start)
        return Slots(source, target, live & readable & (self.field(COMPUTED, request) > 0), live)

    def cache_rows(self, request: Index, position: Array) -> tuple[Array, Array]:
        """Where positions ≥ 0 lie in a cache seen as rows, and whether their pages exist."""
        column, offset = divide(position, self.page_size)
        width = self.page_table.shape[1]
        page, present = self._in_stack(self.page_table[request, jnp.minimum(column, width - 1)])
        return page * self.page_size + offset, present & (column < width)

    def _in_stack(self, index: Array) -> tuple[Array, Array]:
        """A slot or page of this layer as a row of the stack, and whether there is such a row.

        Every index into a pool or cache passes through here, so none can leave it.
        """
        valid = (index >= 0) & (index < self.per_layer)
        if self.layer is not None:
            layer = self.layer[0]
            valid &= (layer >= 0) & (layer < self.layers)
            index += layer * self.per_layer
        return jnp.where(valid, index, jnp.int32(0)), valid


def dense_batch(size: int, length: int, key_length: int = 0) -> Batch:
    """`size` requests of equal length, each resuming from, and writing to, its own slot."""
    table = np.empty((FIELDS, size + 1), np.int32)
    request = np.arange(size + 1)
    following = np.minimum(request + 1, size)
    table[START], table[END] = request * length, following * length
    table[KEY_START], table[KEY_END] = request * key_length, following * key_length
    table[SOURCE] = table[TARGET] = np.where(request < size, request, -1)
    table[COMPUTED], table[COUNT] = 1, size
    return Batch(jnp.asarray(table), per_layer=size, longest=length)


def owners(table: Array, rows: Array) -> Array:
    """The request that owns each packed row, outside a kernel. Padding gets the last column."""
    return jnp.searchsorted(table[END, :-1], rows, side="right", method="scan_unrolled")
