"""Attention a tile of queries at a time, in `jax.numpy`: the `xla` backend.

Tiles visit only the keys in their window, so time and memory are linear in the tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.inputs import (
    NO_MAXIMUM,
    AttentionInputs,
    Mask,
    failed,
    key_count,
    most_keys,
)
from pallas_kernels.batch.table import Batch, nan_if
from pallas_kernels.common.indexing import cdiv, iota
from pallas_kernels.common.maths import widened
from recurrent_jax.ops.attention.keys import bias, gather
from recurrent_jax.ops.attention.scores import add_scores, capped, over_rows, with_sinks, with_terms
from recurrent_jax.ops.documents import map_tiles, tile_bounds
from recurrent_jax.ops.packed import (
    RequestTiles,
    einsum,
    every_request,
    keep,
    over_requests,
    put,
    repeat,
    split_time,
    take,
)
from recurrent_jax.ops.varying import vary

_QUERIES, _KEYS = 64, 128
_Results: TypeAlias = tuple[Array, Array | None]  # The output, and the LSE as [tokens, heads].


class _Softmax(NamedTuple):
    """The state of an online softmax, for each `[kv_head, head of its group, query]`."""

    output: Array
    maximum: Array
    total: Array

    @classmethod
    def empty(cls, q: Array, kv_heads: int, v_dim: int) -> "_Softmax":
        zeros = jnp.zeros((kv_heads, q.shape[1] // kv_heads, len(q)), jnp.float32)
        return cls(jnp.zeros((*zeros.shape, v_dim), jnp.float32), zeros + NO_MAXIMUM, zeros)

    def add(
        self,
        q: Array,
        k: Array,
        v: Array,
        visible: Array,
        scale: float,
        soft_cap: float | None,
        adjust: Callable[[Array], Array] = lambda logits: logits,
    ) -> "_Softmax":
        """Adds a block of keys. The products have float32's precision only if `q` is float32.

        A gradient needs that: its terms cancel any offset that the keys share, and TF32's do not.
        `adjust` applies any bias or mask to the logits `[head, query, key]`.
        """
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
        scores = capped(scale * einsum("qhgd,khd->hgqk", grouped, k, like=q), soft_cap)
        scores = adjust(lax.collapse(scores, 0, 2)).reshape(scores.shape)
        scores = jnp.where(visible, scores, -jnp.inf)
        return _Softmax(*add_scores(self, scores, lambda p: einsum("hgqk,khd->hgqd", p, v, like=q)))

    def result(self, q: Array, sinks: Array | None) -> tuple[Array, Array]:
        """Returns the output `[query, head, dim]` and the LSE `[query, head]`.

        For a query that sees no key they are 0, and its sink or else −∞.
        """
        blind = self.total == 0
        total = jnp.where(blind, 1, self.total)
        out = keep(~blind, self.output / total[..., None]).reshape(q.shape[1], len(q), -1)
        lse = jnp.where(blind, -jnp.inf, self.maximum + jnp.log(total)).reshape(-1, len(q))
        out, lse = with_sinks(out.swapaxes(0, 1), lse.T, sinks)
        return out.astype(q.dtype), lse


def dense(
    inputs: AttentionInputs,
    starts: Array | None,
    *,
    mask: Mask,
    scale: float,
    with_lse: bool,
) -> tuple[Array, Array | None]:
    """Attends a dense batch. Every loop has a static length, which reverse mode needs."""
    assert inputs.v is not None
    time, keys = inputs.q.shape[1], inputs.k.shape[1]
    size = min(_QUERIES, time)
    documents, mixed = tile_bounds(starts, size)

    def sequence(q: Array, k: Array, v: Array, documents: Any, terms: Any) -> tuple[Array, ...]:
        def attend(tile: tuple[Array, Array, Any]) -> tuple[Array, Array]:
            q, own, document = tile
            span = mask.span(len(q), keys)
            low, high = mask.visible_range(own[0], own[-1], keys)
            first = jnp.minimum(low, keys - span)
            position = first + iota(span)
            visible = mask.sees(own[:, None], position)
            wanted = (position >= low) & (position < high)
            if document:
                wanted &= (position >= document[0][0]) & (position < document[1][0])
                visible &= wanted
            ks, vs = (keep(wanted, lax.dynamic_slice_in_dim(x, first, span)) for x in (k, v))
            adjust = functools.partial(
                with_terms, terms, queries=own - (keys - time), keys=position
            )
            empty = _Softmax.empty(q, *v.shape[1:])
            softmax = empty.add(widened(q), ks, vs, visible, scale, inputs.soft_cap, adjust)
            return softmax.result(q, inputs.sinks)

        tiles = split_time(q, size)
        own = (keys - time + iota(len(tiles) * size)).reshape(-1, size)
        results = map_tiles(attend, (tiles, own, documents), mixed)
        return tuple(x.reshape(-1, *x.shape[2:])[:time] for x in results)

    out, lse = over_rows(sequence, inputs, documents)
    return out, lse.swapaxes(1, 2) if with_lse else None


def documents(
    inputs: AttentionInputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Array, Array | None]:
    """Computes `ragged` on packed keys, in a form that reverse mode can differentiate.

    Each tile reads as many keys as its window could hold. With none, that is all the rows of `k`.
    """
    size = min(_QUERIES, batch.longest)
    tiling, span = RequestTiles.of(batch, len(inputs.q), size), mask.span(size, len(inputs.k))

    @jax.checkpoint
    def attend(tile: tuple[Array, ...]) -> tuple[Array, Array]:
        q, request, rows, valid = tile
        count = key_count(batch, request)
        own = count - (batch.rows(request)[1] - rows)
        low, high = mask.visible_range(own[0], own[-1], count)
        position = low + iota(span)
        k, v, present = gather(inputs, batch, request, position, position < high)
        visible = mask.sees(own[:, None], position) & present & valid[:, None]
        empty = _Softmax.empty(q, *v.shape[1:])
        softmax = empty.add(widened(q), k, v, visible, scale, inputs.soft_cap)
        return softmax.result(q, inputs.sinks)

    out, lse = lax.map(attend, (tiling.split(inputs.q), tiling.request, tiling.rows, tiling.valid))
    lse = jnp.where(tiling.places >= 0, tiling.join(lse).T, -jnp.inf)
    return tiling.join(out), lse if with_lse else None


def ragged(
    inputs: AttentionInputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Array, Array | None]:
    """Attends packed or paged keys, in loops whose lengths follow the batch."""
    lse = jnp.full(inputs.q.shape[:2], -jnp.inf, jnp.float32) if with_lse else None
    out, lse = _fill((blank_output(inputs, batch), lse), inputs, batch, mask, scale)
    return out, None if lse is None else lse.T


def blank_output(inputs: AttentionInputs, batch: Batch) -> Array:
    return jnp.zeros((*inputs.q.shape[:2], inputs.v_dim), inputs.dtype)


def _fill(
    results: _Results, inputs: AttentionInputs, batch: Batch, mask: Mask, scale: float
) -> _Results:
    """Writes each request's results. Decodes run side by side, and prefills a tile at a time."""
    requests = every_request(batch)
    start, end = batch.rows(requests)

    def attend(request: Array, first: Array, size: int, active: Array) -> tuple[Array, ...]:
        rows, (_, stop) = first + iota(size), batch.rows(request)
        valid = (rows < stop) & active
        q, count = take(inputs.q, rows, valid).astype(inputs.dtype), key_count(batch, request)
        own = count - (stop - rows)
        low, high = mask.visible_range(own[0], own[-1], count)
        block = min(_KEYS, mask.span(size, most_keys(inputs, batch)))

        def fold(i: Array, softmax: _Softmax) -> _Softmax:
            position = low + i * block + iota(block)
            k, v, present = gather(inputs, batch, request, position, position < high)
            extra = bias(inputs, rows, valid, own[:, None] - position)
            visible = mask.sees(own[:, None], position) & present

            def adjust(logits: Array) -> Array:
                return logits if extra is None else logits + extra.swapaxes(0, 1)

            return softmax.add(q, k, v, visible, scale, inputs.soft_cap, adjust)

        blocks = jnp.where(active, cdiv(jnp.maximum(high - low, 0), block), 0)
        empty = vary(_Softmax.empty(q, inputs.k.shape[1], inputs.v_dim), like=q)
        softmax = repeat(blocks, fold, empty)
        total = softmax.total + nan_if(failed(batch, request))
        return rows, valid, *softmax._replace(total=total).result(q, inputs.sinks)

    def store(carry: _Results, tile: tuple[Array, ...]) -> _Results:
        (outs, lses), (rows, valid, out, lse) = carry, tile
        return put(outs, rows, valid, out), None if lses is None else put(lses, rows, valid, lse)

    def decodes(some: Array, carry: _Results) -> _Results:
        first, last = batch.rows(some)
        return store(carry, jax.vmap(attend, (0, 0, None, 0))(some, first, 1, last - first == 1))

    def prefills(item: Array, carry: _Results) -> _Results:
        request = jnp.searchsorted(passed, item, side="right", method="scan_unrolled")
        first = start[request] + (item - passed[request] + tiles[request]) * size
        return store(carry, attend(request, first, size, jnp.bool_(True)))

    size = min(_QUERIES, batch.longest)
    tiles = jnp.where(end - start > 1, cdiv(end - start, size), 0)
    passed = jnp.cumsum(tiles, dtype=jnp.int32)
    results = over_requests(batch, decodes, vary(results, like=inputs))
    return repeat(passed[-1], prefills, results) if size > 1 else results
