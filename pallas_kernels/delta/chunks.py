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


class Prepared(NamedTuple):
    """All of a chunk that does not depend on the state. Γ is its running sum of g.

    The arrays are `[heads, tokens, ...]`, so their size does not depend on how requests fall.
    """

    solve: Ref  # Rows of (I + M)⁻¹.
    scores: Ref  # Rows of ⟨q̂ₜ, k̂ₛ⟩·βₛ for s ≤ t.
    # q̂·exp Γ, k̂·exp Γ and β·k̂·exp(Γ_last − Γ); with a scalar gate, the factors on q, k and k.
    decayed: tuple[Ref, Ref, Ref]
    decay: Ref  # exp Γ_last, by item rather than by token.


@dataclasses.dataclass(frozen=True)
class Chunking:
    """Chunks of `size` tokens. A request's first is short if its checkpoint needs that."""

    size: int
    shifts: bool

    @classmethod
    def of(cls, batch: Batch, size: int) -> "Chunking":
        return cls(size, batch.checkpoints and size > CHECKPOINT_ALIGNMENT)

    @property
    def _spare(self) -> int:
        return 1 + self.shifts

    def capacity(self, batch: Batch, tokens: int) -> int:
        return tokens // self.size + self._spare * batch.requests

    def count(self, batch: Batch) -> Array:
        return count_tiles(batch, self.size, spare=self._spare)

    def find(self, batch: Batch, item: Array) -> tuple[Array, Array]:
        """An item's request, and which of its chunks it is."""
        return find_tile(batch, item, self.size, spare=self._spare)

    def first_item(self, batch: Batch, request: Array) -> Array:
        return first_tile(request, batch.rows(request)[0], self.size, self._spare)

    def origin(self, batch: Batch, request: Array) -> Array:
        """The row at which a request's first chunk would start if it were whole."""
        start, _ = batch.rows(request)
        if not self.shifts:
            return start
        _, rest = divide(batch.field(CHECKPOINT, request), self.size)
        return start - jnp.where(rest > 0, self.size - rest, jnp.int32(0))

    def rows(self, first: Array, start: Array, end: Array) -> Axis:
        index = first + iota(self.size)
        return Axis(index, (index < end) & (index >= start) if self.shifts else index < end)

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
        tokens, heads, _ = inputs.v.shape
        key_dim, dtype = inputs.k.shape[-1], rule.operand_dtype
        matrix = jax.ShapeDtypeStruct((heads, tokens, self.size), dtype)
        decayed = jax.ShapeDtypeStruct((heads, tokens), jnp.float32)
        if inputs.per_channel:
            decayed = jax.ShapeDtypeStruct((heads, tokens, key_dim), dtype)
        shape = (heads, self.capacity(batch, tokens), inputs.step_sizes[1])
        return Prepared(matrix, matrix, (decayed,) * 3, jax.ShapeDtypeStruct(shape, jnp.float32))
