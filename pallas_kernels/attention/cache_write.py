"""Copies each new token's rows into its place in paged caches, in place."""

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

_ROWS, _COLUMNS = 16, 512
_PROGRAMS_PER_SM = 32


def stored_rows(
    new: Sequence[Array], caches: Sequence[Array], scales: Sequence[Array | None]
) -> list[Array]:
    return [
        x.astype(cache.dtype) if scale is None else fp8.quantise(x, scale)
        for x, cache, scale in zip(new, caches, scales, strict=True)
    ]


def write_caches(
    new: Sequence[Array], caches: Sequence[Array], scales: Sequence[Array | None], batch: Batch
) -> list[Array]:
    sources, targets = (
        [x.reshape(len(x), -1) for x in arrays]
        for arrays in (stored_rows(new, caches, scales), caches)
    )
    written = _write_rows(sources, targets, batch)
    return [x.reshape(cache.shape) for x, cache in zip(written, caches, strict=True)]


def _write_rows(
    sources: Sequence[Shaped[Array, "tokens _width"]],
    caches: Sequence[Shaped[Array, "rows _width"]],
    batch: Batch,
) -> list[Array]:
    """Writes every source, already in its cache's dtype, in one launch. Holes are skipped."""
    widest = max(source.shape[1] for source in sources)
    height, width = tile_size(batch.longest, most=_ROWS), tile_size(widest, most=_COLUMNS)
    blocks = pl.cdiv(widest, width)
    workers = count_workers(len(sources[0]) // height + batch.requests, blocks, _PROGRAMS_PER_SM)

    def kernel(program: Array, sources: list[Ref], batch: Batch, caches: list[Ref]) -> None:
        worker, number = divide(program, blocks)

        def run(item: Array) -> None:
            request, tile = find_tile(batch, item, height)
            start, end = batch.rows(request)
            step = tile * height + iota(height)
            rows, present = batch.cache_rows(request, batch.field(COMPUTED, request) + step)
            valid = present & (start + step < end)
            for source, cache in zip(sources, caches, strict=True):
                columns = span(number * width, width, source.shape[1])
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
