"""Absorbed latent attention (DeepSeek-V2, arXiv:2405.04434) on Hopper.

All heads share one cache, whose row is a latent c and a rotary key r. The latent is also the value:

    O = softmax(scale·(Q_latent·Cᵀ + Q_rope·Rᵀ))·C

A tile is 64 (token, head) rows of one request. At a rank of 512, its queries and its output
together fill an SM's registers, so each has warpgroups of its own. The kernel is persistent:

- The `producer` takes `items`, and fetches each one's queries and then its blocks of 32 cache rows
  into a ring. A row is fetched once, as both key and value.
- The `scorer` holds the queries. It takes the softmax of each block, and hands the weights over.
- Two `accumulator`s hold half of the output's columns each, and add the weighted latents to them.

At a rank of 1024, a cluster of two programs splits the columns, and their scorers `exchange`
partial scores.
"""

import dataclasses
import functools

from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.attention.merge import merge
from pallas_kernels.attention.scheduler import make_schedule
from pallas_kernels.batch.table import Batch
from pallas_kernels.mla.hopper.accumulator import accumulate
from pallas_kernels.mla.hopper.items import needs_schedule
from pallas_kernels.mla.hopper.producer import produce
from pallas_kernels.mla.hopper.scorer import score
from pallas_kernels.mla.hopper.smem import LatentSmem
from pallas_kernels.mla.hopper.tiling import ACCUMULATORS, LatentTiling
from pallas_kernels.mosaic_lib.launch import Role, launch


def attend(call: AttentionCall, inputs: AttentionInputs, batch: Batch, outputs: Outputs) -> Outputs:
    """Allocates and writes the attended latents, as a `forward.Kernel`."""
    assert outputs.lse is None, "no latent op returns one"
    tiling = LatentTiling.of(call, batch)
    cut = tiling.cut
    schedule = partials = counter = None
    if needs_schedule(cut, inputs, batch):
        partials = cut.partials(inputs, batch)
        schedule = make_schedule(cut, batch, partials)
        if tiling.cluster == 1:  # A cluster's programs would have to agree on each claim.
            schedule, counter = schedule._replace(claimed=None), schedule.claimed

    matrices = dataclasses.replace(inputs, q=inputs.q.reshape(-1, call.qk_dim), k=inputs.k[:, 0])
    results = launch(
        [
            # ptxas needs 26 registers beside the 128 of an accumulator's output.
            Role(functools.partial(accumulate, tiling), warpgroups=ACCUMULATORS, registers=160),
            Role(functools.partial(produce, tiling), warpgroups=1, registers=24),
            Role(functools.partial(score, tiling), warpgroups=1, registers=168),
        ],
        name="hopper_latent",
        inputs={"inputs": matrices, "batch": batch, "schedule": schedule},
        outputs={"out": outputs.out, "partials": partials, "counter": counter},
        smem=LatentSmem.of(tiling),
        programs=cut.workers * tiling.cluster,
        cluster=tiling.cluster,
    )
    outputs = Outputs(results["out"], None)
    if schedule is None:
        return outputs
    return merge(cut, inputs, batch, schedule, results["partials"], outputs)
