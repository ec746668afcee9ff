"""Prunes a list of scores to its best k, with no sort.

Bisection finds the k-th best score, and one pass then moves the winners to the list's front. They
keep their order, which is that of their positions, and the earliest of equal scores win.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.indexing import Index, cdiv, iota
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.indexer.tiling import IndexerTiling
from pallas_kernels.triton_lib.tiles import Axis, load, rearrange, span, store

HIDDEN = -math.inf  # The score of a key that a token does not see, and of an unused entry.
_ENTRIES_PER_WARP = 512  # Of one step of the pass that moves the winners.
_HALF_BITS = 16  # One prefix sum counts the winners in its low half, and the ties in its high half.
_VALUE_HALVINGS = 20  # Then a search halves its range of bit patterns, which takes at most 32 more.

Reader: TypeAlias = Callable[[Axis], Array]


class Lists(NamedTuple):
    """Rows of candidates, in the order of their positions."""

    scores: Ref
    positions: Ref


class _Search(NamedTuple):
    """The k-th best score is in [low, high], as `_to_order` numbers it."""

    low: Array
    high: Array
    above: Array  # How many scores pass `high`.
    halvings: Array


def prune(
    tiling: IndexerTiling,
    best: Lists,
    row: Array,
    read_scores: Reader,
    read_positions: Reader,
    *,
    count: Array,
    most: int,
    warps: int,
) -> None:
    """Writes the best of `count` candidates, at most `most`, to the front of a row of `best`.

    The candidates may begin with that row's own entries. `read_scores` gives `HIDDEN` for the
    entries that do not exist.
    """
    threshold, ties = _threshold(tiling, read_scores, count, most)
    size = min(most, warps * _ENTRIES_PER_WARP)

    def read(i: Index) -> Lists:
        entries = span(i * size, size, count)
        return Lists(read_scores(entries), read_positions(entries))

    def move(i: Array, carry: tuple[Lists, Array, Array]) -> tuple[Lists, Array, Array]:
        (scores, positions), earlier_winners, earlier_ties = carry
        best.scores.finish_reads()
        following = read(i + 1)  # No entry moves back, so this step's stores cannot reach these.
        wins, is_tied = scores > threshold, scores == threshold
        flags = jnp.where(is_tied, 1 << _HALF_BITS, wins.astype(jnp.int32))

        def counted(packed: Array) -> tuple[Array, Array]:
            low_half = packed & ((1 << _HALF_BITS) - 1)
            return earlier_winners + low_half, earlier_ties + (packed >> _HALF_BITS)

        winners, tied = counted(jnp.cumsum(flags, dtype=jnp.int32))
        places = Axis(winners + jnp.minimum(tied, ties) - 1, wins | (is_tied & (tied <= ties)))
        for ref, values in zip(best, (scores, positions), strict=True):
            store(ref, row, rearrange(places, _by_thread), value=_by_thread(values))
        return following, *counted(jnp.sum(flags, dtype=jnp.int32))

    zero = jnp.int32(0)
    _, winners, _ = lax.fori_loop(zero, cdiv(count, size), move, (read(0), zero, zero))
    front = iota(tiling.kept)
    store(best.scores, row, Axis(front, front >= winners + ties), value=HIDDEN)
    best.scores.finish_writes()


def read_best(tiling: IndexerTiling, best: Lists, row: Array) -> Lists:
    """Loads the front of a pruned row, with a position of −1 for each unused entry."""
    scores, positions = (load(ref, row, Axis(iota(tiling.kept))) for ref in best)
    return Lists(scores, jnp.where(scores == HIDDEN, -1, positions))


def _threshold(
    tiling: IndexerTiling, read_scores: Reader, count: Array, size: int
) -> tuple[Array, Array]:
    """Returns a score that the winners pass, and how many that equal it win too.

    The search takes the smallest tile that holds the candidates, up to `size`.
    """
    search = functools.partial(_bisect, tiling.top_k, read_scores, count, size)
    if size > 2 * tiling.kept:
        smaller = functools.partial(_threshold, tiling, read_scores, count, size // 2)
        found: tuple[Array, Array] = lax.cond(count > size // 2, search, smaller)
    else:
        found = lax.cond(count > tiling.top_k, search, lambda: (jnp.float32(HIDDEN), jnp.int32(0)))
    return found


def _bisect(k: int, read_scores: Reader, count: Array, size: int) -> tuple[Array, Array]:
    scores = read_scores(span(0, size, count))

    def halve(search: _Search) -> _Search:
        low, high, above, halvings = search
        # Usual scores are spread more evenly over values than over bit patterns.
        by_value = jnp.clip(_to_order(_to_score(low) * 0.5 + _to_score(high) * 0.5), low, high - 1)
        by_bits = (low & high) + ((low ^ high) >> 1)  # Their sum could overflow.
        middle = jnp.where(halvings < _VALUE_HALVINGS, by_value, by_bits)
        # A comparison that gives a float is one instruction, and one that gives an integer two.
        passing = jnp.sum((scores > _to_score(middle)).astype(jnp.float32)).astype(jnp.int32)
        fits = passing <= k
        return _Search(
            jnp.where(fits, low, middle + 1),
            jnp.where(fits, middle, high),
            jnp.where(fits, passing, above),
            halvings + 1,
        )

    # The worst of any k is a lower bound, and a close one if they won an earlier round.
    low = jnp.min(jnp.where(iota(size) < k, scores, jnp.inf))
    start = _Search(_to_order(low), _to_order(jnp.max(scores)), jnp.int32(0), jnp.int32(0))
    found = lax.while_loop(lambda x: (x.low < x.high) & (x.above < k), halve, start)
    threshold = _to_score(found.high)
    return threshold, jnp.where(threshold == HIDDEN, 0, k - found.above)


def _to_order(score: Array) -> Array:
    """Numbers the float32 values in increasing order, as int32."""
    bits = lax.bitcast_convert_type(score, jnp.int32)
    return jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _to_score(order: Array) -> Array:
    return lax.bitcast_convert_type(jnp.where(order < 0, -order | -(2**31), order), jnp.float32)


def _by_thread(vector: Array) -> Array:
    """Gives each four consecutive entries a column, as one thread has loaded them.

    Triton would otherwise pass a scatter's addresses, values and mask through shared memory.
    """
    return vector.reshape(-1, 4).T
