"""The operands of the Mamba-2 recurrence.

For each head and token, with a state S of `[dim, state]`:

    Δ = clamp(softplus(dt + dt_bias))
    S ← exp(A·Δ)·S + Δ·x Bᵀ
    y = (S C + D ⊙ x) ⊙ silu(z)
"""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.common.indexing import div
from pallas_kernels.common.maths import softplus, widened
from pallas_kernels.triton_lib.tiles import Axis, load_f32

MAX_STATE = 512  # The most columns in a state, since one tile may have to span them all.
_LEAST_RATE = -1e30


class SSDInputs(NamedTuple):
    """The arrays of a call, as `recurrence.step.Operands`. A group's heads share B and C."""

    x: Float[Array, "*tokens heads dim"]
    dt: Float[Array, "*tokens heads"]
    A: Float[Array, " heads"]
    B: Float[Array, "*tokens groups state"]
    C: Float[Array, "*tokens groups state"]
    D: Float[Array, " heads"] | Float[Array, "heads dim"] | None
    z: Float[Array, "*tokens heads dim"] | None
    dt_bias: Float[Array, " heads"] | None

    @property
    def values(self) -> Array:
        return self.x

    @property
    def record_sizes(self) -> tuple[int, int]:
        return self.B.shape[-2], 1

    def map_tokens(self, fn: Callable[[Array], Array]) -> "SSDInputs":
        z = None if self.z is None else fn(self.z)
        return self._replace(x=fn(self.x), dt=fn(self.dt), B=fn(self.B), C=fn(self.C), z=z)


@dataclasses.dataclass(frozen=True)
class StepRule:
    """The static options by which dt becomes Δ. It is this family's `rule` in `recurrence`."""

    family: ClassVar[str] = "ssd"
    erases: ClassVar[bool] = False

    softplus: bool
    low: float
    high: float

    def __call__(self, dt: Array, bias: Array | None) -> Array:
        delta = widened(dt)
        if bias is not None:
            delta += widened(bias)
        if self.softplus:
            delta = softplus(delta)
        # The clamp uses selects, since a GPU's min and max would swallow a NaN.
        delta = jnp.where(delta < self.low, self.low, delta)
        return delta if self.high == math.inf else jnp.where(delta > self.high, self.high, delta)


def decay_rate(A: Array) -> Array:
    """Returns A in float32, and finite.

    A·Δ is then 0 wherever Δ is, even if exp(A_log) has overflowed.
    """
    return jnp.maximum(widened(A), _LEAST_RATE)


class Head(NamedTuple):
    """One head's parameters in float32, inside a kernel."""

    group: Array
    A: Array
    D: Array | None  # A scalar, or one value for each of `dims`.
    dt_bias: Array | None

    @classmethod
    def load(cls, inputs: SSDInputs, head: Array, dims: Axis) -> "Head":
        skip = None
        if inputs.D is not None:
            by_dim = inputs.D.ndim == 2
            skip = load_f32(inputs.D, head, dims) if by_dim else load_f32(inputs.D, head)
        return cls(
            group=div(head, inputs.x.shape[1] // inputs.B.shape[1]),
            A=decay_rate(load_f32(inputs.A, head)),
            D=skip,
            dt_bias=None if inputs.dt_bias is None else load_f32(inputs.dt_bias, head),
        )
