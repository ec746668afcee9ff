"""The indexer's two kernels: one scores and prunes, and one merges the tiles that were cut.

A *piece* is the keys of one tile that fall to one worker. Each worker has a row of `best` for each
token of a tile. The first piece of a cut tile is its worker's last, so its winners stay there. The
winners of the later pieces go to `later`, where those of consecutive workers lie end to end.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Int

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, div, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.indexer.inputs import IndexerInputs
from pallas_kernels.mla.indexer.schedule import IndexerTile, Shares
from pallas_kernels.mla.indexer.scores import write_scores, write_visible
from pallas_kernels.mla.indexer.tiling import UNIT, IndexerTiling, choose_tiling
from pallas_kernels.mla.indexer.top_k import HIDDEN, Lists, prune, read_best
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, all_of, block, fill_rows, load, span, store


def choose_keys(inputs: IndexerInputs, batch: Batch, *, top_k: int) -> Int[Array, "tokens top_k"]:
    """Returns the positions of each token's best keys in increasing order, and then −1."""
    tokens, tiling = len(inputs.q), choose_tiling(inputs, batch.longest, top_k)
    schedule, rows = Shares.of(tiling, batch, tokens), tiling.workers * tiling.queries

    def lists(rows: int, scores: int, positions: int) -> Lists:
        return Lists(
            jax.ShapeDtypeStruct((rows, scores), jnp.float32),
            jax.ShapeDtypeStruct((rows, positions), jnp.int32),
        )

    entries = tiling.workers * tiling.kept
    found = launch(
        lambda worker, **refs: _score(tiling, worker, **refs),
        name="indexer_scores",
        inputs={"inputs": inputs, "batch": batch, "schedule": schedule},
        outputs={
            "best": lists(rows, tiling.buffer, tiling.kept),
            "later": lists(tiling.queries, entries, entries),
            "out": jax.ShapeDtypeStruct((tokens, top_k), jnp.int32),
        },
        programs=tiling.workers,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    merged = launch(
        lambda row, **refs: _merge(tiling, row, **refs),
        name="indexer_merge",
        inputs={"batch": batch, "schedule": schedule, "later": found["later"]},
        outputs={"best": found["best"], "out": found["out"]},
        programs=rows,
        warps=tiling.merge_warps,
    )
    return jnp.asarray(merged["out"])


def _score(
    tiling: IndexerTiling,
    worker: Array,
    inputs: IndexerInputs,
    batch: Batch,
    schedule: Shares,
    best: Lists,
    later: Lists,
    out: Ref,
) -> None:
    low = worker * schedule.share
    high = jnp.minimum(low + schedule.share, schedule.total)
    first_row, stride = worker * tiling.queries, _stride(tiling, schedule)

    def visit(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        token, begin = carry
        tile = IndexerTile.at(tiling, batch, token)
        first, last = jnp.maximum(low - begin, 0), jnp.minimum(high - begin, tile.units)

        def publish(query: Array) -> None:
            found = read_best(tiling, best, first_row + query)
            is_whole = (first == 0) & (last == tile.units)
            store(out, token + query, _columns(tiling), value=found.positions, where=is_whole)
            places = span(worker * stride, tiling.kept, (worker + 1) * stride)
            for ref, values in zip(later, found, strict=True):
                store(ref, query, places, value=values, where=first > 0)

        @pl.when(jnp.where(tile.units > 0, first < last, first == 0))
        def _() -> None:
            end = jnp.where(last == tile.units, tile.keys, last * UNIT)
            _prune_piece(tiling, inputs, batch, tile, best, first_row, first * UNIT, end)
            for_each(0, 1, tile.length, publish)
            best.scores.finish_reads()

        return token + tile.length, begin + tile.cost

    lax.while_loop(lambda x: x[1] < high, visit, (schedule.tokens[worker], schedule.begins[worker]))
    columns = _columns(tiling)
    fill_rows(out, batch.tokens, len(out), columns, worker=worker, workers=tiling.workers, value=-1)


def _prune_piece(
    tiling: IndexerTiling,
    inputs: IndexerInputs,
    batch: Batch,
    tile: IndexerTile,
    best: Lists,
    first_row: Array,
    start: Array,
    end: Array,
) -> None:
    """Leaves the best of the keys from `start` up to `end` in each token's row of `best`."""

    def fill_and_prune(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        key, held = carry  # The scores from this key on go after the `held` earlier winners.
        steps = cdiv(jnp.minimum(end - key, tiling.buffer - held), tiling.keys)
        rows = {"scores": best.scores, "first_row": first_row}
        lax.cond(
            tile.units > 0,
            lambda: write_scores(
                tiling, inputs, batch, tile, first_key=key, steps=steps, first_column=held, **rows
            ),
            lambda: write_visible(tiling, batch, tile, **rows),
        )
        best.scores.finish_writes()

        def prune_row(query: Array) -> None:
            row = first_row + query

            def read_positions(entries: Axis) -> Array:
                is_held = entries.index < held
                earlier = load(best.positions, row, Axis(entries.index, is_held))
                return jnp.where(is_held, earlier, key - held + entries.index)

            prune(
                tiling,
                best,
                row,
                lambda entries: load(best.scores, row, entries, other=HIDDEN),
                read_positions,
                count=held + steps * tiling.keys,
                most=tiling.buffer,
                warps=tiling.warps,
            )

        for_each(0, 1, tile.length, prune_row)
        return key + steps * tiling.keys, jnp.int32(tiling.kept)

    lax.while_loop(lambda carry: carry[0] < end, fill_and_prune, (start, jnp.int32(0)))


def _merge(
    tiling: IndexerTiling,
    row: Array,
    batch: Batch,
    schedule: Shares,
    later: Lists,
    best: Lists,
    out: Ref,
) -> None:
    """Finishes one token of a worker's last tile, if the next worker has some of its keys."""
    worker, query = divide(row, tiling.queries)
    share, stride = schedule.share, _stride(tiling, schedule)
    token, begin, cut = (
        schedule.tokens[worker + 1],
        schedule.begins[worker + 1],
        (worker + 1) * share,
    )
    tile = IndexerTile.at(tiling, batch, token)
    most = max(2 * tiling.kept, tiling.buffer * tiling.merge_warps // tiling.warps)
    fresh = most - tiling.kept

    def merge_round(i: Array) -> None:
        first = (worker + 1) * stride + i * fresh

        def read(own: Ref, others: Ref, absent: float, entries: Axis) -> Array:
            is_held = entries.index < tiling.kept
            held = load(own, row, Axis(entries.index, is_held))
            places = Axis(first - tiling.kept + entries.index, all_of(entries.valid, ~is_held))
            return jnp.where(is_held, held, load(others, query, places, other=absent))

        readers = (
            functools.partial(read, *refs) for refs in zip(best, later, (HIDDEN, -1), strict=True)
        )
        count = tiling.kept + jnp.minimum(candidates - i * fresh, fresh)
        prune(tiling, best, row, *readers, count=count, most=most, warps=tiling.merge_warps)

    candidates = (div(begin + tile.units - 1, jnp.maximum(share, 1)) - worker) * stride
    is_cut = (begin >= cut - share) & (begin < cut) & (begin + tile.units > cut)

    @pl.when(is_cut & (token < batch.tokens) & (query < tile.length))
    def _() -> None:
        for_each(0, 1, cdiv(candidates, fresh), merge_round)
        store(out, token + query, _columns(tiling), value=read_best(tiling, best, row).positions)


def _stride(tiling: IndexerTiling, schedule: Shares) -> Array:
    """The entries of `later` for each worker, which are enough for the winners of any piece."""
    return jnp.minimum(schedule.share, tiling.kept // UNIT) * UNIT


def _columns(tiling: IndexerTiling) -> Axis:
    return block(0, tiling.kept, tiling.top_k)
