"""Saving a state in the middle of a prefill kernel's scan."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.tiles import Axis, store


def scan_and_store(
    scan: Callable[[Array, tuple[Array, Array]], Array],
    state: Array,
    rows: tuple[Array, Array],
    batch: Batch,
    request: Array,
    pool: Ref,
    tile: tuple[Array, Axis, Axis],
) -> None:
    """Runs `scan(state, (first, end))` over some of a request's rows, and stores its tile.

    The final state is stored if the rows reach the request's end. If they reach its checkpoint, the
    scan pauses there to store that. It is a loop of one or two turns, so the scan is compiled once.
    """
    first, stop = rows
    target, ends = batch.slots(request).target, stop == batch.rows(request)[1]

    def run(state: Array, rows: tuple[Array, Array], slot: Array, wanted: Array) -> Array:
        state = scan(state, rows)
        pool.finish_reads()
        store(pool, slot, *tile, value=state, where=wanted)
        return state

    if not batch.checkpoints:
        run(state, rows, target, ends)
        return
    checkpoint = batch.checkpoint(request)
    pauses = checkpoint.saves & (first < checkpoint.row) & (checkpoint.row <= stop)
    pause = jnp.where(pauses, checkpoint.row, first)

    def turn(last: Array, state: Array) -> Array:
        early = last == 0
        rows = jnp.where(early, first, pause), jnp.where(early, pause, stop)
        return run(state, rows, jnp.where(early, checkpoint.slot, target), early | ends)

    lax.fori_loop((~pauses).astype(jnp.int32), jnp.int32(2), turn, state)
