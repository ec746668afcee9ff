"""The up-projection of a workspace of latents, of which only the first rows are in use.

It is a persistent matrix product, whose workers share out only the tiles that hold such rows.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import cdiv, divide, tile_size
from pallas_kernels.common.maths import dot
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, load, store


@dataclasses.dataclass(frozen=True)
class ExpandTiling:
    """An output tile has so many `rows` and `columns`, and a step sums over `depth` terms."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    band: int = 16  # So many row tiles run side by side, and share the weight's columns in L2.
    programs_per_sm: int = 2


def _choose_tiling(itemsize: int) -> ExpandTiling:
    if itemsize == 4:
        return ExpandTiling(rows=128, columns=128, depth=32, warps=8, stages=2)
    if current_device().capability in (None, 90):
        return ExpandTiling(rows=128, columns=256, depth=64, warps=8, stages=3, programs_per_sm=1)
    return ExpandTiling(rows=128, columns=128, depth=64, warps=4, stages=3)


def expand(
    latents: Float[Array, "rows rank"], weight: Float[Array, "rank width"], used: Int[Array, ""]
) -> Float[Array, "rows width"]:
    """Returns latents·weight, written only in the tiles that hold the first `used` rows."""
    rows, rank = latents.shape
    width = weight.shape[1]
    tiling = _choose_tiling(latents.dtype.itemsize)
    tile_rows = tile_size(rows, 16, tiling.rows)
    tile_columns = tile_size(width, 16, tiling.columns)
    depth = tile_size(rank, 16, tiling.depth)
    column_tiles = pl.cdiv(width, tile_columns)
    most_tiles = pl.cdiv(rows, tile_rows) * column_tiles
    workers = count_workers(most_tiles, 1, tiling.programs_per_sm)

    def kernel(program: Array, latents: Ref, weight: Ref, used: Ref, out: Ref) -> None:
        row_tiles = cdiv(jnp.minimum(used[0], rows), tile_rows)

        def run(item: Array) -> None:
            band, place = divide(item, tiling.band * column_tiles)
            band_height = jnp.minimum(tiling.band, row_tiles - band * tiling.band)
            column_tile, tile_in_band = divide(place, band_height)
            tokens = block(band * tiling.band + tile_in_band, tile_rows, rows)
            columns = block(column_tile, tile_columns, width)

            def add(i: Array, total: Array) -> Array:
                inner = block(i, depth, rank)
                return total + dot(load(latents, tokens, inner), load(weight, inner, columns))

            zeros = jnp.zeros((tile_rows, tile_columns), jnp.float32)
            total = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(rank, depth)), add, zeros)
            store(out, tokens, columns, value=total)

        for_each(program, workers, row_tiles * column_tiles, run, most=most_tiles)

    results = launch(
        kernel,
        name="mla_expand",
        inputs={"latents": latents, "weight": weight, "used": used.reshape(1)},
        outputs={"out": jax.ShapeDtypeStruct((rows, width), latents.dtype)},
        programs=workers,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return jnp.asarray(results["out"])
