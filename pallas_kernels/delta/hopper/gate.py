"""The delta rule's gate, as the producer warp of either Hopper kernel activates it."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.maths import LOG2_E, exp2, log2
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


def softplus_terms(
    rule: Rule, refs: DeltaInputs, head: Array, a_log: Array | None, lane: Array, key_dim: int
) -> tuple[Array, dict[int, Array]]:
    """Writes an unbounded gate's g, in base 2, as slope·`log2_softplus`(gate·log₂ e + offset).

    It returns what `sigmoid_terms` does.
    """
    offsets = {}
    for first in range(0, key_dim, LANES):
        bias = warp.read(refs.dt_bias, head, first + lane)
        offsets[first] = LOG2_E * rule.biased_gate(jnp.float32(0), a_log, bias)
    return -gate_rate(a_log), offsets


def log2_softplus(x: Array) -> Array:
    """Returns log₂(1 + 2ˣ) to 14 bits, for a g that is then rounded to float16.

    That is max(x, 0) + log₂(1 + e), where e = 2^−|x|. Adding 1 would round a small e away, so that
    takes a series.
    """
    e = exp2(-jnp.abs(x))
    series = e * (LOG2_E - LOG2_E / 2 * e)
    return jnp.maximum(x, 0) + jnp.where(e < 2**-8, series, log2(1 + e))


def sigmoid_terms(
    refs: DeltaInputs, head: Array, a_log: Array | None, lane: Array, key_dim: int
) -> tuple[Array, dict[int, Array]]:
    """Writes a bounded gate's sigmoid as 1 / (1 + 2^(slope·gate + offset)).

    Returns:
        The slope, and the offsets. Each entry of those holds a channel in each lane, under the
        number of its first channel.
    """
    slope = -LOG2_E * gate_rate(a_log)
    offsets = {}
    for first in range(0, key_dim, LANES):
        bias = warp.read(refs.dt_bias, head, first + lane)
        offsets[first] = slope * (0 if bias is None else bias)
    return slope, offsets
