"""The cotangents of attention's operands, from those of its results.

As in FlashAttention-2 (arXiv:2307.08691), the weights are rebuilt from the LSE:

    P = exp(scale·Q·Kᵀ − LSE)        dS = P ⊙ (dO·Vᵀ − Σ O ⊙ dO + dLSE)
    dQ = scale·dS·K                  dK = scale·dSᵀ·Q        dV = Pᵀ·dO

A soft cap c puts c·T in place of the scaled scores, where T = tanh(scale·Q·Kᵀ / c), and multiplies
dS by 1 − T². A sink reaches the kernels through the LSE, and is a key whose value is 0.

The queries and the keys each get a kernel that rebuilds P, so no sum depends on timing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.backward import keys, queries
from pallas_kernels.attention.backward.tuning import choose_tilings
from pallas_kernels.attention.backward.weights import BackwardInputs, score_gain
from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.batch.sums import WHOLE, RowSums
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import iota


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
) -> tuple[AttentionInputs, None]:
    """Returns the cotangents of q, k, v and any sinks, and None for the batch."""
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
    outputs = Outputs(out, lse.ravel())
    tilings = choose_tilings(call)
    assert tilings is not None, "`backends` refuses such a call"
    d_lse = d_lse.ravel() if d_lse is not None else None
    d_q, by_query = queries.vjp(call, tilings.queries, operands, outputs, d_lse, batch)
    d_kv: dict[str, Array] = {}
    for wanted, tiling in tilings.keys.items():
        d_kv |= keys.vjp(call, tiling, operands, by_query, batch, wanted)
    d_q = d_q.reshape(inputs.q.shape)
    d_sinks = None
    if inputs.sinks is not None:
        d_sinks = sums.of_rows(_sink_shares(inputs.sinks, lse, by_query.mean, batch).T)
    return dataclasses.replace(
        inputs, q=d_q, k=d_kv["k"], v=d_kv["v"], sinks=d_sinks, terms=None
    ), None


def _sink_shares(sinks: Array, lse: Array, mean: Array, batch: Batch) -> Array:
    """Returns each sink's dS = −P·mean at each query. That and `lse` are `[heads, tokens]`."""
    sinks = sinks[:, None]
    weight = jnp.where(sinks >= lse, 1, jnp.exp(sinks - lse))  # Both may be +∞.
    has_mean = (lse != -jnp.inf) & (iota(lse.shape[1]) < batch.tokens)[None]
    return -jnp.where(has_mean, weight * mean.reshape(lse.shape), 0)
