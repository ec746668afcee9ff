"""dK = scale·dSᵀ·Q and dV = Pᵀ·dO. A program takes a tile of keys through the queries that see it.

Scores are built as [key, query], so that they are left operands, which Hopper reads from registers.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.backward.layout import Operands, Sums, products, visit_pairs, weights, V, sweep
from pallas_kernels.attention.call import Attention, Keys, Tiling
from pallas_kernels.attention.problem import Mask, key_count
from pallas_kernels.batch import COUNT, END, KEY_END, KEY_START, START, Batch
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import dot
from pallas_kernels.schedule import Tiles, fill_rows
from pallas_kernels.tiles import Axis, block, cdiv, divide, iota, load, span, store, tile_size


def pull(
    call: Attention, tiling: Tiling, operands: Operands, sums: Sums, batch: Batch, wanted: str
) -> dict[str, Array]:
    """The cotangents of "k", of "v", or of both: "kv"."""
    by_keys, size, key_tokens = _of_keys(batch, len(operands.k)), tiling.rows, len(operands.k)
    pair = V.get("kpair", 1)
    tiles = Tiles.of(by_keys, key_tokens, (1 + pair) * tiling.keys, 1)
    mirrored = Mask(behind=call.mask.ahead, ahead=call.mask.behind)  # The queries that a key sees.

    def kernel(
        program: Array, operands: Operands, sums: Sums, batch: Batch, by_keys: Batch, d: dict[str, Ref]
    ) -> None:
        kv_head, lane = divide(program, tiles.lanes)
        if V.get("korder"):
            lane, kv_head = divide(program, call.kv_heads)

        def axes():
            return [span(*part) for part in call.qk_parts], block(0, call.v_width, call.v_dim)

        def run(request: Array, first: Array) -> None:
            parts, columns = axes()
            (start, end), count = batch.rows(request), key_count(batch, request)
            origin = count - (end - start)  # The position of the first query.
            keys = Keys.locate(batch, request, first, tiling.keys, first, count)
            # Keys behind every window may hold NaN.
            seen = Axis(keys.row, keys.wanted & (keys.position >= call.mask.reach(origin, origin, count)[0]))
            k = [load(operands.k, seen, kv_head, part) for part in parts]
            v = load(operands.v, seen, kv_head, columns)

            oldest, newest = first - origin, jnp.minimum(first + tiling.keys, count) - 1 - origin
            low, high = mirrored.reach(oldest, newest, end - start)
            inner_low, inner_high = mirrored.reach(newest, oldest, end - start + size * (V.get("loops") != 2))

            def add(i: Array, totals: tuple[list[Array], Array], edge=None) -> tuple[list[Array], Array]:
                d_k, d_v = totals
                number, member = divide(i, call.group)
                step, head = low + number * size, kv_head * call.group + member
                tokens = span(start + step, size, start + high)  # The others read zeros, and add them.
                if edge is False and V.get("loops") == 2:
                    tokens = Axis(tokens.index)
                rows = Axis(tokens.index * call.heads + head, tokens.valid)
                by_head = Axis(head * call.tokens + tokens.index, tokens.valid)
                q = [load(operands.q, rows, part) for part in parts]
                d_out = load(operands.d_out, rows, columns)
                log2_sum, mean = (load(ref, by_head)[None, :] for ref in sums)

                def visible() -> Array:
                    return call.mask.sees(origin + step + iota(size)[None, :], keys.position[:, None])

                is_edge = (step < inner_low) | (step + size > inner_high)
                is_edge = is_edge if edge is None else edge
                scores = products(k, q)
                if V.get("early", 1):
                    d_p = dot(v, d_out.T)
                p = weights(call, scores, log2_sum, is_edge, visible)
                if "v" in d and V.get("early", 1) < 2:
                    d_v += dot(p.astype(call.dtype), d_out)
                if not V.get("early", 1):
                    d_p = dot(v, d_out.T)
                d_scores = (p * (d_p - mean)).astype(call.dtype)
                if "v" in d and V.get("early", 1) == 2:
                    d_v += dot(p.astype(call.dtype), d_out)
                if "k" in d:
                    d_k = [total + dot(d_scores, x) for total, x in zip(d_k, q, strict=True)]
                return d_k, d_v

            blocks = cdiv(jnp.maximum(high - low, 0), size) * call.group
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (k, v))
            d_k, d_v = sweep(add, zeros, low, high, (inner_low, inner_high), size, call.group, (1, 1))
            if "k" in d:
                for part, total in zip(parts, d_k, strict=True):
                    store(d["k"], keys.rows, kv_head, part, value=total * call.scale)
            if "v" in d:
                store(d["v"], keys.rows, kv_head, columns, value=d_v)

        if pair:
            visit_pairs(tiles, by_keys, lane, run)
        else:
            tiles.visit(by_keys, lane, run)
        for ref in d.values():
            columns = block(0, tile_size(ref.shape[-1]), ref.shape[-1])
            fill_rows(ref, by_keys.tokens, key_tokens, kv_head, columns, lane=lane, lanes=tiles.lanes)

    shapes = {name: jax.ShapeDtypeStruct(getattr(operands, name).shape, call.dtype) for name in wanted}
    results = launch(
        kernel,
        name="attention_value_gradients" if wanted == "v" else "attention_key_gradients",
        inputs={"operands": operands, "sums": sums, "batch": batch, "by_keys": by_keys},
        outputs={"d": shapes},
        programs=tiles.lanes * call.kv_heads,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return dict(results["d"])


def _of_keys(batch: Batch, key_tokens: int) -> Batch:
    """The batch whose rows are the keys. A request may have some, and no query."""
    every = iota(batch.requests + 1)
    rows = {START: batch.field(KEY_START, every), END: batch.field(KEY_END, every)}
    table = batch.with_fields(rows | {COUNT: jnp.full(1, batch.requests)})
    return dataclasses.replace(table, longest=key_tokens)
