"""The Mamba-2 mixer."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from recurrent_jax.layers.config import is_chosen
from recurrent_jax.layers.docstrings import LAYERS
from recurrent_jax.layers.recurrent import Forms, Operands, Recurrent
from recurrent_jax.layers.splitting import sum_copies
from recurrent_jax.layers.weights import (
    Arrays,
    Parameter,
    Parameters,
    gains,
    linear,
    merge_heads,
    project,
    rms_norm,
    split_heads,
)
from recurrent_jax.ops.checks import number
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.ops.norm import gated_rms_norm
from recurrent_jax.ops.ssd.api import ssd, ssd_decode, ssd_prefill, ssd_verify
from recurrent_jax.ops.ssd.docstrings import SSD
from recurrent_jax.plans.docstrings import documented

_LARGEST_A_LOG = 80.0  # A larger one would overflow, and make its gradient 0 × ∞.


@documented(LAYERS, SSD)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrent):
    """The Mamba-2 mixer. Its plans need slots.

    It convolves x, B and C, runs `ssd`, and gates the result in an RMSNorm over each group.

    Attributes:
        $hidden
        heads: The number of heads.
        dim: The size of a head's input and output.
        state: The size of B and C. A head's state is `[dim, state]`.
        groups: The number of B and C vectors of a token, which divides `heads`; 1 by default.
        $taps
        dt_limit: The bounds (low, high) of the step size; (0, ∞) by default.
        bias: Whether the projections have biases; or which do, as a tuple of some of "x", "z", "B",
            "C", "dt" and "out". False by default.
        conv_bias: Whether the convolutions have biases. True by default.
        eps: The epsilon of the norm; 1e-5 by default.
        norm: Whether there is a norm. True by default. Without one, the result is only gated.
        norm_before_gate: Whether the gate applies after the norm. False by default.

    Weights:
        x_proj, z_proj: `[hidden, heads × dim]`.
        B_proj, C_proj: `[hidden, groups × state]`.
        dt_proj: `[hidden, heads]`.
        x_conv: `[heads × dim, taps]`.
        B_conv, C_conv: `[groups × state, taps]`.
        dt_bias, A_log, D: `[heads]`.
        norm: `[heads × dim]`, if that option is set.
        out_proj: `[heads × dim, hidden]`.
        x_proj_bias, z_proj_bias, B_proj_bias, C_proj_bias, dt_proj_bias, out_proj_bias: A value for
            each column of that matrix, if it has a `bias`.
        x_conv_bias, B_conv_bias, C_conv_bias: A value for each row of that filter, if `conv_bias`.

    Cache:
        x_conv: `[slots, taps − 1, heads × dim]`: the convolution's last inputs.
        B_conv, C_conv: `[slots, taps − 1, groups × state]`: the same for B and C.
        state: `[slots, heads, dim, state]`: the recurrent states.

    $paper
    """

    heads: int
    dim: int
    state: int
    groups: int = 1
    dt_limit: tuple[float, float] = (0.0, math.inf)
    bias: bool | tuple[str, ...] = False
    conv_bias: bool = True
    eps: float = 1e-5
    norm: bool = True
    norm_before_gate: bool = False

    head_fields = ("heads", "groups")
    _FORMS = Forms(ssd, ssd_prefill, ssd_decode, ssd_verify)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_divides("groups", "heads")
        self._check_choice("bias", "x", "z", "B", "C", "dt", "out")
        name, limit = self._name("dt_limit"), self.dt_limit
        if not isinstance(limit, tuple | list) or len(limit) != 2:
            raise TypeError(f"{name} must be a pair (low, high), got {limit!r}")
        object.__setattr__(self, "dt_limit", tuple(number(name, bound) for bound in limit))

    def _streams(self) -> dict[str, int]:
        shared = self.groups * self.state
        return {"x": self.heads * self.dim, "B": shared, "C": shared}

    def _state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.dim, self.state

    def parameters(self) -> Parameters:
        inner = self.heads * self.dim
        return {
            **self._stream_parameters(self.bias, self.conv_bias),
            **linear("z_proj", self.hidden, inner, is_chosen("z", self.bias)),
            **linear("dt_proj", self.hidden, self.heads, is_chosen("dt", self.bias)),
            "dt_bias": Parameter("step_bias", (self.heads,)),
            "A_log": Parameter("log_rate", (self.heads,)),
            **gains(D=self.heads),
            **(gains(norm=inner) if self.norm else {}),
            **linear("out_proj", inner, self.hidden, is_chosen("out", self.bias)),
        }

    def _operands(self, weights: Arrays, x: Array, *streams: Array) -> Operands:
        values, B, C = map(split_heads, streams, (self.heads, self.groups, self.groups))
        A = -jnp.exp(jnp.minimum(weights["A_log"].astype(jnp.float32), _LARGEST_A_LOG))
        options = {"D": weights["D"], "dt_bias": weights["dt_bias"], "dt_limit": self.dt_limit}
        return (values, project(weights, "dt_proj", x), A, B, C), options | {"dt_softplus": True}

    def _gate(self, weights: Arrays, x: Array, y: Array, backend: Backend) -> Array:
        y, z = merge_heads(y), project(weights, "z_proj", x)
        if self.norm and self.copies == 1:
            return gated_rms_norm(
                y,
                z,
                weights["norm"],
                group_size=self.heads // self.groups * self.dim,
                eps=self.eps,
                norm_before_gate=self.norm_before_gate,
                backend=backend,
            )
        u, gate = y.astype(jnp.float32), jax.nn.silu(z.astype(jnp.float32))
        if not self.norm:
            u *= gate
        elif self.norm_before_gate:
            u = rms_norm(u, weights["norm"], self.eps, self._mean_of_group) * gate
        else:
            u = rms_norm(u * gate, weights["norm"], self.eps, self._mean_of_group)
        return u.astype(y.dtype)

    def _mean_of_group(self, mean: Array) -> Array:
        """Averages over the devices that each hold some of the heads of this device's group."""
        assert self.heads_axis
        return sum_copies(mean, self.heads_axis, self.copies) / self.copies
