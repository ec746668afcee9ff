"""Attention over few, very wide keys, as two matrix products: the weights, and then the values.

An online softmax holds a whole output row for each query, so at a latent rank of 1024 a tile has
16 rows, and the keys are fetched once for every 16 heads. Here neither kernel holds more than a
slice of the columns, and a tile has 64 rows or more. Only the 16-bit weights go through memory.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import AttentionCall, KeyBlock, Outputs, QueryTile
from pallas_kernels.attention.inputs import NO_MAXIMUM, AttentionInputs
from pallas_kernels.attention.softmax import normalise, write_padding
from pallas_kernels.batch.schedule import Tiles
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.fp8 import widen
from pallas_kernels.common.indexing import cdiv, divide, iota, tile_size
from pallas_kernels.common.maths import LOG2_E, dot, exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, span, store


class PassTiling(NamedTuple):
    columns: int
    warps: int
    stages: int


@dataclasses.dataclass(frozen=True)
class TwoPassTiling:
    rows: int
    keys: int
    weights: PassTiling
    values: PassTiling

    def blocks(self, call: AttentionCall, batch: Batch) -> int:
        """The most blocks of keys that a tile sees."""
        tokens = call.tile_tokens(self.rows, batch.longest)
        keys = batch.pages_per_request * batch.page_size
        return pl.cdiv(min(call.mask.span(tokens, keys) + self.keys - 1, keys), self.keys)


class Weights(NamedTuple):
    """Each block's weights are relative to its own peak. That is a whole number in log₂, so moving
    them to the row's peak rounds nothing."""

    weights: Ref  # [tokens · heads, blocks · keys]
    peaks: Ref  # [blocks, tokens · heads], like `sums`.
    sums: Ref


def two_pass(
    call: AttentionCall, passes: TwoPassTiling, inputs: AttentionInputs, batch: Batch
) -> Outputs:
    """Latent attention over a cache."""
    tiles = Tiles.of(batch, call.tokens, passes.rows, call.group)
    blocks, size = passes.blocks(call, batch), passes.keys
    slices = pl.cdiv(call.v_dim, passes.values.columns)
    # fp8 values widen to float16 in one instruction, and weights are at most 1.
    dtype = jnp.float16 if inputs.v_scale is not None and call.itemsize == 2 else call.dtype

    def on_tile(
        batch: Batch, body: Callable[[QueryTile, Array, Array], None]
    ) -> Callable[[Array, Array], None]:
        def run(request: Array, first: Array) -> None:
            queries = QueryTile.locate(call, batch, request, jnp.int32(0), first, passes.rows)
            body(queries, *call.mask.reach(queries.oldest, queries.newest, queries.keys))

        return run

    def weigh(program: Array, inputs: AttentionInputs, batch: Batch, space: Weights) -> None:
        worker, number = divide(program, blocks)
        width = passes.weights.columns
        # Each pass loads its scale first: after the products, it would wait for memory again.
        gain = 1.0 if inputs.k_scale is None else inputs.k_scale[0]

        def run(queries: QueryTile, low: Array, high: Array) -> None:
            first, rows = KeyBlock.origin(batch, low, size) + number * size, queries.rows(call)

            @pl.when(first < high)
            def _() -> None:
                keys = KeyBlock.locate(batch, queries.request, first, size, low, high)

                def add(i: Array, scores: Array) -> Array:
                    q = load(inputs.q, rows, block(i, width, call.qk_dim))
                    k = load(inputs.k, keys.rows, 0, block(i, width, call.qk_dim))
                    return scores + dot(q, widen(k, call.dtype).T)

                zeros = jnp.zeros((passes.rows, size), jnp.float32)
                steps = jnp.int32(pl.cdiv(call.qk_dim, width))
                scores = lax.fori_loop(jnp.int32(0), steps, add, zeros)
                visible = keys.seen_by(call, queries)
                scores = jnp.where(visible, scores * (call.scale * LOG2_E * gain), -jnp.inf)
                peak = jnp.ceil(jnp.maximum(jnp.max(scores, axis=1), NO_MAXIMUM))
                weights = exp2(scores - peak[:, None])
                store(space.weights, rows, Axis(number * size + iota(size)), value=weights)
                store(space.peaks, number, rows, value=peak)
                store(space.sums, number, rows, value=jnp.sum(weights, axis=1))

        tiles.visit(batch, worker, on_tile(batch, run))

    def mix(
        program: Array, inputs: AttentionInputs, batch: Batch, space: Weights, outputs: Outputs
    ) -> None:
        worker, number = divide(program, slices)
        width = passes.values.columns
        gain = 1.0 if inputs.v_scale is None else inputs.v_scale[0]

        def run(queries: QueryTile, low: Array, high: Array) -> None:
            origin = KeyBlock.origin(batch, low, size)
            used = jnp.minimum(cdiv(jnp.maximum(high - origin, 0), size), blocks)
            rows, each = queries.rows(call), span(0, tile_size(blocks), used)
            # All three load before the first reduction, so the program waits for memory once.
            blank, sums = batch.blank(queries.request), load(space.sums, each, rows)
            peaks = load(space.peaks, each, rows, other=NO_MAXIMUM)
            peak = jnp.max(peaks, axis=0)
            total = blank + jnp.sum(sums * exp2(peaks - peak), axis=0)

            def add(i: Array, output: Array) -> Array:
                keys = KeyBlock.locate(
                    batch, queries.request, origin + i * size, size, low, high
                ).rows
                shrink = exp2(load(space.peaks, i, rows, other=NO_MAXIMUM) - peak)
                weights = load(space.weights, rows, Axis(i * size + iota(size)))
                values = load(inputs.k, keys, 0, block(number, width, call.v_dim))
                weights *= shrink.astype(dtype)[:, None]
                return output + dot(weights, widen(values, dtype))

            zeros = jnp.zeros((passes.rows, width), jnp.float32)
            output = lax.fori_loop(jnp.int32(0), used, add, zeros)
            output, *_ = normalise((output, peak, total), gain)
            store(outputs.out, rows, block(number, width, call.v_dim), value=output)

        # The keys that the first pass read last are still in L2.
        tiles.visit(batch, worker, on_tile(batch, run), backwards=True)
        write_padding(call, outputs, batch, program, tiles.workers * slices)

    rows = call.tokens * call.heads
    per_block = jax.ShapeDtypeStruct((blocks, rows), jnp.float32)
    space = Weights(jax.ShapeDtypeStruct((rows, blocks * size), dtype), per_block, per_block)
    operands = {"inputs": inputs, "batch": batch}
    operands |= launch(
        weigh,
        name="attention_weights",
        inputs=operands,
        outputs={"space": space},
        programs=tiles.workers * blocks,
        warps=passes.weights.warps,
        stages=passes.weights.stages,
    )
    results = launch(
        mix,
        name="attention_values",
        inputs=operands,
        outputs={"outputs": call.outputs()},
        programs=tiles.workers * slices,
        warps=passes.values.warps,
        stages=passes.values.stages,
    )
    return Outputs(*results["outputs"])
