"""cuDNN through `jax.nn`, the peer of attention's forward and backward pass. It needs no torch."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

import recurrent_jax as rj
from benchmarks.calls import Call


def twin(call: Call) -> Call | None:
    """The call on cuDNN, whatever its backend, if it trains attention and there is a GPU."""
    if call.options.get("op") is not rj.attention or jax.default_backend() != "gpu":
        return None
    return dataclasses.replace(call, options=call.options | {"op": _attention})


def _attention(q: Array, k: Array, v: Array, window: int | None, backend: str) -> Array:
    """`jax.nn` needs values as wide as the keys."""
    padded = jnp.pad(v, [(0, 0)] * 3 + [(0, k.shape[-1] - v.shape[-1])])
    reach = None if window is None else (window - 1, 0)
    out = jax.nn.dot_product_attention(
        q, k, padded, is_causal=True, local_window_size=reach, implementation="cudnn"
    )
    return out[..., : v.shape[-1]]
