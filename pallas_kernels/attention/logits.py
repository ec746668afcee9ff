"""How every forward kernel gets from products S = Q·Kᵀ to logits, and from a softmax to its LSE.

A logit is scale·S, or c·tanh(scale·S / c) with a soft cap c. Kernels leave the outer factor off
their *scores*, and apply it to differences from the maximum, which then cancels exactly.
"""

import math

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.common.maths import LOG2_E, fma, sigmoid, softplus, tanh
from pallas_kernels.common.tracing import Ref


def product_scale(call: AttentionCall, k_scale: Ref) -> Array | float:
    """The factor on Q·Kᵀ, which includes that of an fp8 cache's keys."""
    return call.scale if k_scale is None else call.scale * k_scale[0]


def log2_scale(call: AttentionCall, k_scale: Ref) -> Array | float:
    """The factor that takes a score to its weight's log₂."""
    return (call.soft_cap or product_scale(call, k_scale)) * LOG2_E


def capped(call: AttentionCall, products: Array, scale: Array | float) -> Array:
    """The scores of some products, given their `product_scale`."""
    if call.soft_cap is None:
        return products
    return tanh(products * (scale / call.soft_cap), exact=call.dtype.itemsize == 4)


def log_sum_exp(maximum: Array, total: Array, scale: Array | float) -> Array:
    """The LSE of rows with this largest score and sum of weights, given their `log2_scale`."""
    # Left to itself, ptxas fuses this sum in only some copies of the code, and the last bit then
    # depends on which copy a row meets.
    natural_scale = (jnp.zeros_like(maximum) + scale) * math.log(2)
    return fma(maximum, natural_scale, jnp.log2(total) * math.log(2))


def with_sink(lse: Array, sink: Array) -> tuple[Array, Array]:
    """Returns the LSE with one more logit, and the share of the weight that stays on the keys."""
    lead = jnp.where(lse == sink, 0, lse - sink)  # Both may be −∞.
    leads = lead > 0
    return jnp.where(leads, lse, sink) + softplus(jnp.where(leads, -lead, lead)), sigmoid(lead)
