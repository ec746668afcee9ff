"""The two delta-rule layers: KDA and Gated DeltaNet."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal

from jax import Array

from recurrent_jax.layers.config import SIGNED
from recurrent_jax.layers.docstrings import LAYERS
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
from recurrent_jax.plans.docstrings import documented


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DeltaRule(Recurrent):
    """The base of KDA and Gated DeltaNet, which differ in their decay gate and output gate, z."""

    heads: int
    key_dim: int
    value_dim: int
    key_heads: int | None = None
    eps: float = 1e-6
    negative_eigenvalues: bool = False

    head_fields = ("heads", "key_heads")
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

    def parameters(self) -> Parameters:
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
        options: dict[str, Any] = {"A_log": weights["A_log"], "dt_bias": weights["dt_bias"]}
        options["negative_eigenvalues"] = self.negative_eigenvalues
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


@documented(LAYERS)
@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(_DeltaRule):
    """The Gated DeltaNet mixer, as in Qwen3.5 and Olmo-Hybrid. Its plans need slots.

    It convolves q, k and v, runs `delta_rule` with a decay for each head, normalises each head's
    output, and gates it by silu.

    Attributes:
        $delta_attributes

    Weights:
        $delta_weights
        gate_proj: `[hidden, heads]`, for the decay.
        dt_bias: `[heads]`.
        z_proj: `[hidden, heads × value_dim]`, for the output gate.

    Cache:
        $delta_cache

    References:
        Yang, Kautz and Hatamizadeh, "Gated Delta Networks: Improving Mamba2 with Delta Rule", 2024.
        https://arxiv.org/abs/2412.06464
    """

    _ACTIVATION = "silu"

    def _gate_parameters(self) -> Parameters:
        return {
            **linear("gate_proj", self.hidden, self.heads),
            "dt_bias": Parameter("step_bias", (self.heads,)),
            **linear("z_proj", self.hidden, self.heads * self.value_dim),
        }


@documented(LAYERS)
@dataclasses.dataclass(frozen=True, kw_only=True)
class KDA(_DeltaRule):
    """The Kimi Delta Attention mixer, as in Kimi-Linear and Kimi-K3. Its plans need slots.

    It convolves q, k and v, runs `delta_rule` with a decay for each key channel, normalises each
    head's output, and gates it by a sigmoid. By default both gates go through a projection of rank
    `value_dim`.

    Attributes:
        $delta_attributes
        lower_bound: A number from −5 up to 0, which selects the bounded gate of `delta_rule`, and
            is the least log decay of a token. None by default, for the softplus.
        full_rank_gate: Whether the output gate is projected from the input directly. False by
            default.

    Weights:
        $delta_weights
        gate_down, z_down: `[hidden, value_dim]`: the first factors of the two gates. With
            `full_rank_gate` there is no `z_down`.
        gate_proj: `[value_dim, heads × key_dim]`, for the decay.
        dt_bias: `[heads, key_dim]`.
        z_proj: `[value_dim, heads × value_dim]`, for the output gate; `[hidden, …]` at full rank.

    Cache:
        $delta_cache

    References:
        Kimi Team, "Kimi Linear: An Expressive, Efficient Attention Architecture", 2025.
        https://arxiv.org/abs/2510.26692
    """

    lower_bound: float | None = dataclasses.field(default=None, metadata=SIGNED)
    full_rank_gate: bool = False

    _ACTIVATION = "sigmoid"

    def __post_init__(self) -> None:
        super().__post_init__()
        api.checked_bound(self._name("lower_bound"), self.lower_bound)

    def _gate_parameters(self) -> Parameters:
        rank = self.value_dim
        return {
            **linear("gate_down", self.hidden, rank),
            **linear("gate_proj", rank, self.heads * self.key_dim),
            "dt_bias": Parameter("step_bias", (self.heads, self.key_dim)),
            **({} if self.full_rank_gate else linear("z_down", self.hidden, rank)),
            **linear(
                "z_proj", self.hidden if self.full_rank_gate else rank, self.heads * self.value_dim
            ),
        }

    def _gate_input(self, weights: Arrays, name: str, x: Array) -> Array:
        return project(weights, f"{name}_down", x) if f"{name}_down" in weights else x

    def _operands(self, weights: Arrays, x: Array, *streams: Array) -> Operands:
        arrays, options = super()._operands(weights, x, *streams)
        return arrays, options | {"lower_bound": self.lower_bound}
