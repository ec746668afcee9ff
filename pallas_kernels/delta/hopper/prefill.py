"""The delta rule's prefill on Hopper. One kernel scans, after a summary of any long requests."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, widened
from pallas_kernels.delta.hopper.backwards import ForwardSummary
from pallas_kernels.delta.hopper.forwards import Prefill
from pallas_kernels.delta.hopper.recurrence import flatten_heads
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.precision import at_enough_precision
from pallas_kernels.delta.prefill import scan_chunks
from pallas_kernels.delta.summary import cut_requests
from pallas_kernels.recurrence.hopper import pipeline
from pallas_kernels.recurrence.hopper.stages import Recurrence
from pallas_kernels.recurrence.split.join import Effects, Split, join
from pallas_kernels.recurrence.split.pieces import FORWARDS, Pieces, Ways

# A summary's time, as a multiple of a scan's with one consumer and with two.
_EFFORT = {1: 1.05, 2: 0.7}


def prefill(inputs: DeltaInputs, pool: Array, batch: Batch, *, rule: Rule) -> tuple[Array, Array]:
    """Returns the outputs and the updated pool.

    Reflections (see `delta.precision`) need more precision than this kernel has, so they take the
    Triton kernels.
    """

    def run(rule: Rule) -> tuple[Array, Array]:
        if rule.wide:
            return scan_chunks(inputs, pool, batch, rule)
        return _scan(*_with_narrow_gate(inputs, rule), pool, batch)

    return at_enough_precision(run, inputs, batch, rule)


def _scan(inputs: DeltaInputs, rule: Rule, pool: Array, batch: Batch) -> tuple[Array, Array]:
    recurrence, split = Prefill.of(inputs, batch, rule), Split()
    if pieces := cut_for(recurrence, inputs, batch, FORWARDS):
        split = join(summarise(inputs, pool, batch, rule, pieces, FORWARDS), pool, batch, pieces)
    return pipeline.scan(recurrence, flatten_heads(inputs), inputs.v, pool, batch, split)


def _with_narrow_gate(inputs: DeltaInputs, rule: Rule) -> tuple[DeltaInputs, Rule]:
    """Activates a gate for each channel that is not in bfloat16, since smem has room for 16 bits.

    The result is in float16, to which the preparer rounds g in any case.
    """
    if not inputs.per_channel or inputs.gate.dtype == jnp.bfloat16:
        return inputs, rule
    gate, a_log, bias = widened((inputs.gate, inputs.A_log, inputs.dt_bias))
    a_log = None if a_log is None else a_log[None, :, None]
    g = rule.log_decay(gate, a_log, None if bias is None else bias[None])
    g = jnp.maximum(g, LOG2_DECAY_FLOOR).astype(jnp.float16)
    activated = dataclasses.replace(rule, activate_gate=False, lower_bound=None)
    return inputs._replace(gate=g, A_log=None, dt_bias=None), activated


def cut_for(recurrence: Recurrence, inputs: DeltaInputs, batch: Batch, ways: Ways) -> Pieces | None:
    """Cuts the requests that are too long for this scan to fill the GPU, for `summarise`."""
    lanes = pipeline.count_lanes(recurrence, inputs.v)
    return cut_requests(inputs, batch, lanes=lanes, effort=_EFFORT[recurrence.consumers], ways=ways)


def summarise(
    inputs: DeltaInputs, pool: Array, batch: Batch, rule: Rule, pieces: Pieces, ways: Ways
) -> Effects:
    """Finds the effects that scans need which go these ways."""
    shapes = Effects.of(pieces, pool, is_scalar=False, ways=ways)
    merged = jax.tree.map(merge_heads, shapes)
    summary, matrices = ForwardSummary.of(inputs, batch, rule), flatten_heads(inputs)
    results = pipeline.summarise(summary, matrices, inputs.v, batch, pieces, ways, merged)
    return Effects(*(x.reshape(like.shape) for x, like in zip(results, shapes, strict=True)))


def merge_heads(states: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    pieces, heads, rows, columns = states.shape
    return jax.ShapeDtypeStruct((pieces, heads * rows, columns), states.dtype)
