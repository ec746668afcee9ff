"""The cotangents of attention's operands, from those of its results.

As in FlashAttention-2 (arXiv:2307.08691), the weights are rebuilt from the LSE:

    P = exp(scale·Q·Kᵀ − LSE)        dS = P ⊙ (dO·Vᵀ − Σ O ⊙ dO + dLSE)
    dQ = scale·dS·K                  dK = scale·dSᵀ·Q        dV = Pᵀ·dO

The queries and the keys each get a kernel that rebuilds P, so no sum depends on timing.
"""

from collections.abc import Callable
from typing import Any

from jax import Array

from pallas_kernels.attention.backward import keys, queries
from pallas_kernels.attention.backward.tuning import choose_tilings
from pallas_kernels.attention.backward.weights import BackwardInputs, score_gain
from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.batch.table import Batch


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
) -> tuple[AttentionInputs, None]:
    """Returns the cotangents of q, k and v, and None for the batch."""
    inputs, batch = arrays
    out, lse = results
    d_out, d_lse = cotangents
    call = AttentionCall.of(inputs, mask, scale)
    assert inputs.v is not None
    gain = score_gain(batch, inputs.v, d_out, d_lse)
    q, out, d_out = (x.reshape(-1, x.shape[-1]) for x in (inputs.q, out, d_out))
    operands = BackwardInputs(q=q, k=inputs.k, v=inputs.v, d_out=d_out, gain=gain)
    outputs = Outputs(out, lse.ravel())
    tilings = choose_tilings(call)
    assert tilings is not None, "`backends` refuses such a call"
    d_lse = d_lse.ravel() if d_lse is not None else None
    d_q, sums = queries.vjp(call, tilings.queries, operands, outputs, d_lse, batch)
    d_kv: dict[str, Array] = {}
    for wanted, tiling in tilings.keys.items():
        d_kv |= keys.vjp(call, tiling, operands, sums, batch, wanted)
    return AttentionInputs(d_q.reshape(inputs.q.shape), d_kv["k"], d_kv["v"]), None
