"""Keeps an offset that all keys share out of dQ.

A row of dS has a known sum, which is usually 0, so such an offset cancels in dS·K. Rounding dS and
O to 16 bits leaves a *residue* in that sum, and the offset multiplies it. So the queries' kernels
measure the residue, and take its product with one of the row's own keys back out.
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.backward.weights import SoftmaxBlock
from pallas_kernels.attention.call import AttentionCall


def count_sums(call: AttentionCall) -> int:
    """Counts the `summands`. float32 leaves no residue to speak of, and has none."""
    if call.itemsize == 4:
        return 0
    return 1 if call.soft_cap is None else 3


def summands(block: SoftmaxBlock, excess: Array, rounded: Array) -> list[Array]:
    """Returns the tiles whose sums by rows `residue` needs. `rounded` is dS, widened again."""
    if block.slope is None:
        return [rounded]
    uncapped = block.p * excess
    return [rounded - uncapped * block.slope, uncapped, block.p * block.slope]


def residue(sums: list[Array], expected: Array) -> Array:
    """Returns each row's residue, given what P ⊙ excess should add up to.

    Under a soft cap, that sum's error reaches dS through the row's mean slope.
    """
    if len(sums) == 1:
        return sums[0] - expected
    rounding, uncapped, slope = sums
    return rounding + slope * (uncapped - expected)


def expected_sum(mean: Array, d_lse: Array | None, sink_weight: Array | None) -> Array:
    """Returns Σⱼ Pⱼ·(dPⱼ − mean) over a row's keys."""
    total = jnp.zeros_like(mean) if d_lse is None else d_lse
    return total if sink_weight is None else total + sink_weight * mean
