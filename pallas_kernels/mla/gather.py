"""Copies the cache rows that a chunk expands into its workspace, of which only a part is in use."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch.schedule import bisect_request, count_workers, for_each
from pallas_kernels.batch.table import COMPUTED, KEY_END, KEY_START, Batch
from pallas_kernels.common.indexing import cdiv, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.absorbed import MLAInputs
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load_f32, span, store

_TILE_ROWS = 8
_PROGRAMS_PER_SM = 8


def gather(
    operands: MLAInputs, batch: Batch, workspace: int
) -> tuple[Float[Array, "workspace rank"], Float[Array, "workspace 1 rope_dim"] | None]:
    """Returns latents and rotary keys, with each request's last ones from KEY_START to KEY_END.

    Those runs lie end to end. The rows after them are not written.
    """
    rank, rope_dim, dtype = len(operands.up), operands.rope_dim, operands.up.dtype
    workers = count_workers(pl.cdiv(workspace, _TILE_ROWS), 1, _PROGRAMS_PER_SM)

    def kernel(
        worker: Array, cache: Ref, scale: Ref, batch: Batch, latents: Ref, rope: Ref
    ) -> None:
        used = batch.field(KEY_END, batch.requests - 1)

        def copy(tile: Array) -> None:
            rows = span(tile * _TILE_ROWS, _TILE_ROWS, used)
            row = jnp.minimum(rows.index, used - 1)
            request = bisect_request(batch, lambda r, _: batch.field(KEY_START, r), row)
            start, end = batch.rows(request)
            total = batch.field(COMPUTED, request) + end - start
            source = Axis(*batch.cache_rows(request, total + row - batch.field(KEY_END, request)))

            def read(first: int, size: int) -> Array:
                tile = load_f32(cache, source, 0, span(first, tile_size(size), first + size))
                return tile if scale is None else tile * scale[0]

            store(latents, rows, block(0, tile_size(rank), rank), value=read(0, rank))
            if rope_dim:
                columns = block(0, tile_size(rope_dim), rope_dim)
                store(rope, rows, 0, columns, value=read(rank, rope_dim))

        for_each(worker, workers, cdiv(used, _TILE_ROWS), copy)

    results = launch(
        kernel,
        name="mla_gather",
        inputs={"cache": operands.cache, "scale": operands.cache_scale, "batch": batch},
        outputs={
            "latents": jax.ShapeDtypeStruct((workspace, rank), dtype),
            "rope": jax.ShapeDtypeStruct((workspace, 1, rope_dim), dtype) if rope_dim else None,
        },
        programs=workers,
        warps=4,
    )
    return results["latents"], results["rope"]
