"""The plan: one batch's metadata, as a pytree whose shapes depend on its capacity alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from pallas_kernels.batch import COMPUTED, END, SOURCE, START, TARGET, owners
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.metadata import MAX_POSITION, Ints


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A ragged batch, made by `plan_batch` and passed to ops as an ordinary argument.

    Its per-request properties have `capacity.requests` entries; unused ones are empty requests.
    """

    _table: Array | np.ndarray
    _page_table: Array | np.ndarray | None
    capacity: Capacity = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Plan({self.capacity})"

    @property
    def cu_seqlens(self) -> Int[Array, " requests+1"]:
        """Request i owns the packed rows from entry i up to entry i + 1."""
        return jnp.asarray(self._table[START])

    @property
    def lengths(self) -> Int[Array, " requests"]:
        """Each request's new tokens."""
        return jnp.asarray(self._table[END, :-1] - self._table[START, :-1])

    @property
    def computed(self) -> Int[Array, " requests"]:
        """Each request's tokens before this step."""
        return jnp.asarray(self._table[COMPUTED, :-1])

    @property
    def positions(self) -> Int[Array, " tokens"]:
        """Each packed row's position in its request, as RoPE needs; 0 for padding."""
        table = jnp.asarray(self._table)
        row = jnp.arange(self.capacity.tokens, dtype=jnp.int32)
        request = owners(table, row)
        return jnp.where(row < table[START, -1], (table[COMPUTED] - table[START])[request] + row, 0)

    def advance(self, accepted: Ints | None = None) -> "Plan":
        """The plan of the next step with the same lengths. It works under `jit` and `lax.scan`.

        Requests move past their tokens, and resume from the slots that they wrote. The page table
        stays: tokens that outrun it are not cached, so plan pages for the whole loop.

        Args:
            accepted: How many of its tokens each request keeps, clamped to 0 … its length; all by
                default. One entry per request of the capacity. This moves positions only: a
                recurrent state has already taken in every token that it was given.
        """
        table = jnp.asarray(self._table)
        lengths = steps = self.lengths
        if accepted is not None:
            kept = jnp.asarray(accepted)
            if not jnp.issubdtype(kept.dtype, jnp.integer):
                raise TypeError(f"accepted must hold integers, got {kept.dtype}")
            if kept.shape != lengths.shape:
                raise ValueError(
                    f"accepted must have shape {lengths.shape} (capacity.requests), "
                    f"got {kept.shape}"
                )
            steps = jnp.clip(kept, 0, lengths).astype(jnp.int32)
        computed = jnp.minimum(self.computed + steps, MAX_POSITION)
        source = jnp.where(steps > 0, table[TARGET, :-1], table[SOURCE, :-1])
        table = table.at[COMPUTED, :-1].set(computed).at[SOURCE, :-1].set(source)
        return dataclasses.replace(self, _table=table)
