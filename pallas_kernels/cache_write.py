"""Copies each new token's rows into its place in paged caches, in place."""

from collections.abc import Sequence

from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Shaped

from pallas_kernels.batch import COMPUTED, Batch
from pallas_kernels.launch import Ref, launch
from pallas_kernels.schedule import count_lanes, count_tiles, find_tile, for_each
from pallas_kernels.tiles import Axis, divide, iota, load, span, store, tile_size

_ROWS, _COLUMNS = 16, 512
_PROGRAMS_PER_CORE = 32


def write_rows(
    sources: Sequence[Shaped[Array, "tokens _width"]],
    caches: Sequence[Shaped[Array, "rows _width"]],
    batch: Batch,
) -> list[Array]:
    """Writes every source, already in its cache's dtype, in one launch. Holes are skipped."""
    widest = max(source.shape[1] for source in sources)
    height, width = tile_size(batch.longest, most=_ROWS), tile_size(widest, most=_COLUMNS)
    blocks = pl.cdiv(widest, width)
    lanes = count_lanes(len(sources[0]) // height + batch.requests, blocks, _PROGRAMS_PER_CORE)

    def kernel(program: Array, sources: list[Ref], batch: Batch, caches: list[Ref]) -> None:
        lane, number = divide(program, blocks)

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

        for_each(lane, lanes, count_tiles(batch, height), run)

    written = launch(
        kernel,
        name="cache_write",
        inputs={"sources": sources, "batch": batch},
        outputs={"caches": caches},
        programs=lanes * blocks,
        warps=4,
    )["caches"]
    return list(written)
