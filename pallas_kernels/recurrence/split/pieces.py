"""Chooses, on the device, which requests of a batch are cut into pieces, and where."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.table import CHECKPOINT, Batch
from pallas_kernels.common.indexing import cdiv, div, iota, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import span, store

# A cut is a multiple of so many tokens from its request's checkpoint, or else from its start. It
# then falls between two of any kernel's chunks.
_ALIGNMENT = 64
_SHORTEST = 256  # The tokens in a piece, unless it is its request's last.
_MOST_PIECES = 64
_TABLE_BYTES = 2048  # Room for the table, and for XLA's alignment of the buffers.
_REQUESTS = 64  # The planner takes so many at a time.
_NO_LIMIT = 2**30
_COUNT, _LENGTH, _PIECES = range(3)  # Where the table's parts begin.

# What a scan spends beside its tokens, as the tokens that it would advance in that time.
REQUEST_COST = 112  # To load and store a request's state.
_SPLIT_COST = 192  # To start a summary, and to store its effect.
_JOIN_COST = 24  # To apply one effect.

_Total = TypeVar("_Total")


class Span(NamedTuple):
    """The rows [start, end) of one request: a piece of it, or all."""

    request: Array
    start: Array
    end: Array
    piece: Array  # The piece's number in the batch, or −1.

    def is_first(self, batch: Batch) -> Array:
        return self.start == batch.rows(self.request)[0]

    def is_last(self, batch: Batch) -> Array:
        return self.end == batch.rows(self.request)[1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pieces:
    """The pieces of a batch's cut requests, in the order of their rows.

    Attributes:
        table: Their count and their length; then their requests, their starts, their ends, and
            their numbers from the longest to the shortest.
        most: How many the table can hold.
    """

    table: Ref
    most: int = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> Array:
        return jnp.asarray(self.table[_COUNT])

    @property
    def length(self) -> Array:
        """The tokens in a middle piece with its tail. The requests with more are cut."""
        return jnp.asarray(self.table[_LENGTH])

    def span(self, piece: Array) -> Span:
        """Reads an entry. Those past `count` are of request 0, and have no rows."""
        request, start, end = (self.table[_PIECES + i * self.most + piece] for i in range(3))
        return Span(request, start, end, piece)

    def ranked(self, rank: Array) -> Array:
        """Returns the number of the piece that so many longer ones precede."""
        return jnp.asarray(self.table[_PIECES + 3 * self.most + jnp.minimum(rank, self.most - 1)])

    def summarised(self, batch: Batch, piece: Array, ways: "Ways") -> Span:
        """Returns a piece's span, which is empty if no scan in these `ways` needs its effect."""
        own = self.span(piece)
        wanted = (~own.is_last(batch) & ways.forwards) | (~own.is_first(batch) & ways.backwards)
        return own._replace(end=jnp.where(wanted, own.end, own.start))


class Ways(NamedTuple):
    """The directions in which effects will be applied."""

    forwards: bool
    backwards: bool


FORWARDS, BACKWARDS, BOTH_WAYS = Ways(True, False), Ways(False, True), Ways(True, True)


def most_spans(batch: Batch, pieces: Pieces | None) -> int:
    return batch.requests + (0 if pieces is None else pieces.most)


def count_spans(batch: Batch, pieces: Pieces | None) -> Array:
    """Counts the items of `find_span`."""
    return batch.count if pieces is None else batch.count + pieces.count


def find_span(batch: Batch, pieces: Pieces | None, spans: Array, item: Array) -> Span:
    """Returns the work of one of `spans` items, with the longest first.

    The pieces come first. The requests follow from the last, since schedulers put the long ones
    there. The item of a request that is cut has no rows, and is not its first.
    """
    request = jnp.minimum(spans - 1 - item, batch.requests - 1)
    start, end = batch.rows(request)
    if pieces is None:
        return Span(request, start, end, jnp.int32(-1))
    is_cut = _tokens(batch, request) > pieces.length
    whole = Span(request, jnp.where(is_cut, end, start), end, jnp.int32(-1))
    piece = pieces.span(pieces.ranked(item))
    return Span(*(jnp.where(item < pieces.count, *pair) for pair in zip(piece, whole, strict=True)))


def cut(
    batch: Batch,
    values: Array,
    *,
    lanes: float,
    effort: float,
    effect_floats: int,
    spared_floats: int = 0,
    tails: bool = False,
) -> Pieces | None:
    """Cuts a batch's long requests. It returns None if the capacity shows that none will be.

    Args:
        batch: The requests.
        values: `[tokens, heads, rows]`. The effects take no more memory than these.
        lanes: How many requests the scan runs side by side, if it fills the GPU.
        effort: The time of a summary, as a multiple of the scan's for as many tokens.
        effect_floats: The size of one head's effect.
        spared_floats: The part of that which the table's last entry goes without.
        tails: Whether the summary has at least the scan's lanes, and skips each request's last
            piece. Its idle lanes can then take the other pieces' tails, as pieces of their own.
    """
    tokens, heads, _ = values.shape
    free = values.size * values.dtype.itemsize - _TABLE_BYTES + 4 * heads * spared_floats
    room = min(free // (4 * heads * effect_floats), tokens // _SHORTEST, _MOST_PIECES)
    side_by_side = min(math.floor(lanes), room)
    if side_by_side < 2 * max(batch.dense_rows, 1) or batch.longest <= 2 * _SHORTEST:
        return None
    if (1 + effort) * batch.longest / side_by_side + _SPLIT_COST >= batch.longest:
        return None
    most = min(2 * side_by_side - 1, room) if tails else side_by_side

    def kernel(_: Array, batch: Batch, table: Ref) -> None:
        length = _choose_length(batch, side_by_side, lanes, effort)
        tail = jnp.int32(0)
        if most > side_by_side:
            tail = _choose_tail(batch, length, most, math.floor(lanes), effort)
        count, columns = _list_pieces(batch, length, tail, tile_size(most))
        _, starts, ends = columns
        store(table, _COUNT, value=count)
        store(table, _LENGTH, value=length)
        for i, column in enumerate([*columns, _longest_first(ends - starts)]):
            first = _PIECES + i * most
            store(table, span(first, len(column), first + most), value=column)

    # The table does not depend on the layer, so XLA makes it once for all the like layers of a
    # step.
    results = launch(
        kernel,
        name="cut_requests",
        inputs={"batch": dataclasses.replace(batch, layer=None)},
        outputs={"table": jax.ShapeDtypeStruct((_PIECES + 4 * most,), jnp.int32)},
        programs=1,
        warps=4,
    )
    return Pieces(results["table"], most)


def _tokens(batch: Batch, request: Array) -> Array:
    """Returns the tokens that a request scans, which a null one does not."""
    start, end = batch.rows(request)
    return jnp.where(batch.field(batch.target_field, request) >= 0, end - start, 0)


def _over_requests(
    batch: Batch, add: Callable[[Array, Array, _Total], _Total], total: _Total, wanted: Array
) -> _Total:
    """If `wanted`, folds `add(requests, their tokens, total)` over the batch, a tile at a time."""

    def step(i: Array, total: _Total) -> _Total:
        requests = jnp.minimum(i * _REQUESTS + iota(_REQUESTS), batch.requests)
        return add(requests, _tokens(batch, requests), total)

    steps = jnp.where(wanted, cdiv(batch.count, _REQUESTS), 0)
    folded: _Total = lax.fori_loop(jnp.int32(0), steps, step, total)
    return folded


def _choose_length(batch: Batch, most: int, lanes: float, effort: float) -> Array:
    """Estimates the time with the longest request in 1, 2, … pieces. Returns the best one's length.

    A request or a piece of over half that length needs a lane of its own, or it would run in a
    second round. Shorter ones fill the gaps.
    """
    zero = jnp.int32(0)
    longest = _over_requests(
        batch, lambda _, n, so_far: jnp.maximum(so_far, jnp.max(n)), zero, batch.count > 0
    )
    parts = 1 + iota(tile_size(most))
    lengths = jnp.maximum(cdiv(longest, parts * _ALIGNMENT) * _ALIGNMENT, _SHORTEST)

    def add(_: Array, n: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        n_by_length, length = jnp.broadcast_arrays(n[None, :], lengths[:, None])
        own_lanes = jnp.where(2 * n_by_length > length, cdiv(n_by_length, length), 0)
        work = jnp.sum(jnp.where(n > 0, n + REQUEST_COST, 0), dtype=jnp.int32)
        return totals[0] + jnp.sum(own_lanes, axis=1, dtype=jnp.int32), totals[1] + work

    taken, work = _over_requests(batch, add, (jnp.zeros_like(parts), zero), longest > 2 * _SHORTEST)
    length, share = lengths.astype(jnp.float32), work.astype(jnp.float32) / lanes
    extra = effort * length + (_SPLIT_COST + _JOIN_COST * taken).astype(jnp.float32)
    time = jnp.maximum(length, share) + jnp.where(parts > 1, extra, 0)
    time = jnp.where((parts == 1) | ((taken > 0) & (taken <= most)), time, jnp.inf)
    return jnp.max(jnp.where(time == jnp.min(time), jnp.where(parts > 1, lengths, _NO_LIMIT), 0))


def _choose_tail(batch: Batch, length: Array, most: int, lanes: int, effort: float) -> Array:
    """Returns the tokens of a tail with which all of a summary's lanes end together, or else 0.

    The scan takes the tails after the other pieces, where it would delay a long request that is
    whole. So there are none beside such a request.
    """

    def add(requests: Array, n: Array, totals: list[Array]) -> list[Array]:
        own, _ = _count_pieces(batch, requests, n, length)
        terms = own, jnp.maximum(own - 1, 0), (own == 0) & (2 * n > length)
        return [x + jnp.sum(y, dtype=jnp.int32) for x, y in zip(totals, terms, strict=True)]

    count, tails, whole = _over_requests(batch, add, [jnp.int32(0)] * 3, length < _NO_LIMIT)
    each = cdiv(tails, jnp.maximum(lanes - tails, 1))  # The tails for an idle lane.
    shared = jnp.clip(length - (each - 1) * _SPLIT_COST, 0, length)
    tail = div(shared, (each + 1) * _ALIGNMENT) * _ALIGNMENT
    cost = _SPLIT_COST + _JOIN_COST * tails
    pays = effort * tail.astype(jnp.float32) > cost.astype(jnp.float32)
    return jnp.where(pays & (tails > 0) & (whole == 0) & (count + tails <= most), tail, 0)


def _count_pieces(batch: Batch, requests: Array, n: Array, length: Array) -> tuple[Array, Array]:
    """Counts requests' pieces, without tails, and the tokens beyond `length` in their first."""
    more = batch.field(CHECKPOINT, requests) & (_ALIGNMENT - 1)
    return jnp.where(n > length, cdiv(n - more, length), 0), more


def _longest_first(lengths: Array) -> Array:
    """Returns the stable order that sorts the lengths downwards."""
    number = iota(len(lengths))
    lead = lengths[:, None] - lengths[None, :]
    precedes = (lead > 0) | ((lead == 0) & (number[:, None] < number[None, :]))
    rank = jnp.sum(precedes, axis=0, dtype=jnp.int32)
    return jnp.sum(
        jnp.where(number[:, None] == rank[None, :], number[None, :], 0), axis=1, dtype=jnp.int32
    )


def _list_pieces(batch: Batch, length: Array, tail: Array, size: int) -> tuple[Array, list[Array]]:
    """Returns the count of pieces, and the requests, starts and ends of the first `size`."""
    has_tails = (tail > 0).astype(jnp.int32)  # Then they are every other piece.

    def add(
        requests: Array, n: Array, found: tuple[Array, list[Array]]
    ) -> tuple[Array, list[Array]]:
        count, columns = found
        start, end = batch.rows(requests)
        own, more = _count_pieces(batch, requests, n, length)
        own += has_tails * jnp.maximum(own - 1, 0)
        place = iota(size)[:, None] - (count + jnp.cumsum(own, dtype=jnp.int32) - own)[None, :]

        def edge(place: Array) -> Array:
            tokens = (place >> has_tails) * length + (place & has_tails) * (length - tail)
            return (start + more)[None, :] + tokens

        entries = (
            requests[None, :],
            jnp.where(place == 0, start[None, :], edge(place)),
            jnp.where(place + 1 == own[None, :], end[None, :], edge(place + 1)),
        )
        holds = (place >= 0) & (place < own[None, :])
        picked = (jnp.sum(jnp.where(holds, x, 0), axis=1, dtype=jnp.int32) for x in entries)
        return count + jnp.sum(own, dtype=jnp.int32), list(map(jnp.add, columns, picked))

    none = jnp.int32(0), [jnp.zeros(size, jnp.int32)] * 3
    return _over_requests(batch, add, none, length < _NO_LIMIT)
