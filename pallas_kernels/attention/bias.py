"""The bias that relative logits add to a tile's scores, stored or made from features."""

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
from pallas_kernels.triton_lib.tiles import Axis, load, load_each

# From a block's key positions to its bias, `[rows, keys]`.
Bias: TypeAlias = Callable[[Array], Array]

_LEAST_ROWS = 16  # Every tile has a multiple of so many rows.


def with_bias_operands(call: AttentionCall, inputs: AttentionInputs) -> AttentionInputs:
    """Lays `rel` out by (token, head) rows, and `rel_proj` as one run of features per distance.

    Stored logits are also grouped into runs of heads that no tile cuts.
    """
    if inputs.rel is None:
        return inputs
    table = inputs.rel_proj
    if table is not None:
        table = jnp.pad(table.T, [(0, 0), (0, _stride(call) - call.features)]).ravel()
    rel = inputs.rel.reshape(call.tokens * call.heads, -1)
    if table is None:
        rel = rel.reshape(-1, math.gcd(call.group, _LEAST_ROWS), call.extent)
    return dataclasses.replace(inputs, rel=rel, rel_proj=table)


def feature_width(call: AttentionCall, rows: int, longest: int) -> int:
    """The depth of the product that makes the bias of a tile of so many rows; 0 if it is stored."""
    return tile_size(call.tile_tokens(rows, longest) * _stride(call), 16) if call.features else 0


def relative_bias(
    call: AttentionCall, inputs: AttentionInputs, queries: QueryTile, longest: int
) -> Bias:
    rows = queries.rows(call)
    if not call.features:
        return _stored_bias(call, inputs, queries)

    # Each token of the tile is at its own distance from a key, so each gets its own columns: a row
    # holds its features there and zeros elsewhere. A key's columns are then the projections of
    # consecutive distances, which lie side by side in the table, and one product gives the bias.
    stride, column = _stride(call), iota(feature_width(call, len(queries.token), longest))
    step, feature = divide(column, stride)
    own = (queries.position - queries.oldest)[:, None] == step[None, :]
    features = load(inputs.rel, rows, Axis(feature, feature < call.features), where=own)

    def projected(position: Array) -> Array:
        entry = ((queries.oldest - position) * stride)[:, None] + column[None, :]
        near = (entry >= 0) & (entry < call.extent * stride)
        return dot(features, load(inputs.rel_proj, Axis(entry, near)).T)

    return projected


def _stored_bias(call: AttentionCall, inputs: AttentionInputs, queries: QueryTile) -> Bias:
    """A run of heads has one token, so it shares a distance, a mask and most of an address."""
    assert inputs.rel is not None
    size, run = len(queries.token), inputs.rel.shape[1]

    def by_run(x: Array) -> Array:
        return jnp.max(x.reshape(size // run, run), axis=1)[:, None, None]

    # Any row will do where the result is dropped.
    number = by_run(div(jnp.where(queries.valid, queries.rows(call).index, 0), run))
    own, member = by_run(queries.position), iota(run)[None, :, None]

    def stored(position: Array) -> Array:
        distance = own - position[None, None, :]
        near = (distance >= 0) & (distance < call.extent)
        return load_each(inputs.rel, number, member, distance, where=near).reshape(size, -1)

    return stored


def _stride(call: AttentionCall) -> int:
    return tile_size(call.features, 8)  # Whole 16-byte loads.
