"""Launches the Hopper attention kernel."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.call import Attention, Outputs
from pallas_kernels.attention.problem import Inputs
from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device
from pallas_kernels.hopper.attention import bias
from pallas_kernels.hopper.attention.consumer import consume, write_padding
from pallas_kernels.hopper.attention.layout import Layout, Shared
from pallas_kernels.hopper.attention.producer import produce
from pallas_kernels.hopper.launch import CONSUMERS, STRIP, Role, in_one_warp, launch
from pallas_kernels.launch import Ref


def obstacle(call: Attention, inputs: Inputs, page_size: int) -> str | None:
    """Why the kernel cannot take these operands, if it cannot."""
    layout = Layout.of(call, page_size)
    operands = (inputs.q, inputs.k, inputs.v, inputs.shared_k, inputs.rel)
    dtypes = {str(x.dtype) for x in operands if x is not None}
    if dtypes not in ({"bfloat16"}, {"float16"}):
        return f"it takes bfloat16 or float16 throughout, got {' and '.join(sorted(dtypes))}"
    sizes = (call.own_dim, call.qk_dim, call.v_dim)
    if any(size % STRIP for size in sizes) or call.qk_dim > 256 or call.v_dim > 128:
        return f"it takes heads of 64·n, up to 256 and 128; got {call.qk_dim} and {call.v_dim}"
    if layout.run < 8:
        return f"it takes pages of a multiple of 8 tokens, got {page_size}"
    if call.features not in (0, bias.FEATURES) or (call.extent % 8 and not call.features):
        return f"it takes {bias.FEATURES} relative features, or logits of an extent of 8·n"
    if layout.stages < 2:
        return f"an extent of {call.extent} does not fit in shared memory"
    return None


def prefill(
    call: Attention, inputs: Inputs, batch: Batch, outputs: Outputs, shortest: int
) -> Outputs:
    """Writes the rows of requests with at least `shortest` queries; and in new outputs, padding."""
    layout, programs = Layout.of(call, batch.page_size), current_device().cores
    fresh = isinstance(outputs.out, jax.ShapeDtypeStruct)
    if inputs.rel_proj is not None:
        inputs = dataclasses.replace(inputs, rel_proj=layout.table.of(inputs.rel_proj))

    def producer(
        program: Array, _: Array, shared: Shared, inputs: Inputs, batch: Batch, **refs: Ref
    ) -> None:
        arguments = layout, shared, inputs, batch, refs["counter"], program, programs, shortest
        in_one_warp(lambda: produce(*arguments))

    def consumer(
        program: Array, number: Array, shared: Shared, batch: Batch, outputs: Outputs, **_: Ref
    ) -> None:
        consume(layout, shared, outputs, number)
        if fresh:
            write_padding(
                layout, outputs, batch, program * CONSUMERS + number, programs * CONSUMERS
            )

    results = launch(
        [Role(consumer, CONSUMERS, registers=240), Role(producer, 1, registers=24)],
        name="hopper_attention",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"outputs": outputs, "counter": jnp.zeros(4, jnp.int32)},
        shared=layout.shared(),
        programs=programs,
    )
    return Outputs(*results["outputs"])
