"""What the backward kernels share: their operands, and how they rebuild the weights."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.call import Attention
from pallas_kernels.launch import Ref
from pallas_kernels.maths import LOG2_E, dot, exp2, fma


class Operands(NamedTuple):
    q: Ref  # [tokens · heads, qk_dim]
    k: Ref  # [key_tokens, kv_heads, qk_dim]
    v: Ref  # [key_tokens, kv_heads, v_dim]
    d_out: Ref  # [tokens · heads, v_dim]


class Sums(NamedTuple):
    """Each is `[heads · tokens]`, and 0 for a query that sees no key."""

    log2_sum: Ref
    mean: Ref  # Σⱼ Pⱼ·dPⱼ − dLSE


def products(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """left·rightᵀ, of tiles whose columns come in parts."""
    return functools.reduce(operator.add, (dot(x, y.T) for x, y in zip(left, right, strict=True)))


def weights(call: Attention, scores: Array, log2_sum: Array, visible: Array) -> Array:
    """P. Every block is masked: a second loop for the blocks that need none is no faster."""
    scores = jnp.where(visible, scores, -jnp.inf)
    return exp2(fma(scores, jnp.float32(call.scale * LOG2_E), -log2_sum))
