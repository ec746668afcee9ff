"""Absorbed latent attention (DeepSeek-V2, arXiv:2405.04434) on Hopper.

All heads share one cache, whose row is a latent c and a rotary key r. The latent is also the value:

    O = softmax(scale·(Q_latent·Cᵀ + Q_rope·Rᵀ))·C

A tile is 64 heads of one token, and at a rank of 512 its output fills an SM's registers. So the
latent's columns are split: over two consumers, and at a rank of 1024 over a cluster of two programs
as well. The kernel is persistent and warp-specialised:

- The `producer` warpgroup gathers blocks of 32 cache rows into a ring. It fetches only its
  program's columns, and fetches them once, as both keys and values.
- Each `consumer` warpgroup holds its columns of the queries and of the output. The consumers'
  partial scores are summed through smem, by `exchange`.
"""

import dataclasses
import functools

from jax import Array

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.batch.table import Batch
from pallas_kernels.mla.hopper.consumer import consume
from pallas_kernels.mla.hopper.producer import produce
from pallas_kernels.mla.hopper.tiling import LatentSmem, LatentTiling
from pallas_kernels.mosaic_lib.launch import Role, launch
from pallas_kernels.mosaic_lib.ring import CONSUMERS


def attention(
    inputs: AttentionInputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Array, None]:
    """Returns the attended latents `[tokens, heads, rank]`, and None in place of an LSE."""
    assert not with_lse, "no latent op returns one"
    call = AttentionCall.of(inputs, mask, scale)
    tiling = LatentTiling.of(call)
    matrices = dataclasses.replace(inputs, q=inputs.q.reshape(-1, call.qk_dim), k=inputs.k[:, 0])
    results = launch(
        [
            Role(functools.partial(consume, tiling), warpgroups=CONSUMERS, registers=240),
            Role(functools.partial(produce, tiling), warpgroups=1, registers=24),
        ],
        name="hopper_latent",
        inputs={"inputs": matrices, "batch": batch},
        outputs={"out": call.outputs().out},
        smem=LatentSmem.of(tiling),
        programs=tiling.workers * tiling.cluster,
        cluster=tiling.cluster,
    )
    return results["out"].reshape(call.tokens, call.heads, call.v_dim), None
