"""dK = scale·dSᵀ·Q and dV = Pᵀ·dO. A program takes a tile of keys through the queries that see it.

There is a program for each worker and KV head, and it sums over that head's query heads itself.
Scores are built as [key, query], so that they are left operands, which Hopper reads from registers.
"""

import dataclasses
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.backward.normalisers import Normalisers
from pallas_kernels.attention.backward.tuning import BackwardTiling
from pallas_kernels.attention.backward.weights import (
    BackwardInputs,
    final_scale,
    products,
    weights,
    with_gain,
)
from pallas_kernels.attention.call import AttentionCall, KeyBlock
from pallas_kernels.attention.inputs import key_count
from pallas_kernels.attention.terms import with_terms
from pallas_kernels.batch.schedule import Tiles
from pallas_kernels.batch.table import COUNT, END, KEY_END, KEY_START, START, Batch
from pallas_kernels.common.indexing import cdiv, divide, iota, tile_size
from pallas_kernels.common.maths import dot
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load, span, store

_Totals: TypeAlias = tuple[list[Array], Array]  # The parts of dK, and dV.


def vjp(
    call: AttentionCall,
    tiling: BackwardTiling,
    operands: BackwardInputs,
    normalisers: Normalisers,
    means: Array,
    batch: Batch,
    wanted: str,
    earlier: dict[str, Array],
) -> dict[str, Array]:
    """Returns by name the cotangents that are `wanted`: "k", "v", or both for "kv".

    They replace any that are in `earlier`, if there are shifts.
    """
    key_tokens = len(operands.k)
    by_keys = batch_of_keys(batch, key_tokens)
    tiles = normalisers.tiles(Tiles.of(by_keys, key_tokens, tiling.held, 1), call.kv_heads)

    def kernel(
        program: Array,
        operands: BackwardInputs,
        normalisers: Normalisers,
        means: Ref,
        batch: Batch,
        by_keys: Batch,
        d: dict[str, Ref],
    ) -> None:
        if call.mask.behind is None:  # Early keys have the most queries, so they start first.
            worker, kv_head = divide(program, call.kv_heads)
        else:  # Tiles take equally long, and neighbours in one head share their queries in L2.
            kv_head, worker = divide(program, tiles.workers)

        def run(request: Array, first: Array) -> None:
            parts = [span(*part) for part in call.qk_parts]
            columns = block(0, call.v_width, call.v_dim)
            start, end = batch.rows(request)
            count = key_count(batch, request)
            origin = count - (end - start)  # The position of the first query.
            keys = KeyBlock.locate(batch, request, first, tiling.held, first, count)
            oldest_seen, _ = call.mask.visible_range(
                origin, origin, count
            )  # Older keys may hold NaN.
            seen = Axis(keys.row, keys.wanted & (keys.position >= oldest_seen))
            k = [load(operands.k, seen, kv_head, part) for part in parts]
            v = load(operands.v, seen, kv_head, columns)

            last = jnp.minimum(first + tiling.held, count) - 1
            low, high = call.mask.mirrored.visible_range(first - origin, last - origin, end - start)

            def add_block(i: Array, totals: _Totals) -> _Totals:
                d_k, d_v = totals
                query_block, member = divide(i, call.group)
                step = low + query_block * tiling.block
                head = kv_head * call.group + member
                # Queries from `high` on load as zeros, and so add nothing.
                tokens = span(start + step, tiling.block, start + high)
                rows = Axis(tokens.index * call.heads + head, tokens.valid)
                by_head = Axis(head * call.tokens + tokens.index, tokens.valid)
                q = [load(operands.q, rows, part) for part in parts]
                d_out = load(operands.d_out, rows, columns)
                log2_sum = load(normalisers.log2_sum, by_head)[None, :]
                shift = (
                    None if normalisers.shift is None else load(normalisers.shift, by_head)[None, :]
                )
                mean = load(means, by_head)[None, :]

                scores = products(k, q)
                if operands.terms is not None:
                    place = request, head, (tokens.index - start)[None, :], keys.position[:, None]
                    exists = (tokens.index < start + high)[None, :] & keys.wanted[:, None]
                    scores = with_terms(call, operands.terms, scores, place, exists)
                d_p = dot(v, d_out.T)
                position = origin + step + iota(tiling.block)
                visible = call.mask.sees(position[None, :], keys.position[:, None])
                rebuilt = weights(call, scores, log2_sum, shift, visible)
                if "v" in d:
                    d_v += dot(rebuilt.p.astype(call.dtype), d_out)
                if "k" in d:
                    d_scores = rebuilt.d_scores(with_gain(operands.gain, d_p - mean)).astype(
                        call.dtype
                    )
                    d_k = [total + dot(d_scores, x) for total, x in zip(d_k, q, strict=True)]
                return d_k, d_v

            blocks = cdiv(jnp.maximum(high - low, 0), tiling.block) * call.group
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (k, v))
            d_k, d_v = lax.fori_loop(jnp.int32(0), blocks, add_block, zeros)
            if "k" in d:
                for part, total in zip(parts, d_k, strict=True):
                    scaled = total * final_scale(call, operands.gain)
                    store(d["k"], keys.rows, kv_head, part, value=scaled)
            if "v" in d:
                store(d["v"], keys.rows, kv_head, columns, value=d_v)

        pl.when(normalisers.is_wanted)(lambda: tiles.visit(by_keys, worker, run))
        for ref in d.values():  # Rows past the last key get zeros.
            whole = block(0, tile_size(ref.shape[-1]), ref.shape[-1])
            used = by_keys.tokens
            fill_rows(ref, used, key_tokens, kv_head, whole, worker=worker, workers=tiles.workers)

    shapes = {
        name: jax.ShapeDtypeStruct(getattr(operands, name).shape, call.dtype) for name in wanted
    }
    results = launch(
        kernel,
        name="attention_value_gradients" if wanted == "v" else "attention_key_gradients",
        inputs={
            "operands": operands,
            "normalisers": normalisers,
            "means": means,
            "batch": batch,
            "by_keys": by_keys,
        },
        outputs={"d": {name: earlier.get(name, shape) for name, shape in shapes.items()}},
        programs=tiles.workers * call.kv_heads,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return dict(results["d"])


def batch_of_keys(batch: Batch, key_tokens: int) -> Batch:
    """The batch whose rows are the keys. Every request counts, even one with no query."""
    every = iota(batch.requests + 1)
    rows = {START: batch.field(KEY_START, every), END: batch.field(KEY_END, every)}
    table = batch.with_fields(rows | {COUNT: jnp.full(1, batch.requests)})
    return dataclasses.replace(table, longest=key_tokens)
