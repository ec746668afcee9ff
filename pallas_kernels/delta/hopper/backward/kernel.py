"""Launches the Hopper kernel for the delta rule's gradients of q, k, β and the gate.

Each SM runs one persistent program, of a producer warp and two consumer warpgroups. `consumer` has
the maths. Whatever is summed over a key's channels leaves the kernel as a partial sum from each
consumer, and XLA adds the two.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.sums import RowSums
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.backward.blocks import Passes, Swept
from pallas_kernels.delta.hopper.backward.consumer import consume
from pallas_kernels.delta.hopper.backward.producer import produce
from pallas_kernels.delta.hopper.backward.smem import DIM, BackwardSmem
from pallas_kernels.delta.hopper.backward.sweeps import sweep
from pallas_kernels.delta.hopper.recurrence import flatten_heads
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.mosaic_lib.launch import Role, in_one_warp, launch
from pallas_kernels.mosaic_lib.ring import CONSUMERS


def gradients(
    inputs: DeltaInputs, batch: Batch, swept: Swept, rule: Rule, sums: RowSums
) -> DeltaInputs:
    """Returns the gradients that `Passes.blocks` describes."""
    tokens, heads, _ = inputs.v.shape
    programs = current_device().sm_count
    per_channel = inputs.per_channel
    matrices = flatten_heads(inputs)
    swept = Swept(
        d_output=swept.d_output.reshape(tokens, -1),
        d_v=swept.d_v.reshape(tokens, -1),
        error=swept.error.reshape(tokens, -1),
        entering=swept.entering.reshape(-1, DIM),
        d_leaving=swept.d_leaving.reshape(-1, DIM),
    )

    def producer(program: Array, _: Array, smem: BackwardSmem, **refs: Any) -> None:
        in_one_warp(lambda: produce(rule, per_channel, smem, program, programs, **refs))

    def consumer(
        program: Array,
        number: Array,
        smem: BackwardSmem,
        inputs: DeltaInputs,
        batch: Batch,
        out: DeltaInputs,
        **_: Any,
    ) -> None:
        consume(rule, per_channel, smem, number, program, programs, inputs, batch, out)

    d: DeltaInputs = launch(
        [
            Role(consumer, warpgroups=CONSUMERS, registers=240),
            Role(producer, warpgroups=1, registers=24),
        ],
        name="hopper_delta_gradients",
        inputs={"inputs": matrices, "batch": batch, "swept": swept},
        outputs={"out": _output_shapes(matrices, per_channel)},
        smem=BackwardSmem.of(per_channel),
        programs=programs,
    )["out"]

    def add_consumers(partial_sums: Any) -> Array:
        """The kernel leaves the padding rows of these unwritten, so they are masked here."""
        used = (iota(tokens) < batch.tokens)[:, None]
        return jnp.where(used, partial_sums.reshape(CONSUMERS, tokens, heads).sum(0), 0)

    d_q, d_k = d.q.reshape(inputs.q.shape), d.k.reshape(inputs.k.shape)
    d = d._replace(q=d_q, k=d_k, beta=add_consumers(d.beta))
    if not per_channel:
        return d._replace(gate=add_consumers(d.gate))
    d_gate = d.gate.reshape(inputs.gate.shape)
    d_a_log = None if inputs.A_log is None else sums.of_rows(add_consumers(d.A_log))
    d_bias = None if inputs.dt_bias is None else sums.of_rows(d_gate)
    return d._replace(gate=d_gate, A_log=d_a_log, dt_bias=d_bias)


def _output_shapes(matrices: DeltaInputs, per_channel: bool) -> DeltaInputs:
    def like(x: Array) -> Ref:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    partial_sums: Ref = jax.ShapeDtypeStruct((CONSUMERS * matrices.beta.size,), jnp.float32)
    absent: Ref = None
    return DeltaInputs(
        q=like(matrices.q),
        k=like(matrices.k),
        v=absent,
        gate=like(matrices.gate) if per_channel else partial_sums,
        beta=partial_sums,
        A_log=partial_sums if per_channel and matrices.A_log is not None else None,
        dt_bias=None,
    )


PASSES = Passes(sweep, gradients)
