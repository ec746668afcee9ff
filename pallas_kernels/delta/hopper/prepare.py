"""The preparer of the Hopper prefill, which does the work on a stage that needs no state.

Each of its four warps takes one chunk of 16 tokens, and multiplies with `mma.sync`. So a `[64, 16]`
tile holds four square matrices, whose row t reads what column s wrote. As in `delta.prepare`:

    scoresₜₛ = ⟨q̂ₜ, k̂ₛ⟩·exp(Γₜ − Γₛ)       for s ≤ t
    Mₜₛ      = βₜ·⟨k̂ₜ, k̂ₛ⟩·exp(Γₜ − Γₛ)    for s < t
    T        = (I + M)⁻¹·diag(β)

Here β scales M's rows, where that module has it on the columns. Logarithms are base 2.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.delta.hopper.products import find_products
from pallas_kernels.delta.hopper.smem import (
    BETA,
    GAMMA,
    GAMMA_TO_END,
    K_FACTOR,
    OUTPUT_SOLVE,
    Q_FACTOR,
    UPDATE_SOLVE,
    DeltaStageSmem,
)
from pallas_kernels.delta.inputs import Rule
from pallas_kernels.delta.within import corners
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import ROWS, broadcast_column, filled
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS
from pallas_kernels.mosaic_lib.smem import load_column, zero_outside


def prepare_stage(smem: DeltaStageSmem, tokens: Array, rule: Rule, key_dim: int) -> None:
    """Stores T, scores·T, and the factors that normalise and decay S·k and S·q."""
    per_channel = smem.gate is not None
    pl.when(tokens < ROWS)(lambda: _zero_absent_rows(smem, tokens))

    t, s = mma.block_indices()
    qk, kk, q_squares, k_squares = find_products(smem, tokens, rule, key_dim)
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


def _invert(m: Array) -> Array:
    """Inverts I + the part of m below its diagonal, by doubling blocks as in `delta.prepare`."""
    t, s = mma.block_indices()

    def corner(half: int) -> Array:
        return jnp.where(corners(t, s, half), m, 0)

    inverse = lax.select(t == s, filled(1, BLOCK), -corner(1))
    for half in (2, 4, 8):
        known = inverse.astype(jnp.float16)
        left = mma.matmul(known, corner(half).astype(jnp.float16))
        inverse -= mma.matmul(left.astype(jnp.float16), known)
    return inverse
