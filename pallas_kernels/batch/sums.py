"""Adds up the shares of a parameter's cotangent, separately for each sequence of a dense batch.

`vmap` merges its entries into one batch, and needs each entry's own cotangent.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.indexing import iota


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowSums:
    """Sums in float32 over equal runs of a call's packed rows. No order depends on timing.

    Attributes:
        runs: How many there are. Every request lies within one.
        shift: The row of the runs at which the call's first row lies, if it is not 0.
    """

    runs: int = dataclasses.field(default=1, metadata={"static": True})
    shift: Array | None = None

    def of_rows(self, shares: Array) -> Array:
        """Sums `[tokens, ...]` to `[runs, ...]`. Padding rows must hold zeros."""
        if self.shift is not None:
            shares = jnp.roll(shares, self.shift, axis=0)
        # XLA would fuse all that leads to the shares into their sum, which runs on few SMs.
        shares = lax.optimization_barrier(shares)
        return shares.reshape(self.runs, -1, *shares.shape[1:]).sum(axis=1, dtype=jnp.float32)

    def of_items(self, shares: Array, rows: Array, tokens: int) -> Array:
        """Sums `[items, ...]` to `[runs, ...]`, given a row of each item's request, or −1."""
        run = (rows if self.shift is None else rows + self.shift) // (tokens // self.runs)
        belongs = (run[None] == iota(self.runs)[:, None]) & (rows >= 0)[None]
        belongs = jnp.expand_dims(belongs, range(2, shares.ndim + 1))
        return jnp.where(belongs, shares[None], 0).sum(axis=1, dtype=jnp.float32)


WHOLE = RowSums()
