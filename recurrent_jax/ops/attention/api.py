"""The public attention ops."""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from pallas_kernels.attention import flash
from pallas_kernels.attention.backward import gradients
from pallas_kernels.attention.problem import Inputs, Mask
from pallas_kernels.batch import Batch, dense_batch
from recurrent_jax.ops.attention import reference, tiled
from recurrent_jax.ops.attention.cache import TRAIN, Scale, bind_caches
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import FLOATS, Shapes, flag, positive
from recurrent_jax.ops.dispatch import Backend, Hopper, Op
from recurrent_jax.ops.transforms import Backward, Implementation
from recurrent_jax.plans.metadata import window_size
from recurrent_jax.plans.plan import Plan

# The output, or with `return_lse` a pair. A union would make typed callers narrow every result.
Result: TypeAlias = Any


class RelativeFeatures(NamedTuple):
    """Relative logits as the two factors of their product, which attention takes as it goes."""

    features: Float[Array, "tokens heads features"]
    projection: Float[Array, "features extent"]


def attention(
    q: Float[Array, "batch time heads qk_dim"],
    k: Float[Array, "batch key_time kv_heads qk_dim"],
    v: Float[Array, "batch key_time kv_heads v_dim"],
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
) -> Result:
    """softmax(scale·q·kᵀ)·v over the keys that each query sees.

    The queries take the last of the keys' positions. With d = query position − key position, a key
    is seen when 0 ≤ d < window, or, if not `causal`, when `|d|` < window. A query that sees no key
    gives 0, and an LSE of −∞.

    Args:
        k, v: In the dtype of `q`. Head h reads KV head h // (heads / kv_heads).
        window: Counts the query's own position. No bound by default.
        scale: Positive; 1 / √qk_dim by default.
        return_lse: Whether to return ln Σ exp(score) as well, as float32 `[batch, heads, time]`.

    Returns:
        `[batch, time, heads, v_dim]` in the dtype of `q`; with `return_lse`, that and the LSE.
    """
    shapes = Shapes()
    inputs = _inputs(shapes, "batch time", "batch key_time", q, k, v)
    out, lse = _DENSE(backend, inputs, **_options(shapes, causal, window, scale, return_lse))
    return (out, lse) if return_lse else out


def packed_attention(
    q: Float[Array, "tokens heads qk_dim"],
    k: Float[Array, "key_tokens kv_heads qk_dim"],
    v: Float[Array, "key_tokens kv_heads v_dim"],
    plan: Plan,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
) -> Result:
    """`attention` within each packed request. The plan's `key_lengths` say whose keys are whose.

    It is differentiable.

    Returns:
        `[tokens, heads, v_dim]`, zero for padding rows; with `return_lse`, that and the LSE as
        `[heads, tokens]`.
    """
    binding = Binding(plan)
    shapes, capacity = binding.shapes, binding.capacity
    field = "key_tokens" if capacity.key_tokens else "tokens"
    shapes.fix("key_tokens", getattr(capacity, field), f"plan.capacity.{field}")
    inputs = _inputs(shapes, "tokens", "key_tokens", q, k, v)
    options = _options(shapes, causal, window, scale, return_lse)
    out, lse = _PACKED(backend, inputs, binding.batch, **options)
    return (out, lse) if return_lse else out


def paged_attention(
    q: Float[Array, "tokens heads qk_dim"],
    k_cache: Float[Array, "*layers pages page_size kv_heads qk_dim"],
    v_cache: Float[Array, "*layers pages page_size kv_heads v_dim"],
    plan: Plan,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Result:
    """`packed_attention` over each request's cached keys: prefill, decode and mixed batches.

    Args:
        k_cache, v_cache: They already hold the new tokens; see `write_kv_cache`. Holes in the page
            table are not attended.
        k_scale, v_scale: The scales that `float8_e4m3fn` caches were written with.
        layer: Which caches to use, if they are stacks.
    """
    binding = Binding(plan, layer)
    binding.check_window(window)
    q = binding.shapes.array("q", q, "tokens heads qk_dim")
    caches, scales = bind_caches(binding, k_cache, v_cache, k_scale, v_scale)
    options = _options(binding.shapes, causal, window, scale, return_lse)
    out, lse = _PAGED(backend, Inputs(q, *caches, *scales), binding.batch, **options)
    return (out, lse) if return_lse else out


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
    """Inkling's causal `paged_attention`, in which a key at distance d gets the bias rel[…, d].

    From the extent on, a key has no bias, and is still seen.

    Args:
        rel: The logits of each distance, or their factors in the dtype of `q`; from `qkvr_prep`.
        scale: **1 / qk_dim** by default, not its square root. It does not apply to the bias.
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
        backend, Inputs(q, k, v, rel=rel, rel_proj=rel_proj), binding.batch, **options
    )
    return jnp.asarray(out)


def _inputs(shapes: Shapes, queries: str, keys: str, q: Array, k: Array, v: Array) -> Inputs:
    q = shapes.array("q", q, f"{queries} heads qk_dim")
    k = shapes.array("k", k, f"{keys} kv_heads qk_dim", [q.dtype])
    return Inputs(q, k, shapes.array("v", v, f"{keys} kv_heads v_dim", [q.dtype]))


def _options(
    shapes: Shapes, causal: bool, window: int | None, scale: float | None, return_lse: bool
) -> dict[str, Any]:
    shapes.divides("kv_heads", "heads")
    return {
        "mask": Mask.of(flag("causal", causal), window_size(window)),
        "scale": shapes["qk_dim"] ** -0.5 if scale is None else positive("scale", scale),
        "with_lse": flag("return_lse", return_lse),
    }


def _as_packed(
    ragged: Implementation, inputs: Inputs, **options: Any
) -> tuple[Array, Array | None]:
    """A dense call as a batch of equal requests."""
    size, time, heads, _ = inputs.q.shape
    out, lse = ragged(*_packed(inputs), **options)
    if lse is not None:
        lse = lse.reshape(heads, size, time).swapaxes(0, 1)
    return out.reshape(size, time, heads, -1), lse


def _dense_gradients(arrays: tuple[Inputs], kept: Any, cotangents: Any, **options: Any) -> Any:
    def packed(out: Array, lse: Array | None) -> tuple[Array, Any]:
        return lax.collapse(out, 0, 2), None if lse is None else lax.collapse(lse.swapaxes(0, 1), 1)

    rows, _ = gradients.gradients(_packed(*arrays), packed(*kept), packed(*cotangents), **options)
    return jax.tree.map(lambda d, x: d.reshape(x.shape), (rows,), arrays)


def _packed(inputs: Inputs) -> tuple[Inputs, Batch]:
    rows = jax.tree.map(lambda x: lax.collapse(x, 0, 2), inputs)
    size, time, *_ = inputs.q.shape
    return rows, dense_batch(size, time, inputs.k.shape[1])


RAGGED: dict[str, Implementation] = {
    "reference": reference.attention,
    "xla": tiled.ragged,
    "pallas": flash.attention,
}
_HOPPER = Hopper(
    functools.partial(flash.attention, hopper=True), flash.hopper_obstacle, flash.hopper_is_faster
)
_BACKWARD = Backward(gradients.gradients, gradients.obstacle, gradients.keep_results)
_ragged = functools.partial(Op, implementations=RAGGED, limits=flash.obstacle, hopper=_HOPPER)
_PACKED = _ragged("packed_attention", derivative=tiled.documents, backward=_BACKWARD)
_PAGED = _ragged("paged_attention", derivative=TRAIN)
_RELATIVE = _ragged("relative_attention", derivative="layers.Inkling.dense")
_DENSE = Op(
    "attention",
    {
        "reference": functools.partial(_as_packed, reference.attention),
        "xla": tiled.dense,
        "pallas": functools.partial(_as_packed, flash.attention),
    },
    limits=flash.obstacle,
    hopper=_HOPPER._replace(run=functools.partial(_as_packed, _HOPPER.run)),
    derivative=tiled.dense,
    backward=_BACKWARD._replace(run=_dense_gradients),
    map_batch=lambda fn, inputs: (jax.tree.map(fn, inputs),),
)
