"""The preparer of the Hopper scans, which does the work on a stage that needs no state.

Each of its four warps takes one chunk of 16 tokens, and multiplies with `mma.sync`. So a `[64, 16]`
tile holds four square matrices, whose row t reads what column s wrote. As in `delta.prepare`:

    scoresₜₛ = ⟨q̂ₜ, k̂ₛ⟩·exp(Γₜ − Γₛ)       for s ≤ t
    Mₜₛ      = βₜ·⟨k̂ₜ, k̂ₛ⟩·exp(Γₜ − Γₛ)    for s < t
    T        = (I + M)⁻¹·diag(β)

Here β scales M's rows. With β on its columns, as that module has it, the inverse X gives the errors
E = X·W, and T = diag(β)·X. A scan without queries takes that form. Logarithms are base 2.
"""

import jax.numpy as jnp
from jax import Array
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
from pallas_kernels.mosaic_lib.fragments import ROWS, broadcast_column
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS
from pallas_kernels.mosaic_lib.smem import load_column, zero_outside


def prepare_stage(smem: DeltaStageSmem, tokens: Array, rule: Rule, *, transposed: bool) -> None:
    """Stores T, either scores·T or X, and the factors that normalise and decay S·k and S·q.

    A scan that goes backwards wants the matrices `transposed`.
    """
    pl.when(tokens < ROWS)(lambda: _zero_absent_rows(smem, tokens))
    keys, *queries = find_products(smem, is_bounded=rule.lower_bound is not None)
    k_norm = rule.inverse_norm(keys.squares)

    # The tiles lack their norms, and a scalar gate's decays. These factors supply both.
    from_start: Array | float = 1.0
    write_factor, pair_factor = k_norm, mma.broadcast_as_rows(k_norm)
    if smem.gate is None:
        gamma = load_column(smem.by_token.at[GAMMA])
        from_start = jnp.exp2(gamma)
        write_factor *= jnp.exp2(load_column(smem.by_token.at[GAMMA_TO_END]))
        pair_factor *= jnp.exp2(broadcast_column(gamma, BLOCK) - mma.broadcast_as_rows(gamma))
    smem.by_token[K_FACTOR] = k_norm * from_start

    beta = load_column(smem.by_token.at[BETA])
    column_beta = mma.broadcast_as_rows(beta)
    if queries:
        ((qk, q_squares),) = queries
        q_norm = rule.inverse_norm(q_squares)
        smem.by_token[Q_FACTOR] = rule.scale * q_norm * from_start
        t, s = mma.block_indices()
        inverse = _invert(broadcast_column(beta * k_norm, BLOCK) * keys.by_keys * pair_factor)
        scores = mma.where(t >= s, broadcast_column(q_norm, BLOCK) * qk * pair_factor, 0)
        scores_inverse = mma.matmul(scores.astype(jnp.float16), inverse.astype(jnp.float16))
        # β comes last, since a small one would underflow in float16.
        solve, output = inverse * column_beta, rule.scale * (scores_inverse * column_beta)
    else:
        output = _invert(broadcast_column(k_norm, BLOCK) * keys.by_keys * pair_factor * column_beta)
        solve = broadcast_column(beta, BLOCK) * output

    update = broadcast_column(write_factor, BLOCK) * solve
    for place, matrix in ((UPDATE_SOLVE, update), (OUTPUT_SOLVE, output)):
        mma.store(smem.solves.at[0], place._replace(transposed=transposed), matrix)


def _zero_absent_rows(smem: DeltaStageSmem, tokens: Array) -> None:
    """Clears what TMA fetched past a short stage's end, which belongs to others and may be NaN."""
    kinds = (smem.keys, smem.queries)[: len(smem.places)]
    tiles = [(kind(chunk), 0, tokens - chunk * BLOCK) for chunk in range(BLOCKS) for kind in kinds]
    if smem.gate is not None:
        tiles.append((smem.gate, 0, tokens))
    zero_outside(*tiles)


def _invert(m: Array) -> Array:
    """Inverts I + the part of m below its diagonal, by doubling blocks as in `delta.prepare`."""
    t, s = mma.block_indices()

    def corner(half: int) -> Array:
        return mma.where(corners(t, s, half), m, 0)

    inverse = mma.where(t == s, 1, -corner(1))
    for half in (2, 4, 8):
        known = inverse.astype(jnp.float16)
        left = mma.matmul(known, corner(half).astype(jnp.float16))
        inverse -= mma.matmul(left.astype(jnp.float16), known)
    return inverse
