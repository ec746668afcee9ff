"""Launches the Hopper attention kernel."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.hopper.consumer import consume, write_padding
from pallas_kernels.attention.hopper.producer import produce
from pallas_kernels.attention.hopper.tiling import AttentionSmem, HopperTiling
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.launch import Role, in_one_warp, launch
from pallas_kernels.mosaic_lib.ring import CONSUMERS


def prefill(
    call: AttentionCall, inputs: AttentionInputs, batch: Batch, outputs: Outputs, shortest: int
) -> Outputs:
    """Writes the rows of requests with at least `shortest` queries; and in new outputs, padding."""
    tiling, programs = HopperTiling.of(call, batch.page_size), current_device().sm_count
    fresh = isinstance(outputs.out, jax.ShapeDtypeStruct)
    if inputs.rel_proj is not None:
        inputs = dataclasses.replace(inputs, rel_proj=tiling.table.of(inputs.rel_proj))

    def producer(
        program: Array,
        _: Array,
        smem: AttentionSmem,
        inputs: AttentionInputs,
        batch: Batch,
        **refs: Ref,
    ) -> None:
        arguments = tiling, smem, inputs, batch, refs["counter"], program, programs, shortest
        in_one_warp(lambda: produce(*arguments))

    def consumer(
        program: Array, number: Array, smem: AttentionSmem, batch: Batch, outputs: Outputs, **_: Ref
    ) -> None:
        consume(tiling, smem, outputs, number)
        if fresh:
            write_padding(
                tiling, outputs, batch, program * CONSUMERS + number, programs * CONSUMERS
            )

    results = launch(
        [Role(consumer, CONSUMERS, registers=240), Role(producer, 1, registers=24)],
        name="hopper_attention",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"outputs": outputs, "counter": jnp.zeros(4, jnp.int32)},
        smem=tiling.smem(),
        programs=programs,
    )
    return Outputs(*results["outputs"])
