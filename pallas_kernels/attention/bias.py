"""The relative bias that the Triton kernels add to a tile's scores.

A key at a distance 0 ≤ d < extent behind a query gets the stored logit `rel[query, d]`, or the
projection of features `rel[query] · rel_proj[:, d]`. Any other key gets 0.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.call import AttentionCall, QueryTile
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.common.indexing import div, divide, iota, tile_size
from pallas_kernels.common.maths import dot
from pallas_kernels.triton_lib.tiles import Axis, gather, load

# A function from the positions of a block's keys to its bias `[rows, keys]`.
Bias: TypeAlias = Callable[[Array], Array]

_LEAST_ROWS = 16  # Every tile has a multiple of so many rows.


def with_bias_operands(call: AttentionCall, inputs: AttentionInputs) -> AttentionInputs:
    """Lays `rel` out by (token, head) rows, and `rel_proj` as one run of features per distance.

    Stored logits are also grouped into runs of heads that no tile cuts.
    """
    if inputs.rel is None:
        return inputs
    if inputs.rel_proj is None:
        rel = inputs.rel.reshape(call.tokens * call.heads, -1)
        run_heads = math.gcd(call.group, _LEAST_ROWS)
        return dataclasses.replace(inputs, rel=rel.reshape(-1, run_heads, call.extent))
    table = jnp.pad(inputs.rel_proj.T, [(0, 0), (0, _stride(call) - call.features)]).ravel()
    rel = inputs.rel.reshape(call.tokens * call.heads, -1)
    return dataclasses.replace(inputs, rel=rel, rel_proj=table)


def feature_width(call: AttentionCall, rows: int, longest: int) -> int:
    """The depth of the product that makes the bias of a tile of so many rows; 0 if it is stored."""
    return tile_size(call.tile_tokens(rows, longest) * _stride(call), 16) if call.features else 0


def relative_bias(
    call: AttentionCall, inputs: AttentionInputs, queries: QueryTile, longest: int
) -> Bias:
    """Prepares a tile's bias, from the operands of `with_bias_operands`."""
    rows = queries.rows(call)
    if call.features:
        return _projected_bias(call, inputs, queries, rows, longest)
    return _stored_bias(call, inputs, queries)


def _projected_bias(
    call: AttentionCall, inputs: AttentionInputs, queries: QueryTile, rows: Axis, longest: int
) -> Bias:
    """Makes a block's bias from features, in one product.

    Each token of the tile is at its own distance from a key, so each gets its own columns: a row
    holds its features there and zeros elsewhere. A key's columns are then the projections of
    consecutive distances, which lie side by side in the table.
    """
    stride = _stride(call)
    column = iota(feature_width(call, len(queries.token), longest))
    column_token, feature = divide(column, stride)
    is_own = (queries.position - queries.oldest)[:, None] == column_token[None, :]
    features = load(inputs.rel, rows, Axis(feature, feature < call.features), where=is_own)

    def projected(position: Array) -> Array:
        entry = ((queries.oldest - position) * stride)[:, None] + column[None, :]
        near = (entry >= 0) & (entry < call.extent * stride)
        return dot(features, load(inputs.rel_proj, Axis(entry, near)).T)

    return projected


def _stored_bias(call: AttentionCall, inputs: AttentionInputs, queries: QueryTile) -> Bias:
    """Gathers stored logits by runs of heads, which share a distance, a mask and a base address."""
    assert inputs.rel is not None
    rows, run_heads = len(queries.token), inputs.rel.shape[1]

    def per_run(x: Array) -> Array:
        return jnp.max(x.reshape(rows // run_heads, run_heads), axis=1)[:, None, None]

    # An invalid row's result is dropped, so it may read row 0.
    run = per_run(div(jnp.where(queries.valid, queries.rows(call).index, 0), run_heads))
    query_position = per_run(queries.position)
    head = iota(run_heads)[None, :, None]

    def stored(position: Array) -> Array:
        distance = query_position - position[None, None, :]
        near = (distance >= 0) & (distance < call.extent)
        return gather(inputs.rel, run, head, distance, where=near).reshape(rows, -1)

    return stored


def _stride(call: AttentionCall) -> int:
    """The elements from one distance to the next in the table, padded to whole 16-byte loads."""
    return tile_size(call.features, 8)
