"""Checks and writes the paged KV cache."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.attention.backends import CACHE_WRITE
from pallas_kernels.attention.cache_write import stored_rows
from pallas_kernels.batch.table import COMPUTED, Batch, owners
from pallas_kernels.common import fp8
from pallas_kernels.common.indexing import iota
from recurrent_jax.ops.attention.docstrings import ATTENTION
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import FLOATS, as_array, positive
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.eager import jitted_when_eager
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import is_traced
from recurrent_jax.plans.plan import Plan

Scale: TypeAlias = float | Float[Array, ""] | None


@documented(ATTENTION)
@jitted_when_eager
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

    Padding rows, and tokens whose page is a hole, are not written.

    Args:
        k: `[tokens, kv_heads, qk_dim]`, in bfloat16, float16 or float32: the new keys.
        v: `[tokens, kv_heads, v_dim]`, in any of those dtypes: the new values.
        k_cache: `[pages, page_size, kv_heads, qk_dim]`, in any of those dtypes or `float8_e4m3fn`.
            Donate it to update it in place.
        v_cache: `[pages, page_size, kv_heads, v_dim]`, in the dtype of `k_cache`. Donate it too.
        $pages_plan
        $scales
        $layer
        $backend

    Returns:
        `k_cache` and `v_cache`, with the new tokens rounded to their dtype.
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
    """Checks the caches, and returns them as rows, with their scales as float32 `[1]`."""
    k = binding.cache("k_cache", k_cache, "kv_heads qk_dim", (*FLOATS, fp8.E4M3))
    v = binding.cache("v_cache", v_cache, "kv_heads v_dim", [k.dtype])
    return (k, v), (checked_scale("k_scale", k_scale, k), checked_scale("v_scale", v_scale, v))


def checked_scale(name: str, value: Any, cache: Array) -> Array | None:
    """Returns an fp8 cache's scale as float32 `[1]`, or None for a cache that takes none."""
    if (value is None) == (cache.dtype == fp8.E4M3):
        need = "is needed for" if value is None else "is only for"
        raise ValueError(f"{name} {need} float8_e4m3fn caches, and this one is {cache.dtype}")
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


def _scatter(
    new: Sequence[Array], caches: Sequence[Array], scales: Sequence[Array | None], batch: Batch
) -> list[Array]:
    token = iota(len(new[0]))
    request = jnp.minimum(owners(batch, token), batch.requests - 1)
    start, end = batch.rows(request)
    rows, present = batch.cache_rows(request, batch.field(COMPUTED, request) + token - start)

    def write(cache: Array, x: Array) -> Array:
        # Attention reads `[row, head, column]`, and XLA copies a cache written in another shape.
        by_head = cache.reshape(len(cache), -1, cache.shape[-1])
        x = x.reshape(len(x), by_head.shape[1], x.shape[-1]).astype(cache.dtype)
        place = jnp.where(present & (token < end), rows, len(cache))
        return by_head.at[place, :, : x.shape[-1]].set(x, mode="drop").reshape(cache.shape)

    return list(map(write, caches, stored_rows(new, caches, scales)))


def write_op(name: str, train: str) -> Op:
    """Makes a cache write, whose backends take the new rows, caches, scales and batch.

    `train` names the call that an attempt to differentiate it is pointed to.
    """
    return Op(name, _scatter, _scatter, CACHE_WRITE, derivative=train)


TRAIN = "attention or packed_attention"
_WRITE = write_op("write_kv_cache", TRAIN)
