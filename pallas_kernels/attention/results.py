"""How the Triton forward kernels store their output and its log-sum-exp (LSE)."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import logits
from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.attention.schedule import Partials
from pallas_kernels.attention.softmax import RunningSoftmax
from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load, store


def write_rows(
    call: AttentionCall,
    inputs: AttentionInputs,
    outputs: Outputs,
    token: Array,
    head: Array,
    valid: Array,
    softmax: RunningSoftmax,
) -> None:
    """Stores the output and the LSE of each valid (token, head) row of a normalised softmax."""
    out, scale = softmax.output, logits.log2_scale(call, inputs.k_scale)
    lse = logits.log_sum_exp(softmax.maximum, softmax.total, scale)
    if inputs.sinks is not None:
        lse, share = logits.with_sink(lse, load(inputs.sinks, Axis(head, valid)))
        out *= share[:, None]
    rows = Axis(token * call.heads + head, valid)
    store(outputs.out, rows, block(0, call.v_width, call.v_dim), value=out)
    if outputs.lse is not None:
        store(outputs.lse, Axis(head * call.tokens + token, valid), value=lse)


def write_partials(
    call: AttentionCall,
    partials: Partials,
    token: Array,
    head: Array,
    valid: Array,
    softmax: RunningSoftmax,
) -> None:
    """Stores the valid rows of a normalised softmax over one piece, for `merge`."""
    rows = Axis(token * call.heads + head, valid)
    store(partials.out, rows, block(0, call.v_width, call.v_dim), value=softmax.output)
    store(partials.maximum, rows, value=softmax.maximum)
    store(partials.total, rows, value=softmax.total)


def write_padding(
    call: AttentionCall, outputs: Outputs, batch: Batch, worker: Array, workers: int
) -> None:
    """Writes this worker's share of the rows past the batch's end: an output of 0, an LSE of −∞."""
    used = batch.tokens
    columns = block(0, call.v_width, call.v_dim)
    first, end = used * call.heads, call.tokens * call.heads
    fill_rows(outputs.out, first, end, columns, worker=worker, workers=workers)
    if outputs.lse is not None:

        def fill_head(head: Array) -> None:
            base = head * call.tokens
            fill_rows(outputs.lse, base + used, base + call.tokens, value=-jnp.inf)

        for_each(worker, workers, call.heads, fill_head)
