"""The public ops of sliding-window and dense MLA, and the write of their cache."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.attention.inputs import Mask
from pallas_kernels.mla.absorbed import MLAInputs
from pallas_kernels.mla.backends import ABSORBED, LATENT, mixed_backends
from recurrent_jax.ops.attention.api import RAGGED
from recurrent_jax.ops.attention.cache import Scale, checked_scale, write_op
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import positive
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.eager import jitted_when_eager
from recurrent_jax.ops.mla import forms
from recurrent_jax.ops.mla.docstrings import MLA
from recurrent_jax.ops.mla.operands import (
    CACHE_DTYPES,
    TRAIN,
    check_row,
    latent_form,
    projected_form,
)
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import window_size
from recurrent_jax.plans.mla_chunks import MLAChunkPlan, prefill_options
from recurrent_jax.plans.plan import Plan

_ALWAYS_ABSORBED = 16  # Expanding gains little on requests of so few tokens.


@documented(MLA)
@jitted_when_eager
def write_latent_cache(
    latent: Float[Array, "tokens rank"],
    rope_key: Float[Array, "tokens rope_dim"] | None,
    cache: Float[Array, "*layers pages page_size row"],
    plan: Plan,
    *,
    cache_scale: Scale = None,
    page_stride: int | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Float[Array, "*layers pages page_size row"]:
    """Stores each new token's latent and rotary key at its position. Call it before attending.

    Padding rows, and tokens whose page is a hole, are not written.

    Args:
        latent: `[tokens, rank]`, in bfloat16, float16 or float32.
        rope_key: `[tokens, rope_dim]`, in the dtype of `latent`; None for a model without one.
        cache: `[pages, page_size, row]`, in any of those dtypes or `float8_e4m3fn`. Columns past
            `rank + rope_dim` are left alone. Donate it to update it in place.
        $pages_plan
        $cache_scale
        $page_stride
        $layer
        $backend

    Returns:
        The cache, with the new tokens rounded to its dtype.
    """
    binding = Binding(plan, layer)
    shapes = binding.shapes
    new = shapes.array("latent", latent, "tokens rank")
    if rope_key is not None:
        rope_key = shapes.array("rope_key", rope_key, "tokens rope_dim", [new.dtype])
        new = jnp.concatenate([new, rope_key], axis=1)
    rows = binding.cache("cache", cache, "row", CACHE_DTYPES, page_stride)
    check_row(rows, shapes["rank"], new.shape[1] - shapes["rank"])
    scale = checked_scale("cache_scale", cache_scale, rows)
    (written,) = _WRITE(backend, (new,), (rows,), (scale,), binding.batch)
    return jnp.reshape(written, cache.shape)


@documented(MLA)
@jitted_when_eager
def latent_attention(
    q: Float[Array, "tokens heads rank+rope_dim"],
    cache: Float[Array, "*layers pages page_size row"],
    plan: Plan,
    *,
    rank: int,
    scale: float,
    window: int | None = None,
    cache_scale: Scale = None,
    page_stride: int | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Float[Array, "tokens heads rank"]:
    """Runs causal MLA in the latent space: a cache row is a key, and its latent is the value.

    This is the middle step of `mla_decode`, for callers who apply the up-projection themselves.

    $about

    Args:
        $absorbed
        $cache
        $pages_plan
        $rank
        $window
        $cache_scale
        $page_stride
        $layer
        $backend

    Returns:
        `[tokens, heads, rank]`, in the dtype of `q`.
        $paged_result

    $paper
    """
    binding = Binding(plan, layer)
    binding.check_window(window)
    rows = binding.cache("cache", cache, "row", CACHE_DTYPES, page_stride)
    inputs = latent_form(binding.shapes, q, rows, rank, cache_scale)
    options = {"mask": _mask(window), "scale": positive("scale", scale), "with_lse": False}
    return jnp.asarray(_LATENT(backend, inputs, binding.batch, **options)[0])


@documented(MLA)
@jitted_when_eager
def mla_decode(
    q: Float[Array, "tokens heads nope_dim+rope_dim"],
    up_projection: Float[Array, "rank heads nope_dim+v_dim"],
    cache: Float[Array, "*layers pages page_size row"],
    plan: Plan,
    *,
    rope_dim: int,
    window: int | None = None,
    scale: float | None = None,
    cache_scale: Scale = None,
    page_stride: int | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Float[Array, "tokens heads v_dim"]:
    """Runs causal MLA in the absorbed form, the faster one for a few new tokens in each request.

    It multiplies the queries by the key half of the up-projection, attends the cache's rows as they
    are, and multiplies the result by the value half. Requests may have any lengths.

    $about

    Args:
        $projected
        $cache
        $pages_plan
        $rope_dim
        $window
        $scale
        $cache_scale
        $page_stride
        $layer
        $backend

    Returns:
        $projected_result
        $paged_result

    Example:
        Queries of zeros take the mean of the latents so far, which the value column scales by 10.

        >>> capacity = rj.Capacity(tokens=2, requests=1, pages=1, page_size=2, pages_per_request=1)
        >>> plan = rj.plan_batch([2], page_table=[[0]], capacity=capacity)
        >>> latent, rope_key = jnp.array([[1.0], [3.0]]), jnp.zeros((2, 1))
        >>> cache = rj.write_latent_cache(latent, rope_key, jnp.zeros((1, 2, 2)), plan)
        >>> q, up = jnp.zeros((2, 1, 2)), jnp.array([[[1.0, 10.0]]])
        >>> rj.mla_decode(q, up, cache, plan, rope_dim=1).ravel().tolist()
        [10.0, 20.0]

    $paper
    """
    binding, operands, scale = _bind(
        q, up_projection, cache, plan, rope_dim, scale, cache_scale, page_stride, layer
    )
    binding.check_window(window)
    return jnp.asarray(_DECODE(backend, operands, binding.batch, mask=_mask(window), scale=scale))


@documented(MLA)
@jitted_when_eager
def mla_prefill(
    q: Float[Array, "tokens heads nope_dim+rope_dim"],
    up_projection: Float[Array, "rank heads nope_dim+v_dim"],
    cache: Float[Array, "*layers pages page_size row"],
    plan: Plan,
    chunks: MLAChunkPlan | None = None,
    *,
    rope_dim: int,
    window: int | None = None,
    scale: float | None = None,
    cache_scale: Scale = None,
    page_stride: int | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Float[Array, "tokens heads v_dim"]:
    """Runs causal MLA with each request in its faster form, for prefills and mixed batches.

    Chunk by chunk, it projects the cached rows in each prefill's window up into keys and values,
    and attends those. Decodes, and short prefills after many keys, are absorbed as in `mla_decode`.
    The device chooses from the true lengths, and requests may come in any order. Without `chunks`,
    a capacity of at most 16 tokens for each request simply runs `mla_decode`.

    $about

    Args:
        $projected
        $cache
        $pages_plan
        chunks: From `plan_mla_chunks`, with the plan's capacity and this window. They set the
            workspace and the threshold for decodes, and never the result. By default the workspace
            is that planner's default.
        $rope_dim
        $window
        $scale
        $cache_scale
        $page_stride
        $layer
        $backend

    Returns:
        $projected_result
        $paged_result

    $paper
    """
    binding, operands, scale = _bind(
        q, up_projection, cache, plan, rope_dim, scale, cache_scale, page_stride, layer
    )
    binding.check_window(window)
    run, options = _DECODE, {"mask": _mask(window), "scale": scale}
    if chunks is not None or binding.batch.longest > _ALWAYS_ABSORBED:
        run = _PREFILL
        options |= prefill_options(plan.capacity, window_size(window), chunks)
    return jnp.asarray(run(backend, operands, binding.batch, **options))


def _bind(
    q: Array,
    up_projection: Array,
    cache: Array,
    plan: Plan,
    rope_dim: int,
    scale: float | None,
    cache_scale: Scale,
    page_stride: int | None,
    layer: Layer,
) -> tuple[Binding, MLAInputs, float]:
    binding = Binding(plan, layer)
    rows = binding.cache("cache", cache, "row", CACHE_DTYPES, page_stride)
    shapes = binding.shapes
    return binding, *projected_form(shapes, q, up_projection, rows, rope_dim, scale, cache_scale)


def _mask(window: int | None) -> Mask:
    return Mask.of(True, window_size(window))


_WRITE = write_op("write_latent_cache", TRAIN)
_LATENT = Op("latent_attention", *RAGGED, LATENT, derivative=TRAIN)
_DECODE = Op("mla_decode", forms.exact, forms.xla_absorbed, ABSORBED, derivative=TRAIN)
_PREFILL = Op(
    "mla_prefill", forms.exact, forms.xla_mixed, mixed_backends(forms.mixed), derivative=TRAIN
)
