"""Reads a dense call's bias and mask into a block of a Triton kernel's scores."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.call import AttentionCall, KeyBlock, QueryTile
from pallas_kernels.attention.inputs import ScoreTerms
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.tiles import gather


def with_terms(
    call: AttentionCall, terms: ScoreTerms, scores: Array, place: tuple[Array, ...], valid: Array
) -> Array:
    """Applies the terms to scores, which lack their scale.

    Args:
        place: The request, head, query and key of each score. They broadcast to the block.
        valid: Which scores exist.
    """

    def read(term: Ref) -> Array:
        index = (i if size > 1 else jnp.int32(0) for i, size in zip(place, term.shape, strict=True))
        return gather(term, *index, where=valid)

    if terms.bias is None:
        return terms.apply(scores, read)
    return terms.apply(scores * call.scale, read) * (1 / call.scale)


def with_tile_terms(
    call: AttentionCall,
    terms: ScoreTerms | None,
    batch: Batch,
    scores: Array,
    queries: QueryTile,
    keys: KeyBlock,
) -> Array:
    """Applies any terms to the scores `[rows, keys]` of a tile of queries."""
    if terms is None:
        return scores
    step = queries.token - batch.rows(queries.request)[0]
    place = queries.request, queries.head[:, None], step[:, None], keys.position[None, :]
    return with_terms(call, terms, scores, place, queries.valid[:, None] & keys.wanted[None, :])
