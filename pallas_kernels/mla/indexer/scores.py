"""Scores a run of keys for a tile of tokens: Σₕ wₕ·relu(qₕ·k).

The keys are the rows of each product, and (token, head) pairs its columns. The sum over heads then
stays within a thread, but for two shuffles.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.fp8 import widen
from pallas_kernels.common.indexing import Index, divide, iota, tile_size
from pallas_kernels.common.intrinsics import relu
from pallas_kernels.common.maths import dot, fma
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.indexer.inputs import IndexerInputs, ranked
from pallas_kernels.mla.indexer.schedule import IndexerTile
from pallas_kernels.mla.indexer.tiling import IndexerTiling
from pallas_kernels.mla.indexer.top_k import HIDDEN
from pallas_kernels.triton_lib.tiles import Axis, block, gather, load, store


def write_scores(
    tiling: IndexerTiling,
    inputs: IndexerInputs,
    batch: Batch,
    tile: IndexerTile,
    *,
    first_key: Array,
    steps: Array,
    scores: Ref,
    first_row: Array,
    first_column: Array,
) -> None:
    """Writes the scores of so many steps of keys, with a row for each token."""
    _, heads, dim = inputs.q.shape
    channels, queries = block(0, tile_size(dim, 16), dim), iota(tiling.queries)
    in_one_page = batch.page_size % tiling.keys == 0

    def load_heads(first_head: int) -> tuple[Array, Array]:
        query, head = divide(iota(tiling.queries * tiling.heads), tiling.heads)
        token, head = tile.token + query, first_head + head
        real = (query < tile.length) & (head < heads)
        wanted = real[:, None] & (channels.index < dim)
        q = gather(inputs.q, token[:, None], head[:, None], channels.index, where=wanted)
        return q.T, gather(inputs.weights, token, head, where=real).astype(jnp.float32)

    (q, weights), *others = map(load_heads, range(0, heads, tiling.heads))

    def look_up(i: Index) -> tuple[Array, Array]:
        """Finds a step's cache rows; or only the first, if all lie in one page."""
        key = first_key + i * tiling.keys
        return batch.cache_rows(tile.request, key if in_one_page else key + iota(tiling.keys))

    def products(pages: tuple[Array, Array]) -> list[Array]:
        rows, present = pages[0], jnp.broadcast_to(pages[1], (tiling.keys,))
        rows = rows + iota(tiling.keys) if in_one_page else rows
        k = widen(load(inputs.cache, Axis(rows, present), channels), q.dtype)
        return [dot(k, q), *(dot(k, more_q) for more_q, _ in others)]

    def summed(i: Array, products: list[Array], present: Array) -> Array:
        """A step's scores, `[keys]` for a tile of one token and otherwise `[keys, queries]`."""
        terms = relu(products[0]) * weights
        for product, (_, more_weights) in zip(products[1:], others, strict=True):
            terms = fma(relu(product), more_weights, terms)
        present = jnp.broadcast_to(present, (tiling.keys,))
        distance = first_key + i * tiling.keys + iota(tiling.keys) - tile.position
        if tiling.queries == 1:  # An axis of size 1 would send the terms through shared memory.
            return ranked(jnp.sum(terms, axis=1), present & (distance <= 0))
        total = jnp.sum(terms.reshape(tiling.keys, tiling.queries, tiling.heads), axis=2)
        return ranked(total, present[:, None] & (distance[:, None] <= queries))

    def write(i: Array, found: Array) -> None:
        columns = Axis(first_column + i * tiling.keys + iota(tiling.keys))
        if tiling.queries == 1:
            store(scores, first_row, columns, value=found, where=i >= 0)
        else:
            store(scores, Axis(first_row + queries), columns, value=found.T, where=i >= 0)

    def step(
        i: Array, carry: tuple[tuple[Array, Array], Array]
    ) -> tuple[tuple[Array, Array], Array]:
        pages, previous = carry
        found = products(pages)
        # The fence before the products waits for stores, so these get the time of the sums to land.
        write(i - 1, previous)
        # Looked up in its own step, a page would take a pipeline stage.
        return look_up(i + 1), summed(i, found, pages[1])

    shape = (tiling.keys,) if tiling.queries == 1 else (tiling.keys, tiling.queries)
    start = look_up(0), jnp.zeros(shape, jnp.float32)
    write(steps - 1, lax.fori_loop(jnp.int32(0), steps, step, start)[1])


def write_visible(
    tiling: IndexerTiling, batch: Batch, tile: IndexerTile, *, scores: Ref, first_row: Array
) -> None:
    """Gives equal scores to the keys of a tile whose tokens keep all that they see."""
    key = iota(tiling.kept)
    _, present = batch.cache_rows(tile.request, key)
    for query in range(tiling.queries):
        visible = present & (key <= tile.position + query)
        store(scores, first_row + query, Axis(key), value=jnp.where(visible, 0, HIDDEN))
