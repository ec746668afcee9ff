"""The cotangents of attention's operands, from those of its results.

    P = exp(scale·Q·Kᵀ − LSE)        dS = P ⊙ (dO·Vᵀ − Σ O ⊙ dO + dLSE)

The queries and the keys each get a kernel that rebuilds P, so no sum depends on timing.
"""

from collections.abc import Callable
from typing import Any

from jax import Array

from pallas_kernels.attention.backward import keys, queries
from pallas_kernels.attention.backward.core import Operands, score_gain
from pallas_kernels.attention.backward.tuning import choose_sweeps
from pallas_kernels.attention.call import Attention, Outputs
from pallas_kernels.attention.flash import sizes
from pallas_kernels.attention.problem import Inputs, Mask
from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device


def obstacle(inputs: Inputs, batch: Batch | None = None) -> str | None:
    """Why these kernels cannot take operands that the forward ones can, if they cannot."""
    if choose_sweeps(sizes(inputs)) is None:
        return (
            f"no backward tile of these sizes fits in the shared memory of {current_device().kind}"
        )
    return None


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
    assert inputs.v is not None
    operands = Operands(q, inputs.k, inputs.v, d_out, score_gain(inputs.v, d_out, d_lse))
    outputs = Outputs(out, lse.ravel())
    sweeps = choose_sweeps(call)
    assert sweeps is not None, "`obstacle` refuses such a call"
    d_lse = d_lse.ravel() if d_lse is not None else None
    d_q, sums = queries.pull(call, sweeps.queries, operands, outputs, d_lse, batch)
    d: dict[str, Array] = {}
    for wanted, sweep in sweeps.keys.items():
        d |= keys.pull(call, sweep, operands, sums, batch, wanted)
    return Inputs(d_q.reshape(inputs.q.shape), d["k"], d["v"]), None
