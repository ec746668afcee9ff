"""The cotangents of attention's operands, from those of its results.

    P = exp(scale·Q·Kᵀ − LSE)        dS = P ⊙ (dO·Vᵀ − Σ O ⊙ dO + dLSE)

The queries and the keys each get a kernel that rebuilds P, so no sum depends on timing.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pallas_kernels.attention.backward import keys, queries
from pallas_kernels.attention.backward.layout import Operands, choose_tilings, V
from pallas_kernels.attention.call import Attention, Outputs, Tiling
from pallas_kernels.attention.problem import Inputs, Mask
from pallas_kernels.batch import Batch


def keep_results(run: Callable[..., Any], *arrays: Any, with_lse: bool, **options: Any) -> Any:
    """The results of `run`, and the output and LSE for `gradients`."""
    out, lse = run(*arrays, with_lse=True, **options)
    return (out, lse if with_lse else None), (out, lse)


def gradients(
    arrays: tuple[Inputs, Batch],
    results: tuple[Array, Array],
    cotangents: tuple[Array, Array | None],
    *,
    mask: Mask,
    scale: float,
    with_lse: bool,
) -> tuple[Inputs, None]:
    (inputs, batch), (out, lse), (d_out, d_lse) = arrays, results, cotangents
    call = Attention.of(inputs, mask, scale)
    q, out, d_out = (x.reshape(-1, x.shape[-1]) for x in (inputs.q, out, d_out))
    operands, outputs = Operands(q, inputs.k, inputs.v, d_out), Outputs(out, lse.ravel())
    of_queries, of_keys = choose_tilings(call)
    d_lse = None if d_lse is None else d_lse.ravel()
    d_q, sums = queries.pull(call, of_queries, operands, outputs, d_lse, batch)
    if "v" in V:
        d = keys.pull(call, of_keys, operands, sums, batch, "k")
        d |= keys.pull(call, Tiling(*V["v"]), operands, sums, batch, "v")
    else:
        d = keys.pull(call, of_keys, operands, sums, batch, "kv")
    return Inputs(d_q.reshape(inputs.q.shape), **d), None
