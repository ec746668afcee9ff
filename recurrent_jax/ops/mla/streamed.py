"""The expanded form of MLA on `xla`, which has no workspace.

Each block of a request's keys is projected up once, and added to the online softmax of every query
that sees it. So the time follows the true lengths, and the memory the tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import NO_MAXIMUM, Mask
from pallas_kernels.batch.table import COMPUTED, Batch
from pallas_kernels.common.indexing import cdiv, iota
from pallas_kernels.common.maths import widened
from pallas_kernels.mla.absorbed import MLAInputs
from recurrent_jax.ops.attention.scores import SoftmaxState, add_scores
from recurrent_jax.ops.packed import einsum, narrow_einsum, put, repeat, take
from recurrent_jax.ops.varying import vary

_QUERIES, _KEYS = 64, 128


def streamed(
    operands: MLAInputs, batch: Batch, key_rows: Array, *, mask: Mask, scale: float, **_: Any
) -> Array:
    """Returns the output of each request that has `key_rows`, and zeros in the other rows."""
    q, up = operands.q, operands.up
    size = min(_QUERIES, batch.longest)
    block = min(_KEYS, mask.span(batch.longest, batch.most_cached))
    blocks = cdiv(key_rows, block)
    passed = jnp.cumsum(blocks, dtype=jnp.int32)

    def add_block(item: Array, state: SoftmaxState) -> SoftmaxState:
        request = jnp.searchsorted(passed, item, side="right", method="scan_unrolled")
        (start, end), computed = batch.rows(request), batch.field(COMPUTED, request)
        total = computed + end - start
        first = total - key_rows[request] + (item - passed[request] + blocks[request]) * block
        position = first + iota(block)
        k, v = _expand(operands, batch, request, position, position < total)
        # The positions of the queries that see any of the block.
        low = jnp.maximum(first, computed)
        high = total if mask.behind is None else jnp.minimum(total, first + block + mask.behind)

        def add_tile(i: Array, state: SoftmaxState) -> SoftmaxState:
            own = low + i * size + iota(size)
            rows, valid = start + own - computed, own < high
            queries, before = jax.tree.map(lambda x: take(x, rows, valid), (q, state))
            scores = scale * einsum("qhd,khd->qhk", queries, k, like=k)
            visible = mask.sees(own[:, None], position)[:, None]
            scores = jnp.where(visible, scores, -jnp.inf)
            after = add_scores(before, scores, lambda p: einsum("qhk,khd->qhd", p, v, like=v))
            state = jax.tree.map(lambda x, y: put(x, rows, valid, y), state, after)
            return state

        return repeat(cdiv(high - low, size), add_tile, state)

    zeros = jnp.zeros(q.shape[:2], jnp.float32)
    output = jnp.zeros((*zeros.shape, up.shape[-1] - operands.nope_dim), jnp.float32)
    empty = vary((output, zeros + NO_MAXIMUM, zeros), like=operands)
    output, _maximum, total = repeat(passed[-1], add_block, empty)
    return (output / jnp.where(total == 0, 1, total)[..., None]).astype(up.dtype)


def _expand(
    operands: MLAInputs, batch: Batch, request: Array, position: Array, wanted: Array
) -> tuple[Array, Array]:
    """Returns the keys and values `[positions, heads, size]`, with zeros where not `wanted`."""
    up, (source, present) = operands.up, batch.cache_rows(request, position)
    found = widened(take(operands.cache, source, present & wanted))
    if operands.cache_scale is not None:
        found *= operands.cache_scale[0]
    latents, rope, _ = jnp.split(found.astype(up.dtype), [len(up), len(up) + operands.rope_dim], 2)
    projected = narrow_einsum("kl,lhd->khd", latents[:, 0], up).astype(up.dtype)
    nope, v = jnp.split(projected, [operands.nope_dim], axis=-1)
    return jnp.concatenate([nope, jnp.broadcast_to(rope, (*v.shape[:2], rope.shape[-1]))], -1), v
