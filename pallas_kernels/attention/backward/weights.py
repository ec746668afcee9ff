"""What the backward kernels share: their operands, and how they rebuild the weights."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import logits
from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.inputs import ScoreTerms
from pallas_kernels.batch.table import KEY_START, Batch
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import dot, exp2, fma
from pallas_kernels.common.tracing import Ref


class BackwardInputs(NamedTuple):
    """The operands that both backward kernels read."""

    q: Ref  # [tokens · heads, qk_dim]
    k: Ref  # [key_tokens, kv_heads, qk_dim]
    v: Ref  # [key_tokens, kv_heads, v_dim]
    d_out: Ref  # [tokens · heads, v_dim]
    gain: Ref  # [1], from `score_gain`; None unless the operands are float16.
    terms: ScoreTerms | None


class QueryTerms(NamedTuple):
    """What only the queries' kernel reads. The vectors are `[heads · tokens]`."""

    out: Ref  # [tokens · heads, v_dim]
    d_lse: Ref  # It is 0 where the LSE is −∞; or None.
    sink_weight: Ref  # The share of each softmax that its sink has, or None.


class SoftmaxBlock(NamedTuple):
    """A block of the softmax."""

    p: Array
    slope: Array | None  # The derivative of the soft cap at each score, if there is one.

    def d_scores(self, excess: Array) -> Array:
        """Returns dS = P ⊙ `excess`, times any slope. The excess is dP − mean, times any gain."""
        return self.p * (excess if self.slope is None else excess * self.slope)


def score_gain(batch: Batch, v: Array, d_out: Array, d_lse: Array | None) -> Array | None:
    """The power of two that moves dS to the top of float16's range, if that is its dtype.

    dS is a product of operands, so it could overflow or vanish although the gradients fit. `d_out`
    is `[tokens, heads, v_dim]`, and `d_lse` is `[heads, tokens]`.
    """
    if v.dtype != jnp.float16:
        return None

    def largest(x: Array, rows: Array) -> Array:
        """The largest finite magnitude in the first `rows`. The others are padding."""
        counts = jnp.isfinite(x) & jnp.expand_dims(iota(len(x)) < rows, range(1, x.ndim))
        return jnp.max(jnp.abs(x), where=counts, initial=0).astype(jnp.float32)

    keys = batch.field(KEY_START, batch.requests)
    bound = 2 * v.shape[-1] * largest(v, keys) * largest(d_out, batch.tokens)
    _, exponent = jnp.frexp(bound if d_lse is None else bound + largest(d_lse.T, batch.tokens))
    return jnp.ldexp(jnp.ones(1, jnp.float32), jnp.clip(15 - exponent, -100, 100))


def with_gain(gain: Ref, x: Array) -> Array:
    return x if gain is None else x * gain[0]


def final_scale(call: AttentionCall, gain: Ref) -> Array | float:
    """The factor that turns dS·K into dQ, and dSᵀ·Q into dK. It also undoes any gain."""
    return call.scale if gain is None else call.scale / gain[0]


def products(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Returns left·rightᵀ, for tiles whose columns come in parts."""
    return functools.reduce(operator.add, (dot(x, y.T) for x, y in zip(left, right, strict=True)))


def weights(
    call: AttentionCall, scores: Array, log2_sum: Array, shift: Array | None, visible: Array
) -> SoftmaxBlock:
    """Rebuilds P. Every block is masked: a second loop for those that need none is no faster."""
    scores = logits.capped(call, scores, call.scale)
    slope = None if call.soft_cap is None else fma(-scores, scores, jnp.float32(1))
    scores = jnp.where(visible, scores if shift is None else scores - shift, -jnp.inf)
    factor = jnp.float32(logits.log2_scale(call, k_scale=None))
    return SoftmaxBlock(exp2(fma(scores, factor, -log2_sum)), slope)
