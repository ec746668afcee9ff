"""The two delta-rule layers: KDA and Gated DeltaNet."""

import abc
import dataclasses
from typing import ClassVar, Literal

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
from recurrent_jax.ops.delta import api
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.ops.norm import gated_rms_norm


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DeltaRule(Recurrent):
    """The two differ in how they make the decay's gate and the output's, z."""

    heads: int
    key_dim: int
    value_dim: int
    key_heads: int | None = None
    eps: float = 1e-6

    _HEAD_FIELDS = ("heads", "key_heads")
    _FORMS = Forms(
        api.delta_rule, api.delta_rule_prefill, api.delta_rule_decode, api.delta_rule_verify
    )
    _ACTIVATION: ClassVar[Literal["silu", "sigmoid"]]

    def __post_init__(self) -> None:
        if self.key_heads is None:
            object.__setattr__(self, "key_heads", self.heads)
        super().__post_init__()
        self._check_divides("key_heads", "heads")

    @abc.abstractmethod
    def _gate_parameters(self) -> Parameters: ...

    def _gate_input(self, weights: Arrays, name: str, x: Array) -> Array:
        return x

    def _streams(self) -> dict[str, int]:
        keys = (self.key_heads or self.heads) * self.key_dim
        return {"q": keys, "k": keys, "v": self.heads * self.value_dim}

    def _state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.value_dim, self.key_dim

    def _parameters(self) -> Parameters:
        return {
            **self._stream_parameters(),
            **self._gate_parameters(),
            **linear("beta_proj", self.hidden, self.heads),
            "A_log": Parameter("log_rate", (self.heads,)),
            **gains(norm=self.value_dim),
            **linear("out_proj", self.heads * self.value_dim, self.hidden),
        }

    def _operands(self, weights: Arrays, x: Array, *streams: Array) -> Operands:
        key_heads = self.key_heads or self.heads
        q, k, v = map(split_heads, streams, (key_heads, key_heads, self.heads))
        gate = project(weights, "gate_proj", self._gate_input(weights, "gate", x))
        gate = gate.reshape(*x.shape[:-1], *weights["dt_bias"].shape)
        options = {"A_log": weights["A_log"], "dt_bias": weights["dt_bias"]}
        return (q, k, v, gate, project(weights, "beta_proj", x)), options

    def _gate(self, weights: Arrays, x: Array, y: Array, backend: Backend) -> Array:
        z = project(weights, "z_proj", self._gate_input(weights, "z", x))
        normed = gated_rms_norm(
            y,
            split_heads(z, self.heads),
            weights["norm"],
            eps=self.eps,
            activation=self._ACTIVATION,
            norm_before_gate=True,
            backend=backend,
        )
        return merge_heads(normed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(_DeltaRule):
    """Convolves q, k and v, runs `delta_rule` with a decay for each head, and gates by silu.

    Attributes:
        heads, key_dim, value_dim: The sizes of `delta_rule`'s arrays.
        key_heads: The heads of q and k; `heads` by default.
        taps: The width of the convolution.
        eps: That of the norm over each head's output.
    """

    _ACTIVATION = "silu"

    def _gate_parameters(self) -> Parameters:
        return {
            **linear("gate_proj", self.hidden, self.heads),
            "dt_bias": Parameter("step_bias", (self.heads,)),
            **linear("z_proj", self.hidden, self.heads * self.value_dim),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class KDA(_DeltaRule):
    """`GatedDeltaNet` with a decay for each key channel, and a sigmoid output gate.

    Both gates go through a projection of rank `value_dim`. The sizes are those of `GatedDeltaNet`.
    """

    _ACTIVATION = "sigmoid"

    def _gate_parameters(self) -> Parameters:
        rank = self.value_dim
        return {
            **linear("gate_down", self.hidden, rank),
            **linear("gate_proj", rank, self.heads * self.key_dim),
            "dt_bias": Parameter("step_bias", (self.heads, self.key_dim)),
            **linear("z_down", self.hidden, rank),
            **linear("z_proj", rank, self.heads * self.value_dim),
        }

    def _gate_input(self, weights: Arrays, name: str, x: Array) -> Array:
        return project(weights, f"{name}_down", x)
