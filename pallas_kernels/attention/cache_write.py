"""Copies each new token's rows into its place in paged caches, in place.

The grid is (worker, block of columns), and workers share out the requests' tiles of tokens.
"""

from collections.abc import Sequence

from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Shaped

from pallas_kernels.batch.schedule import count_tiles, count_workers, find_tile, for_each
from pallas_kernels.batch.table import COMPUTED, Batch
from pallas_kernels.common import fp8
from pallas_kernels.common.indexing import divide, iota, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, load, span, store

_TILE_TOKENS = 16
_TILE_COLUMNS = 512
_PROGRAMS_PER_SM = 32


def stored_rows(
    new: Sequence[Array], caches: Sequence[Array], scales: Sequence[Array | None]
) -> list[Array]:
    """Converts new rows to their caches' dtypes. A cache with a scale is fp8."""
    return [
        x.astype(cache.dtype) if scale is None else fp8.quantise(x, scale)
        for x, cache, scale in zip(new, caches, scales, strict=True)
    ]


def write_caches(
    new: Sequence[Array], caches: Sequence[Array], scales: Sequence[Array | None], batch: Batch
) -> list[Array]:
    """Returns the caches, seen as rows, with each array of `new` written into its own."""
    sources = [x.reshape(len(x), -1) for x in stored_rows(new, caches, scales)]
    targets = [x.reshape(len(x), -1) for x in caches]
    written = _write_rows(sources, targets, batch)
    return [x.reshape(cache.shape) for x, cache in zip(written, caches, strict=True)]


def _write_rows(
    sources: Sequence[Shaped[Array, "tokens _width"]],
    caches: Sequence[Shaped[Array, "rows _width"]],
    batch: Batch,
) -> list[Array]:
    """Writes every source, already in its cache's dtype, in one launch. Holes are skipped."""
    widest = max(source.shape[1] for source in sources)
    height = tile_size(batch.longest, most=_TILE_TOKENS)
    width = tile_size(widest, most=_TILE_COLUMNS)
    blocks = pl.cdiv(widest, width)
    most_tiles = len(sources[0]) // height + batch.requests
    workers = count_workers(most_tiles, blocks, _PROGRAMS_PER_SM)

    def kernel(program: Array, sources: list[Ref], batch: Batch, caches: list[Ref]) -> None:
        worker, column_block = divide(program, blocks)

        def run(item: Array) -> None:
            request, tile = find_tile(batch, item, height)
            start, end = batch.rows(request)
            step = tile * height + iota(height)
            rows, present = batch.cache_rows(request, batch.field(COMPUTED, request) + step)
            valid = present & (start + step < end)
            for source, cache in zip(sources, caches, strict=True):
                columns = span(column_block * width, width, source.shape[1])
                value = load(source, Axis(start + step, valid), columns)
                store(cache, Axis(rows, valid), columns, value=value)

        for_each(worker, workers, count_tiles(batch, height), run)

    written = launch(
        kernel,
        name="cache_write",
        inputs={"sources": sources, "batch": batch},
        outputs={"caches": caches},
        programs=workers * blocks,
        warps=4,
    )["caches"]
    return list(written)
