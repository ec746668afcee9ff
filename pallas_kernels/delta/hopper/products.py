"""The products of each chunk's queries and keys, in the preparer of the Hopper prefill.

A scalar gate's decays multiply the products afterwards. A gate for each channel must go into the
operands. Then q·exp Γ and k·exp Γ replace q and k in smem, `DeltaStageSmem.written_keys` replace
the gate, and `by_channel` takes each chunk's exp Γ_last. Logarithms are base 2.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.indexing import divide
from pallas_kernels.common.maths import LOG2_E, reciprocal, softplus
from pallas_kernels.delta.hopper.gate import LOG2_SHIFT
from pallas_kernels.delta.hopper.smem import KEYS, OFFSETS, QUERIES, SLOPE, DeltaStageSmem
from pallas_kernels.delta.inputs import Rule
from pallas_kernels.delta.within import corners, floored, halves, to_middle
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import broadcast_column, filled, row_numbers, widen
from pallas_kernels.mosaic_lib.mma import BLOCK, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_row

_PART = 32  # The channels that `_nested_anchors` takes at a time. More would spill registers.


class Products(NamedTuple):
    """Each chunk's q·kᵀ and k·kᵀ, and each token's |q|² and |k|², before any normalisation."""

    qk: Array
    kk: Array
    q_squares: Array
    k_squares: Array


def find_products(smem: DeltaStageSmem, tokens: Array, rule: Rule, key_dim: int) -> Products:
    """Returns a stage's products. Only the entries on and below the diagonal have a meaning."""
    if smem.gate is None:
        return _plain_products(smem, key_dim)
    multiply = _nested_anchors if rule.lower_bound is None else _one_anchor
    return multiply(smem, tokens, rule, key_dim)


def _plain_products(smem: DeltaStageSmem, key_dim: int) -> Products:
    """Multiplies the tiles as they are, for a scalar gate."""
    t, s = mma.block_indices()
    qk = kk = qq = filled(0, BLOCK)
    for strip in range(key_dim // STRIP):
        q = mma.load(smem.keys_queries.at[strip], QUERIES, STRIP)
        k = mma.load(smem.keys_queries.at[strip], KEYS, STRIP)
        qk = mma.matmul_transposed(q, k, qk)
        kk = mma.matmul_transposed(k, k, kk)
        qq = mma.matmul_transposed(q, q, qq)
    return _with_squares(t == s, qk, kk, qq)


def _one_anchor(smem: DeltaStageSmem, tokens: Array, rule: Rule, key_dim: int) -> Products:
    """Splits exp(Γₜ − Γₛ) into exp Γₜ·exp(−Γₛ), both of which a bounded gate keeps finite.

    The tiles that it leaves have Γ shifted by `LOG2_SHIFT`.
    """
    assert rule.lower_bound is not None
    t, s = mma.block_indices()
    slope = smem.by_channel[SLOPE, 0]
    running_sum = jnp.where(s <= t, jnp.float32(1), 0).astype(jnp.float16)
    real = row_numbers() < tokens
    bound = broadcast_column(jnp.where(real, jnp.float32(rule.lower_bound * LOG2_E), 0), STRIP)

    def add_strip(strip: Array, sums: Products) -> Products:
        keys_queries_smem, gate_smem = smem.keys_queries.at[strip], smem.gate.at[strip]
        offset = load_row(smem.by_channel.at[OFFSETS], strip * STRIP, STRIP)
        gate = mma.load(gate_smem, Place(), STRIP).astype(jnp.float32)
        q = mma.load(keys_queries_smem, QUERIES, STRIP).astype(jnp.float32)
        k = mma.load(keys_queries_smem, KEYS, STRIP).astype(jnp.float32)

        g = bound * reciprocal(1 + jnp.exp2(gate * slope + offset))
        decay = jnp.exp2(mma.matmul(running_sum, g.astype(jnp.float16), LOG2_SHIFT))
        q_squares = sums.q_squares + jnp.sum(q * q, axis=1)
        k_squares = sums.k_squares + jnp.sum(k * k, axis=1)
        tiles = q * decay, k * decay, k * reciprocal(decay)
        q_decayed, k_decayed, k_undecayed = (x.astype(jnp.bfloat16) for x in tiles)
        qk = mma.matmul_transposed(q_decayed, k_undecayed, sums.qk)
        kk = mma.matmul_transposed(k_decayed, k_undecayed, sums.kk)

        mma.store_row(smem.by_channel, strip * STRIP, decay * 2.0**-LOG2_SHIFT, BLOCK - 1)
        mma.store(keys_queries_smem, QUERIES, q_decayed)
        mma.store(keys_queries_smem, KEYS, k_decayed)
        mma.store(gate_smem, Place(), k_undecayed)
        return Products(qk, kk, q_squares, k_squares)

    matrix, column = filled(0, BLOCK), filled(0)
    zeros = Products(qk=matrix, kk=matrix, q_squares=column, k_squares=column)
    return Products(*lax.fori_loop(0, key_dim // STRIP, add_strip, zeros))


def _nested_anchors(smem: DeltaStageSmem, tokens: Array, rule: Rule, key_dim: int) -> Products:
    """Splits exp(Γₜ − Γₛ) where the halving of the chunk parts t from s, as `delta.prepare` does.

    Every exponent is then a plain sum of g's, so for any gate nothing overflows or cancels.
    """
    t, s = mma.block_indices()
    real = broadcast_column(row_numbers() < tokens, _PART)

    def ones_where(mask: Array) -> Array:
        return jnp.where(mask, jnp.float32(1), 0).astype(jnp.float16)

    to_middles = {half: ones_where(to_middle(t, s, half)) for half in halves(BLOCK)}
    from_start, to_end = ones_where(s <= t), ones_where(s > t)

    def log2_decay(gate: Array, first: Array) -> Array:
        if rule.activate_gate:
            offset = load_row(smem.by_channel.at[OFFSETS], first, _PART)
            g = smem.by_channel[SLOPE, 0] * softplus(gate + offset)
        else:
            g = LOG2_E * gate
        return jnp.where(real, floored(g), 0)

    def on(mask: Array, left: Array, right: Array, total: Array) -> Array:
        """Adds the masked entries of left·rightᵀ to the total."""
        return jnp.where(mask, mma.matmul_transposed(left, right, total), total)

    def add_part(part: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first = part * _PART
        strip, column = divide(first, STRIP)
        keys_queries_smem, gate_smem = smem.keys_queries.at[strip], smem.gate.at[strip]
        q_place, k_place, gate_place = (x._replace(column=column) for x in (QUERIES, KEYS, Place()))
        g = log2_decay(widen(mma.load(gate_smem, gate_place, _PART)), first).astype(jnp.float16)
        q, k = (mma.load(keys_queries_smem, x, _PART) for x in (q_place, k_place))

        qk, kk, qq = sums
        qk, kk, qq = on(t == s, q, k, qk), on(t == s, k, k, kk), mma.matmul_transposed(q, q, qq)
        q, k = widen(q), widen(k)
        for half, summed in to_middles.items():
            factor = jnp.exp2(mma.matmul(summed, g))
            q_half, k_half = ((x * factor).astype(jnp.bfloat16) for x in (q, k))
            qk = on(corners(t, s, half), q_half, k_half, qk)
            kk = on(corners(t, s, half), k_half, k_half, kk)

        decay = jnp.exp2(mma.matmul(from_start, g))
        mma.store_row(smem.by_channel, first, decay, BLOCK - 1)
        mma.store(keys_queries_smem, q_place, q * decay)
        mma.store(keys_queries_smem, k_place, k * decay)
        mma.store(gate_smem, gate_place, k * jnp.exp2(mma.matmul(to_end, g)))
        return qk, kk, qq

    sums = lax.fori_loop(0, key_dim // _PART, add_part, (filled(0, BLOCK),) * 3)
    return _with_squares(t == s, *sums)


def _with_squares(diagonal: Array, qk: Array, kk: Array, qq: Array) -> Products:
    """Takes |q|² and |k|² from the diagonals of q·qᵀ and k·kᵀ."""
    q_squares, k_squares = (jnp.sum(jnp.where(diagonal, x, 0), axis=1) for x in (qq, kk))
    return Products(qk, kk, q_squares, k_squares)
