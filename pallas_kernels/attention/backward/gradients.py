"""The cotangents of attention's operands, from those of its results.

    P = exp(scale·Q·Kᵀ − LSE)        dS = P ⊙ (dO·Vᵀ − Σ O ⊙ dO + dLSE)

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
    """The results of `run`, and the output and LSE for `gradients`."""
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
    (inputs, batch), (out, lse), (d_out, d_lse) = arrays, results, cotangents
    call = AttentionCall.of(inputs, mask, scale)
    q, out, d_out = (x.reshape(-1, x.shape[-1]) for x in (inputs.q, out, d_out))
    assert inputs.v is not None
    operands = BackwardInputs(q, inputs.k, inputs.v, d_out, score_gain(inputs.v, d_out, d_lse))
    outputs = Outputs(out, lse.ravel())
    tilings = choose_tilings(call)
    assert tilings is not None, "`backends` refuses such a call"
    d_lse = d_lse.ravel() if d_lse is not None else None
    d_q, sums = queries.vjp(call, tilings.queries, operands, outputs, d_lse, batch)
    d: dict[str, Array] = {}
    for wanted, tiling in tilings.keys.items():
        d |= keys.vjp(call, tiling, operands, sums, batch, wanted)
    return AttentionInputs(d_q.reshape(inputs.q.shape), d["k"], d["v"]), None
