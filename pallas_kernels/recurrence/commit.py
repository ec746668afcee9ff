"""RecoverSSM's commit: rebuilds accepted states from records, for every layer in one launch.

For each accepted token t, with the `Step` that `verify` recorded:

    S ← S·diag(decay_t) + update_t·key_tᵀ

If the tokens reach a block boundary of the slot table, the state there is stored as well.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.batch.commit import commit_stores
from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import div, divide, iota, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.state_grid import StateGrid
from pallas_kernels.recurrence.step import Step, decay_axis
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, load_f32, store

_WINDOW_CHANNELS = 1024  # The most channels of a conv window that one program copies.
_WINDOW_PROGRAMS_PER_SM = 32


def commit(
    states: tuple[Array, Step] | None,
    windows: tuple[Array, Array] | None,
    batch: Batch,
    accepted: Int[Array, " requests"],
) -> tuple[Array | None, Array | None]:
    """Commits a pool of states with its records, a conv pool with its windows, or both."""
    return (
        None if states is None else commit_states(*states, batch, accepted),
        None if windows is None else commit_windows(*windows, batch, accepted),
    )


def commit_states(
    pool: Float[Array, "slots heads rows columns"],
    records: Step,
    batch: Batch,
    accepted: Int[Array, " requests"],
) -> Float[Array, "slots heads rows columns"]:
    """Replays the accepted records on each request's state. A program holds one tile of it.

    `records` has a leading axis of layers: all of the stack's, or the one that `batch` names.
    """
    layers, _, window, heads, _ = records.update.shape
    key_heads, decay_size = records.key.shape[-2], records.decay.shape[-1]
    grid = StateGrid.of(batch, layers * heads, *pool.shape[2:])

    def kernel(program: Array, records: Step, batch: Batch, accepted: Ref, pool: Ref) -> None:
        worker, (stacked_head, rows, columns) = grid.locate(program)
        layer, head = divide(stacked_head, heads)
        tile = (head, rows, columns)
        batch = batch.at_layer(layer) if layers > 1 else batch

        def run(request: Array) -> None:
            *boundary, (final, count, commits) = commit_stores(batch, request, accepted[request])
            slots = batch.slots(request)

            def read(t: int) -> Step:
                """Loads token t's record or, past the count, a step that changes nothing."""
                record, real = (layer, request, t), t < count
                update = load(records.update, *record, head, rows, where=real)
                key_head = div(head, heads // key_heads)
                key = load(records.key, *record, key_head, columns, where=real)
                channels = decay_axis(tile, decay_size)
                decay = load(records.decay, *record, head, channels, where=real, other=1)
                return Step(update=update, key=key, decay=decay)

            @pl.when(commits)
            def _() -> None:
                state = load_f32(pool, slots.source, *tile, where=slots.resumes)
                steps = [read(t) for t in range(window)]
                pool.finish_reads()
                for t, step in enumerate(steps):
                    state = step.replay(state)
                    for slot, length, saves in boundary:
                        store(pool, slot, *tile, value=state, where=saves & (length == t + 1))
                store(pool, final, *tile, value=state)

        grid.for_each_request(worker, batch, run)

    results = launch(
        kernel,
        name="commit_states",
        inputs={"records": records, "batch": batch, "accepted": accepted},
        outputs={"pool": pool},
        programs=grid.programs,
        warps=grid.warps,
    )
    return jnp.asarray(results["pool"])


def commit_windows(
    pool: Float[Array, "slots history channels"],
    windows: Float[Array, "layers requests width channels"],
    batch: Batch,
    accepted: Int[Array, " requests"],
) -> Float[Array, "slots history channels"]:
    """Copies each request's conv history, after its accepted tokens, from its window to the pool.

    A window is history ‖ new inputs, so the history after n tokens starts at its row n.
    """
    layers, _, width, channels = windows.shape
    history = width - batch.speculative_tokens
    size = tile_size(channels, most=_WINDOW_CHANNELS)
    blocks = pl.cdiv(channels, size)
    workers = count_workers(batch.requests, layers * blocks, _WINDOW_PROGRAMS_PER_SM)

    def kernel(program: Array, windows: Ref, batch: Batch, accepted: Ref, pool: Ref) -> None:
        worker, rest = divide(program, layers * blocks)
        layer, number = divide(rest, blocks)
        batch = batch.at_layer(layer) if layers > 1 else batch
        columns = block(number, size, channels)
        rows = iota(tile_size(history))

        def run(request: Array) -> None:
            for slot, count, saves in commit_stores(batch, request, accepted[request]):
                valid = saves & (rows < history)
                kept = load(windows, layer, request, Axis(count + rows, valid), columns)
                store(pool, slot, Axis(rows, valid), columns, value=kept)

        for_each(worker, workers, batch.count, run)

    results = launch(
        kernel,
        name="commit_windows",
        inputs={"windows": windows, "batch": batch, "accepted": accepted},
        outputs={"pool": pool},
        programs=workers * layers * blocks,
        warps=4,
    )
    return jnp.asarray(results["pool"])
