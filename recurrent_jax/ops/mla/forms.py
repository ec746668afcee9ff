"""The forms of MLA, each on any backend's attention.

Absorbed, a query is moved into the latent space and attends the cache's rows as they are. Expanded,
the rows are projected up into ordinary keys and values, which costs less for many queries.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import Mask
from pallas_kernels.batch.table import (
    COMPUTED,
    COUNT,
    END,
    KEY_END,
    KEY_START,
    START,
    Batch,
    owners,
)
from pallas_kernels.common.indexing import cdiv, div, iota
from pallas_kernels.mla.absorbed import MLAInputs, MLASteps, absorbed
from recurrent_jax.ops.attention import reference, tiled
from recurrent_jax.ops.packed import float32, narrow_einsum, put, repeat, take
from recurrent_jax.plans.mla_chunks import MLAChunk, MLAChunkPlan, most_rows

_DECODE_TOKENS = 256  # The most that a mixed batch absorbs at once.


def exact(operands: MLAInputs, batch: Batch, chunks: Any = None, **options: Any) -> Array:
    """Runs the absorbed form in float32, as the `reference` backend. It ignores the chunks."""
    wide = dataclasses.replace(operands, q=float32(operands.q), up=float32(operands.up))
    steps = _XLA._replace(attend=reference.attention)
    return absorbed(steps, wide, batch, **options).astype(operands.up.dtype)


def mixed(
    steps: MLASteps,
    operands: MLAInputs,
    batch: Batch,
    chunks: MLAChunkPlan,
    *,
    mask: Mask,
    scale: float,
) -> Array:
    """Expands the requests that the chunks hold, and absorbs all others.

    Those are the decodes; and any request with holes, or with more keys than were planned.
    """
    q, up = operands.q, operands.up
    requests, whole = iota(batch.requests), ~_has_holes(batch, mask)

    def expand_chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, done = carry
        chunk = chunks.chunk(index)
        request = jnp.minimum(chunk.requests[0] + requests, batch.requests - 1)
        taken = (jnp.diff(chunk.cu_k) > 0) & whole[request]
        latents, rope_keys = _gather(operands, batch, chunk)
        keys = steps.expand(latents, up.reshape(len(up), -1), chunk.cu_k[-1])
        packed = operands.expanded(keys.reshape(-1, *up.shape[1:]), rope_keys[:, None])
        out = steps.attend_into(
            out, packed, _chunk_batch(batch, chunk, taken), mask=mask, scale=scale
        )
        return out, put(done, request, taken, taken)

    carry = steps.blank(operands.expanded(up, None), batch), jnp.zeros(batch.requests, jnp.bool_)
    if most_rows(chunks.capacity, chunks.window, batch.requests) <= chunks.workspace:
        out, done = expand_chunk(jnp.int32(0), carry)
    else:
        out, done = repeat(chunks.count, expand_chunk, carry)

    start, end = batch.rows(requests)
    ends = jnp.cumulative_sum(jnp.where(done, 0, end - start), include_initial=True)
    ends = ends.astype(jnp.int32)
    longest = max(chunks.decode_tokens, 1)
    size = min(len(q), batch.requests * longest, _DECODE_TOKENS, chunks.workspace)

    def absorb_group(index: Array, out: Array) -> Array:
        group, rows, real = _group_batch(batch, ends - index * size, size)
        some = dataclasses.replace(operands, q=take(q, rows, real))
        result = absorbed(steps, some, group, mask=mask, scale=scale)
        return put(out, rows, real, result)

    return repeat(cdiv(ends[-1], size), absorb_group, out)


def _product(formula: str, a: Array, b: Array) -> Array:
    return narrow_einsum(formula, a, b).astype(a.dtype)


def _has_holes(batch: Batch, mask: Mask) -> Array:
    """Flags each request whose queries see a key in a hole, or past the page table."""
    request = iota(batch.requests)[:, None]
    start, end = batch.rows(request)
    computed = batch.field(COMPUTED, request)
    low, high = mask.visible_range(computed, computed + end - start - 1, computed + end - start)
    most = mask.span(batch.longest, batch.pages_per_request * batch.page_size)
    position = (div(low, batch.page_size) + iota(most // batch.page_size + 2)) * batch.page_size
    return jnp.any((position < high) & ~batch.cache_rows(request, position)[1], axis=1)


def _gather(operands: MLAInputs, batch: Batch, chunk: MLAChunk) -> list[Array]:
    """Gathers the chunk's latents and rotary keys, with zeros in its surplus rows."""
    row, owner, rank = iota(len(chunk.token_to_seq)), chunk.token_to_seq, len(operands.up)
    position = chunk.starts[owner] + row - chunk.cu_k[owner]
    request = jnp.minimum(chunk.requests[0] + owner, batch.requests - 1)
    source, present = batch.cache_rows(request, position)
    present &= row < chunk.cu_k[-1]
    found = float32(take(operands.cache, source, present)[:, 0, : rank + operands.rope_dim])
    if operands.cache_scale is not None:
        found *= operands.cache_scale[0]
    return jnp.split(found.astype(operands.up.dtype), [rank], axis=1)


def _chunk_batch(batch: Batch, chunk: MLAChunk, taken: Array) -> Batch:
    """Describes a chunk as a batch of packed keys, whose queries keep their rows."""
    starts = chunk.query_rows[0] + chunk.cu_q
    fields = {
        START: starts,
        END: starts + jnp.pad(jnp.where(taken, jnp.diff(starts), 0), (0, 1)),
        KEY_START: chunk.cu_k,
        KEY_END: chunk.cu_k[1:],
        COUNT: chunk.requests[1:] - chunk.requests[0],
    }
    return dataclasses.replace(batch.with_fields(fields), page_size=0, layer=None)


def _group_batch(batch: Batch, ends: Array, size: int) -> tuple[Batch, Array, Array]:
    """Returns `size` of the absorbed tokens as a batch, their packed rows, and which are real.

    Args:
        ends: The running count of absorbed tokens, less those of earlier groups.
    """
    starts, earlier = jnp.clip(ends, 0, size), jnp.maximum(-ends[:-1], 0)
    fields = {START: starts, END: jnp.append(starts[1:], starts[-1:])}
    fields[COMPUTED] = batch.column(COMPUTED) + earlier
    group = dataclasses.replace(batch.with_fields(fields), longest=min(batch.longest, size))
    token = iota(size)
    request = jnp.minimum(owners(group, token), batch.requests - 1)
    return group, batch.field(START, request) + token - ends[request], token < starts[-1]


def _absorb(q: Array, up: Array, nope_dim: int) -> Array:
    nope, rope = jnp.split(q.astype(up.dtype), [nope_dim], axis=-1)
    return jnp.concatenate([_product("thn,lhn->thl", nope, up[..., :nope_dim]), rope], axis=-1)


_XLA = MLASteps(
    absorb=_absorb,
    attend=tiled.ragged,
    project=lambda latents, up, nope_dim: _product("thl,lhv->thv", latents, up[..., nope_dim:]),
    blank=tiled.blank_output,
    expand=lambda latents, up, _: _product("ml,lc->mc", latents, up),
    attend_into=tiled.attention_into,
)
xla_absorbed, xla_mixed = functools.partial(absorbed, _XLA), functools.partial(mixed, _XLA)
