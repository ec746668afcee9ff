"""Attention one query at a time, in float32."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.inputs import AttentionInputs, Mask, failed, key_count, most_keys
from pallas_kernels.batch.table import Batch, nan_if, owners
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import widened
from recurrent_jax.ops.attention.keys import bias, gather
from recurrent_jax.ops.attention.scores import capped, with_sinks, with_terms
from recurrent_jax.ops.packed import keep

_GATHERED_ELEMENTS = 2**28  # Queries run side by side while their keys stay under this.


def attention(
    inputs: AttentionInputs,
    batch: Batch,
    *,
    mask: Mask,
    scale: float,
    with_lse: bool,
    mapped: int = 1,
) -> tuple[Array, Array | None]:
    """Attends packed or paged keys. `mapped` is the size of any `vmap` around this."""
    tokens, heads, qk_dim = inputs.q.shape
    kv_heads, v_dim = inputs.k.shape[1], inputs.v_dim
    span = mask.span(1, most_keys(inputs, batch))

    def attend(row: Array) -> tuple[Array, Array]:
        request = jnp.minimum(owners(batch, row), batch.requests - 1)
        _, end = batch.rows(request)
        count = key_count(batch, request)
        own = count - (end - row)
        position = mask.visible_range(own, own, count)[0] + iota(span)
        wanted = mask.sees(own, position) & (position < count) & (row < end)
        k, v, visible = gather(inputs, batch, request, position, wanted)
        q = keep(row < end, widened(inputs.q[row])).reshape(kv_heads, -1, qk_dim)

        scores = capped(scale * jnp.sum(q * k[:, :, None], axis=-1), inputs.soft_cap)
        if (extra := bias(inputs, row[None], row[None] < end, own - position[None])) is not None:
            scores += extra[0].T.reshape(scores.shape)
        by_head = scores.reshape(span, 1, heads).T
        scores = with_terms(inputs.terms, by_head, row[None], position).T.reshape(scores.shape)
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
        # With no visible key the softmax is taken over zeros, which keeps its gradient finite.
        sees = (scores != -jnp.inf).any(axis=0)
        scores = jnp.where(sees, scores, 0)
        out = jnp.sum(jax.nn.softmax(scores, axis=0)[..., None] * v[:, :, None], axis=0)
        lse = jnp.where(sees, jax.nn.logsumexp(scores, axis=0), -jnp.inf)
        out = keep(sees, out).reshape(heads, v_dim)
        out, lse = with_sinks(out, lse.ravel(), inputs.sinks)
        mark = nan_if(failed(batch, request) & (row < end))
        return (out + mark).astype(inputs.dtype), jnp.where(row < end, lse + mark, -jnp.inf)

    together = min(tokens, max(1, _GATHERED_ELEMENTS // (mapped * span * heads * (qk_dim + v_dim))))
    rows = iota(-(-tokens // together) * together).reshape(-1, together)
    out, lse = (x.reshape(-1, *x.shape[2:])[:tokens] for x in lax.map(jax.vmap(attend), rows))
    return out, lse.T if with_lse else None
