"""Saves a state in the middle of a prefill kernel's scan, as well as at its end."""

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
    """Runs `scan(state, (first, end))` over some of a request's token rows, and stores the state.

    The final state is stored if the rows reach the request's end. If they reach its checkpoint, the
    scan pauses there to store that too. The two legs are turns of a loop, so the scan is compiled
    once. `tile` is the head, the rows and the columns of the pool's state that `state` holds.
    """
    first, stop = rows
    target = batch.slots(request).target
    _, end = batch.rows(request)
    ends = batch.unless_scratch(target, stop == end)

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

    def run_leg(leg: Array, state: Array) -> Array:
        """Leg 0 runs up to the checkpoint, and leg 1 from there on."""
        early = leg == 0
        rows = jnp.where(early, first, pause), jnp.where(early, pause, stop)
        return run(state, rows, jnp.where(early, checkpoint.slot, target), early | ends)

    first_leg = (~pauses).astype(jnp.int32)
    lax.fori_loop(first_leg, jnp.int32(2), run_leg, state)
