"""Keeps an offset that all keys share out of dQ.

A row of dS has a known sum, which is usually 0, so such an offset cancels in dS·K. Rounding dS and
O to 16 bits leaves a *residue* in that sum, and the offset multiplies it. So the queries' kernels
measure the residue, and take its product with one of the row's own keys back out.
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.backward.weights import SoftmaxBlock
from pallas_kernels.attention.call import AttentionCall


def count_summands(call: AttentionCall) -> int:
    return 0 if call.soft_cap is None else 3


def summands(block: SoftmaxBlock, excess: Array) -> list[Array]:
    """Returns the tiles whose sums by rows `residue` needs under a soft cap."""
    if block.slope is None:
        return []
    return [block.d_scores(excess), block.p * excess, block.p * block.slope]


def residue(rounded: Array, sums: list[Array], expected: Array) -> Array:
    """Returns each row's residue.

    Args:
        rounded: The sum of the rounded dS.
        sums: Those of `summands`. Under a cap, the error in Σ P ⊙ excess reaches dS through the
            row's mean slope.
        expected: What P ⊙ excess should add up to.
    """
    if not sums:
        return rounded - expected
    exact, uncapped, slope = sums
    return (rounded - exact) + slope * (uncapped - expected)


def expected_sum(mean: Array, d_lse: Array | None, sink_weight: Array | None) -> Array:
    """Returns Σⱼ Pⱼ·(dPⱼ − mean) over a row's keys."""
    total = jnp.zeros_like(mean) if d_lse is None else d_lse
    return total if sink_weight is None else total + sink_weight * mean
