"""The online softmax (arXiv:1805.02867) of the Triton attention kernel.

A tile of queries keeps a maximum m, a total l and an output O. For each block of keys:

    S = Q·Kᵀ + bias / scale        m′ = max(m, rowmax S)        P = exp(scale·(S − m′))
    l ← exp(scale·(m − m′))·l + rowsum P        O ← exp(scale·(m − m′))·O + P·V

As in FlashAttention-2 (arXiv:2307.08691), O is divided by l only once, at the end.
"""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import logits
from pallas_kernels.attention.bias import Bias, relative_bias
from pallas_kernels.attention.call import AttentionCall, ColumnRange, KeyBlock, QueryTile, Tiling
from pallas_kernels.attention.inputs import NO_MAXIMUM, AttentionInputs, failed
from pallas_kernels.attention.terms import with_tile_terms
from pallas_kernels.batch.table import Batch, nan_if
from pallas_kernels.common.fp8 import widen
from pallas_kernels.common.indexing import Index, cdiv, div
from pallas_kernels.common.maths import dot, exp2
from pallas_kernels.triton_lib.tiles import Axis, block, load, span, sum_over


class RunningSoftmax(NamedTuple):
    """The softmax of some rows over the keys so far, in float32."""

    output: Array  # The weighted sum of the values.
    maximum: Array  # The largest score.
    total: Array  # The sum of the weights.

    @classmethod
    def empty(cls, rows: int, width: int) -> "RunningSoftmax":
        zeros = jnp.zeros(rows, jnp.float32)
        return cls(jnp.zeros((rows, width), jnp.float32), zeros + NO_MAXIMUM, zeros)

    def normalised(self, gain: Array | float = 1.0) -> "RunningSoftmax":
        """Multiplies the output by `gain` / `total`. A row with no visible key gives 0."""
        factor = gain / jnp.where(self.total == 0, 1, self.total)
        return self._replace(output=self.output * factor[:, None])


def attend(
    call: AttentionCall,
    tiling: Tiling,
    inputs: AttentionInputs,
    batch: Batch,
    queries: QueryTile,
    low: Array,
    high: Array,
) -> RunningSoftmax:
    """The normalised softmax of a tile over its visible keys in [low, high).

    Keys outside the range are never read, so NaN there is harmless.
    """
    size = tiling.keys
    operands = _Operands(call, tiling, inputs, queries)
    scale = logits.product_scale(call, inputs.k_scale)
    log2_scale = logits.log2_scale(call, inputs.k_scale)
    # Every query of the tile sees the inner keys, so blocks among them need no mask.
    inner_low, inner_high = call.mask.visible_range(queries.newest, queries.oldest, queries.keys)
    inner_low, inner_high = jnp.maximum(inner_low, low), jnp.minimum(inner_high, high)
    origin = KeyBlock.origin(batch, low, size)

    def mask(scores: Array, first: Array, keys: KeyBlock) -> Array:
        def hide(scores: Array) -> Array:
            return jnp.where(keys.seen_by(call, queries), scores, -jnp.inf)

        is_edge = (first < inner_low) | (first + size > inner_high)
        if keys.present is not None and keys.present.ndim == 0:
            is_edge |= ~keys.present
        elif keys.present is not None:
            scores = jnp.where(keys.present[None, :], scores, -jnp.inf)
        masked: Array = lax.cond(is_edge, hide, lambda scores: scores, scores)
        return masked

    def add_block(i: Array, softmax: RunningSoftmax, bias: Bias | None = None) -> RunningSoftmax:
        first = origin + i * size
        keys = KeyBlock.locate(batch, queries.request, first, size, low, high)
        k = operands.load_keys(keys.rows)
        scores = operands.scores(k, keys.rows)
        if bias is not None:
            # Divided by the scale, the bias can be the product's initial accumulator. Triton then
            # moves the bias into the scores' register layout, and not the reverse.
            scores += bias(keys.position).astype(jnp.float32) * (1 / scale)
        scores = with_tile_terms(call, inputs.terms, batch, scores, queries, keys)
        scores = mask(logits.capped(call, scores, scale), first, keys)

        # The maximum stays unscaled, so that it cancels exactly, however large it is.
        maximum = jnp.maximum(softmax.maximum, jnp.max(scores, axis=1))
        weights = exp2((scores - maximum[:, None]) * log2_scale)
        shrink = exp2((softmax.maximum - maximum) * log2_scale)
        v = operands.values(k, keys.rows)
        output = softmax.output * shrink[:, None] + dot(weights.astype(call.dtype), v)
        total = softmax.total * shrink + jnp.sum(weights, axis=1)
        return RunningSoftmax(output, maximum, total)

    blocks = jnp.where(high > low, cdiv(high - origin, size), jnp.int32(0))
    softmax = RunningSoftmax.empty(tiling.rows, call.v_width)
    softmax = softmax._replace(total=softmax.total + nan_if(failed(batch, queries.request)))
    unbiased = blocks
    if call.extent:  # Only the last blocks lie within the extent of a query.
        far_keys = jnp.maximum(queries.oldest - (call.extent - 1) - origin, 0)
        unbiased = jnp.minimum(div(far_keys, size), blocks)
    if call.mask.behind is None or call.mask.behind >= call.extent:
        softmax = lax.fori_loop(jnp.int32(0), unbiased, add_block, softmax)
    if call.extent:
        bias = relative_bias(call, inputs, queries, batch.longest)
        softmax = lax.fori_loop(unbiased, blocks, functools.partial(add_block, bias=bias), softmax)
    v_scale = 1.0 if inputs.v_scale is None else inputs.v_scale[0]
    return softmax.normalised(v_scale)


class _Operands:
    """Holds a tile's queries, and loads the keys and values that they meet.

    With a `Tiling.depth`, it holds only the columns that multiply a shared key.
    """

    def __init__(
        self, call: AttentionCall, tiling: Tiling, inputs: AttentionInputs, queries: QueryTile
    ) -> None:
        self.call, self.inputs = call, inputs
        self.depth = tiling.depth
        self.kv_head = queries.kv_head
        self.rows = queries.rows(call)
        self.parts = [p for p in call.qk_parts if not self.depth or p.first >= call.own_dim]
        self.q = [widen(load(inputs.q, self.rows, span(*p)), call.dtype) for p in self.parts]

    def load_keys(self, keys: Axis) -> list[Array]:
        """Loads a tile of keys for each part of the queries that is held."""

        def load_part(part: ColumnRange) -> Array:
            if part.first < self.call.own_dim:
                return widen(load(self.inputs.k, keys, self.kv_head, span(*part)), self.call.dtype)
            return load(self.inputs.shared_k, keys, 0, span(0, part.width, part.end - part.first))

        return [load_part(part) for part in self.parts]

    def scores(self, k: list[Array], keys: Axis) -> Array:
        """Q·Kᵀ, from the tiles of `load_keys` and from slices of any other columns."""
        call, inputs = self.call, self.inputs

        def slice_product(i: Index) -> Array:
            columns = block(i, self.depth, call.own_dim)
            q_slice = load(inputs.q, self.rows, columns)
            k_slice = load(inputs.k, keys, self.kv_head, columns)
            return dot(widen(q_slice, call.dtype), widen(k_slice, call.dtype).T)

        products = [dot(x, y.T) for x, y in zip(self.q, k, strict=True)]
        if self.depth:
            products.append(sum_over(slice_product, -(-call.own_dim // self.depth)))
        return functools.reduce(operator.add, products)

    def values(self, k: list[Array], keys: Axis) -> Array:
        """Loads a tile of values, unless they are latents that `load_keys` has loaded already."""
        call, inputs = self.call, self.inputs
        if call.latent and not self.depth:
            return k[0]
        source = inputs.k if inputs.v is None else inputs.v
        columns = span(call.v_first, call.v_width, call.v_first + call.v_dim)
        return widen(load(source, keys, self.kv_head, columns), call.dtype)
