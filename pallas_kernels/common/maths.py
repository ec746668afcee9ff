"""Arithmetic that kernels share. It also runs outside a kernel, as plain `jax.numpy`."""

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common import intrinsics
from pallas_kernels.common.tracing import compiling_mosaic, in_triton_kernel, mosaic_instruction

LOG2_E = math.log2(math.e)

# A chunk takes differences of summed log decays, which one huge term would swamp. Nothing survives
# a decay of 2⁻¹⁵⁰ in float32, so flooring each term there changes no result.
LOG2_DECAY_FLOOR = -150.0

_Tree = TypeVar("_Tree")


def float32_bytes(rows: int) -> int:
    """The shared memory that an element of a float32 operand takes, in a product of so many rows.

    From 64 rows, the tensor cores read its three bfloat16 parts from there.
    """
    return 6 if rows >= 64 else 4


def dot(a: Array, b: Array) -> Array:
    """a·b, accumulated in float32.

    Two float32 operands keep their precision, and never become TF32. Operands of different dtypes
    are each split into bfloat16 parts, which keeps 16 bits of precision and float32's range.
    """
    if a.dtype != b.dtype:
        a_high, *a_low = _bfloat16_parts(a)
        b_high, *b_low = _bfloat16_parts(b)
        # The small terms are summed first. The product of two low parts is negligible.
        pairs = [(low, b_high) for low in a_low] + [(a_high, low) for low in b_low]
        pairs.append((a_high, b_high))
        return functools.reduce(jnp.add, (dot(*pair) for pair in pairs))
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def _bfloat16_parts(x: Array) -> list[Array]:
    """x rounded to bfloat16, and then what that rounding dropped, if it can drop anything."""
    if x.dtype == jnp.bfloat16:
        return [x]
    high = rounded(x, jnp.bfloat16)
    return [part.astype(jnp.bfloat16) for part in (high, x.astype(jnp.float32) - high)]


def intermediate_dtype(dtype: DTypeLike) -> DTypeLike:
    """The dtype in which a recurrence multiplies what it has computed, given that of its inputs.

    A state or a product of inputs may leave float16's range although the result fits.
    """
    return jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32


def widened(tree: _Tree) -> _Tree:
    """Casts a pytree of float arrays to float32. The reference's float64 stays as it is."""
    wide: _Tree = jax.tree.map(
        lambda x: x if x.dtype == jnp.float64 else x.astype(jnp.float32), tree
    )
    return wide


def cast_like(tree: _Tree, like: _Tree) -> _Tree:
    """Casts a pytree of arrays to the dtypes of another."""
    narrow: _Tree = jax.tree.map(lambda x, other: x.astype(other.dtype), tree, like)
    return narrow


def fma(a: Array, b: Array, c: Array) -> Array:
    """a·b + c in one instruction. Kernels contract the two only where they ask for it."""
    if compiling_mosaic():
        return mosaic_instruction("fma.rn.f32", *jnp.broadcast_arrays(a, b, c))
    return intrinsics.fma(*jnp.broadcast_arrays(a, b, c))


def sum_of_products(
    left: Sequence[Array], right: Sequence[Array], start: Array | None = None
) -> Array:
    """start + Σ aᵢ·bᵢ, with one instruction for each term."""
    total = left[0] * right[0] if start is None else fma(left[0], right[0], start)
    for a, b in zip(left[1:], right[1:], strict=True):
        total = fma(a, b, total)
    return total


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """x rounded to a dtype, as float32. Without the barrier XLA may drop such a pair of casts."""
    narrow = x.astype(dtype)
    return (narrow if compiling_mosaic() else lax.optimization_barrier(narrow)).astype(jnp.float32)


def exp2(x: Array) -> Array:
    """2ˣ to 2 ulp, with subnormal results flushed to zero."""
    return mosaic_instruction("ex2.approx.ftz.f32", x) if compiling_mosaic() else jnp.exp2(x)


def magnitude(x: Array) -> Array:
    """|x|, which Mosaic lacks in code for a single warp."""
    return mosaic_instruction("abs.f32", x) if compiling_mosaic() else jnp.abs(x)


def log2(x: Array) -> Array:
    """log₂ x. In a kernel it is one instruction, and near x = 1 it is off by up to 2⁻²²."""
    if compiling_mosaic():
        return mosaic_instruction("lg2.approx.ftz.f32", x)
    return intrinsics.approximate_log2(x) if in_triton_kernel() else jnp.log2(x)


def exp(x: Array) -> Array:
    return exp2(LOG2_E * x) if compiling_mosaic() else jnp.exp(x)


def reciprocal(x: Array) -> Array:
    """1 / x to 1 ulp."""
    return mosaic_instruction("rcp.approx.ftz.f32", x) if compiling_mosaic() else lax.reciprocal(x)


def sigmoid(x: Array) -> Array:
    return reciprocal(1 + exp2(-LOG2_E * x)) if compiling_mosaic() else jax.nn.sigmoid(x)


def tanh(x: Array, exact: bool) -> Array:
    """tanh x. Unless `exact`, a kernel takes one instruction, which suits 16-bit inputs."""
    if compiling_mosaic():
        assert not exact, "Hopper's kernels take no float32 inputs"
        return mosaic_instruction("tanh.approx.f32", x)
    return jnp.tanh(x) if exact else intrinsics.approximate_tanh(x)


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def softplus(x: Array) -> Array:
    """ln(1 + eˣ) up to 20, and x above."""
    if not (compiling_mosaic() or in_triton_kernel()):  # Mosaic has no log1p, and Triton's is slow.
        return jnp.where(x > 20, x, jnp.log1p(jnp.exp(jnp.minimum(x, 20))))
    # softplus(x) = max(x, 0) + ln(1 + e), where e = exp(−|x|). Adding 1 would round a small e
    # away, so that takes the series instead. Both forms are good to 4e-6.
    e = exp2(-LOG2_E * magnitude(x))
    series = e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4)))
    return jnp.where(x > 0, x, 0) + jnp.where(e < 1 / 16, series, log2(1 + e) * math.log(2))


def activate(x: Array, activation: str | None) -> Array:
    """Applies "silu" or "sigmoid", or with None nothing."""
    return x if activation is None else {"silu": silu, "sigmoid": sigmoid}[activation](x)


def activation_slope(x: Array, activation: str) -> Array:
    """The derivative of "silu" or "sigmoid" at x."""
    s = sigmoid(x)
    return s * {"silu": 1 + x * (1 - s), "sigmoid": 1 - s}[activation]
