"""Attention over few, very wide keys, as two matrix products: the weights, and then the values.

An online softmax holds a whole output row for each query, so at a latent rank of 1024 a tile has
16 rows, and the keys are fetched once for every 16 heads. Here neither kernel holds more than a
slice of the columns, and a tile has 64 rows or more. Only the weights go through gmem.

With Sⱼ the scaled scores of block j in units of log₂, and m = maxⱼ mⱼ:

    first pass, a program for each tile and block:    mⱼ = ⌈rowmax Sⱼ⌉    Pⱼ = 2^(Sⱼ − mⱼ)
    second pass, one for each tile and slice:         O = Σ 2^(mⱼ − m)·Pⱼ·Vⱼ / Σ 2^(mⱼ − m)·ΣPⱼ
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import logits
from pallas_kernels.attention.call import AttentionCall, KeyBlock, Outputs, QueryTile
from pallas_kernels.attention.inputs import NO_MAXIMUM, AttentionInputs
from pallas_kernels.attention.results import write_padding
from pallas_kernels.attention.softmax import RunningSoftmax
from pallas_kernels.batch.schedule import Tiles
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.fp8 import widen
from pallas_kernels.common.indexing import cdiv, divide, iota, tile_size
from pallas_kernels.common.maths import dot, exp2, rounded
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, span, store


class PassTiling(NamedTuple):
    """The tuning of one pass, which loads so many `columns` of the cache at a time."""

    columns: int
    warps: int
    stages: int


@dataclasses.dataclass(frozen=True)
class TwoPassTiling:
    """Both passes take tiles of so many `rows` of queries, and blocks of so many `keys`."""

    rows: int
    keys: int
    weights: PassTiling
    values: PassTiling

    def blocks(self, call: AttentionCall, batch: Batch) -> int:
        """The most blocks of keys that a tile sees."""
        tokens = call.tile_tokens(self.rows, batch.longest)
        keys = batch.most_cached
        return pl.cdiv(min(call.mask.span(tokens, keys) + self.keys - 1, keys), self.keys)


class Weights(NamedTuple):
    """The workspace that the first pass hands to the second.

    Each block's weights are relative to its own maximum. That is a whole number in log₂, so moving
    them to the row's maximum rounds nothing.
    """

    weights: Ref  # [tokens · heads, blocks · keys]
    maxima: Ref  # [blocks, tokens · heads]
    totals: Ref  # [blocks, tokens · heads]


def two_pass(
    call: AttentionCall, passes: TwoPassTiling, inputs: AttentionInputs, batch: Batch
) -> Outputs:
    """Runs latent attention over a cache. It gives no LSE."""
    tiles = Tiles.of(batch, call.tokens, passes.rows, call.group)
    workspace = _weights_pass(call, passes, tiles, inputs, batch)
    return _values_pass(call, passes, tiles, inputs, batch, workspace)


def _whole_and_rest(score: Array, scale: Array) -> tuple[Array, Array]:
    """Writes score·scale as a whole number plus a rest, which keeps what rounding would lose.

    The products of the factors' leading 8 bits are exact. From 2²⁵ on, the rest is dropped.
    """
    whole = jnp.ceil(jnp.maximum(score * scale, NO_MAXIMUM))
    high, high_scale = rounded(score, jnp.bfloat16), rounded(scale, jnp.bfloat16)
    low, low_scale = score - high, scale - high_scale
    rest = high * high_scale - whole + low * high_scale + high * low_scale + low * low_scale
    return whole, jnp.where(jnp.abs(whole) < 2.0**25, rest, 0)


def _weights_pass(
    call: AttentionCall, passes: TwoPassTiling, tiles: Tiles, inputs: AttentionInputs, batch: Batch
) -> Weights:
    blocks, size, width = passes.blocks(call, batch), passes.keys, passes.weights.columns

    def kernel(program: Array, inputs: AttentionInputs, batch: Batch, workspace: Weights) -> None:
        worker, key_block = divide(program, blocks)
        # Each pass loads its scale first: after the products, it would wait for memory again.
        scale = jnp.float32(logits.log2_scale(call, inputs.k_scale))

        def run(request: Array, first_row: Array) -> None:
            queries = QueryTile.locate(call, batch, request, jnp.int32(0), first_row, passes.rows)
            low, high = call.mask.visible_range(queries.oldest, queries.newest, queries.keys)
            first = KeyBlock.origin(batch, low, size) + key_block * size
            rows = queries.rows(call)

            @pl.when(first < high)
            def _() -> None:
                keys = KeyBlock.locate(batch, request, first, size, low, high)

                def add_slice(i: Array, scores: Array) -> Array:
                    q = load(inputs.q, rows, block(i, width, call.qk_dim))
                    k = load(inputs.k, keys.rows, 0, block(i, width, call.qk_dim))
                    return scores + dot(q, widen(k, call.dtype).T)

                zeros = jnp.zeros((passes.rows, size), jnp.float32)
                slices = jnp.int32(pl.cdiv(call.qk_dim, width))
                scores = lax.fori_loop(jnp.int32(0), slices, add_slice, zeros)
                scores = jnp.where(keys.seen_by(call, queries), scores, -jnp.inf)
                largest = jnp.maximum(jnp.max(scores, axis=1), NO_MAXIMUM)
                maximum, rest = _whole_and_rest(largest, scale)
                weights = exp2((scores - largest[:, None]) * scale + rest[:, None])
                store(workspace.weights, rows, Axis(key_block * size + iota(size)), value=weights)
                store(workspace.maxima, key_block, rows, value=maximum)
                store(workspace.totals, key_block, rows, value=jnp.sum(weights, axis=1))

        tiles.visit(batch, worker, run)

    # fp8 values widen to float16 in one instruction, and weights are at most 1.
    dtype = jnp.float16 if inputs.v_scale is not None and call.itemsize == 2 else call.dtype
    rows = call.tokens * call.heads
    workspace = Weights(
        weights=jax.ShapeDtypeStruct((rows, blocks * size), dtype),
        maxima=jax.ShapeDtypeStruct((blocks, rows), jnp.float32),
        totals=jax.ShapeDtypeStruct((blocks, rows), jnp.float32),
    )
    results = launch(
        kernel,
        name="attention_weights",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"workspace": workspace},
        programs=tiles.workers * blocks,
        warps=passes.weights.warps,
        stages=passes.weights.stages,
    )
    return Weights(*results["workspace"])


def _values_pass(
    call: AttentionCall,
    passes: TwoPassTiling,
    tiles: Tiles,
    inputs: AttentionInputs,
    batch: Batch,
    workspace: Weights,
) -> Outputs:
    blocks, size, width = passes.blocks(call, batch), passes.keys, passes.values.columns
    slices = pl.cdiv(call.v_dim, width)
    dtype = workspace.weights.dtype

    def kernel(
        program: Array, inputs: AttentionInputs, batch: Batch, workspace: Weights, outputs: Outputs
    ) -> None:
        worker, v_slice = divide(program, slices)
        v_scale = 1.0 if inputs.v_scale is None else inputs.v_scale[0]

        def run(request: Array, first_row: Array) -> None:
            queries = QueryTile.locate(call, batch, request, jnp.int32(0), first_row, passes.rows)
            low, high = call.mask.visible_range(queries.oldest, queries.newest, queries.keys)
            origin = KeyBlock.origin(batch, low, size)
            used = jnp.minimum(cdiv(jnp.maximum(high - origin, 0), size), blocks)
            rows = queries.rows(call)
            used_blocks = span(0, tile_size(blocks), used)

            # All three load before the first reduction, so the program waits for memory once.
            blank = batch.blank(request)
            totals = load(workspace.totals, used_blocks, rows)
            maxima = load(workspace.maxima, used_blocks, rows, other=NO_MAXIMUM)
            maximum = jnp.max(maxima, axis=0)
            total = blank + jnp.sum(totals * exp2(maxima - maximum), axis=0)

            def add_block(i: Array, output: Array) -> Array:
                keys = KeyBlock.locate(batch, request, origin + i * size, size, low, high)
                shrink = exp2(load(workspace.maxima, i, rows, other=NO_MAXIMUM) - maximum)
                weights = load(workspace.weights, rows, Axis(i * size + iota(size)))
                values = load(inputs.k, keys.rows, 0, block(v_slice, width, call.v_dim))
                weights *= shrink.astype(dtype)[:, None]
                return output + dot(weights, widen(values, dtype))

            zeros = jnp.zeros((passes.rows, width), jnp.float32)
            output = lax.fori_loop(jnp.int32(0), used, add_block, zeros)
            output = RunningSoftmax(output, maximum, total).normalised(v_scale).output
            store(outputs.out, rows, block(v_slice, width, call.v_dim), value=output)

        # The keys that the first pass read last are still in L2.
        tiles.visit(batch, worker, run, backwards=True)
        write_padding(call, outputs, batch, program, tiles.workers * slices)

    results = launch(
        kernel,
        name="attention_values",
        inputs={"inputs": inputs, "batch": batch, "workspace": workspace},
        outputs={"outputs": call.outputs()},
        programs=tiles.workers * slices,
        warps=passes.values.warps,
        stages=passes.values.stages,
    )
    return Outputs(*results["outputs"])
