"""The public ops of sliding-window and dense MLA, and the write of their cache."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.attention import flash
from pallas_kernels.attention.problem import Mask
from recurrent_jax.ops.attention.api import RAGGED
from recurrent_jax.ops.attention.cache import Scale, checked_scale, write_op
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import positive
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.mla import forms
from recurrent_jax.ops.mla.operands import (
    CACHE_DTYPES,
    HOPPER_ABSORBED,
    HOPPER_LATENT,
    HOPPER_MIXED,
    TRAIN,
    check_row,
    latent_form,
    obstacle,
    projected_form,
)
from recurrent_jax.plans.metadata import window_size
from recurrent_jax.plans.mla_chunks import MLAChunkPlan, with_lengths
from recurrent_jax.plans.plan import Plan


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
    """Stores each new token's `[latent | rope_key]` at its position. Call it before attending.

    Args:
        rope_key: In the dtype of `latent`; None for a model without one.
        cache: Donate it to update it in place. Holes and further columns are not written.
        cache_scale: A positive scalar, for a `float8_e4m3fn` cache, which needs it. The cache holds
            x / cache_scale, saturated at ±448.
        page_stride: The cache's rows for each page, if other data follows a page's tokens.
        layer: Which cache to use, if it is a stack.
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
    """Causal attention of absorbed queries: a cache row is a key, and its latent is the value.

    Args:
        cache: It already holds the new tokens. Holes in the page table are not attended.
        scale: That of the model's heads, such as 1 / √(nope_dim + rope_dim).
        window: Counts the query's own position. No bound by default.
        cache_scale, page_stride: Those that the cache was written with.
    """
    binding = Binding(plan, layer)
    binding.check_window(window)
    rows = binding.cache("cache", cache, "row", CACHE_DTYPES, page_stride)
    inputs = latent_form(binding.shapes, q, rows, rank, cache_scale)
    options = {"mask": _mask(window), "scale": positive("scale", scale), "with_lse": False}
    return jnp.asarray(_LATENT(backend, inputs, binding.batch, **options)[0])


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
    """MLA in the absorbed form: `latent_attention`, between the two halves of the up-projection.

    It takes any lengths, and is the faster form for a few new tokens in each request.

    Args:
        q: In the dtype of `up_projection`, which is the output's, or in `float8_e4m3fn`.
        up_projection: A head's first columns make its key from a latent, and the rest its value.
        scale: 1 / √(nope_dim + rope_dim) by default.
    """
    binding, operands, scale = _bind(
        q, up_projection, cache, plan, rope_dim, scale, cache_scale, page_stride, layer
    )
    binding.check_window(window)
    return jnp.asarray(_DECODE(backend, operands, binding.batch, mask=_mask(window), scale=scale))


def mla_prefill(
    q: Float[Array, "tokens heads nope_dim+rope_dim"],
    up_projection: Float[Array, "rank heads nope_dim+v_dim"],
    cache: Float[Array, "*layers pages page_size row"],
    plan: Plan,
    chunks: MLAChunkPlan,
    *,
    rope_dim: int,
    window: int | None = None,
    scale: float | None = None,
    cache_scale: Scale = None,
    page_stride: int | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Float[Array, "tokens heads v_dim"]:
    """`mla_decode` for prefills and mixed batches, in any order.

    Chunk by chunk, it projects the cached rows in each prefill's window up into keys and values,
    and attends those. Decodes take the absorbed form.

    Args:
        chunks: From `plan_mla_chunks`, with the plan's capacity and this window. They are refined
            from the plan. They decide the form and the memory, and never the result.
    """
    binding, operands, scale = _bind(
        q, up_projection, cache, plan, rope_dim, scale, cache_scale, page_stride, layer
    )
    binding.check_window(window)
    if not isinstance(chunks, MLAChunkPlan):
        raise TypeError(f"chunks must come from plan_mla_chunks, got {type(chunks).__name__}")
    for name, ours in (("capacity", plan.capacity), ("window", window_size(window))):
        if (theirs := getattr(chunks, name)) != ours:
            raise ValueError(f"chunks were planned for {name} {theirs}, but this call's is {ours}")
    refined = with_lengths(chunks.refine(plan.computed), plan.lengths)
    out = _PREFILL(backend, operands, binding.batch, refined, mask=_mask(window), scale=scale)
    return jnp.asarray(out)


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
) -> tuple[Binding, forms.Operands, float]:
    binding = Binding(plan, layer)
    rows = binding.cache("cache", cache, "row", CACHE_DTYPES, page_stride)
    shapes = binding.shapes
    return binding, *projected_form(shapes, q, up_projection, rows, rope_dim, scale, cache_scale)


def _mask(window: int | None) -> Mask:
    return Mask.of(True, window_size(window))


_WRITE = write_op("write_latent_cache", TRAIN)
_LATENT = Op(
    "latent_attention", RAGGED, derivative=TRAIN, limits=flash.obstacle, hopper=HOPPER_LATENT
)
_DECODE = Op(
    "mla_decode",
    forms.backends(forms.absorbed),
    derivative=TRAIN,
    limits=obstacle,
    hopper=HOPPER_ABSORBED,
)
_PREFILL = Op(
    "mla_prefill",
    forms.backends(forms.mixed),
    derivative=TRAIN,
    limits=obstacle,
    hopper=HOPPER_MIXED,
)
