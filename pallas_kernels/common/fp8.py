"""fp8 caches: rounding to them, and widening their tiles."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.common.device import current_device

E4M3 = jnp.dtype(jnp.float8_e4m3fn)
_LARGEST = 448.0
_LEAST_CAPABILITY = 89


def quantise(x: Array, scale: Array) -> Array:
    """e4m3(x / scale), saturated: a plain cast would overflow to NaN."""
    return jnp.clip(x.astype(jnp.float32) / scale, -_LARGEST, _LARGEST).astype(E4M3)


def widen(x: Array, dtype: DTypeLike) -> Array:
    """A tile as `dtype`. From fp8 to bfloat16, the way through float32 is the faster."""
    if x.dtype != dtype and dtype == jnp.bfloat16:
        x = (x.astype(jnp.float16) if x.dtype == E4M3 else x).astype(jnp.float32)
    return x.astype(dtype)


def obstacle(*arrays: Array | None) -> str | None:
    """Why kernels cannot read or write these arrays, if they cannot."""
    device = current_device()
    is_too_old = (device.capability or _LEAST_CAPABILITY) < _LEAST_CAPABILITY
    if is_too_old and any(x is not None and x.dtype == E4M3 for x in arrays):
        return f"fp8 needs an Ada GPU or newer, and the device is {device.kind}"
    return None
