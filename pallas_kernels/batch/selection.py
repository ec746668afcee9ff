"""Sparse attention's chosen cache rows, presented to the attention kernels as a batch."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.table import COMPUTED, COUNT, END, START, Batch
from pallas_kernels.common.indexing import Index, iota
from pallas_kernels.common.tracing import Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection(Batch):
    """A batch in which each token is a request of one query, with pages of one row.

    `table` is `[tokens, k]`, and holds only the chosen rows. The fields are computed.
    """

    counts: Ref = None  # [tokens], or None if every entry counts.

    @classmethod
    def of(
        cls, rows: Array, counts: Array | None, layer: Array | None, layers: int, per_layer: int
    ) -> "Selection":
        return cls(
            rows,
            layer,
            counts=counts,
            requests=len(rows),
            longest=1,
            pages_per_request=rows.shape[1],
            page_size=1,
            layers=layers,
            per_layer=per_layer,
        )

    def field(self, field: int, request: Index) -> Array:
        """Gives START, END, COUNT or COMPUTED. The query stands at its last chosen key."""
        token = jnp.asarray(request, jnp.int32)
        if field == COMPUTED:
            most = self.pages_per_request
            count = most if self.counts is None else self.counts[self._token(token)]
            return jnp.zeros_like(token) + jnp.clip(count, 0, most) - 1
        offset = {START: 0, END: 1, COUNT: self.requests}[field]
        return jnp.minimum(token + offset, self.requests)

    def column(self, field: int) -> Array:
        return self.field(field, iota(self.requests))

    def overflowed(self, request: Index) -> Array:
        """Whether the count is negative, which is how `sparse_mla_rows` marks an overflow."""
        if self.counts is None:
            return jnp.zeros(jnp.shape(request), jnp.bool_)
        return jnp.asarray(self.counts[self._token(request)] < 0)

    def cache_rows(self, request: Index, position: Array) -> tuple[Array, Array]:
        last = self.pages_per_request - 1
        row, present = self.in_stack(self.table[self._token(request), jnp.minimum(position, last)])
        return row, present & (position <= last)

    def _token(self, request: Index) -> Array:
        return jnp.minimum(request, self.requests - 1)
