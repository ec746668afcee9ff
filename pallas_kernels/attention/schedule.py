"""Shares the keys of a batch among the SMs, by the lengths that only the device knows.

A tile of queries takes its keys in one go, or cut into *pieces* whose results `merge` combines. An
*item* is one piece of one tile. All tiles of a request have equally many pieces, so neighbouring
items read the same keys at the same time, and share them in L2. `scheduler` fills the tables.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.inputs import AttentionInputs, most_keys
from pallas_kernels.batch.schedule import Lanes, search
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.tracing import Ref

_WORKSPACE_BYTES = 40 << 20
_FEW_BLOCKS = 9  # A tile takes so many blocks in about the time of a schedule and a merge.
_MERGE_ELEMENTS = 4096
FEW_PIECES = 12

CLASSES = 8  # Requests are ordered by so many classes of length.
ITEMS, MERGE_ITEMS, REQUESTS = range(3)  # The entries of `Schedule.counts`.


class Schedule(NamedTuple):
    """The tables that say which item is which. They hold the first `counts[REQUESTS]` requests."""

    counts: Ref
    first_item: Ref  # [class · requests + request]. A request has items only in its own class.
    first_merge_item: Ref  # [request]
    pieces: Ref  # [request]
    first_token: Ref  # [request]: its place in `Partials`, where each piece has all its tokens.
    claimed: Ref  # A counter at 0, from which the programs of a persistent kernel can claim items.


class Partials(NamedTuple):
    """The workspace, with a softmax over one piece for each (token, head) row."""

    out: Ref  # [rows, v_dim], normalised.
    # These two are not joined into one LSE, in which a large maximum would swamp the total.
    maximum: Ref  # [rows]: a score, with no scale.
    total: Ref  # [rows]


class MergeTile(NamedTuple):
    """An item of `merge` has so many `rows`, and loads so many `pieces` of them at a time."""

    pieces: int
    rows: int


class Item(NamedTuple):
    """One piece of the keys of one tile."""

    request: Array
    head_tile: Array
    first_row: Array  # The tile's first row, of its request's tokens · `Cut.rows_per_token`.
    piece: Array
    pieces: Array  # With 1, the results are final. Otherwise they go to `Partials`.
    shift: Array  # What takes a packed token row to its token in `Partials`.

    def key_range(self, origin: Array, high: Array, size: int) -> tuple[Array, Array]:
        """The item's part of the tile's blocks from `origin` to `high`.

        An empty part begins at `high`, and so no further from the queries than a bias reaches.
        """
        blocks = cdiv(jnp.maximum(high - origin, 0), size)
        keys = cdiv(blocks, self.pieces) * size
        first = jnp.minimum(origin + self.piece * keys, jnp.maximum(high, origin))
        return first, jnp.minimum(first + keys, high)


@dataclasses.dataclass(frozen=True)
class Cut:
    """How a kernel cuts a request into tiles of queries and blocks of keys.

    Attributes:
        rows: The rows of a tile, which are (token, head) pairs, heads fastest.
        rows_per_token: The heads that a tile takes of each token.
        keys: The keys in a block.
        workers: How many items the GPU runs at once.
        section: How many tiles of the same tokens, and of neighbouring heads, are neighbours too.
        spare_waves: Splitting adds at most so many items for each worker.
    """

    call: AttentionCall
    rows: int
    rows_per_token: int
    keys: int
    workers: int
    section: int = 1
    spare_waves: int = 8

    @property
    def head_tiles(self) -> int:
        return self.call.heads // self.rows_per_token

    @property
    def tile_tokens(self) -> int:
        return pl.cdiv(self.rows, self.rows_per_token)

    @property
    def merge_tiles(self) -> tuple[MergeTile, MergeTile]:
        """How `merge` takes a request of at most `FEW_PIECES`, and one of more."""
        tall, deep = (
            MergeTile(pieces, rows=max(1, _MERGE_ELEMENTS // (pieces * self.call.v_width)))
            for pieces in (4, 32)
        )
        return tall, deep

    def most_blocks(self, inputs: AttentionInputs, batch: Batch) -> int:
        """A static bound on a tile's blocks."""
        tokens = min(batch.longest, self.tile_tokens)
        return pl.cdiv(self.call.mask.span(tokens, most_keys(inputs, batch)), self.keys)

    def may_split(self, inputs: AttentionInputs, batch: Batch) -> bool:
        """Whether a schedule is worth its launches: where keys can far outnumber queries."""
        has_history = batch.page_size > 0 or len(inputs.k) > self.call.tokens
        return has_history and self.most_blocks(inputs, batch) > _FEW_BLOCKS

    def partials(self, inputs: AttentionInputs, batch: Batch) -> Partials:
        """Describes the workspace, for a launch to allocate."""
        call = self.call
        tile_tokens = min(batch.longest, self.tile_tokens)
        split_items = 2 * self.spare_waves * self.workers  # At least half of them are added ones.
        tokens = min(
            _WORKSPACE_BYTES // (4 * call.heads * (call.v_dim + 2)),
            pl.cdiv(split_items, self.head_tiles) * tile_tokens,
            call.tokens * self.most_blocks(inputs, batch),
        )
        rows = max(tokens, 1) * call.heads
        column = jax.ShapeDtypeStruct((rows,), jnp.float32)
        return Partials(jax.ShapeDtypeStruct((rows, call.v_dim), jnp.float32), column, column)

    def locate(self, schedule: Schedule, batch: Batch, item: Array, lanes: Lanes) -> Item:
        """Finds an item below `counts[ITEMS]`.

        A request's items are ordered by piece, then by section, and then from its last tokens to
        its first: later tiles see more keys, so they should start first.
        """
        requests = schedule.counts[REQUESTS]
        entry, first = search(schedule.first_item, CLASSES * requests, item, lanes)
        _, request = divide(entry, requests)
        start, end = batch.rows(request)
        token_tiles = cdiv((end - start) * self.rows_per_token, self.rows)
        rest, member = divide(item - first, self.section)
        rest, from_end = divide(rest, token_tiles)
        piece, section = divide(rest, self.head_tiles // self.section)
        return Item(
            request=request,
            head_tile=section * self.section + member,
            first_row=(token_tiles - 1 - from_end) * self.rows,
            piece=piece,
            pieces=schedule.pieces[request],
            shift=schedule.first_token[request] + piece * (end - start) - start,
        )
