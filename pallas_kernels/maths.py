"""Arithmetic that kernels share. It also runs outside a kernel, as plain `jax.numpy`."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels import compat
from pallas_kernels.launch import compiling_kernel

LOG2_E = math.log2(math.e)

# A chunk takes differences of summed log decays, which one huge term would swamp. Nothing survives
# a decay of 2⁻¹⁵⁰ in float32, so flooring each term there changes no result.
LOG2_DECAY_FLOOR = -150.0


def dot(a: Array, b: Array) -> Array:
    """a·b, accumulated in float32. float32 operands get IEEE products, never TF32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def fma(a: Array, b: Array, c: Array) -> Array:
    """a·b + c in one instruction. Pallas does not contract the two itself."""
    return (
        _instruction("fma.rn.f32", *jnp.broadcast_arrays(a, b, c))
        if compiling_kernel()
        else a * b + c
    )


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """x rounded to a dtype, as float32. Without the barrier XLA may drop such a pair of casts."""
    narrow = x.astype(dtype)
    return (narrow if compiling_kernel() else lax.optimization_barrier(narrow)).astype(jnp.float32)


def exp2(x: Array) -> Array:
    """2ˣ to 2 ulp, with subnormal results flushed to zero."""
    return _instruction("ex2.approx.ftz.f32", x) if _takes_asm(x) else jnp.exp2(x)


def exp(x: Array) -> Array:
    return exp2(LOG2_E * x) if compiling_kernel("mosaic") else jnp.exp(x)


def reciprocal(x: Array) -> Array:
    """1 / x to 1 ulp."""
    return _instruction("rcp.approx.ftz.f32", x) if _takes_asm(x) else 1 / x


def sigmoid(x: Array) -> Array:
    return reciprocal(1 + exp2(-LOG2_E * x)) if _takes_asm(x) else jax.nn.sigmoid(x)


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def softplus(x: Array) -> Array:
    """ln(1 + eˣ) up to 20, and x above."""
    # libdevice is too slow for a whole tile, and Mosaic has no log1p.
    if compiling_kernel("mosaic") or (compiling_kernel() and x.ndim == 2):
        # Adding 1 would round a small e away, so it takes the series. Both are good to 4e-6.
        e = exp2(-LOG2_E * _instruction("abs.f32", x))
        series = e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4)))
        log2 = _instruction("lg2.approx.ftz.f32", 1 + e)
        return jnp.where(x > 0, x, 0) + jnp.where(e < 1 / 16, series, log2 * math.log(2))
    return jnp.where(x > 20, x, jnp.log1p(jnp.exp(jnp.minimum(x, 20))))


def activate(x: Array, activation: str | None) -> Array:
    return x if activation is None else {"silu": silu, "sigmoid": sigmoid}[activation](x)


def _takes_asm(x: Array) -> bool:
    """Triton takes assembly on tiles only. A warp of Mosaic's has no other special functions."""
    return compiling_kernel("mosaic") or (compiling_kernel() and x.ndim > 0)


def _instruction(name: str, *operands: Array) -> Array:
    """One float32 instruction. libdevice's special functions add several around theirs."""
    if compiling_kernel("mosaic"):
        from pallas_kernels.hopper.ptx import elementwise

        return elementwise(name, *operands)
    (result,) = compat.pallas_triton().elementwise_inline_asm(
        f"{name} {', '.join(f'${i}' for i in range(len(operands) + 1))};",
        args=operands,
        constraints="=f" + ",f" * len(operands),
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(operands[0].shape, jnp.float32)],
    )
    return jnp.asarray(result)
