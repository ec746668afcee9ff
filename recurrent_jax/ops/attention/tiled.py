"""Attention a tile of queries at a time, in `jax.numpy`: the `xla` backend.

Tiles visit only the keys in their window, so time and memory are linear in the tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.problem import NO_MAXIMUM, Inputs, Mask, key_count
from pallas_kernels.batch import Batch
from pallas_kernels.tiles import cdiv, iota
from recurrent_jax.ops.attention.keys import gather, most_keys
from recurrent_jax.ops.packed import (
    einsum,
    every_request,
    keep,
    over_requests,
    put,
    repeat,
    split_time,
    take,
)

_QUERIES, _KEYS = 64, 128


class _Softmax(NamedTuple):
    """A running softmax for each `[kv_head, head of its group, query]`."""

    output: Array
    maximum: Array
    total: Array

    @classmethod
    def empty(cls, q: Array, v: Array) -> "_Softmax":
        kv_heads, v_dim = v.shape[-2:]
        zeros = jnp.zeros((kv_heads, q.shape[1] // kv_heads, len(q)), jnp.float32)
        return cls(jnp.zeros((*zeros.shape, v_dim), jnp.float32), zeros + NO_MAXIMUM, zeros)

    def add(self, q: Array, k: Array, v: Array, visible: Array, scale: float) -> "_Softmax":
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
        scores = scale * einsum("qhgd,khd->hgqk", grouped, k, like=q)
        scores = jnp.where(visible, scores, -jnp.inf)
        peak = lax.stop_gradient(jnp.maximum(self.maximum, scores.max(axis=-1)))
        weights, shrink = jnp.exp(scores - peak[..., None]), jnp.exp(self.maximum - peak)
        output = self.output * shrink[..., None] + einsum("hgqk,khd->hgqd", weights, v, like=q)
        return _Softmax(output, peak, self.total * shrink + weights.sum(axis=-1))

    def result(self, q: Array) -> tuple[Array, Array]:
        """The output `[query, head, dim]` and LSE `[query, head]`: 0 and −∞ with no visible key."""
        blind = self.total == 0
        total = jnp.where(blind, 1, self.total)
        out = keep(~blind, self.output / total[..., None]).reshape(q.shape[1], len(q), -1)
        lse = jnp.where(blind, -jnp.inf, self.maximum + jnp.log(total)).reshape(-1, len(q))
        return out.swapaxes(0, 1).astype(q.dtype), lse.T


def dense(
    inputs: Inputs, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Array, Array | None]:
    """Every loop has a static length, which reverse-mode differentiation needs."""
    time, keys = inputs.q.shape[1], inputs.k.shape[1]
    size = min(_QUERIES, time)
    span = mask.span(size, keys)

    def sequence(q: Array, k: Array, v: Array) -> tuple[Array, ...]:
        @jax.checkpoint
        def attend(tile: tuple[Array, Array]) -> tuple[Array, Array]:
            q, own = tile
            low, high = mask.reach(own[0], own[-1], keys)
            first = jnp.minimum(low, keys - span)
            position = first + iota(span)
            wanted = (position >= low) & (position < high)
            ks, vs = (keep(wanted, lax.dynamic_slice_in_dim(x, first, span)) for x in (k, v))
            visible = mask.sees(own[:, None], position)
            return _Softmax.empty(q, v).add(q, ks, vs, visible, scale).result(q)

        tiles = split_time(q, size)
        own = (keys - time + iota(len(tiles) * size)).reshape(-1, size)
        return tuple(x.reshape(-1, *x.shape[2:])[:time] for x in lax.map(attend, (tiles, own)))

    out, lse = jax.vmap(sequence)(inputs.q, inputs.k, inputs.v)
    return out, lse.swapaxes(1, 2) if with_lse else None


def ragged(
    inputs: Inputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Array, Array | None]:
    """One-query requests run side by side; longer ones run a tile at a time."""
    tokens, heads, _ = inputs.q.shape
    requests = every_request(batch)
    start, end = batch.rows(requests)

    def attend(request: Array, first: Array, size: int, active: Array) -> tuple[Array, ...]:
        rows, (_, stop) = first + iota(size), batch.rows(request)
        valid = (rows < stop) & active
        q, count = take(inputs.q, rows, valid), key_count(batch, request)
        own = count - (stop - rows)
        low, high = mask.reach(own[0], own[-1], count)
        block = min(_KEYS, mask.span(size, most_keys(inputs, batch)))

        def fold(i: Array, softmax: _Softmax) -> _Softmax:
            position = low + i * block + iota(block)
            k, v, present = gather(inputs, batch, request, position, position < high)
            return softmax.add(q, k, v, mask.sees(own[:, None], position) & present, scale)

        blocks = jnp.where(active, cdiv(jnp.maximum(high - low, 0), block), 0)
        return rows, valid, *repeat(blocks, fold, _Softmax.empty(q, inputs.v)).result(q)

    def store(carry: tuple[Array, Array], tile: tuple[Array, ...]) -> tuple[Array, Array]:
        rows, valid, out, lse = tile
        return put(carry[0], rows, valid, out), put(carry[1], rows, valid, lse)

    def decodes(some: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, last = batch.rows(some)
        return store(carry, jax.vmap(attend, (0, 0, None, 0))(some, first, 1, last - first == 1))

    def prefills(item: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        request = jnp.searchsorted(passed, item, side="right", method="scan_unrolled")
        first = start[request] + (item - passed[request] + tiles[request]) * size
        return store(carry, attend(request, first, size, jnp.bool_(True)))

    size = min(_QUERIES, batch.longest)
    tiles = jnp.where(end - start > 1, cdiv(end - start, size), 0)
    passed = jnp.cumsum(tiles, dtype=jnp.int32)
    results = (
        jnp.zeros((tokens, heads, inputs.v.shape[-1]), inputs.q.dtype),
        jnp.full((tokens, heads), -jnp.inf, jnp.float32),
    )
    results = over_requests(batch, decodes, results)
    out, lse = repeat(passed[-1], prefills, results) if size > 1 else results
    return out, lse.T if with_lse else None
