"""Picks the kernels and the tiles for an attention call."""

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

MAX_DIM = 512


def obstacle(inputs: Inputs, batch: Batch | None = None) -> str | None:
    """Why the kernels cannot take these operands, if they cannot."""
    widest = max(inputs.q.shape[-1], inputs.v.shape[-1])
    if widest > MAX_DIM:
        return f"the head size is {widest}, and the kernel takes {MAX_DIM}"
    if (rows := inputs.q.size // inputs.q.shape[-1]) >= 2**31:
        return f"q has {rows} tokens × heads, and the kernel takes fewer than 2³¹"
    return fp8.obstacle([inputs.k, inputs.v])


def attention(
    inputs: Inputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool, tilings=None, per_core=8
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
    tilings = tilings or (Tiling(128, 64, 8, 3), Tiling(16, 64, 4, 3))

    # Where keys can far outnumber queries, one-query requests get the kernel that splits keys.
    has_context = batch.page_table is not None or key_rows > tokens
    decodes = has_context and batch.requests <= MAX_REQUESTS
    if batch.longest > 1 or not decodes:
        outputs = prefill(call, tilings[0], operands, batch, outputs, shortest=1 + decodes)
    if decodes:
        outputs = decode(call, tilings[1], operands, batch, outputs, per_core=per_core)
    lse = outputs.lse.reshape(heads, tokens) if with_lse else None
    return outputs.out.reshape(tokens, heads, v_dim), lse
