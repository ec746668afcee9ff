"""The checks that the MLA ops share, and the limits of their kernels."""

from typing import Any

from jax import Array

from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.common import fp8
from pallas_kernels.mla.absorbed import MLAInputs, latent_inputs
from recurrent_jax.ops.attention.cache import Scale, checked_scale
from recurrent_jax.ops.checks import FLOATS, Shapes, positive
from recurrent_jax.plans.metadata import integer

TRAIN = "layers.MLA.dense"
CACHE_DTYPES = (*FLOATS, fp8.E4M3)


def check_row(cache: Array, rank: int, rope_dim: int) -> None:
    if cache.shape[-1] < rank + rope_dim:
        raise ValueError(
            f"cache has rows of {cache.shape[-1]} columns, but a latent of {rank} and a rotary "
            f"key of {rope_dim} take {rank + rope_dim}"
        )


def latent_form(
    shapes: Shapes, q: Any, cache: Array, rank: int, cache_scale: Scale
) -> AttentionInputs:
    """Checks absorbed queries against `cache`, which is already flattened to rows."""
    q = shapes.array("q", q, "tokens heads qk_dim")
    rank = integer("rank", rank, 1, shapes["qk_dim"])
    check_row(cache, rank, shapes["qk_dim"] - rank)
    return latent_inputs(q, cache[:, None], checked_scale("cache_scale", cache_scale, cache), rank)


def projected_form(
    shapes: Shapes,
    q: Any,
    up_projection: Any,
    cache: Array,
    rope_dim: int,
    scale: float | None,
    cache_scale: Scale,
) -> tuple[MLAInputs, float]:
    """Checks the queries and the up-projection, and returns the operands and the scores' scale."""
    q = shapes.array("q", q, "tokens heads qk_dim", CACHE_DTYPES)
    dtypes = FLOATS if q.dtype == fp8.E4M3 else [q.dtype]
    up = shapes.array("up_projection", up_projection, "rank heads up_dim", dtypes)
    rope_dim = integer("rope_dim", rope_dim, 0, shapes["qk_dim"] - 1)
    if shapes["up_dim"] <= (nope_dim := shapes["qk_dim"] - rope_dim):
        raise ValueError(
            f"up_projection has {shapes['up_dim']} columns for each head, which leaves no value "
            f"after a key of {nope_dim} (q's {shapes['qk_dim']} less rope_dim)"
        )
    check_row(cache, len(up), rope_dim)
    scale = shapes["qk_dim"] ** -0.5 if scale is None else positive("scale", scale)
    stored = checked_scale("cache_scale", cache_scale, cache)
    return MLAInputs(q, up, cache[:, None], stored, rope_dim), scale
