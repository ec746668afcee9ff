"""The cotangents of attention's operands, from those of its results.

As in FlashAttention-2 (arXiv:2307.08691), the weights are rebuilt from the LSE:

    P = exp(scale·Q·Kᵀ − LSE)        dS = P ⊙ (dP − mean)
    dP = dO·Vᵀ                       mean = Σ O ⊙ dO − dLSE
    dQ = scale·dS·K                  dK = scale·dSᵀ·Q        dV = Pᵀ·dO

A soft cap c puts c·T in place of the scaled scores, where T = tanh(scale·Q·Kᵀ / c), and multiplies
dS by 1 − T². A sink reaches the kernels through the LSE, and is a key whose value is 0.

The queries and the keys each get a kernel that rebuilds P, so no sum depends on timing.
`normalisers` and `residue` keep them accurate where scores or keys are large.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.backward import keys, queries
from pallas_kernels.attention.backward.normalisers import Normalisers, normalisers
from pallas_kernels.attention.backward.tuning import choose_tilings
from pallas_kernels.attention.backward.weights import BackwardInputs, QueryTerms, score_gain
from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.batch.sums import WHOLE, RowSums
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import iota

# A backend's kernels. They return the gradients by name, and each query's mean as
# `[heads · tokens]`, where the padding is not written.
Passes: TypeAlias = Callable[
    [AttentionCall, BackwardInputs, Normalisers, QueryTerms, Batch], tuple[dict[str, Array], Array]
]


def keep_results(run: Callable[..., Any], *arrays: Any, with_lse: bool, **options: Any) -> Any:
    """Runs the forward pass. Returns its results, and the output and LSE that `gradients` needs."""
    out, lse = run(*arrays, with_lse=True, **options)
    return (out, lse if with_lse else None), (out, lse)


def gradients(
    arrays: tuple[AttentionInputs, Batch],
    results: tuple[Array, Array],
    cotangents: tuple[Array, Array | None],
    *,
    mask: Mask,
    scale: float,
    with_lse: bool,
    sums: RowSums = WHOLE,
    passes: Passes | None = None,
) -> tuple[AttentionInputs, None]:
    """Returns the cotangents of q, k, v and any sinks, and None for the batch.

    Any `passes` run in place of this folder's own.
    """
    inputs, batch = arrays
    out, lse = results
    d_out, d_lse = cotangents
    call = AttentionCall.of(inputs, mask, scale)
    assert inputs.v is not None
    gain = score_gain(batch, inputs.v, d_out, d_lse)
    q, out, d_out = (x.reshape(-1, x.shape[-1]) for x in (inputs.q, out, d_out))
    operands = BackwardInputs(
        q=q, k=inputs.k, v=inputs.v, d_out=d_out, gain=gain, terms=inputs.terms
    )
    sink_weight = None
    if inputs.sinks is not None:
        sinks = inputs.sinks[:, None]
        sink_weight = jnp.where(sinks >= lse, 1, jnp.exp(sinks - lse))  # Both may be +∞.
    d_lse = None if d_lse is None else jnp.where(lse == -jnp.inf, 0, d_lse)
    terms = QueryTerms(out, *jax.tree.map(jnp.ravel, (d_lse, sink_weight)))
    normalised = normalisers(call, operands, inputs.sinks, lse.ravel(), batch)
    d, mean = (passes or _triton_passes)(call, operands, normalised, terms, batch)

    d_sinks = None
    if sink_weight is not None:  # A sink's dS is −P·mean.
        has_mean = (lse != -jnp.inf) & (iota(call.tokens) < batch.tokens)[None]
        d_sinks = sums.of_rows(-jnp.where(has_mean, sink_weight * mean.reshape(lse.shape), 0).T)
    d_q, d_k, d_v = (d[name].reshape(getattr(inputs, name).shape) for name in "qkv")
    return dataclasses.replace(inputs, q=d_q, k=d_k, v=d_v, sinks=d_sinks, terms=None), None


def _triton_passes(
    call: AttentionCall,
    operands: BackwardInputs,
    normalised: Normalisers,
    terms: QueryTerms,
    batch: Batch,
) -> tuple[dict[str, Array], Array]:
    """Shifts would slow these kernels by a tenth, so a second launch of each takes those."""
    tilings = choose_tilings(call)
    assert tilings is not None, "`backends` refuses such a call"
    d: dict[str, Array] = {}
    d["q"], mean = queries.vjp(
        call, tilings.queries, operands, normalised.unshifted, terms, batch, None
    )
    for wanted, tiling in tilings.keys.items():
        d |= keys.vjp(call, tiling, operands, normalised.unshifted, mean, batch, wanted, {})
    if normalised.has_shifts is not None:
        small = choose_tilings(call, are_small=True)
        assert small is not None
        d["q"], _ = queries.vjp(call, small.queries, operands, normalised, terms, batch, d["q"])
        for wanted, tiling in small.keys.items():
            d |= keys.vjp(call, tiling, operands, normalised, mean, batch, wanted, d)
    return d, mean
