"""The two scans of the delta rule's backward pass on Hopper. A block is one of their stages."""

from jax import Array

from pallas_kernels.batch.table import Batch
from pallas_kernels.delta.backward.blocks import Swept
from pallas_kernels.delta.hopper.backwards import Reverse, ReverseSummary
from pallas_kernels.delta.hopper.forwards import Replay
from pallas_kernels.delta.hopper.prefill import cut_for, merge_heads, summarise
from pallas_kernels.delta.hopper.recurrence import flatten_heads
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.recurrence.hopper import pipeline
from pallas_kernels.recurrence.split.join import Split, join
from pallas_kernels.recurrence.split.pieces import BACKWARDS, BOTH_WAYS


def sweep(
    inputs: DeltaInputs, initial: Array, batch: Batch, cotangents: tuple[Array, Array], rule: Rule
) -> tuple[Swept, Array]:
    """Runs both scans, as `Passes.sweep`. They share their pieces, and the transitions of those."""
    d_output, d_final = cotangents
    matrices = flatten_heads(inputs)
    replay, reverse = Replay.of(inputs, batch, rule), Reverse.of(inputs, batch, rule)
    split = d_split = Split()
    if pieces := cut_for(replay, inputs, batch, BOTH_WAYS):
        effects = summarise(inputs, initial, batch, rule, pieces, BOTH_WAYS)
        split = join(effects, initial, batch, pieces)
        summary, shape = ReverseSummary.of(inputs, batch, rule), merge_heads(effects.states)
        states = pipeline.summarise(summary, matrices, d_output, batch, pieces, BACKWARDS, shape)
        d_effects = effects._replace(states=states.reshape(effects.states.shape))
        d_split = join(d_effects, d_final, batch.backwards, pieces, backwards=True)
    error, entering, _ = pipeline.sweep(replay, matrices, inputs.v, initial, batch, split)
    d_v, d_leaving, d_initial = pipeline.sweep(
        reverse, matrices, d_output, d_final, batch.backwards, d_split
    )
    return Swept(d_output, d_v, error, entering, d_leaving), d_initial
