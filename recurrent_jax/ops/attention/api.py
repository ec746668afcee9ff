"""The public attention ops."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.attention import backends
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.common.maths import widened
from recurrent_jax.ops.attention import dense, reference, tiled
from recurrent_jax.ops.attention.cache import TRAIN, Scale, bind_caches
from recurrent_jax.ops.attention.docstrings import ATTENTION
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import FLOATS, Shapes, flag, positive
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.documents import checked_starts
from recurrent_jax.ops.eager import jitted_when_eager
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import window_size
from recurrent_jax.plans.plan import Plan

# The output, or with `return_lse` a pair. A union would make typed callers narrow every result.
Result: TypeAlias = Any

# A cap this large changes no float32 score under 2⁵², and a larger one could make s / c underflow.
_IDLE_SOFT_CAP = 2.0**64


class RelativeFeatures(NamedTuple):
    """Relative logits as the two factors of their product, so that they are never stored.

    `qkvr_prep` returns one with `logits=False`, and `relative_attention` multiplies it out a tile
    at a time.

    Attributes:
        features: `[tokens, heads, features]`, in the dtype of the queries.
        projection: `[features, extent]`, in the same dtype. It maps features to a logit for each
            distance.
    """

    features: Float[Array, "tokens heads features"]
    projection: Float[Array, "features extent"]


@documented(ATTENTION)
@jitted_when_eager
def attention(
    q: Float[Array, "batch time heads qk_dim"],
    k: Float[Array, "batch key_time kv_heads qk_dim"],
    v: Float[Array, "batch key_time kv_heads v_dim"],
    *,
    segment_ids: Int[Array, "batch time"] | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
    mask: None = None,
    dropout_rate: float = 0.0,
    backend: Backend = "auto",
) -> Result:
    """Runs grouped-query attention over a dense batch. It is differentiable.

    $formula

    Args:
        q: `[batch, time, heads, qk_dim]`: the queries.
        k: `[batch, key_time, kv_heads, qk_dim]`, in the dtype of `q`: the keys. Head h reads KV
            head h // (heads / kv_heads).
        v: `[batch, key_time, kv_heads, v_dim]`, in the dtype of `q`: the values.
        $segment_ids
            It needs as many keys as queries.
        $options
        $return_lse
        mask: It must be None, the default; `dot_product_attention` takes one. It is here so that
            Flax Linen cannot drop a mask unnoticed.
        $no_dropout
        $backend

    Returns:
        `[batch, time, heads, v_dim]` in the dtype of `q`. With `return_lse`, a pair of that and the
        float32 LSE, `[batch, heads, time]`.

    Example:
        A query of zeros takes the mean of the values in its window.

        >>> q, v = jnp.zeros((1, 4, 1, 1)), jnp.arange(4.0).reshape(1, 4, 1, 1)
        >>> rj.attention(q, q, v, window=2).ravel().tolist()
        [0.0, 0.5, 1.5, 2.5]

    $paper
    """
    if mask is not None:
        raise NotImplementedError(
            "attention takes no mask: call dot_product_attention, or give Flax flax_attention"
        )
    dense.refuse_dropout(dropout_rate)
    shapes = Shapes(on_mesh=True, backend=backend)
    inputs = _inputs(shapes, "batch time", "batch key_time", q, k, v)
    if segment_ids is not None and shapes["time"] != shapes["key_time"]:
        raise ValueError(
            f"segment_ids needs as many keys as queries, got {shapes['key_time']} "
            f"and {shapes['time']}"
        )
    starts = checked_starts(shapes, segment_ids)
    inputs = _with_logit_options(shapes, inputs, sinks, soft_cap)
    out, lse = _DENSE(
        backend, inputs, starts, **_options(shapes, causal, window, scale, return_lse)
    )
    return (out, lse) if return_lse else out


@documented(ATTENTION)
@jitted_when_eager
def packed_attention(
    q: Float[Array, "tokens heads qk_dim"],
    k: Float[Array, "key_tokens kv_heads qk_dim"],
    v: Float[Array, "key_tokens kv_heads v_dim"],
    plan: Plan,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
) -> Result:
    """Runs grouped-query attention within each packed request. It is differentiable.

    $formula

    Args:
        q: `[tokens, heads, qk_dim]`: the queries.
        k: `[key_tokens, kv_heads, qk_dim]`, in the dtype of `q`: the keys. Head h reads KV head h
            // (heads / kv_heads).
        v: `[key_tokens, kv_heads, v_dim]`, in the dtype of `q`: the values.
        plan: From `plan_batch`. Its `lengths` divide the queries among the requests, and its
            `key_lengths`, if it has them, the keys. `tokens` and `key_tokens` are those of its
            capacity, and are equal unless that sets both.
        $options
        $return_lse
        $backend

    Returns:
        `[tokens, heads, v_dim]` in the dtype of `q`, and zero for padding rows. With `return_lse`,
        a pair of that and the float32 LSE, `[heads, tokens]`.

    $paper
    """
    binding = Binding(plan, backend=backend)
    shapes, capacity = binding.shapes, binding.capacity
    field = "key_tokens" if capacity.key_tokens else "tokens"
    shapes.fix("key_tokens", getattr(capacity, field), f"plan.capacity.{field}")
    inputs = _inputs(shapes, "tokens", "key_tokens", q, k, v)
    inputs = _with_logit_options(shapes, inputs, sinks, soft_cap)
    options = _options(shapes, causal, window, scale, return_lse)
    out, lse = _PACKED(backend, inputs, binding.batch, **options)
    return (out, lse) if return_lse else out


@documented(ATTENTION)
@jitted_when_eager
def paged_attention(
    q: Float[Array, "tokens heads qk_dim"],
    k_cache: Float[Array, "*layers pages page_size kv_heads qk_dim"],
    v_cache: Float[Array, "*layers pages page_size kv_heads v_dim"],
    plan: Plan,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    soft_cap: float | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Result:
    """Runs attention over each request's cached keys, for prefill, decode and mixed batches.

    The caches must already hold the new tokens, so call `write_kv_cache` first. Holes in the page
    table are not attended. The op has no gradient.

    $formula

    Args:
        q: `[tokens, heads, qk_dim]`: the queries.
        k_cache: `[pages, page_size, kv_heads, qk_dim]`, floating or `float8_e4m3fn`: the keys. Head
            h reads KV head h // (heads / kv_heads).
        v_cache: `[pages, page_size, kv_heads, v_dim]`, in the dtype of `k_cache`: the values.
        $pages_plan
        $options
        $scales
        $return_lse
        $layer
        $backend

    Returns:
        `[tokens, heads, v_dim]` in the dtype of `q`: zero for padding rows, and NaN for a request
        that has overflowed. With `return_lse`, a pair of that and the float32 LSE,
        `[heads, tokens]`.

    Example:
        Three tokens go to pages 1 and 0. Queries of zeros take the mean of the values so far.

        >>> capacity = rj.Capacity(tokens=3, requests=1, pages=2, page_size=2, pages_per_request=2)
        >>> plan = rj.plan_batch([3], page_table=[[1, 0]], capacity=capacity)
        >>> q, v = jnp.zeros((3, 1, 1)), jnp.array([2.0, 4.0, 6.0]).reshape(3, 1, 1)
        >>> caches = rj.write_kv_cache(q, v, jnp.zeros((2, 2, 1, 1)), jnp.zeros((2, 2, 1, 1)), plan)
        >>> rj.paged_attention(q, *caches, plan).round().ravel().tolist()
        [2.0, 3.0, 4.0]

    $paged_paper
    """
    binding = Binding(plan, layer)
    binding.check_window(window)
    q = binding.shapes.array("q", q, "tokens heads qk_dim")
    caches, scales = bind_caches(binding, k_cache, v_cache, k_scale, v_scale)
    inputs = AttentionInputs(q, *caches, *scales)
    inputs = _with_logit_options(binding.shapes, inputs, sinks, soft_cap)
    options = _options(binding.shapes, causal, window, scale, return_lse)
    out, lse = _PAGED(backend, inputs, binding.batch, **options)
    return (out, lse) if return_lse else out


@documented(ATTENTION)
@jitted_when_eager
def relative_attention(
    q: Float[Array, "tokens heads qk_dim"],
    rel: Float[Array, "tokens heads extent"] | RelativeFeatures,
    k_cache: Float[Array, "*layers pages page_size kv_heads qk_dim"],
    v_cache: Float[Array, "*layers pages page_size kv_heads v_dim"],
    plan: Plan,
    *,
    window: int | None = None,
    scale: float | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Float[Array, "tokens heads v_dim"]:
    """Runs Inkling's causal attention over cached keys, with a bias for each distance.

    The score of a key d positions before its query is scale·q·k + rel[token, head, d]. From the
    extent on, a key has no bias, and is still seen. The caches must already hold the new tokens, so
    call `qkvr_prep` first. Holes in the page table are not attended. The op has no gradient.

    $dtypes

    Args:
        q: `[tokens, heads, qk_dim]`: the queries.
        rel: The logits `[tokens, heads, extent]`, or their `RelativeFeatures` in the dtype of `q`.
        k_cache: `[pages, page_size, kv_heads, qk_dim]`: the keys. Head h reads KV head h // (heads
            / kv_heads).
        v_cache: `[pages, page_size, kv_heads, v_dim]`, in the dtype of `k_cache`: the values.
        $pages_plan
        $window
        scale: A positive number; **1 / qk_dim** by default, not its square root. It does not apply
            to the bias.
        $layer
        $backend

    Returns:
        `[tokens, heads, v_dim]` in the dtype of `q`: zero for padding rows, and NaN for a request
        that has overflowed.

    $paged_paper
    """
    binding = Binding(plan, layer)
    binding.check_window(window)
    shapes = binding.shapes
    q = shapes.array("q", q, "tokens heads qk_dim")
    if isinstance(rel, RelativeFeatures):
        rel_proj = shapes.array("rel.projection", rel.projection, "features extent", [q.dtype])
        rel = shapes.array("rel.features", rel.features, "tokens heads features", [q.dtype])
    else:
        rel, rel_proj = shapes.array("rel", rel, "tokens heads extent"), None
    k = binding.cache("k_cache", k_cache, "kv_heads qk_dim", FLOATS)
    v = binding.cache("v_cache", v_cache, "kv_heads v_dim", [k.dtype])
    options = _options(
        shapes, True, window, 1 / shapes["qk_dim"] if scale is None else scale, False
    )
    out, _ = _RELATIVE(
        backend, AttentionInputs(q, k, v, rel=rel, rel_proj=rel_proj), binding.batch, **options
    )
    return jnp.asarray(out)


def _inputs(
    shapes: Shapes, queries: str, keys: str, q: Array, k: Array, v: Array
) -> AttentionInputs:
    q = shapes.array("q", q, f"{queries} heads qk_dim")
    k = shapes.array("k", k, f"{keys} kv_heads qk_dim", [q.dtype])
    return AttentionInputs(q, k, shapes.array("v", v, f"{keys} kv_heads v_dim", [q.dtype]))


def _with_logit_options(
    shapes: Shapes, inputs: AttentionInputs, sinks: Array | None, soft_cap: float | None
) -> AttentionInputs:
    if sinks is not None:
        sinks = widened(shapes.array("sinks", sinks, "heads"))
    if soft_cap is not None:
        soft_cap = positive("soft_cap", soft_cap)
        soft_cap = soft_cap if soft_cap < _IDLE_SOFT_CAP else None
    return dataclasses.replace(inputs, sinks=sinks, soft_cap=soft_cap)


def _options(
    shapes: Shapes, causal: bool, window: int | None, scale: float | None, return_lse: bool
) -> dict[str, Any]:
    shapes.divides("kv_heads", "heads")
    return {
        "mask": Mask.of(flag("causal", causal), window_size(window)),
        "scale": shapes["qk_dim"] ** -0.5 if scale is None else positive("scale", scale),
        "with_lse": flag("return_lse", return_lse),
    }


RAGGED = reference.attention, tiled.ragged  # The `reference` and `xla` backends of packed queries.
_NAMES = "attention_output", "attention_lse"
_PACKED = Op(
    "packed_attention", *RAGGED, backends.ATTENTION, derivative=tiled.documents, names=_NAMES
)
_PAGED = Op("paged_attention", *RAGGED, backends.ATTENTION, derivative=TRAIN)
_RELATIVE = Op("relative_attention", *RAGGED, backends.ATTENTION, derivative="layers.Inkling.dense")


def dense_op(name: str) -> Op:
    kernels = {backend: dense.on_dense(own) for backend, own in backends.ATTENTION.items()}
    formulas = dense.by_reference, tiled.dense
    return Op(
        name,
        *formulas,
        kernels,
        derivative=tiled.dense,
        dims=dense.dims,
        names=_NAMES,
        complete=dense.with_bias_derivative,
    )


_DENSE = dense_op("attention")
