"""How the Hopper kernel's consumers store their rows: as results, or as partials for `merge`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import logits
from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.schedule import Partials
from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.mosaic_lib.fragments import ROWS, broadcast_column, filled, row_numbers
from pallas_kernels.mosaic_lib.gmem import store_gmem_column, store_gmem_float_rows, store_gmem_rows


class Rows(NamedTuple):
    """A consumer's finished rows. All but `output` are columns."""

    output: Array
    gain: Array  # It normalises the output.
    maximum: Array  # The largest score, or one close to it.
    total: Array
    token: Array
    head: Array
    valid: Array


def write_rows(
    call: AttentionCall, outputs: Outputs, rows: Rows, log2_scale: Array | float, sink: Array | None
) -> None:
    """Stores the output and the LSE of each valid row."""
    lse, gain = None, rows.gain
    if outputs.lse is not None or sink is not None:
        lse = logits.log_sum_exp(rows.maximum, rows.total, filled(0) + log2_scale)
    if lse is not None and sink is not None:
        lse, share = logits.with_sink(lse, sink)
        gain *= share
    out = (rows.output * broadcast_column(gain, call.v_dim)).astype(call.dtype)
    store_gmem_rows(
        outputs.out, jnp.where(rows.valid, rows.token * call.heads + rows.head, -1), out
    )
    if lse is not None and outputs.lse is not None:
        index = jnp.where(rows.valid, rows.head * call.tokens + rows.token, -1)
        store_gmem_column(outputs.lse, index, lse)


def write_partials(call: AttentionCall, partials: Partials, rows: Rows, shift: Array) -> None:
    """Stores each valid row's softmax over one piece, `shift` tokens further on."""
    row = jnp.where(rows.valid, (rows.token + shift) * call.heads + rows.head, -1)
    store_gmem_float_rows(partials.out, row, rows.output * broadcast_column(rows.gain, call.v_dim))
    store_gmem_column(partials.maximum, row, rows.maximum)
    store_gmem_column(partials.total, row, rows.total)


def write_padding(
    call: AttentionCall, outputs: Outputs, batch: Batch, worker: Array, workers: int
) -> None:
    """Writes this worker's share of the rows past the batch's end: an output of 0, an LSE of −∞."""
    first, end = batch.tokens * call.heads, call.tokens * call.heads

    def fill(tile: Array) -> None:
        row = first + tile * ROWS + row_numbers()
        target = jnp.where(row < end, row, -1)
        store_gmem_rows(outputs.out, target, filled(0, call.v_dim, call.dtype))
        if outputs.lse is not None:
            token, head = divide(row, call.heads)
            index = jnp.where(row < end, head * call.tokens + token, -1)
            store_gmem_column(outputs.lse, index, filled(-jnp.inf))

    for_each(worker, workers, cdiv(end - first, ROWS), fill)
