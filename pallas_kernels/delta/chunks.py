"""How a delta-rule prefill is cut into chunks, and what its first kernel leaves for its second."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import count_tiles, find_tile, first_tile, for_each, tile_workers
from pallas_kernels.batch.table import CHECKPOINT, CHECKPOINT_ALIGNMENT, Batch
from pallas_kernels.common.indexing import divide, iota
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.triton_lib.tiles import Axis


class Decayed(NamedTuple):
    """A chunk's queries and keys with their decays. A scalar gate keeps only their factors."""

    q: Ref  # q̂·exp Γ, which reads the state for the output.
    k: Ref  # k̂·exp Γ, which reads it for the error.
    k_last: Ref  # β·k̂·exp(Γ_last − Γ), which writes to it.


class Prepared(NamedTuple):
    """All of a chunk that does not depend on the state, in the terms of `delta.prepare`.

    The arrays are `[heads, tokens, ...]`, so their size does not depend on how requests fall.
    """

    solve: Ref  # The rows of (I + M)⁻¹.
    scores: Ref  # The rows of ⟨q̂ₜ, k̂ₛ⟩·βₛ for s ≤ t.
    decayed: Decayed
    decay: Ref  # exp Γ_last, by item rather than by token.


@dataclasses.dataclass(frozen=True)
class Chunking:
    """Cuts each request into chunks, and numbers them through the batch as *items*.

    Attributes:
        size: The tokens in a chunk.
        shifts: Whether a request's first chunk is cut short, so that its checkpoint falls between
            two chunks.
    """

    size: int
    shifts: bool

    @classmethod
    def of(cls, batch: Batch, size: int) -> "Chunking":
        return cls(size, shifts=batch.checkpoints and size > CHECKPOINT_ALIGNMENT)

    @property
    def _spare(self) -> int:
        """The partial chunks that a request may have: its last, and a shifted first."""
        return 2 if self.shifts else 1

    def capacity(self, batch: Batch, tokens: int) -> int:
        """Returns the most items that any batch of these capacities has."""
        return tokens // self.size + self._spare * batch.requests

    def count(self, batch: Batch) -> Array:
        """Returns the items that this batch has, on the device."""
        return count_tiles(batch, self.size, spare=self._spare)

    def find(self, batch: Batch, item: Array) -> tuple[Array, Array]:
        """Returns an item's request, and which of its chunks it is."""
        return find_tile(batch, item, self.size, spare=self._spare)

    def first_item(self, batch: Batch, request: Array) -> Array:
        return first_tile(request, batch.rows(request)[0], self.size, self._spare)

    def request_starts(self, batch: Batch, tokens: int) -> Array:
        """Returns the first row of each item's request, outside a kernel."""
        requests, items = iota(batch.requests), iota(self.capacity(batch, tokens))
        later = jnp.searchsorted(
            self.first_item(batch, requests), items, "right", method="scan_unrolled"
        )
        return batch.rows(later - 1)[0]

    def origin(self, batch: Batch, request: Array) -> Array:
        """Returns the row at which a request's first chunk would start if it were whole."""
        start, _ = batch.rows(request)
        if not self.shifts:
            return start
        _, rest = divide(batch.field(CHECKPOINT, request), self.size)
        return start - jnp.where(rest > 0, self.size - rest, jnp.int32(0))

    def rows(self, first: Array, start: Array, end: Array) -> Axis:
        """Returns the rows of the chunk from `first`, of which those in [start, end) exist."""
        index = first + iota(self.size)
        valid = index < end
        if self.shifts:
            valid &= index >= start
        return Axis(index, valid)

    def workers(self, batch: Batch, tokens: int) -> int:
        return tile_workers(pl.cdiv(tokens, self.size), batch.requests * self._spare)

    def visit(
        self, batch: Batch, tokens: int, worker: Array, body: Callable[[Array, Axis], None]
    ) -> None:
        """Calls `body(item, rows)` on this worker's share of the live requests' chunks."""

        def run(item: Array) -> None:
            request, number = self.find(batch, item)
            start, end = batch.rows(request)
            first = self.origin(batch, request) + number * self.size
            wanted = batch.slots(request).live & (first < end)
            pl.when(wanted)(lambda: body(item, self.rows(first, start, end)))

        workers, most = self.workers(batch, tokens), self.capacity(batch, tokens)
        for_each(worker, workers, self.count(batch), run, most)

    def workspace(self, inputs: DeltaInputs, batch: Batch, rule: Rule) -> Prepared:
        """Returns the shapes of what `prepare` writes."""
        tokens, heads, _ = inputs.v.shape
        key_dim, dtype = inputs.k.shape[-1], rule.operand_dtype
        matrix = jax.ShapeDtypeStruct((heads, tokens, self.size), dtype)
        decayed = jax.ShapeDtypeStruct((heads, tokens), jnp.float32)
        if inputs.per_channel:
            decayed = jax.ShapeDtypeStruct((heads, tokens, key_dim), dtype)
        _, gate_width = inputs.record_sizes
        decay = jax.ShapeDtypeStruct((heads, self.capacity(batch, tokens), gate_width), jnp.float32)
        return Prepared(
            solve=matrix, scores=matrix, decayed=Decayed(decayed, decayed, decayed), decay=decay
        )
