"""The checks that the MLA ops share, and the limits of their kernels."""

import functools
from typing import Any

import jax
from jax import Array

from pallas_kernels import fp8
from pallas_kernels.attention import flash
from pallas_kernels.attention.problem import Inputs
from pallas_kernels.batch import Batch
from pallas_kernels.hopper.choices import latent_is_faster
from recurrent_jax.ops.attention.cache import Scale, checked_scale
from recurrent_jax.ops.checks import FLOATS, Shapes, positive
from recurrent_jax.ops.dispatch import Hopper
from recurrent_jax.ops.mla import forms
from recurrent_jax.ops.mla.forms import Operands, latent_inputs
from recurrent_jax.plans.metadata import integer

TRAIN = "layers.MLA.dense"
CACHE_DTYPES = (*FLOATS, fp8.E4M3)


def check_row(cache: Array, rank: int, rope_dim: int) -> None:
    if cache.shape[-1] < rank + rope_dim:
        raise ValueError(
            f"cache has rows of {cache.shape[-1]} columns, but a latent of {rank} and a rotary "
            f"key of {rope_dim} take {rank + rope_dim}"
        )


def latent_form(shapes: Shapes, q: Any, cache: Array, rank: int, cache_scale: Scale) -> Inputs:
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
) -> tuple[Operands, float]:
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
    return Operands(q, up, cache[:, None], stored, rope_dim), scale


def obstacle(operands: Operands, batch: Batch, chunks: Any = None) -> str | None:
    """Returns the reason why the kernels cannot take these operands, or None."""
    reason = flash.obstacle(_absorbed(operands), batch) or fp8.obstacle(operands.q)
    if reason or chunks is None:
        return reason
    return flash.obstacle(_expanded(operands), batch)


def _hopper_obstacle(operands: Operands, batch: Batch, chunks: Any = None, **_: Any) -> str | None:
    """Does the same for `mosaic`, where attention is a Mosaic kernel and the rest is `pallas`."""
    if chunks is None:
        return forms.hopper_obstacle(_absorbed(operands)) or obstacle(operands, batch)
    return flash.hopper_obstacle(_expanded(operands)) or obstacle(operands, batch, chunks)


def _absorbed(operands: Operands) -> Inputs:
    """Returns placeholders with the shapes and dtypes that the absorbed attention gets."""
    shape = (*operands.q.shape[:2], len(operands.up) + operands.rope_dim)
    return operands.latent(jax.ShapeDtypeStruct(shape, operands.up.dtype))


def _expanded(operands: Operands) -> Inputs:
    """Returns placeholders with the head sizes and dtypes that the expanded attention gets."""
    rope_keys = jax.ShapeDtypeStruct((1, 1, operands.rope_dim), operands.up.dtype)
    return operands.expanded(operands.up, rope_keys)


HOPPER_LATENT = Hopper(forms.hopper_attention, forms.hopper_obstacle, latent_is_faster)
HOPPER_ABSORBED = Hopper(
    functools.partial(forms.absorbed, forms.HOPPER_ABSORBED),
    _hopper_obstacle,
    lambda operands, batch, **options: latent_is_faster(_absorbed(operands), batch, **options),
)
HOPPER_MIXED = Hopper(
    functools.partial(forms.mixed, forms.HOPPER_MIXED), _hopper_obstacle, lambda *_, **__: True
)
