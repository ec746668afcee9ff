"""How a consumer of the backward kernel finishes its rows, and stores them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.backward import residue
from pallas_kernels.attention.backward.weights import final_scale, with_gain
from pallas_kernels.attention.hopper.backward.smem import Notes, PassGmem
from pallas_kernels.attention.hopper.backward.tiling import Pass
from pallas_kernels.common.indexing import div
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import broadcast_column, filled, row_numbers, widen
from pallas_kernels.mosaic_lib.gmem import (
    load_gmem_column,
    load_gmem_rows,
    store_gmem_column,
    store_gmem_float_rows,
    store_gmem_rows,
)


class Totals(NamedTuple):
    """What a consumer adds up over a tile's blocks."""

    gradients: dict[str, Array]
    sums: list[Array]  # In the pass over queries: the rounded dS and `residue.summands`, folded.


class Results(NamedTuple):
    """One consumer's rows of one tile."""

    tiling: Pass
    gmem: PassGmem
    notes: Notes

    def store_mean(self, products: Array) -> Array:
        """Stores and returns each query's mean, given its Σ O ⊙ dO."""
        assert self.gmem.terms is not None
        d_lse = self._by_query(self.gmem.terms.d_lse)
        mean = products if d_lse is None else products - d_lse
        rows = self._rows()
        index = jnp.where(rows < 0, -1, self.notes.head * self.tiling.call.tokens + rows)
        store_gmem_column(self.gmem.mean, index, mean)
        return mean

    def store(self, totals: Totals, mean: Array | None) -> None:
        """Stores the gradients. A row that met nothing gets zeros, though it may hold NaN."""
        tiling, gmem, notes = self.tiling, self.gmem, self.notes
        position = notes.position + row_numbers()
        low, high = tiling.mask.visible_range(position, position, notes.high)
        has_met = low - high < filled(0, dtype=jnp.int32)  # With no mask, neither has a layout.
        for name, total in totals.gradients.items():
            dim = total.shape[1]
            if mean is not None:
                total -= self._residue_share(totals.sums, mean, position)
            if name != "v":
                total *= final_scale(tiling.call, gmem.gain)
            total = jnp.where(broadcast_column(has_met, dim), total, 0)
            target, column = gmem.gradients[name], notes.head * dim
            if tiling.parts == 1:
                store_gmem_rows(target, self._rows(), total.astype(target.dtype), column)
            else:
                store_gmem_float_rows(target, self._rows(), total, column)

    def _residue_share(self, sums: list[Array], mean: Array, position: Array) -> Array:
        """Returns each row's residue, times the key at its own position or else the nearest."""
        call, notes, terms = self.tiling.call, self.notes, self.gmem.terms
        assert terms is not None
        k = self.gmem.streamed[0]
        row = notes.origin + jnp.maximum(jnp.minimum(position, notes.high - 1), 0)
        row = jnp.minimum(row, len(k) - 1) * call.kv_heads + div(notes.head, call.group)
        keys = widen(load_gmem_rows(k, row))
        expected = residue.expected_sum(
            mean, *map(self._by_query, (terms.d_lse, terms.sink_weight))
        )
        rounded, *sums = (jnp.sum(x, axis=1) for x in sums)
        found = residue.residue(rounded, sums, with_gain(self.gmem.gain, expected))
        return broadcast_column(found, call.qk_dim) * keys

    def _rows(self) -> Array:
        """Returns each row's place in the packed arrays, or −1."""
        rows = self.notes.row + row_numbers()
        return jnp.where(rows < self.notes.end, rows, -1)

    def _by_query(self, ref: Ref) -> Array | None:
        if ref is None:
            return None
        rows = jnp.maximum(self._rows(), 0)
        return load_gmem_column(ref, self.notes.head * self.tiling.call.tokens + rows)
