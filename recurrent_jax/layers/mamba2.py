"""The Mamba-2 mixer."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from recurrent_jax.layers.recurrent import Forms, Operands, Recurrent
from recurrent_jax.layers.weights import (
    Arrays,
    Parameter,
    Parameters,
    gains,
    linear,
    merge_heads,
    project,
    split_heads,
)
from recurrent_jax.ops.checks import number
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.ops.norm import gated_rms_norm
from recurrent_jax.ops.ssd.api import ssd, ssd_decode, ssd_prefill, ssd_verify

_LARGEST_A_LOG = 80.0  # A larger one would overflow, and make its gradient 0 × ∞.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrent):
    """Convolves x, B and C, runs `ssd`, and gates the result in an RMSNorm over each group.

    Attributes:
        heads, dim, state, groups: The sizes of `ssd`'s arrays.
        taps: The width of the convolution.
        dt_limit: The bounds of the step size.
        bias, conv_bias: Whether the projections, and the convolution, have biases.
        eps: The norm's.
    """

    heads: int
    dim: int
    state: int
    groups: int = 1
    dt_limit: tuple[float, float] = (0.0, math.inf)
    bias: bool = False
    conv_bias: bool = True
    eps: float = 1e-5

    _HEAD_FIELDS = ("heads", "groups")
    _FORMS = Forms(ssd, ssd_prefill, ssd_decode, ssd_verify)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_divides("groups", "heads")
        name, limit = self._name("dt_limit"), self.dt_limit
        if not isinstance(limit, tuple | list) or len(limit) != 2:
            raise TypeError(f"{name} must be a pair (low, high), got {limit!r}")
        object.__setattr__(self, "dt_limit", tuple(number(name, bound) for bound in limit))

    def _streams(self) -> dict[str, int]:
        shared = self.groups * self.state
        return {"x": self.heads * self.dim, "B": shared, "C": shared}

    def _state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.dim, self.state

    def _parameters(self) -> Parameters:
        inner = self.heads * self.dim
        return {
            **self._stream_parameters(self.bias, self.conv_bias),
            **linear("z_proj", self.hidden, inner, self.bias),
            **linear("dt_proj", self.hidden, self.heads, self.bias),
            "dt_bias": Parameter("step_bias", (self.heads,)),
            "A_log": Parameter("log_rate", (self.heads,)),
            **gains(D=self.heads, norm=inner),
            **linear("out_proj", inner, self.hidden, self.bias),
        }

    def _operands(self, weights: Arrays, x: Array, *streams: Array) -> Operands:
        values, B, C = map(split_heads, streams, (self.heads, self.groups, self.groups))
        A = -jnp.exp(jnp.minimum(weights["A_log"].astype(jnp.float32), _LARGEST_A_LOG))
        options = {"D": weights["D"], "dt_bias": weights["dt_bias"], "dt_limit": self.dt_limit}
        return (values, project(weights, "dt_proj", x), A, B, C), options | {"dt_softplus": True}

    def _gate(self, weights: Arrays, x: Array, y: Array, backend: Backend) -> Array:
        arrays = merge_heads(y), project(weights, "z_proj", x), weights["norm"]
        size = self.heads // self.groups * self.dim
        return gated_rms_norm(*arrays, group_size=size, eps=self.eps, backend=backend)
