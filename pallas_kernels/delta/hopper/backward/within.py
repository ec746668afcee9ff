"""The gradients through the pairs of tokens in one chunk, under a gate with no bound.

As in `hopper.products`, each pair's decay is split where the halving of the chunk parts its tokens.
At each halving a token either reads or writes, so one tile holds the operands of both.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.maths import exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.backward.gates import sum_from_here
from pallas_kernels.delta.hopper.backward.smem import (
    DIAGONAL,
    QUERY,
    RAW_K,
    RAW_Q,
    READER,
    WRITER,
    BackwardSmem,
)
from pallas_kernels.delta.within import apart, halves, to_middle
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import broadcast_column, concatenate, row_numbers, widen
from pallas_kernels.mosaic_lib.mma import BLOCK, ByColumns, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_column


class ChunkScores(NamedTuple):
    """Each chunk's own blocks of dQK and dKK, below their diagonals, and their transposes."""

    qk: Array
    kk: Array
    qk_transposed: Array
    kk_transposed: Array

    @classmethod
    def load(cls, d_scores: Ref) -> "ChunkScores":
        places = (Place(right=BLOCK, transposed=flipped) for flipped in (False, True))
        return cls(
            *(mma.load(d_scores.at[role], x, BLOCK) for x in places for role in (QUERY, READER))
        )


def add_pairs(
    smem: BackwardSmem,
    consumer: Array,
    d_scores: ChunkScores,
    factors: tuple[Array, Array, Array],
    g: ByColumns,
    d_g: Array,
) -> Array:
    """Adds to the gradients of q̂, k̂ and β·k̂, which lie in `smem.operands`. Returns `d_g`, added to.

    `factors` are the inverse norms of q and k, and β. A loop takes 16 channels at a time, since
    unrolled it would overflow the registers and the instruction cache.
    """
    t, s = mma.block_indices()
    q_norm, k_norm, beta = (broadcast_column(x, BLOCK) for x in factors)
    own = broadcast_column(load_column(smem.by_token.at[DIAGONAL + QUERY]), BLOCK)
    dtype = smem.operands.dtype
    gradients = [smem.operands.at[role, consumer] for role in (QUERY, READER, WRITER)]
    halvings = [
        (
            mma.ones_where(to_middle(t, s, half)),
            jnp.where(broadcast_column(row_numbers() & half, BLOCK) == 0, beta, 1).astype(dtype),
            [x * mma.ones_where(apart(t, s, half), dtype) for x in d_scores],
        )
        for half in halves(BLOCK)
    ]

    def add_part(part: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Takes the first columns of the carry, and puts the results behind the rest."""
        g, d_g = carry
        place = Place(column=part * BLOCK)
        q, k = (widen(mma.load(smem.raw.at[x, consumer], place, BLOCK)) for x in (RAW_Q, RAW_K))
        q, k = q * q_norm, k * k_norm
        d_query, d_reader, d_writer = (widen(mma.load(x, place, BLOCK)) for x in gradients)
        d_query += own * beta * k
        d_writer += own * q
        reads: Array | float = 0
        for summed, strength, (qk, kk, qk_transposed, kk_transposed) in halvings:
            factor = exp2(mma.matmul(summed, ByColumns(g[:, :BLOCK])))
            query = q.astype(dtype) * factor.astype(dtype)
            key = k.astype(dtype) * factor.astype(dtype) * strength
            by_query, by_key = mma.by_columns(query), mma.by_columns(key)
            of_query, of_reader = mma.matmul(qk, by_key), mma.matmul(kk, by_key)
            of_writer = mma.matmul(kk_transposed, by_key, mma.matmul(qk_transposed, by_query))
            d_query += factor * of_query
            d_reader += factor * of_reader
            d_writer += factor * of_writer
            reads = reads + widen(query) * of_query + widen(key) * (of_reader - of_writer)
        for strip, tile in zip(gradients, (d_query, d_reader, d_writer), strict=True):
            mma.store(strip, place, tile)
        own_d_g = d_g[:, :BLOCK] + sum_from_here(jnp.asarray(reads))
        return concatenate([g[:, BLOCK:], g[:, :BLOCK]]), concatenate([d_g[:, BLOCK:], own_d_g])

    return jnp.asarray(lax.fori_loop(0, STRIP // BLOCK, add_part, (g.registers, d_g))[1])
