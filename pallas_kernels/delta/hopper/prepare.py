"""The preparer of the Hopper prefill, which does the work on a stage that needs no state.

Each of its four warps takes one chunk of 16 tokens, and multiplies with `mma.sync`. So a `[64, 16]`
tile holds four square matrices, whose row t reads what column s wrote. As in `delta.prepare`:

    scoresₜₛ = ⟨q̂ₜ, k̂ₛ⟩·exp(Γₜ − Γₛ)       for s ≤ t
    Mₜₛ      = βₜ·⟨k̂ₜ, k̂ₛ⟩·exp(Γₜ − Γₛ)    for s < t
    T        = (I + M)⁻¹·diag(β)

Here β scales M's rows, where that module has it on the columns. Logarithms are base 2.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.maths import LOG2_E, reciprocal
from pallas_kernels.delta.hopper.gate import LOG2_SHIFT
from pallas_kernels.delta.hopper.smem import (
    BETA,
    GAMMA,
    GAMMA_TO_END,
    K_FACTOR,
    KEYS,
    OFFSETS,
    OUTPUT_SOLVE,
    Q_FACTOR,
    QUERIES,
    SLOPE,
    UPDATE_SOLVE,
    DeltaStageSmem,
)
from pallas_kernels.delta.inputs import Rule
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import ROWS, broadcast_column, filled, row_numbers
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_column, load_row, zero_outside


class _Products(NamedTuple):
    """Each chunk's q·kᵀ and k·kᵀ, and each token's |q|² and |k|², before any normalisation."""

    qk: Array
    kk: Array
    q_squares: Array
    k_squares: Array


def prepare_stage(smem: DeltaStageSmem, tokens: Array, rule: Rule, key_dim: int) -> None:
    """Stores T, scores·T, and the factors that normalise and decay S·k and S·q."""
    per_channel = smem.gate is not None
    pl.when(tokens < ROWS)(lambda: _zero_absent_rows(smem, tokens))

    t, s = mma.block_indices()
    if per_channel:
        qk, kk, q_squares, k_squares = _decayed_products(smem, tokens, rule, key_dim)
    else:
        qk, kk, q_squares, k_squares = _plain_products(smem, key_dim)
    q_norm = rule.inverse_norm(q_squares)
    k_norm = rule.inverse_norm(k_squares)

    # The tiles lack their norms, and a scalar gate's decays. These factors supply both.
    k_factor = write_factor = k_norm
    q_factor = rule.scale * q_norm
    pair_factor = mma.broadcast_as_rows(k_norm)
    if not per_channel:
        gamma = load_column(smem.by_token.at[GAMMA])
        gamma_to_end = load_column(smem.by_token.at[GAMMA_TO_END])
        k_factor = k_factor * jnp.exp2(gamma)
        q_factor = q_factor * jnp.exp2(gamma)
        write_factor = write_factor * jnp.exp2(gamma_to_end)
        pair_factor *= jnp.exp2(broadcast_column(gamma, BLOCK) - mma.broadcast_as_rows(gamma))
    smem.by_token[K_FACTOR] = k_factor
    smem.by_token[Q_FACTOR] = q_factor

    beta = load_column(smem.by_token.at[BETA])
    inverse = _invert(broadcast_column(beta * k_norm, BLOCK) * kk * pair_factor)
    scores = jnp.where(t >= s, broadcast_column(q_norm, BLOCK) * qk * pair_factor, 0)
    scores_inverse = mma.matmul(scores.astype(jnp.float16), inverse.astype(jnp.float16))

    # β comes last, since a small one would underflow in float16.
    column_beta = mma.broadcast_as_rows(beta)
    solve = inverse * column_beta
    scores_solve = scores_inverse * column_beta
    mma.store(smem.solves.at[0], UPDATE_SOLVE, broadcast_column(write_factor, BLOCK) * solve)
    mma.store(smem.solves.at[0], OUTPUT_SOLVE, rule.scale * scores_solve)


def _zero_absent_rows(smem: DeltaStageSmem, tokens: Array) -> None:
    """Clears what TMA fetched past a short stage's end, which belongs to others and may be NaN."""
    tiles = [
        (tile, 0, tokens - chunk * BLOCK)
        for chunk in range(BLOCKS)
        for tile in (smem.keys(chunk), smem.queries(chunk))
    ]
    if smem.gate is not None:
        tiles.append((smem.gate, 0, tokens))
    zero_outside(*tiles)


def _plain_products(smem: DeltaStageSmem, key_dim: int) -> _Products:
    """Multiplies the tiles as they are, for a scalar gate. The squares come from diagonals."""
    t, s = mma.block_indices()
    qk = kk = qq = filled(0, BLOCK)
    for strip in range(key_dim // STRIP):
        q = mma.load(smem.keys_queries.at[strip], QUERIES, STRIP)
        k = mma.load(smem.keys_queries.at[strip], KEYS, STRIP)
        qk = mma.matmul_transposed(q, k, qk)
        kk = mma.matmul_transposed(k, k, kk)
        qq = mma.matmul_transposed(q, q, qq)
    q_squares = jnp.sum(jnp.where(t == s, qq, 0), axis=1)
    k_squares = jnp.sum(jnp.where(t == s, kk, 0), axis=1)
    return _Products(qk, kk, q_squares, k_squares)


def _decayed_products(smem: DeltaStageSmem, tokens: Array, rule: Rule, key_dim: int) -> _Products:
    """Multiplies the tiles with each channel's decay between the two tokens.

    It leaves q·exp Γ, k·exp Γ and k·exp(−Γ) in smem, with Γ shifted by `LOG2_SHIFT`, and each
    chunk's exp Γ_last.
    """
    assert rule.lower_bound is not None
    t, s = mma.block_indices()
    slope = smem.by_channel[SLOPE, 0]
    running_sum = jnp.where(s <= t, jnp.float32(1), 0).astype(jnp.float16)
    real = row_numbers() < tokens
    bound = broadcast_column(jnp.where(real, jnp.float32(rule.lower_bound * LOG2_E), 0), STRIP)

    def add_strip(strip: Array, sums: _Products) -> _Products:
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
        return _Products(qk, kk, q_squares, k_squares)

    matrix, column = filled(0, BLOCK), filled(0)
    zeros = _Products(qk=matrix, kk=matrix, q_squares=column, k_squares=column)
    return _Products(*lax.fori_loop(0, key_dim // STRIP, add_strip, zeros))


def _invert(m: Array) -> Array:
    """Inverts I + the part of m below its diagonal, by doubling blocks as in `delta.prepare`."""
    t, s = mma.block_indices()

    def corner(half: int) -> Array:
        """Keeps the lower left quarter of each diagonal block of size 2·half."""
        return jnp.where((t > s) & ((t ^ s) >= half) & ((t ^ s) < 2 * half), m, 0)

    inverse = lax.select(t == s, filled(1, BLOCK), -corner(1))
    for half in (2, 4, 8):
        known = inverse.astype(jnp.float16)
        left = mma.matmul(known, corner(half).astype(jnp.float16))
        inverse -= mma.matmul(left.astype(jnp.float16), known)
    return inverse
