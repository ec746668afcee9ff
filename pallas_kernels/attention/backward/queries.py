"""dQ = scale·dS·K. A program takes a tile of queries through its keys, as in the forward pass.

The grid is (KV head, worker).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.backward import residue
from pallas_kernels.attention.backward.normalisers import Normalisers
from pallas_kernels.attention.backward.tuning import BackwardTiling
from pallas_kernels.attention.backward.weights import (
    BackwardInputs,
    QueryTerms,
    final_scale,
    products,
    weights,
    with_gain,
)
from pallas_kernels.attention.call import AttentionCall, KeyBlock, QueryTile
from pallas_kernels.attention.inputs import key_rows
from pallas_kernels.attention.terms import with_tile_terms
from pallas_kernels.batch.schedule import Tiles
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.maths import dot
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load, load_f32, span, store

_ONES = 16  # The tensor cores sum rows, by a product with so many columns of ones.


class _Totals(NamedTuple):
    d_q: list[Array]  # By parts of its columns.
    rounded: Array  # Each column is the sum of a row's rounded dS. float32 leaves it at 0.
    sums: list[Array]  # Those of `residue.summands`.
    anchor: Array  # The position of a key that each row sees, for its residue.


def vjp(
    call: AttentionCall,
    tiling: BackwardTiling,
    operands: BackwardInputs,
    normalisers: Normalisers,
    terms: QueryTerms,
    batch: Batch,
    earlier: Array | None,
) -> tuple[Array, Array]:
    """Returns dQ as `[tokens · heads, qk_dim]`, and each query's mean.

    It replaces an `earlier` dQ if there are shifts, and otherwise writes neither.
    """
    tiles = normalisers.tiles(Tiles.of(batch, call.tokens, tiling.held, call.group), call.kv_heads)
    programs, is_rounded = tiles.workers * call.kv_heads, call.itemsize < 4

    def kernel(
        program: Array,
        operands: BackwardInputs,
        normalisers: Normalisers,
        terms: QueryTerms,
        batch: Batch,
        d_q: Ref,
        means: Ref,
    ) -> None:
        kv_head, worker = divide(program, tiles.workers)
        parts = [span(*part) for part in call.qk_parts]
        columns = block(0, call.v_width, call.v_dim)

        def run(request: Array, first: Array) -> None:
            queries = QueryTile.locate(call, batch, request, kv_head, first, tiling.held)
            rows = queries.rows(call)
            by_head = Axis(queries.head * call.tokens + queries.token, queries.valid)
            q = [load(operands.q, rows, part) for part in parts]
            d_out = load(operands.d_out, rows, columns)
            vectors = normalisers.log2_sum, terms.d_lse, terms.sink_weight
            log2_sum, d_lse, sink_weight = jax.tree.map(lambda x: load(x, by_head), vectors)
            shift = None if normalisers.shift is None else load(normalisers.shift, by_head)[:, None]
            mean = jnp.sum(load_f32(terms.out, rows, columns) * d_out, axis=1)
            if d_lse is not None:
                mean -= d_lse
            store(means, by_head, value=mean)

            low, high = call.mask.visible_range(queries.oldest, queries.newest, queries.keys)

            def add_block(i: Array, totals: _Totals) -> _Totals:
                d, rounded, sums, anchor = totals
                first_key = low + i * tiling.block
                keys = KeyBlock.locate(batch, request, first_key, tiling.block, low, high)
                k = [load(operands.k, keys.rows, kv_head, part) for part in parts]
                v = load(operands.v, keys.rows, kv_head, columns)
                scores = with_tile_terms(call, operands.terms, batch, products(q, k), queries, keys)
                excess = with_gain(operands.gain, dot(d_out, v.T) - mean[:, None])
                visible = call.mask.sees(queries.position[:, None], keys.position[None, :])
                if call.mask.ahead != 0:  # A causal mask already hides what is past the last key.
                    visible &= keys.wanted
                rebuilt = weights(call, scores, log2_sum[:, None], shift, visible)
                d_scores = rebuilt.d_scores(excess).astype(call.dtype)
                if is_rounded:
                    rounded += dot(d_scores, jnp.ones((tiling.block, _ONES), call.dtype))
                    added = residue.summands(rebuilt, excess)
                    sums = [
                        total + jnp.sum(x, axis=1) for total, x in zip(sums, added, strict=True)
                    ]
                if is_rounded and operands.terms is not None:  # They may hide a row's own key.
                    seen = jnp.where(rebuilt.p > 0, keys.position[None, :], -1)
                    anchor = jnp.maximum(anchor, jnp.max(seen, axis=1))
                d = [total + dot(d_scores, x) for total, x in zip(d, k, strict=True)]
                return _Totals(d, rounded, sums, anchor)

            anchor = jnp.full_like(queries.position, -1)
            if operands.terms is None:  # The key at the row's own position, or else the nearest.
                oldest, end = call.mask.visible_range(
                    queries.position, queries.position, queries.keys
                )
                anchor = jnp.where(oldest < end, jnp.maximum(queries.position, 0), -1)
            zeros = [jnp.zeros(x.shape, jnp.float32) for x in q]
            sums = [jnp.zeros_like(mean)] * (is_rounded * residue.count_summands(call))
            empty = _Totals(zeros, jnp.zeros((tiling.held, _ONES), jnp.float32), sums, anchor)
            blocks = cdiv(jnp.maximum(high - low, 0), tiling.block)
            totals, rounded, sums, anchor = lax.fori_loop(jnp.int32(0), blocks, add_block, empty)

            expected = with_gain(operands.gain, residue.expected_sum(mean, d_lse, sink_weight))
            anchors = Axis(key_rows(batch, request, anchor)[0], queries.valid & (anchor >= 0))
            for part, total in zip(parts, totals, strict=True):
                if is_rounded:
                    key = load_f32(operands.k, anchors, kv_head, part)
                    total -= (
                        residue.residue(jnp.sum(rounded, axis=1) / _ONES, sums, expected)[:, None]
                        * key
                    )
                store(d_q, rows, part, value=total * final_scale(call, operands.gain))

        pl.when(normalisers.is_wanted)(lambda: tiles.visit(batch, worker, run, backwards=True))
        for part in parts:
            used_rows = batch.tokens * call.heads
            fill_rows(d_q, used_rows, len(d_q), part, worker=program, workers=programs)

    results = launch(
        kernel,
        name="attention_query_gradients",
        inputs={"operands": operands, "normalisers": normalisers, "terms": terms, "batch": batch},
        outputs={
            "d_q": jax.ShapeDtypeStruct(operands.q.shape, call.dtype)
            if earlier is None
            else earlier,
            "means": jax.ShapeDtypeStruct((call.heads * call.tokens,), jnp.float32),
        },
        programs=programs,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return results["d_q"], results["means"]
