"""QKVR preparation in `jax.numpy`: the `reference` and `xla` backends."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import in_stack
from pallas_kernels.maths import rounded
from pallas_kernels.qkvr.problem import SLOT, Caches, Inputs, Layout, Tokens
from pallas_kernels.tiles import iota
from recurrent_jax.ops.packed import einsum, float32, keep, put, take


def prepare(
    inputs: Inputs, tokens: Tokens, caches: Caches, *, layout: Layout
) -> tuple[Array, Array, Caches]:
    x, layer, token = inputs.x, inputs.layer, iota(layout.tokens)
    x_q, x_k, x_v, x_r = jnp.split(x, layout.columns, axis=1)

    def norm(u: Array, gain: Array) -> Array:
        return u * lax.rsqrt(jnp.mean(u * u, axis=-1, keepdims=True) + layout.eps) * float32(gain)

    def scaled(y: Array) -> Array:
        if inputs.log_scaling is not None:
            y = rounded(y, x.dtype) * float32(inputs.log_scaling)[:, None, None]
        return y.astype(x.dtype).reshape(-1, y.shape[-1])

    q = scaled(norm(float32(x_q).reshape(layout.tokens, layout.heads, -1), inputs.q_norm))
    rel = float32(x_r).reshape(layout.tokens, layout.heads, -1)
    if inputs.rel_proj is not None:
        rel = einsum("thf,fe->the", rel, inputs.rel_proj, like=x)

    # Keys and values go side by side: [token, 2, head, dim].
    raw = jnp.stack([x_k, x_v], axis=1).reshape(layout.tokens, 2, layout.kv_heads, layout.dim)
    weight = float32(jnp.stack([inputs.k_weight, inputs.v_weight])).reshape(*raw.shape[1:], -1)
    heads = iota(layout.kv_heads) * layout.conv_page_size
    columns = [slice(first, first + layout.dim) for first in (layout.k_offset, layout.v_offset)]
    target, convolves = layout.conv_target(tokens, token, layer)

    # No slot is both written and read. Were the reads first, XLA would copy the cache for them.
    conv_cache = caches.conv
    rows = jnp.where(convolves[:, None], target[:, None] + heads, len(conv_cache))
    for i, c in enumerate(columns):
        conv_cache = conv_cache.at[rows, c].set(raw[:, i].astype(conv_cache.dtype), mode="drop")

    total = jnp.zeros(raw.shape, jnp.float32)
    for tap in range(layout.taps):
        back = layout.taps - 1 - tap
        fresh, cached, source = layout.tap(tokens, token, back, layer)
        u = float32(take(raw, token - back, convolves & fresh))
        if back:
            history = jnp.stack([conv_cache[source[:, None] + heads, c] for c in columns], axis=1)
            u += keep(convolves & cached, float32(history))
        total += weight[..., tap] * u
    y = rounded(total + float32(raw), x.dtype)

    slot, stores = in_stack(tokens.field(SLOT, token), layout.slots, layer, layout.layers)
    k_cache = put(caches.k, slot, stores, rounded(norm(y[:, 0], inputs.k_norm), x.dtype))
    return q, scaled(rel), Caches(conv_cache, k_cache, put(caches.v, slot, stores, y[:, 1]))
