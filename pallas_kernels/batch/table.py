"""The table that describes a ragged batch, and how to read it.

The planner writes the table; kernels read it through refs and the XLA backend through arrays, with
the same code. It is one flat int32 array, so that it takes one transfer and no slicing kernel.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.indexing import Index, divide, iota
from pallas_kernels.common.tracing import Ref

# The table starts with [FIELDS, requests + 1]. Unused columns, the last included, are empty
# requests that start at the batch's end. The page table and the slot table follow, by rows;
# and then, in a plan with a conv cache, the arrays of `tokens.Tokens`.
START, END = 0, 1  # The request's packed token rows.
KEY_START, KEY_END = 2, 3  # Its rows of packed keys, for attention without a cache.
COMPUTED = 4  # Its tokens before this step.
COUNT = 5  # In every column: the number of requests up to the last one that has tokens.
CHECKPOINT = 6  # After how many new tokens its state is also saved; 0 for never.
SPECULATIVE = 7  # 1 if it is verified and committed, rather than prefilled or decoded.
SOURCE, TARGET = 8, 9  # The slots that it reads and writes; -1 is null, here and below.
SPECULATIVE_TARGET = 10  # Stands for TARGET, which is null, in a speculative request.
CHECKPOINT_SLOT = 11
FIELDS = 12

OVERFLOWED = -2  # The null TARGET of a request that has outrun its tables; see `Plan.overflowed`.
FINISHED = -3  # That of a request that a loop has retired; see `Plan.finished`.
CHECKPOINT_ALIGNMENT = 16  # Checkpoint offsets are multiples of this.


class Slots(NamedTuple):
    """Where a request's state is read and written, as rows of a pool with its layers merged."""

    source: Array
    target: Array
    resumes: Array  # The request starts from the state at `source`, rather than from zeros.
    live: Array  # The request has tokens and a valid target.
    blank: Array  # Its output if it is not live; see `Batch.blank`.


class Checkpoint(NamedTuple):
    """Where and when a request saves a state in the middle of its tokens, if it `saves` one."""

    slot: Array  # A row of the pool, as in `Slots`.
    row: Array  # The state before this token row is saved. It is the request's start if none is.
    saves: Array


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A batch's table, its capacity, and its place in one stack of pools or caches.

    Attributes:
        table: The flat int32 table that is described above.
        layer: `[1]`: the layer of the stack that this call uses; or None for a lone pool.
        requests: The most requests that the table holds.
        longest: A bound on a request's new tokens.
        dense_rows: If the tokens are a dense batch's, how many rows of that length it has; else 0.
        pages_per_request: The width of the page table.
        blocks_per_request: The width of the slot table.
        block_size: The tokens for each column of the slot table; 0 without one.
        speculative_tokens: A bound on a speculative request's tokens.
        checkpoints: Whether any request may save a checkpoint.
        layers: The layers in the stack.
        per_layer: The slots or pages in one layer.
        scratch_slots: So many last slots of a lone pool hold zeros, and nothing reads what is
            stored there. Kernels may skip both.
        page_size: The tokens in a page; 0 unless this call reads or writes a cache.
        page_stride: The rows from one page to the next; 0 stands for `page_size`.
        source_field, target_field: The fields that hold the slots which a request reads and writes.
    """

    table: Ref
    layer: Ref = None
    requests: int = _static(0)
    longest: int = _static(0)
    dense_rows: int = _static(0)
    pages_per_request: int = _static(0)
    blocks_per_request: int = _static(0)
    block_size: int = _static(0)
    speculative_tokens: int = _static(0)
    checkpoints: bool = _static(False)
    layers: int = _static(1)
    per_layer: int = _static(0)
    scratch_slots: int = _static(0)
    page_size: int = _static(0)
    page_stride: int = _static(0)
    source_field: int = _static(SOURCE)
    target_field: int = _static(TARGET)

    @property
    def count(self) -> Array:
        """The number of requests, up to the last one that has tokens."""
        return self.field(COUNT, 0)

    @property
    def tokens(self) -> Array:
        """The number of token rows in use."""
        return self.field(START, self.requests)

    @property
    def tokens_offset(self) -> int:
        """Where the table holds `tokens`, which is the start of its last, empty request."""
        return START * (self.requests + 1) + self.requests

    @property
    def is_full(self) -> bool:
        """Whether it is known that every request has `longest` tokens."""
        return self.dense_rows == self.requests

    @property
    def most_cached(self) -> int:
        """The most keys that one request's row of the page table can hold."""
        return self.pages_per_request * self.page_size

    @property
    def speculative(self) -> "Batch":
        """The view in which the speculative requests, and only they, are live."""
        return dataclasses.replace(self, target_field=SPECULATIVE_TARGET)

    @property
    def backwards(self) -> "Batch":
        """The view for a state's cotangent, which goes from a request's target to its source."""
        return dataclasses.replace(self, source_field=TARGET, target_field=SOURCE)

    def at_layer(self, layer: Array) -> "Batch":
        return dataclasses.replace(self, layer=[layer])

    def field(self, field: int, request: Index) -> Array:
        return jnp.asarray(self.table[field * (self.requests + 1) + request])

    def column(self, field: int) -> Array:
        """A field of every request, outside a kernel."""
        first = field * (self.requests + 1)
        return jnp.asarray(self.table[first : first + self.requests])

    def with_fields(self, fields: Mapping[int, Array]) -> "Batch":
        """The batch with the first columns of some fields replaced, outside a kernel."""
        batch = self
        for field, values in fields.items():
            batch = batch.with_entries(field * (self.requests + 1), values)
        return batch

    def with_entries(self, first: int, values: Array) -> "Batch":
        """The batch with a run of its table's entries replaced, outside a kernel."""
        table = self.table
        if jax.sharding.get_abstract_mesh().explicit_axes:  # A table from the host has no mesh.
            table = jax.sharding.reshard(table, jax.P())
        table = lax.dynamic_update_slice(table, values.astype(jnp.int32), (first,))
        return dataclasses.replace(self, table=table)

    def with_own_slots(self) -> "Batch":
        """The batch in which request i resumes from slot i and writes it, outside a kernel."""
        slots = iota(self.requests)
        own = self.with_fields({SOURCE: slots, TARGET: slots, COMPUTED: jnp.ones_like(slots)})
        return dataclasses.replace(own, per_layer=self.requests, checkpoints=False)

    def rows(self, request: Index) -> tuple[Array, Array]:
        """A request's packed token rows [start, end)."""
        return self.field(START, request), self.field(END, request)

    def slots(self, request: Index) -> Slots:
        start, end = self.rows(request)
        source, readable = self.in_stack(self.field(self.source_field, request))
        target, writable = self.in_stack(self.field(self.target_field, request))
        live = writable & (end > start)
        resumes = live & readable & (self.field(COMPUTED, request) > 0)
        return Slots(
            source, target, self.unless_scratch(source, resumes), live, self.blank(request)
        )

    def unless_scratch(self, slot: Array, wanted: Array) -> Array:
        """Whether to load or store a state that is otherwise `wanted`."""
        return (
            wanted & (slot < self.per_layer - self.scratch_slots) if self.scratch_slots else wanted
        )

    def failed(self, request: Index) -> Array:
        """Whether a fault that only the device can see has made a request null.

        Either the request has outrun its tables, or the layer is not in the stack.
        """
        if self.layer is None:
            return self.overflowed(request)
        return self.overflowed(request) | (self.layer[0] < 0) | (self.layer[0] >= self.layers)

    def overflowed(self, request: Index) -> Array:
        return self.field(TARGET, request) == OVERFLOWED

    def blank(self, request: Index) -> Array:
        """A null request's output: 0; or NaN if it has failed, since 0 would pass for a result."""
        return nan_if(self.failed(request))

    def checkpoint(self, request: Index) -> Checkpoint:
        """A request's checkpoint. The planner gives one only to a request that writes a slot."""
        slot, valid = self.in_stack(self.field(CHECKPOINT_SLOT, request))
        offset = self.field(CHECKPOINT, request)
        return Checkpoint(slot, self.field(START, request) + offset, valid & (offset > 0))

    def cache_rows(self, request: Index, position: Array) -> tuple[Array, Array]:
        """Where positions ≥ 0 lie in a cache seen as rows, and whether their pages exist."""
        column, offset = divide(position, self.page_size)
        page, present = self.in_stack(self._entry(0, self.pages_per_request, request, column))
        return page * (self.page_stride or self.page_size) + offset, present

    def block_slot(self, request: Index, column: Array) -> Array:
        """An entry of the slot table; −1 past its end."""
        skipped = self.requests * self.pages_per_request
        return self._entry(skipped, self.blocks_per_request, request, column)

    def in_stack(self, index: Array) -> tuple[Array, Array]:
        """A slot or page of this layer as a row of the stack, and whether there is such a row."""
        return in_stack(index, self.per_layer, self.layer, self.layers)

    def _entry(self, skipped: int, width: int, request: Index, column: Array) -> Array:
        """Reads the page or slot table, which begins `skipped` entries after the fields."""
        row = FIELDS * (self.requests + 1) + skipped + request * width
        entry = self.table[row + jnp.minimum(column, width - 1)]
        return jnp.where(column < width, entry, jnp.int32(-1))


def nan_if(flag: Array) -> Array:
    """NaN where the flag is set and 0 elsewhere, in float32. Adding it marks a result."""
    return jnp.where(flag, jnp.float32(jnp.nan), jnp.float32(0))


def in_stack(index: Array, per_layer: int, layer: Ref, layers: int) -> tuple[Array, Array]:
    """Returns a layer's slot or page as a row of the stack, or 0, and whether it is valid.

    Every index into a pool or cache passes through here, so none can leave it.
    """
    valid = (index >= 0) & (index < per_layer)
    if layer is not None:
        number = layer[0]
        valid &= (number >= 0) & (number < layers)
        index += number * per_layer
    return jnp.where(valid, index, jnp.int32(0)), valid


def blank_table(requests: int, entries: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """An empty batch's table with so many null `entries` after it, and a view of its fields."""
    table = np.full(FIELDS * (requests + 1) + entries, -1, np.int32)
    fields = table[: FIELDS * (requests + 1)].reshape(FIELDS, -1)
    fields[:SOURCE] = 0
    return table, fields


def dense_batch(size: int, length: int, key_length: int = 0) -> Batch:
    """Makes a batch of `size` equally long requests, which each read and write their own slot."""
    table, fields = blank_table(size)
    request = np.arange(size + 1)
    following = np.minimum(request + 1, size)
    fields[START], fields[END] = request * length, following * length
    fields[KEY_START], fields[KEY_END] = request * key_length, following * key_length
    fields[SOURCE, :size] = fields[TARGET, :size] = request[:size]
    fields[COMPUTED] = 1  # A request resumes from its slot only if it has earlier tokens.
    fields[COUNT] = size
    return Batch(jnp.asarray(table), requests=size, per_layer=size, longest=length, dense_rows=size)


def owners(batch: Batch, rows: Array) -> Array:
    """The request that owns each packed row, outside a kernel. Padding gets the last column."""
    return jnp.searchsorted(batch.column(END), rows, side="right", method="scan_unrolled")
