"""Declares and initialises a layer's weights, and applies them in projections and norms."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from recurrent_jax.ops.checks import one_of

Arrays: TypeAlias = Mapping[str, Array]
_Kind: TypeAlias = Literal["matrix", "filter", "gain", "bias", "log_rate", "step_bias"]


@dataclasses.dataclass(frozen=True)
class Parameter:
    """Declares one weight of a `Layer`.

    Attributes:
        kind: Says how it is initialised and loaded. A "matrix" is `[inputs, outputs]`, and a
            "filter" `[channels, taps]`. A "gain" starts as ones, and a "bias" as zeros. A
            "log_rate" and a "step_bias" start as Mamba-2's `A_log` and `dt_bias` do.
        shape: Its sizes, as a tuple.
        parts: For a matrix that fuses several projections, the width of each. `Shards` then splits
            each by its heads. None by default, for one whose outputs are in the order of the heads.
    """

    kind: _Kind
    shape: tuple[int, ...]
    parts: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        one_of("Parameter.kind", self.kind, get_args(_Kind))
        object.__setattr__(self, "shape", tuple(self.shape))
        if self.parts and sum(self.parts) != self.shape[-1]:
            raise ValueError(f"Parameter.parts must add up to {self.shape[-1]}, got {self.parts}")

    def _dtype(self, matrices: Any) -> Any:
        """Keeps all but matrices in float32: they are small, and rounding harms decays."""
        return matrices if self.kind == "matrix" else jnp.float32

    def _draw(self, key: Array) -> Array:
        def uniform(low: float, high: float) -> Array:
            return jax.random.uniform(key, self.shape, jnp.float32, low, high)

        if self.kind in ("gain", "bias"):
            return jnp.full(self.shape, self.kind == "gain", jnp.float32)
        if self.kind == "log_rate":
            return jnp.log(uniform(1, 16))
        if self.kind == "step_bias":  # Its softplus is log-uniform from 0.001 to 0.1.
            return jnp.log(jnp.expm1(jnp.exp(uniform(math.log(1e-3), math.log(0.1)))))
        bound = math.sqrt(3 / self.shape[0 if self.kind == "matrix" else 1])
        return uniform(-bound, bound)


Parameters: TypeAlias = dict[str, Parameter]


def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Parameters:
    biases = {f"{name}_bias": Parameter("bias", (outputs,))} if bias else {}
    return {name: Parameter("matrix", (inputs, outputs)), **biases}


def gains(**sizes: int) -> Parameters:
    return {name: Parameter("gain", (size,)) for name, size in sizes.items()}


def scales(*names: str) -> Parameters:
    return dict.fromkeys(names, Parameter("gain", ()))


def precision(x: Array) -> lax.Precision | None:
    """Returns the matmul precision that keeps float32 products from going through TF32."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def project(weights: Arrays, name: str, x: Array) -> Array:
    """Computes x·W + b in the dtype of `x`, with the matrix of that name and any bias it has."""
    # The barrier stops XLA from merging the projections of one `x`, which would copy their weights
    # and then their outputs.
    x, matrix = lax.optimization_barrier((x, weights[name].astype(x.dtype)))
    y = jnp.matmul(x, matrix, precision=precision(x))
    bias = weights.get(f"{name}_bias")
    return y if bias is None else y + along(bias.astype(x.dtype), y)


def rms_norm(
    x: Array, gain: Array, eps: float, across: Callable[[Array], Array] = lambda mean: mean
) -> Array:
    """Normalises the last axis. `across` averages the mean square with that of other devices."""
    u = x.astype(jnp.float32)
    u *= lax.rsqrt(across(jnp.mean(u * u, axis=-1, keepdims=True)) + eps)
    return (u * along(gain.astype(jnp.float32), u)).astype(x.dtype)


def along(vector: Array, x: Array) -> Array:
    """Gives `vector` the rank of `x`, since a program may forbid implicit rank promotion."""
    return lax.broadcast_to_rank(vector, x.ndim)


def split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, -1)


def merge_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], -1)
