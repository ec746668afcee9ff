"""QKVR preparation in `jax.numpy`: the `reference` and `xla` backends."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.table import in_stack
from pallas_kernels.batch.tokens import SLOT, Tokens
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import rounded, widened
from pallas_kernels.qkvr.inputs import Caches, QKVRInputs, QKVRSizes
from recurrent_jax.ops.packed import einsum, keep, put, take


def prepare(
    inputs: QKVRInputs, tokens: Tokens, caches: Caches, *, sizes: QKVRSizes
) -> tuple[Array, Array, Caches]:
    x, layer, token = inputs.x, inputs.layer, iota(sizes.tokens)
    x_q, x_k, x_v, x_r = jnp.split(x, sizes.columns, axis=1)

    def norm(u: Array, gain: Array) -> Array:
        return u * lax.rsqrt(jnp.mean(u * u, axis=-1, keepdims=True) + sizes.eps) * widened(gain)

    def scaled(y: Array) -> Array:
        if inputs.log_scaling is not None:
            y = rounded(y, x.dtype) * widened(inputs.log_scaling)[:, None, None]
        return keep(tokens.is_used(token), y).astype(x.dtype).reshape(-1, y.shape[-1])

    q = scaled(norm(widened(x_q).reshape(sizes.tokens, sizes.heads, -1), inputs.q_norm))
    rel = widened(x_r).reshape(sizes.tokens, sizes.heads, -1)
    if inputs.rel_proj is not None:
        rel = einsum("thf,fe->the", rel, inputs.rel_proj, like=x)

    # Keys and values go side by side: [token, 2, head, dim].
    raw = jnp.stack([x_k, x_v], axis=1).reshape(sizes.tokens, 2, sizes.kv_heads, sizes.dim)
    weight = widened(jnp.stack([inputs.k_weight, inputs.v_weight])).reshape(*raw.shape[1:], -1)
    heads = iota(sizes.kv_heads) * sizes.conv_page_size
    columns = [slice(first, first + sizes.dim) for first in (sizes.k_offset, sizes.v_offset)]
    target, convolves = sizes.conv_target(tokens, token, layer)

    # No slot is both written and read. Were the reads first, XLA would copy the cache for them.
    conv_cache = caches.conv
    rows = jnp.where(convolves[:, None], target[:, None] + heads, len(conv_cache))
    for i, c in enumerate(columns):
        conv_cache = conv_cache.at[rows, c].set(raw[:, i].astype(conv_cache.dtype), mode="drop")

    total = jnp.zeros(raw.shape, jnp.float32)
    for tap in range(sizes.taps):
        back = sizes.taps - 1 - tap
        fresh, cached, source = sizes.tap(tokens, token, back, layer)
        u = widened(take(raw, token - back, convolves & fresh))
        if back:
            history = jnp.stack([conv_cache[source[:, None] + heads, c] for c in columns], axis=1)
            u += keep(convolves & cached, widened(history))
        total += weight[..., tap] * u
    y = rounded(total + widened(raw), x.dtype)

    slot, stores = in_stack(tokens.field(SLOT, token), sizes.slots, layer, sizes.layers)
    k_cache = put(caches.k, slot, stores, rounded(norm(y[:, 0], inputs.k_norm), x.dtype))
    return q, scaled(rel), Caches(conv_cache, k_cache, put(caches.v, slot, stores, y[:, 1]))
