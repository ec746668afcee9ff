"""MLA's operands, and its absorbed form, built from any backend's steps.

With C the cached latents, R the cached rotary keys, and [W_UK | W_UV] a head's up-projection:

    O = softmax(scale·((Q_nope·W_UKᵀ)·Cᵀ + Q_rope·Rᵀ))·C·W_UV
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.batch.table import Batch

PROGRAM_RANK = 512  # The columns of a latent that one program of the Hopper kernel holds.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MLAInputs:
    """The operands of MLA. A row of the cache is a latent and then a rotary key."""

    q: Array  # [tokens, heads, nope_dim + rope_dim]
    up: Array  # [rank, heads, nope_dim + v_dim]
    cache: Array  # [rows, 1, at least rank + rope_dim]
    cache_scale: Array | None  # [1], for an fp8 cache.
    rope_dim: int = dataclasses.field(metadata={"static": True})

    @property
    def nope_dim(self) -> int:
        return self.q.shape[-1] - self.rope_dim

    def expanded(self, keys: Any, rope_keys: Any) -> AttentionInputs:
        """Makes attention's inputs from the queries and projected rows `[rows, heads, up_dim]`."""
        shared = rope_keys if self.rope_dim else None
        return AttentionInputs(
            self.q, keys, shared_k=shared, values=(self.nope_dim, self.up.shape[-1])
        )

    def latent(self, q: Any) -> AttentionInputs:
        """Makes attention's inputs from absorbed queries and the cache."""
        return latent_inputs(q, self.cache, self.cache_scale, len(self.up))


class MLASteps(NamedTuple):
    """The functions that one backend supplies for the steps of the two forms.

    Attributes:
        absorb: Takes queries into the latents' space, as `absorb.absorb` does.
        attend: Attends to the cache, as `attention.forward.attention` does.
        project: Takes attended latents to values, as `absorb.project` does.
        expanded: Runs the expanded form on some requests, as `expanded.expanded` does.
    """

    absorb: Callable[..., Array]
    attend: Callable[..., tuple[Array, Any]]
    project: Callable[..., Array]
    expanded: Callable[..., Array]


def latent_inputs(q: Array, cache: Array, scale: Array | None, rank: int) -> AttentionInputs:
    """Makes attention's inputs for a cache whose first `rank` columns are also the values."""
    return AttentionInputs(q, cache, k_scale=scale, v_scale=scale, values=(0, rank))


def absorbed(steps: MLASteps, operands: MLAInputs, batch: Batch, **options: Any) -> Array:
    """Runs the absorbed form, and returns `[tokens, heads, v_dim]`."""
    q = steps.absorb(operands.q, operands.up, operands.nope_dim)
    latents, _ = steps.attend(operands.latent(q), batch, with_lse=False, **options)
    return steps.project(latents, operands.up, operands.nope_dim)
