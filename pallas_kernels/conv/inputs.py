"""The operands of the causal depthwise convolution, and its filter."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.common.indexing import tile_size
from pallas_kernels.common.maths import activate, widened
from pallas_kernels.triton_lib.tiles import Axis, load_f32, span


class ConvInputs(NamedTuple):
    """The arrays of a convolution. The last tap multiplies the newest token."""

    x: Float[Array, "*tokens channels"]
    weight: Float[Array, "channels taps"]
    bias: Float[Array, " channels"] | None

    @property
    def values(self) -> Array:
        return self.x

    def map_tokens(self, fn: Callable[[Array], Array]) -> "ConvInputs":
        return self._replace(x=fn(self.x))


class Filter(NamedTuple):
    """The filter of one block of channels: a vector for each tap, the bias and the activation."""

    taps: Sequence[Array]
    bias: Array | None
    activation: str | None

    @classmethod
    def load(cls, inputs: ConvInputs, channels: Axis, activation: str | None) -> "Filter":
        """Loads the filter of some channels in float32, inside a kernel."""
        width = inputs.weight.shape[1]
        taps = span(0, tile_size(width), width)
        # One tap's weights are strided in memory, so whole rows are loaded and then split.
        weight = load_f32(inputs.weight, channels, taps)
        columns = [jnp.sum(jnp.where(taps.index == j, weight, 0), axis=1) for j in range(width)]
        bias = None if inputs.bias is None else load_f32(inputs.bias, channels)
        return cls(columns, bias, activation)

    def __call__(self, window: Sequence[Array]) -> Array:
        """Returns one token's output in float32, given an input for each tap, oldest first."""
        total = self.taps[0] * widened(window[0])
        if self.bias is not None:
            total += self.bias
        for tap, tile in zip(self.taps[1:], window[1:], strict=True):
            total += tap * widened(tile)
        return activate(total, self.activation)
