"""fp8 caches: rounding, and reaching every byte of a large one.

Pallas addresses an array of up to 4 GiB with signed 32-bit element offsets, which wrap past 2 GiB
when an element is one byte. Kernels see such a cache as 16-bit pairs; XLA makes the view for free.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.device import current_device
from pallas_kernels.launch import Ref
from pallas_kernels.tiles import Axis, Index, div, load, span

E4M3 = jnp.dtype(jnp.float8_e4m3fn)
_LARGEST = 448.0
_LEAST_CAPABILITY = 89
_WRAPPING_SIZES = range(2**31 + 1, 2**32 + 1)


def quantise(x: Array, scale: Array) -> Array:
    """e4m3(x / scale), saturated: a plain cast would overflow to NaN."""
    return jnp.clip(x.astype(jnp.float32) / scale, -_LARGEST, _LARGEST).astype(E4M3)


def widen(x: Array, dtype: DTypeLike) -> Array:
    """A tile as `dtype`. From fp8 to bfloat16, the way through float32 is the faster."""
    if x.dtype != dtype and dtype == jnp.bfloat16:
        x = (x.astype(jnp.float16) if x.dtype == E4M3 else x).astype(jnp.float32)
    return x.astype(dtype)


def obstacle(caches: Sequence[Array], cuts: Sequence[int] = ()) -> str | None:
    """Why kernels cannot use these caches, their rows cut at these columns, if they cannot."""
    device = current_device()
    for cache in caches:
        if cache.dtype == E4M3 and (device.capability or _LEAST_CAPABILITY) < _LEAST_CAPABILITY:
            return f"fp8 needs an Ada GPU or newer, and the device is {device.kind}"
        if needs_pairs(cache) and (odd := [n for n in (cache.shape[-1], *cuts) if n % 2]):
            return f"an fp8 cache of 2 to 4 GiB needs even widths, got {odd[0]}"
    return None


def query_obstacle(q: Array) -> str | None:
    return "fp8 queries must not take 2 to 4 GiB" if needs_pairs(q) else obstacle([q])


def needs_pairs(cache: Array) -> bool:
    return cache.dtype == E4M3 and cache.size in _WRAPPING_SIZES


def to_pairs(x: Array) -> Array:
    return lax.bitcast_convert_type(x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2), jnp.uint16)


def from_pairs(x: Array) -> Array:
    return lax.bitcast_convert_type(x, E4M3).reshape(*x.shape[:-1], 2 * x.shape[-1])


def load_columns(ref: Ref, rows: Axis, head: Index, first: Index, size: int, end: int) -> Array:
    """`ref[rows, head, first : first + size]`, zero from column `end`, for pairs or elements."""
    if ref.dtype != jnp.uint16:
        return load(ref, rows, head, span(first, size, end))
    start = first // 2 if isinstance(first, int) else div(first, 2)
    pairs = load(ref, rows, head, span(start, size // 2, end // 2))
    halves = [lax.bitcast_convert_type(x.astype(jnp.uint8), E4M3) for x in (pairs, pairs >> 8)]
    return jnp.stack([x.astype(jnp.float16) for x in halves], axis=-1).reshape(-1, size)
