"""Rounds values for fp8 caches, and widens the tiles that are read from them."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.common.device import current_device

E4M3 = jnp.dtype(jnp.float8_e4m3fn)
_LARGEST = 448.0  # The largest finite e4m3 value.
_LEAST_CAPABILITY = 89  # Ada is the first GPU with fp8 conversions.


def quantise(x: Array, scale: Array) -> Array:
    """Rounds x / scale to e4m3, and saturates it: a plain cast would overflow to NaN."""
    return jnp.clip(x.astype(jnp.float32) / scale, -_LARGEST, _LARGEST).astype(E4M3)


def widen(x: Array, dtype: DTypeLike) -> Array:
    """Converts a tile to `dtype`. From fp8 to bfloat16, the way through float32 is the faster."""
    if x.dtype != dtype and dtype == jnp.bfloat16:
        if x.dtype == E4M3:
            x = x.astype(jnp.float16)
        x = x.astype(jnp.float32)
    return x.astype(dtype)


def obstacle(*arrays: Array | None) -> str | None:
    """Says why kernels cannot read or write these arrays, if they cannot."""
    device = current_device()
    is_too_old = (device.capability or _LEAST_CAPABILITY) < _LEAST_CAPABILITY
    if is_too_old and any(x is not None and x.dtype == E4M3 for x in arrays):
        return f"fp8 needs an Ada GPU or newer, and the device is {device.kind}"
    return None
