"""The delta rule's gate, as the Hopper kernels activate it."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, exp2, log2, magnitude, reciprocal
from pallas_kernels.delta.inputs import DeltaInputs, Rule, gate_rate
from pallas_kernels.delta.within import floored
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.warp import LANES

# Under a bounded gate, a chunk's Γ reaches −116 in base 2. Adding half of that to it, and taking as
# much from the state's exponent, leaves a range of 2⁶⁸ either way for keys, values and the state.
LOG2_SHIFT = 58


def log2_decay(
    rule: Rule, refs: DeltaInputs, head: Array, a_log: Array | None, gate: Array, real: Array
) -> Array:
    """Returns a scalar gate's g in base 2, a token to a lane; 0 for tokens that are not real."""
    g = LOG2_E * rule.log_decay(gate, a_log, warp.read(refs.dt_bias, head))
    return jnp.where(real, floored(g), 0)


def channel_terms(
    rule: Rule, refs: DeltaInputs, head: Array, a_log: Array | None, lane: Array, key_dim: int
) -> tuple[Array, dict[int, Array]]:
    """Finds the terms that activate a raw gate for each channel.

    A bounded gate's sigmoid is 1 / (1 + 2^(slope·gate + offset)). Any other gate's g, in base 2, is
    slope·`log2_softplus`(gate·log₂ e + offset).

    Returns:
        The slope, and the offsets. Each entry of those holds a channel in each lane, under the
        number of its first channel.
    """
    is_bounded = rule.lower_bound is not None
    slope = -(LOG2_E if is_bounded else 1) * gate_rate(a_log)
    offsets = {}
    for first in range(0, key_dim, LANES):
        bias = rule.biased_gate(jnp.float32(0), a_log, warp.read(refs.dt_bias, head, first + lane))
        offsets[first] = (slope if is_bounded else LOG2_E) * bias
    return slope, offsets


def channel_log2_decay(rule: Rule, gate: Array, slope: Array | None, offset: Array | None) -> Array:
    """Returns g in base 2 for a gate for each channel, given any `channel_terms`."""
    if slope is None or offset is None:
        return jnp.maximum(LOG2_E * gate, LOG2_DECAY_FLOOR)
    if rule.lower_bound is None:
        return jnp.maximum(slope * log2_softplus(LOG2_E * gate + offset), LOG2_DECAY_FLOOR)
    return rule.lower_bound * LOG2_E * reciprocal(1 + exp2(slope * gate + offset))


def log2_softplus(x: Array) -> Array:
    """Returns log₂(1 + 2ˣ) to 14 bits, for a g that is then rounded to float16.

    That is max(x, 0) + log₂(1 + e), where e = 2^−|x|. Adding 1 would round a small e away, so that
    takes a series.
    """
    e = exp2(-magnitude(x))
    series = e * (LOG2_E - LOG2_E / 2 * e)
    return jnp.maximum(x, 0) + jnp.where(e < 2**-8, series, log2(1 + e))
