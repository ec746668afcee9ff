"""dQ = scale·dS·K. A program takes a tile of queries through its keys, as in the forward pass.

The grid is (KV head, worker).
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.backward.tuning import BackwardTiling
from pallas_kernels.attention.backward.weights import (
    BackwardInputs,
    Sums,
    final_scale,
    products,
    score_gradients,
    weights,
)
from pallas_kernels.attention.call import AttentionCall, KeyBlock, Outputs, QueryTile
from pallas_kernels.attention.terms import with_tile_terms
from pallas_kernels.batch.schedule import Tiles
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.maths import LOG2_E, dot
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load, load_f32, span, store


def vjp(
    call: AttentionCall,
    tiling: BackwardTiling,
    operands: BackwardInputs,
    outputs: Outputs,
    d_lse: Array | None,
    batch: Batch,
) -> tuple[Array, Sums]:
    """Returns dQ as `[tokens · heads, qk_dim]`, and the sums that the keys' kernel needs."""
    tiles = Tiles.of(batch, call.tokens, tiling.held, call.group)
    programs = tiles.workers * call.kv_heads

    def kernel(
        program: Array,
        operands: BackwardInputs,
        outputs: Outputs,
        d_lse: Ref,
        batch: Batch,
        d_q: Ref,
        sums: Sums,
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
            lse = load(outputs.lse, by_head)
            mean = jnp.sum(load_f32(outputs.out, rows, columns) * d_out, axis=1)
            if d_lse is not None:
                mean -= load(d_lse, by_head)
            log2_sum = lse * LOG2_E
            # −∞ would make the weights NaN. A query that sees no key has it, unless it has a sink
            # that does not overflow here.
            log2_sum = jnp.where(log2_sum == -jnp.inf, 0, log2_sum)
            mean = jnp.where(lse == -jnp.inf, 0, mean)
            store(sums.log2_sum, by_head, value=log2_sum)
            store(sums.mean, by_head, value=mean)

            low, high = call.mask.visible_range(queries.oldest, queries.newest, queries.keys)

            def add_block(i: Array, totals: list[Array]) -> list[Array]:
                first_key = low + i * tiling.block
                keys = KeyBlock.locate(batch, request, first_key, tiling.block, low, high)
                k = [load(operands.k, keys.rows, kv_head, part) for part in parts]
                v = load(operands.v, keys.rows, kv_head, columns)
                scores = with_tile_terms(call, operands.terms, batch, products(q, k), queries, keys)
                d_p = dot(d_out, v.T)
                visible = call.mask.sees(queries.position[:, None], keys.position[None, :])
                if call.mask.ahead != 0:  # A causal mask already hides what is past the last key.
                    visible &= keys.wanted
                rebuilt = weights(call, scores, log2_sum[:, None], visible)
                d_scores = score_gradients(call, operands, rebuilt, d_p - mean[:, None])
                return [total + dot(d_scores, x) for total, x in zip(totals, k, strict=True)]

            blocks = cdiv(jnp.maximum(high - low, 0), tiling.block)
            zeros = [jnp.zeros(x.shape, jnp.float32) for x in q]
            totals = lax.fori_loop(jnp.int32(0), blocks, add_block, zeros)
            for part, total in zip(parts, totals, strict=True):
                store(d_q, rows, part, value=total * final_scale(call, operands))

        tiles.visit(batch, worker, run, backwards=True)
        for part in parts:
            used_rows = batch.tokens * call.heads
            fill_rows(d_q, used_rows, len(d_q), part, worker=program, workers=programs)

    per_query = jax.ShapeDtypeStruct(outputs.lse.shape, jnp.float32)
    results = launch(
        kernel,
        name="attention_query_gradients",
        inputs={"operands": operands, "outputs": outputs, "d_lse": d_lse, "batch": batch},
        outputs={
            "d_q": jax.ShapeDtypeStruct(operands.q.shape, call.dtype),
            "sums": Sums(log2_sum=per_query, mean=per_query),
        },
        programs=programs,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return results["d_q"], results["sums"]
