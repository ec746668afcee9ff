"""The exponent of a softmax weight, score·scale − peak, as one fused multiply-add.

The peak is the row's largest score times the scale, rounded, while the fused product is not. Their
difference is the same for a whole row, so normalising removes it. Past 2²⁷, though, it could
overflow a weight. Rows with such a peak take a power of two as their scale, whose products are
exact. That moves no weight by much: neighbouring float32 scores there are a factor of 2⁸ apart.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_HUGE = 2.0**27
_MANTISSA = (1 << 23) - 1


class Scale(NamedTuple):
    """The factor from a score to its log₂ weight, and the power of two that is next above it."""

    usual: Array
    exact: Array

    @classmethod
    def of(cls, scale: Array | float) -> "Scale":
        """`scale` is positive."""
        if isinstance(scale, float):
            return cls(jnp.float32(scale), jnp.float32(2.0 ** math.ceil(math.log2(scale))))
        bits = (lax.bitcast_convert_type(scale, jnp.int32) + _MANTISSA) & ~_MANTISSA
        return cls(scale, lax.bitcast_convert_type(bits, jnp.float32))

    def raised(self, peak: Array, largest: Array) -> tuple[Array, Array]:
        """The peaks and scales of rows, once they have also seen these largest scores."""
        scale = self.at(jnp.maximum(peak, largest * self.usual))
        return jnp.maximum(peak, largest * scale), scale

    def at(self, peak: Array) -> Array:
        """The scales of rows with these peaks.

        The ramp is so steep that no float lies on it. A comparison would take several times as
        many cycles, and every weight of the row waits for this.
        """
        return jnp.clip(jnp.abs(peak) * self.exact - _HUGE * self.exact, self.usual, self.exact)

    def restored(self, peak: Array) -> Array:
        """The peaks at the usual scale, as an LSE needs them."""
        return jnp.where(jnp.abs(peak) <= _HUGE, peak, peak * (self.usual / self.exact))
