"""The paged KV cache: its checks, and its write."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels import fp8
from pallas_kernels.batch import COMPUTED, Batch, owners
from pallas_kernels.cache_write import write_rows
from pallas_kernels.tiles import iota
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import FLOATS, as_array, positive
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.packed import put
from recurrent_jax.plans.metadata import is_traced
from recurrent_jax.plans.plan import Plan

Scale: TypeAlias = float | Float[Array, ""] | None


def write_kv_cache(
    k: Float[Array, "tokens kv_heads qk_dim"],
    v: Float[Array, "tokens kv_heads v_dim"],
    k_cache: Float[Array, "*layers pages page_size kv_heads qk_dim"],
    v_cache: Float[Array, "*layers pages page_size kv_heads v_dim"],
    plan: Plan,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[
    Float[Array, "*layers pages page_size kv_heads qk_dim"],
    Float[Array, "*layers pages page_size kv_heads v_dim"],
]:
    """Stores each new token's key and value at its position. Call it before `paged_attention`.

    Args:
        k_cache, v_cache: Donate them to update them in place. Holes are not written.
        k_scale, v_scale: Positive scalars, for `float8_e4m3fn` caches, which need them. The cache
            holds x / scale, saturated at ±448.
        layer: Which caches to use, if they are stacks.

    Returns:
        The two caches.
    """
    binding = Binding(plan, layer)
    k = binding.shapes.array("k", k, "tokens kv_heads qk_dim")
    v = binding.shapes.array("v", v, "tokens kv_heads v_dim")
    caches, scales = bind_caches(binding, k_cache, v_cache, k_scale, v_scale)
    keys, values = _WRITE(backend, (k, v), caches, scales, binding.batch)
    return keys.reshape(k_cache.shape), values.reshape(v_cache.shape)


def bind_caches(
    binding: Binding, k_cache: Array, v_cache: Array, k_scale: Scale, v_scale: Scale
) -> tuple[tuple[Array, Array], tuple[Array | None, Array | None]]:
    """The caches as rows, and their scales as float32 `[1]`."""
    k = binding.cache("k_cache", k_cache, "kv_heads qk_dim", (*FLOATS, fp8.E4M3))
    v = binding.cache("v_cache", v_cache, "kv_heads v_dim", [k.dtype])
    return (k, v), (_scale("k_scale", k_scale, k), _scale("v_scale", v_scale, v))


def _scale(name: str, value: Any, cache: Array) -> Array | None:
    if (value is None) == (cache.dtype == fp8.E4M3):
        need = "is needed for" if value is None else "is only for"
        raise ValueError(f"{name} {need} float8_e4m3fn caches, and these are {cache.dtype}")
    if value is None:
        return None
    if hasattr(value, "shape"):
        scale = as_array(name, value, FLOATS)
        if scale.size != 1:
            raise ValueError(f"{name} must be a scalar, got shape {scale.shape}")
        if is_traced(value):
            return scale.astype(jnp.float32).reshape(1)
        value = float(value.item())
    return jnp.array([positive(name, value)], jnp.float32)


def _rounded(
    new: Sequence[Array], caches: Sequence[Array], scales: Sequence[Array | None]
) -> list[Array]:
    return [
        x.astype(cache.dtype) if scale is None else fp8.quantise(x, scale)
        for x, cache, scale in zip(new, caches, scales, strict=True)
    ]


def _scatter(
    new: Sequence[Array], caches: Sequence[Array], scales: Sequence[Array | None], batch: Batch
) -> list[Array]:
    token = iota(len(new[0]))
    request = jnp.minimum(owners(batch, token), batch.requests - 1)
    start, end = batch.rows(request)
    rows, present = batch.cache_rows(request, batch.field(COMPUTED, request) + token - start)
    pairs = zip(caches, _rounded(new, caches, scales), strict=True)
    return [put(cache, rows, present & (token < end), x) for cache, x in pairs]


def _kernel(
    new: Sequence[Array], caches: Sequence[Array], scales: Sequence[Array | None], batch: Batch
) -> list[Array]:
    sources, targets = (
        [x.reshape(len(x), -1) for x in arrays]
        for arrays in (_rounded(new, caches, scales), caches)
    )
    written = write_rows(sources, targets, batch)
    return [x.reshape(cache.shape) for x, cache in zip(written, caches, strict=True)]


_WRITE = Op(
    "write_kv_cache",
    {"reference": _scatter, "xla": _scatter, "pallas": _kernel},
    limits=lambda new, caches, *_: fp8.obstacle(caches),
)
