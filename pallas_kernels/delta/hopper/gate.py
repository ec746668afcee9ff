"""The delta rule's gate, as a producer warp activates it, forwards and backwards."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E
from pallas_kernels.delta.inputs import DeltaInputs, Rule, gate_rate
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.warp import LANES


def log2_decay(
    rule: Rule, refs: DeltaInputs, head: Array, a_log: Array | None, gate: Array, real: Array
) -> Array:
    """Returns a scalar gate's g in base 2, a token to a lane; 0 for tokens that are not real."""
    g = LOG2_E * rule.log_decay(gate, a_log, warp.read(refs.dt_bias, head))
    return jnp.where(real, jnp.where(g < LOG2_DECAY_FLOOR, LOG2_DECAY_FLOOR, g), 0)


def sigmoid_terms(
    refs: DeltaInputs, head: Array, a_log: Array | None, lane: Array, width: int
) -> tuple[Array, dict[int, Array]]:
    """A bounded gate's sigmoid is 1 / (1 + 2^(slope·gate + offset)).

    Returns:
        The slope; and the offsets, a channel to a lane, by their first channel.
    """
    slope, offsets = -LOG2_E * gate_rate(a_log), {}
    for first in range(0, width, LANES):
        bias = warp.read(refs.dt_bias, head, first + lane)
        offsets[first] = slope * (0 if bias is None else bias)
    return slope, offsets
