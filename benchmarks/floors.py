"""The least time in which an H100 could do a call: its bytes or its products, at the peak rate."""

import math
from typing import Any

import jax
import numpy as np

import recurrent_jax as rj
from benchmarks.calls import Call

# Measured on the card: a copy, and a large bfloat16 product.
_BYTES_PER_MICROSECOND, _FLOPS_PER_MICROSECOND = 3.04e6, 797e6
_CACHES = ("cache", "k_cache", "v_cache")
_STORES = ("pool", "conv_pool", "conv_cache", *_CACHES)
_SPARSELY_READ = ("rel", "raw_qkv")


def microseconds(call: Call) -> float:
    """Every input and output moves once, but of a pool or a cache only the part in use."""
    state, arrays = call.shapes()
    outputs = jax.eval_shape(call.function("reference"), state, arrays)[1]
    given = {
        name: x for name, x in (state | arrays).items() if name not in _STORES + _SPARSELY_READ
    }
    stored, flops = _work(call, outputs[0].shape[-1] if outputs else 0)
    moved = stored + _bytes((given, outputs))
    return round(max(moved / _BYTES_PER_MICROSECOND, flops / _FLOPS_PER_MICROSECOND), 1)


def _work(call: Call, v_dim: int) -> tuple[float, float]:
    """The bytes that move in pools and caches, and the FLOPs of attention."""
    arrays = call.state | call.arrays
    stores = [x for name, x in arrays.items() if name in _STORES]
    if call.op is rj.sparse_latent_attention:
        q, rows = arrays["q"], arrays["rows"]
        read = len(np.unique(rows)) * q.shape[-1] * _bytes(stores) // math.prod(stores[0].shape)
        return read, 2 * rows.size * q.shape[1] * (q.shape[-1] + v_dim)
    if call.op is rj.sparse_mla_indices:  # It has attention's first product alone.
        return _attention(call, 0, _bytes(stores) // math.prod(stores[0].shape[:2]))
    if "layer" in call.options:  # Each projection is a product forward, and two backward.
        weights = sum(math.prod(x.shape) for name, x in arrays.items() if name.endswith("_proj"))
        return 0, 6 * math.prod(arrays["x"].shape[:2]) * weights
    if "pool" in arrays:
        plan = arrays.get("plan")
        requests = plan.capacity.requests if plan else len(arrays["checkpoint_slots"])
        passes = 2 if call.state and plan else 1
        return passes * requests * sum(_bytes(x) // x.shape[0] for x in stores), 0
    row_bytes = sum(_bytes(x) // math.prod(x.shape[:2]) for n, x in arrays.items() if n in _CACHES)
    if call.state:
        return arrays["plan"].capacity.tokens * row_bytes, 0
    if "q" not in arrays or "beta" in arrays:
        return 0, 0
    return _attention(call, v_dim, row_bytes)


def _attention(call: Call, v_dim: int, row_bytes: int) -> tuple[float, float]:
    q, window = call.arrays["q"], call.options.get("window") or math.inf
    if plan := call.arrays.get("plan"):
        with jax.default_device(jax.devices("cpu")[0]):
            lengths, computed = np.array([plan.lengths, plan.computed], np.int64)
    else:
        lengths, computed = np.full(q.shape[0], q.shape[1]), np.zeros(q.shape[0], int)
    pairs = np.array(
        [
            np.minimum(c + 1 + np.arange(n), window).sum()
            for n, c in zip(lengths, computed, strict=True)
        ],
        float,
    )
    keys = lengths + np.minimum(computed, window - 1)
    heads, qk_dim = q.shape[-2:]
    flops = 2 * heads * (qk_dim + v_dim) * pairs
    if up := call.arrays.get("up_projection"):
        size, rank = 2 * math.prod(up.shape), up.shape[0]
        absorbed = size * lengths + 2 * heads * (2 * rank + call.options["rope_dim"]) * pairs
        flops = np.minimum(flops + size * keys, absorbed)
    if "cotangent" in call.arrays:  # The backward pass has two products for each of the forward's.
        flops *= 3
    return float(keys.sum() * row_bytes), float(flops.sum())


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in jax.tree.leaves(tree))
