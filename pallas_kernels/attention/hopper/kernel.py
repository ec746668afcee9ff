"""O = softmax(scale·Q·Kᵀ + bias)·V on Hopper, after FlashAttention-3 (arXiv:2407.08608).

The kernel is persistent, with one program on each SM, and warp-specialised:

- The `dispatcher`, one warp, claims tiles of queries from a counter in gmem. Where requests can
  have long histories, a `schedule` has split their keys, and a tile comes with one piece of them.
- The `producer`, another warp, fetches each tile's queries, keys and values by TMA, into the rings
  of `smem`. With an fp8 cache, a warpgroup then widens them in place.
- Each of two `consumer` warpgroups takes 64 of a tile's rows through the online `softmax`. They
  take turns to issue their wgmmas, so that one's softmax overlaps the other's products.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import logits
from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.hopper.consumer import Consumer
from pallas_kernels.attention.hopper.dispatcher import dispatch
from pallas_kernels.attention.hopper.producer import Producer, widen
from pallas_kernels.attention.hopper.results import write_padding
from pallas_kernels.attention.hopper.smem import AttentionSmem
from pallas_kernels.attention.hopper.tiling import HopperTiling
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.attention.merge import merge
from pallas_kernels.attention.schedule import Partials, Schedule
from pallas_kernels.attention.scheduler import make_schedule
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.launch import Role, in_one_warp, launch


def attend(call: AttentionCall, inputs: AttentionInputs, batch: Batch, outputs: Outputs) -> Outputs:
    """Writes the batch's rows; see `forward.Kernel`."""
    tiling = HopperTiling.of(call, batch.page_size, batch.longest)
    cut, allocates = tiling.cut, isinstance(outputs.out, jax.ShapeDtypeStruct)
    if inputs.rel_proj is not None:
        inputs = dataclasses.replace(inputs, rel_proj=tiling.projection.pack(inputs.rel_proj))
    schedule, partials, counter = None, None, jnp.zeros(4, jnp.int32)
    if cut.may_split(inputs, batch):
        partials = cut.partials(inputs, batch)
        schedule = make_schedule(cut, batch, partials)
        schedule, counter = schedule._replace(claimed=None), schedule.claimed

    def feeder(
        program: Array,
        _: Array,
        smem: AttentionSmem,
        inputs: AttentionInputs,
        batch: Batch,
        schedule: Schedule | None,
        counter: Ref,
        **__: Ref,
    ) -> None:
        in_one_warp(
            Producer(tiling, smem, inputs, batch).run,
            lambda: dispatch(tiling, smem, batch, schedule, counter, program),
        )

    def consumer(
        program: Array,
        number: Array,
        smem: AttentionSmem,
        inputs: AttentionInputs,
        batch: Batch,
        outputs: Outputs,
        partials: Partials | None,
        **_: Ref,
    ) -> None:
        scales = (
            logits.product_scale(call, inputs.k_scale),
            logits.log2_scale(call, inputs.k_scale),
            1.0 if inputs.v_scale is None else inputs.v_scale[0],
        )
        Consumer(tiling, smem, inputs, outputs, partials, number, *scales).run()
        if allocates:
            worker = program * tiling.consumers + number
            write_padding(call, outputs, batch, worker, workers=cut.workers * tiling.consumers)

    consumer_registers, feeder_registers, widener_registers = _registers(tiling)
    roles = [
        Role(consumer, warpgroups=tiling.consumers, registers=consumer_registers),
        Role(feeder, warpgroups=1, registers=feeder_registers),
    ]
    if tiling.widens:
        roles.append(Role(lambda _, __, smem, **___: widen(smem), 1, widener_registers))
    results = launch(
        roles,
        name="hopper_attention",
        inputs={"inputs": inputs, "batch": batch, "schedule": schedule},
        outputs={"outputs": outputs, "partials": partials, "counter": counter},
        smem=AttentionSmem.of(tiling),
        programs=cut.workers,
    )
    outputs = Outputs(*results["outputs"])
    if schedule is None:
        return outputs
    return merge(cut, inputs, batch, schedule, results["partials"], outputs)


def _registers(tiling: HopperTiling) -> tuple[int, int, int]:
    """The registers for each thread of a consumer, of the feeder and of the widener."""
    if tiling.consumers == 1:
        return 248, 128, 128
    return (232, 24, 24) if tiling.widens else (240, 24, 0)
