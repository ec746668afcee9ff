"""Picks the kernels and the tiles for an attention call."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels import fp8
from pallas_kernels.attention.core import Attention, Outputs, Tiling
from pallas_kernels.attention.decode import MAX_REQUESTS, decode
from pallas_kernels.attention.prefill import prefill
from pallas_kernels.attention.problem import Inputs, Mask
from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device
from pallas_kernels.tiles import tile_size

MAX_DIM = 512


def obstacle(inputs: Inputs, batch: Batch | None = None) -> str | None:
    """Why the kernels cannot take these operands, if they cannot."""
    widest = max(inputs.q.shape[-1], inputs.v.shape[-1])
    if widest > MAX_DIM:
        return f"the head size is {widest}, and the kernel takes {MAX_DIM}"
    if (rows := inputs.q.size // inputs.q.shape[-1]) >= 2**31:
        return f"q has {rows} tokens × heads, and the kernel takes fewer than 2³¹"
    return fp8.obstacle([inputs.k, inputs.v])


def choose_tiling(call: Attention, rows: int, itemsize: int) -> Tiling:
    """The fastest tiles that fit in shared memory, for requests of at most so many rows."""
    qk_width = sum(width for _, width in call.qk_parts)
    if itemsize == 4:  # No tensor cores: every product is unrolled, so tiles stay small.
        return Tiling(32 if rows > 16 and qk_width + call.v_width <= 256 else 16, 16, 4, 1)
    if call.v_width > 256:  # The accumulator must stay in registers.
        best = Tiling(32, 32, 8, 2)
    elif rows <= 64:
        best = Tiling(64, 64, 4, 3)
    elif max(qk_width, call.v_width) <= 128:
        best = Tiling(128, 64, 4, 2)
    else:
        best = Tiling(128, 64, 8, 3)

    def fits(t: Tiling) -> bool:
        elements = t.rows * (qk_width + t.keys) + t.stages * t.keys * (qk_width + call.v_width)
        return elements * itemsize <= current_device().shared_bytes

    smaller = (Tiling(64, 32, 4, 3), Tiling(32, 32, 4, 2), Tiling(16, 16, 4, 2))
    options = (best, dataclasses.replace(best, stages=2), *smaller)
    return next(
        filter(fits, (dataclasses.replace(t, rows=tile_size(rows, 16, t.rows)) for t in options))
    )


def attention(
    inputs: Inputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Float[Array, "tokens heads v_dim"], Float[Array, "heads tokens"] | None]:
    tokens, heads, qk_dim = inputs.q.shape
    key_rows, kv_heads, v_dim = inputs.v.shape
    call = Attention(mask, scale, tokens, heads, kv_heads, qk_dim, v_dim)
    k, v = (fp8.to_pairs(x) if fp8.needs_pairs(x) else x for x in (inputs.k, inputs.v))
    operands = inputs._replace(q=inputs.q.reshape(-1, qk_dim), k=k, v=v)
    outputs = Outputs(
        jax.ShapeDtypeStruct((tokens * heads, v_dim), inputs.q.dtype),
        jax.ShapeDtypeStruct((heads * tokens,), jnp.float32) if with_lse else None,
    )
    itemsize = max(inputs.q.dtype.itemsize, inputs.k.dtype.itemsize)

    # Where keys can far outnumber queries, one-query requests get the kernel that splits keys.
    has_context = batch.page_size > 0 or key_rows > tokens
    decodes = has_context and batch.requests <= MAX_REQUESTS
    if batch.longest > 1 or not decodes:
        tiling = choose_tiling(call, batch.longest * call.group, itemsize)
        outputs = prefill(call, tiling, operands, batch, outputs, shortest=1 + decodes)
    if decodes:
        outputs = decode(call, choose_tiling(call, call.group, itemsize), operands, batch, outputs)
    lse = outputs.lse.reshape(heads, tokens) if with_lse else None
    return outputs.out.reshape(tokens, heads, v_dim), lse
