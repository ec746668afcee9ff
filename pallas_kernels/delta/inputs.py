"""The operands of the gated delta rule, and their activations.

Each head has a state S of `[value_dim, key_dim]`. With q̂ and k̂ the normalised query and key, g the
log decay and β the strength of the write, a token does:

    S ← S·diag(exp g)
    u = β·(v − S k̂)
    S ← S + u k̂ᵀ
    o = scale·S q̂
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from pallas_kernels.common.indexing import div
from pallas_kernels.common.maths import exp, sigmoid, softplus
from pallas_kernels.triton_lib.tiles import Axis, load_f32

MAX_KEY_DIM = 256  # A tile of the state spans all its columns.
LEAST_BOUND = -5.0  # Sixteen tokens of this g decay by e⁻⁸⁰, which still fits in float32's range.
_EPSILON = 1e-6
_LARGEST_A_LOG = 40.0  # Its exponential, times any gate of a plausible size, is finite.


class RawGate(NamedTuple):
    """One head's arguments of `Rule.log_decay`, as a kernel has loaded them."""

    gate: Array
    a_log: Array | None
    bias: Array | None


class DeltaInputs(NamedTuple):
    """The raw operands, as a `recurrence.step.Operands`. Their gradients take the same form."""

    q: Float[Array, "*tokens key_heads key_dim"]
    k: Float[Array, "*tokens key_heads key_dim"]
    v: Float[Array, "*tokens heads value_dim"]
    gate: Float[Array, "*tokens heads key_dim"] | Float[Array, "*tokens heads"]
    beta: Float[Array, "*tokens heads"]
    A_log: Float[Array, " heads"] | None
    dt_bias: Float[Array, "heads key_dim"] | Float[Array, " heads"] | None

    @property
    def values(self) -> Array:
        return self.v

    @property
    def per_channel(self) -> bool:
        """Whether the gate has a value for each channel of a key, and not one for each head."""
        return self.gate.ndim == self.v.ndim

    @property
    def record_sizes(self) -> tuple[int, int]:
        return self.k.shape[-2], self.k.shape[-1] if self.per_channel else 1

    def map_tokens(self, fn: Callable[[Array], Array]) -> "DeltaInputs":
        q, k, v, gate, beta = map(fn, (self.q, self.k, self.v, self.gate, self.beta))
        return self._replace(q=q, k=k, v=v, gate=gate, beta=beta)

    def key_head(self, head: Array) -> Array:
        """Returns the head of q and k that a head of v uses. Consecutive heads share one."""
        return div(head, self.v.shape[-2] // self.k.shape[-2])

    def load_gate(
        self, rows: Array | Axis, head: Array, columns: Axis, where: Array | None = None
    ) -> RawGate:
        """Loads one head's gate inside a kernel. A scalar gate ignores `columns`."""
        channels = [columns] if self.per_channel else []
        return RawGate(
            gate=load_f32(self.gate, rows, head, *channels, where=where),
            a_log=None if self.A_log is None else load_f32(self.A_log, head),
            bias=None if self.dt_bias is None else load_f32(self.dt_bias, head, *channels),
        )


@dataclasses.dataclass(frozen=True)
class Rule:
    """The static options that turn raw operands into k̂, q̂, g and β, all in float32.

    Attributes:
        scale: The factor on the output.
        normalize: Whether q and k are divided by their L2 norms.
        activate_gate: Whether the gate is raw. Otherwise it is already g.
        lower_bound: The least g of a *bounded* gate, which is a sigmoid. None means a softplus.
        activate_beta: Whether β is raw, and becomes `beta_range`·sigmoid(β).
        beta_range: The largest activated β.
        wide: Whether chunked kernels multiply in float32. `delta.precision` says when they must.
    """

    family: ClassVar[str] = "delta"
    erases: ClassVar[bool] = True

    scale: float
    normalize: bool
    activate_gate: bool
    lower_bound: float | None
    activate_beta: bool
    beta_range: float
    wide: bool = False

    @property
    def operand_dtype(self) -> DTypeLike:
        """The dtype in which chunked kernels multiply what they have computed."""
        return jnp.float32 if self.wide else jnp.bfloat16

    @property
    def small_dtype(self) -> DTypeLike:
        """The operand dtype for values of moderate size, where float16's precision is free."""
        return jnp.float32 if self.wide else jnp.float16

    @property
    def bounds_decay(self) -> bool:
        """Whether keys stay in range when 16 tokens' decay multiplies or divides them."""
        return self.lower_bound is not None and self.normalize and not self.wide

    def inverse_norm(self, squares: Array) -> Array:
        """Returns the factor that makes q̂ or k̂, from the vector's sum of squares."""
        return lax.rsqrt(squares + _EPSILON) if self.normalize else jnp.ones_like(squares)

    def unit(self, x: Array) -> Array:
        """Returns q̂ or k̂, for vectors along the last axis."""
        if not self.normalize:
            return x
        return x * self.inverse_norm(jnp.sum(x * x, axis=-1, keepdims=True))

    def log_decay(self, gate: Array, a_log: Array | None, bias: Array | None) -> Array:
        """Returns g: −exp(A_log)·softplus(x) or bound·sigmoid(exp(A_log)·x), at x = gate + bias."""
        if not self.activate_gate:
            return gate
        rate = gate_rate(a_log)
        gate = self.biased_gate(gate, a_log, bias)
        if self.lower_bound is None:
            return -rate * softplus(gate)
        return self.lower_bound * sigmoid(rate * gate)

    def biased_gate(self, gate: Array, a_log: Array | None, bias: Array | None) -> Array:
        """Adds dt_bias, and under a softplus also the part of A_log that `gate_rate` drops.

        At such a rate, the state survives only where softplus(x) ≈ eˣ, and there the two add up.
        """
        if a_log is not None and self.lower_bound is None:
            dropped = jnp.maximum(a_log - _LARGEST_A_LOG, 0)
            bias = dropped if bias is None else bias + dropped
        return gate if bias is None else gate + bias

    def strength(self, beta: Array) -> Array:
        """Returns the activated β."""
        return self.beta_range * sigmoid(beta) if self.activate_beta else beta


def gate_rate(a_log: Array | None) -> Array:
    """Returns exp(A_log), capped so that it cannot overflow before it meets a zero."""
    return jnp.float32(1) if a_log is None else exp(jnp.minimum(a_log, _LARGEST_A_LOG))
