"""MLA's expanded form, a chunk of requests at a time.

A chunk's cache rows are gathered into a workspace, projected up into ordinary keys and values, and
attended. The device packs the chunks, in order and from the true lengths, and splits no request.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.attention import forward
from pallas_kernels.attention.inputs import Mask
from pallas_kernels.batch.table import COUNT, END, KEY_END, KEY_START, START, Batch
from pallas_kernels.common.indexing import iota
from pallas_kernels.mla.absorbed import MLAInputs
from pallas_kernels.mla.expand import expand
from pallas_kernels.mla.gather import gather


def expanded(
    kernel: forward.Kernel,
    operands: MLAInputs,
    batch: Batch,
    key_rows: Int[Array, " requests"],
    *,
    workspace: int,
    fits_all: bool,
    mask: Mask,
    scale: float,
) -> Float[Array, "tokens heads v_dim"]:
    """Writes the output of each request that has `key_rows`, and the padding, and no other rows.

    Args:
        key_rows: How many of its last keys each request's queries see, at most `workspace`.
        fits_all: Whether any batch is one chunk. It then needs no loop, nor its wait for the GPU.
    """
    up, requests = operands.up, iota(batch.requests)

    def next_chunk(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, left = carry
        is_over = jnp.cumsum(left, dtype=jnp.int32) > workspace
        taken = jnp.where(requests < jnp.min(jnp.where(is_over, requests, len(left))), left, 0)
        ends = jnp.cumulative_sum(taken, dtype=jnp.int32, include_initial=True)
        placed = batch.with_fields({KEY_START: ends, KEY_END: jnp.append(ends[1:], ends[-1])})
        latents, rope_keys = gather(operands, placed, workspace)
        keys = expand(latents, up.reshape(len(up), -1), ends[-1])
        packed = operands.expanded(keys.reshape(-1, *up.shape[1:]), rope_keys)
        chunk = _packed_batch(placed, taken > 0)
        out = forward.attention_into(kernel, out, packed, chunk, mask=mask, scale=scale)
        return out, left - taken

    carry = forward.blank_output(operands.expanded(up, None), batch), key_rows
    if fits_all:
        return next_chunk(carry)[0]
    return lax.while_loop(lambda carry: jnp.any(carry[1] > 0), next_chunk, carry)[0]


def _packed_batch(batch: Batch, taken: Array) -> Batch:
    """Describes the requests from the first that is taken to the last, as a batch of packed keys.

    Queries keep their rows, and a request that is not taken has none.
    """
    last = jnp.max(jnp.where(taken, iota(batch.requests) + 1, 0))
    first = jnp.argmax(taken).astype(jnp.int32)
    request = jnp.minimum(first + iota(batch.requests + 1), last)
    start, end = batch.rows(request)
    fields = {
        START: start,
        END: jnp.where(jnp.append(taken, False)[request], end, start),
        KEY_START: batch.field(KEY_START, request),
        KEY_END: batch.field(KEY_END, request),
        COUNT: jnp.full_like(request, last - first),
    }
    return dataclasses.replace(batch.with_fields(fields), page_size=0, layer=None)
