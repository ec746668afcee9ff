"""O = softmax(scale·Q·Kᵀ + bias)·V on Hopper, after FlashAttention-3 (arXiv:2407.08608).

The kernel is persistent, with one program on each SM, and warp-specialised:

- The `producer`, one warp, claims tiles of queries from a counter in gmem. It fetches each tile's
  queries, keys and values by TMA, into the rings of `smem`.
- Each of two `consumer` warpgroups takes 64 of a tile's rows through the online `softmax`. They
  take turns to issue their wgmmas, so that one's softmax overlaps the other's products.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.hopper.consumer import consume, write_padding
from pallas_kernels.attention.hopper.producer import produce
from pallas_kernels.attention.hopper.smem import AttentionSmem
from pallas_kernels.attention.hopper.tiling import HopperTiling
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.launch import Role, in_one_warp, launch
from pallas_kernels.mosaic_lib.ring import CONSUMERS


def prefill(
    call: AttentionCall, inputs: AttentionInputs, batch: Batch, outputs: Outputs, shortest: int
) -> Outputs:
    """Writes the rows of requests with at least `shortest` queries; see `forward.Prefill`."""
    tiling = HopperTiling.of(call, batch.page_size)
    programs = current_device().sm_count
    allocates = isinstance(outputs.out, jax.ShapeDtypeStruct)
    if inputs.rel_proj is not None:
        inputs = dataclasses.replace(inputs, rel_proj=tiling.projection.pack(inputs.rel_proj))

    def producer(
        program: Array,
        _: Array,
        smem: AttentionSmem,
        inputs: AttentionInputs,
        batch: Batch,
        counter: Ref,
        outputs: Outputs,
    ) -> None:
        in_one_warp(
            lambda: produce(tiling, smem, inputs, batch, counter, program, programs, shortest)
        )

    def consumer(
        program: Array, number: Array, smem: AttentionSmem, batch: Batch, outputs: Outputs, **_: Ref
    ) -> None:
        consume(tiling, smem, outputs, number)
        if allocates:
            worker = program * CONSUMERS + number
            write_padding(tiling, outputs, batch, worker, workers=programs * CONSUMERS)

    results = launch(
        [
            Role(consumer, warpgroups=CONSUMERS, registers=240),
            Role(producer, warpgroups=1, registers=24),
        ],
        name="hopper_attention",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"outputs": outputs, "counter": jnp.zeros(4, jnp.int32)},
        smem=AttentionSmem.of(tiling),
        programs=programs,
    )
    return Outputs(*results["outputs"])
