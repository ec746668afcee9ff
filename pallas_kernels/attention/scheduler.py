"""The kernel that makes a `Schedule`.

Its one program tries several lengths for a piece, estimates when the last
worker would finish with each, and takes the best. It then orders the requests by the length of
their pieces, the longest first, so that short items fill the end. Nothing in that depends on the
layer or on timing, so results repeat bit for bit.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.inputs import key_count
from pallas_kernels.attention.schedule import (
    CLASSES,
    FEW_PIECES,
    ITEMS,
    MERGE_ITEMS,
    REQUESTS,
    Cut,
    Partials,
    Schedule,
)
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, iota, tile_size
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, store

_CANDIDATES = 16
_MOST_CHUNK = 256  # The program looks at so many requests at a time.
_ITEM_BLOCKS = 0.5  # What starting an item costs, in the time of a block.
_MERGE_BLOCKS = 1.0  # What any work adds to the merge, beyond its bytes.
# Nothing is split if whole tiles take at most so much of an even share, or come in so many waves.
_EVEN, _MANY_WAVES = 1.06, 5

_Carry = TypeVar("_Carry")


def make_schedule(cut: Cut, batch: Batch, partials: Partials) -> Schedule:
    """Schedules a batch, so that its split requests fit in `partials`."""
    size = tile_size(batch.requests, 2, _MOST_CHUNK)
    most_tokens = partials.total.shape[0] // cut.call.heads

    def kernel(_: Array, batch: Batch, schedule: Schedule) -> None:
        def fold(step: Callable[[_Carry, _Requests], _Carry], start: _Carry) -> _Carry:
            """Runs `step` over the batch, a chunk of requests at a time."""
            if batch.requests <= size:
                return step(start, _Requests.of(cut, batch, iota(size)))

            def body(i: Array, carry: _Carry) -> _Carry:
                return step(carry, _Requests.of(cut, batch, i * size + iota(size)))

            done: _Carry = lax.fori_loop(jnp.int32(0), cdiv(batch.count, size), body, start)
            return done

        density, longest = _choose_density(cut, most_tokens, fold)
        _write_tables(cut, schedule, batch.count, density, longest, fold)

    def table(entries: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((entries,), jnp.int32)

    each = table(batch.requests)
    results = launch(
        kernel,
        name="attention_schedule",
        # Without the layer, all the layers of a step make the same call, and XLA keeps one.
        inputs={"batch": dataclasses.replace(batch, layer=None)},
        outputs={
            "schedule": Schedule(
                table(4), table(CLASSES * batch.requests), each, each, each, table(4)
            )
        },
        programs=1,
        warps=_count_warps(size),
    )
    return Schedule(*results["schedule"])


def _count_warps(size: int) -> int:
    """Spreads the candidates over threads. The kernel's time is that of one thread's code."""
    return tile_size(size * _CANDIDATES // 64, 1, 16)


class _Requests(NamedTuple):
    """The work in a chunk of requests. Estimates are float32, since their sums can pass 2³¹."""

    number: Array
    tokens: Array
    tiles: Array
    most_blocks: Array  # Those of its last tile.
    mean_blocks: Array
    split_blocks: Array  # What an item's trip through the workspace costs, in the time of a block.

    @classmethod
    def of(cls, cut: Cut, batch: Batch, number: Array) -> "_Requests":
        call, request = cut.call, jnp.minimum(number, batch.requests - 1)
        start, end = batch.rows(request)
        tokens = jnp.where(number < batch.count, end - start, jnp.int32(0))
        keys = key_count(batch, request)
        if batch.page_size:  # A request that has outrun its table must not pass the static bounds.
            keys = jnp.minimum(keys, min(batch.most_cached, 2**31 - 1))
        tile_tokens = jnp.minimum(tokens, cut.tile_tokens)

        def blocks_from(oldest: Array) -> Array:
            low, high = call.mask.visible_range(oldest, oldest + tile_tokens - 1, keys)
            blocks = jnp.maximum(cdiv(jnp.maximum(high - low, 0), cut.keys), 1)
            return jnp.where(tokens > 0, blocks, jnp.int32(0)).astype(jnp.float32)

        first, last = blocks_from(keys - tokens), blocks_from(keys - tile_tokens)
        rows = tokens * cut.rows_per_token
        key_bytes = call.itemsize * (call.qk_dim + (0 if call.latent else call.v_dim))
        row_blocks = 8 * call.v_dim / (cut.keys * key_bytes)
        return cls(
            number=number,
            tokens=tokens,
            tiles=cdiv(rows, cut.rows) * cut.head_tiles,
            most_blocks=last,
            mean_blocks=(first + last) / 2,
            split_blocks=jnp.minimum(rows, cut.rows).astype(jnp.float32) * row_blocks,
        )

    def cut_by(self, density: Array) -> "_Pieces":
        """Cuts the keys into so many pieces for each block. `density` broadcasts."""
        count = jnp.maximum(_round_up(self.most_blocks * density), 1)
        overhead = jnp.where(count > 1, self.split_blocks, 0) + _ITEM_BLOCKS
        longest = _round_up(self.most_blocks / count) + overhead
        return _Pieces(count, longest, self.mean_blocks / count + overhead)


class _Pieces(NamedTuple):
    """How many pieces each request has, and the time that one takes, in blocks."""

    number: Array
    longest: Array
    mean: Array


class _Load(NamedTuple):
    """Sums over the batch, for each candidate."""

    work: Array
    long_items: Array  # Items over half as long as a piece may be. No two make room for a third.
    long_work: Array
    added_items: Array
    split_tokens: Array


def _choose_density(cut: Cut, most_tokens: int, fold: Callable[..., Any]) -> tuple[Array, Array]:
    """Returns the pieces for each block with which the batch ends soonest, and the longest item."""

    def measure(carry: tuple[Array, ...], requests: _Requests) -> tuple[Array, ...]:
        tiles = requests.tiles.astype(jnp.float32)
        sums = carry[0] + jnp.sum(tiles), carry[1] + jnp.sum(tiles * requests.mean_blocks)
        return *sums, jnp.maximum(carry[2], jnp.max(requests.most_blocks))

    tiles, work, most_blocks = fold(measure, (jnp.float32(0), jnp.float32(0), jnp.float32(1)))
    share, waves = work / cut.workers, _round_up(tiles / cut.workers)
    is_even = (waves * most_blocks <= _EVEN * share) | (_MANY_WAVES * most_blocks <= share)
    chosen: tuple[Array, Array] = lax.cond(
        is_even,
        lambda: (1 / most_blocks, most_blocks + _ITEM_BLOCKS),
        lambda: _compare_densities(cut, most_tokens, fold, share, most_blocks),
    )
    return chosen


def _compare_densities(
    cut: Cut, most_tokens: int, fold: Callable[..., Any], share: Array, most_blocks: Array
) -> tuple[Array, Array]:
    """Does `_choose_density`'s job, given each worker's share of the blocks and a tile's most."""
    # A candidate is the number of pieces of the longest request. The first splits nothing, and the
    # rest start just below the number at which each worker would get one piece.
    even = jnp.minimum(jnp.ceil(most_blocks / share), most_blocks)
    number = iota(_CANDIDATES).astype(jnp.float32)
    candidates = jnp.where(number > 0, jnp.maximum(even - 5, 1) + number, 1)
    densities = jnp.minimum(candidates, most_blocks) / most_blocks

    def add(carry: tuple[_Load, Array], requests: _Requests) -> tuple[_Load, Array]:
        rows = jax.tree.map(lambda x: x[None, :], requests)
        pieces, tiles = rows.cut_by(densities[:, None]), rows.tiles.astype(jnp.float32)
        items = tiles * pieces.number
        long_items = jnp.where(2 * pieces.mean * densities[:, None] > 1, items, 0)
        load = _Load(
            work=items * pieces.mean,
            long_items=long_items,
            long_work=long_items * pieces.mean,
            added_items=items - tiles,
            split_tokens=jnp.where(
                pieces.number > 1, pieces.number * rows.tokens.astype(jnp.float32), 0
            ),
        )
        sums = jax.tree.map(lambda total, x: total + jnp.sum(x, axis=1), carry[0], load)
        return sums, jnp.maximum(carry[1], jnp.max(pieces.longest, axis=1))

    zeros = jnp.zeros(_CANDIDATES, jnp.float32)
    load, longest = fold(add, (_Load(*[zeros] * len(_Load._fields)), zeros))
    waves = _round_up(load.long_items / cut.workers)
    in_waves = waves * load.long_work / jnp.maximum(load.long_items, 1)
    time = functools.reduce(jnp.maximum, (load.work / cut.workers, in_waves, longest))
    time += jnp.where(load.added_items > 0, _MERGE_BLOCKS, 0)
    fits = (load.added_items <= cut.spare_waves * cut.workers) & (load.split_tokens <= most_tokens)
    time = jnp.where(fits, time, jnp.inf)
    is_best = number == jnp.min(jnp.where(time == jnp.min(time), number, _CANDIDATES))
    return jnp.max(jnp.where(is_best, densities, 0)), jnp.max(jnp.where(is_best, longest, 0))


def _write_tables(
    cut: Cut,
    schedule: Schedule,
    count: Array,
    density: Array,
    longest: Array,
    fold: Callable[..., Any],
) -> None:
    classes = iota(CLASSES)

    def items_by_class(requests: _Requests) -> Array:
        pieces = requests.cut_by(density)
        own = jnp.clip((CLASSES * (1 - pieces.longest / longest)).astype(jnp.int32), 0, CLASSES - 1)
        items = requests.tiles * pieces.number.astype(jnp.int32)
        return jnp.where(classes[:, None] == own[None, :], items[None, :], jnp.int32(0))

    def count_items(totals: Array, requests: _Requests) -> Array:
        return totals + _sum(items_by_class(requests))

    def write(firsts: tuple[Array, ...], requests: _Requests) -> tuple[Array, ...]:
        pieces = requests.cut_by(density).number.astype(jnp.int32)
        tokens = jnp.where(pieces > 1, requests.tokens, jnp.int32(0))
        rows, (tall, deep) = tokens * cut.call.heads, cut.merge_tiles
        merge_items = jnp.where(pieces <= FEW_PIECES, cdiv(rows, tall.rows), cdiv(rows, deep.rows))
        sizes = items_by_class(requests), merge_items, tokens * pieces
        own = Axis(requests.number, requests.number < count)
        entries = classes[:, None] * count + own.index[None, :]
        axes = Axis(entries, jnp.broadcast_to(own.index < count, entries.shape)), own, own
        tables = schedule.first_item, schedule.first_merge_item, schedule.first_token
        for table, axis, first, size in zip(tables, axes, firsts, sizes, strict=True):
            store(table, axis, value=first[..., None] + _sums_before(size))
        store(schedule.pieces, own, value=pieces)
        return tuple(map(operator.add, firsts, map(_sum, sizes)))

    totals = fold(count_items, jnp.zeros(CLASSES, jnp.int32))
    _, merge_items, _ = fold(write, (_sums_before(totals), jnp.int32(0), jnp.int32(0)))
    for entry, value in ((ITEMS, _sum(totals)), (MERGE_ITEMS, merge_items), (REQUESTS, count)):
        store(schedule.counts, entry, value=value)
    store(schedule.claimed, 0, value=0)


def _round_up(x: Array) -> Array:
    """⌈x⌉, but a quotient that should be whole stays so in spite of its rounding."""
    return jnp.ceil(x - 1 / 512)


def _sum(x: Array) -> Array:
    return jnp.sum(x, axis=-1, dtype=jnp.int32)


def _sums_before(x: Array) -> Array:
    return jnp.cumsum(x, axis=x.ndim - 1, dtype=jnp.int32) - x
