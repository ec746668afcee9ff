"""The up-projection of a workspace of latents, of which only the first rows are in use."""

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
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    band: int = 16  # Tiles of rows that run side by side, and share the weight's columns in L2.
    programs_per_sm: int = 2


def _choose_tiling(itemsize: int) -> ExpandTiling:
    if itemsize == 4:
        return ExpandTiling(128, 128, 32, 8, 2)
    if current_device().capability in (None, 90):
        return ExpandTiling(128, 256, 64, 8, 3, programs_per_sm=1)
    return ExpandTiling(128, 128, 64, 4, 3)


def expand(
    latents: Float[Array, "rows rank"], weight: Float[Array, "rank width"], used: Int[Array, ""]
) -> Float[Array, "rows width"]:
    """latents · weight, in the tiles that hold the first `used` rows. The rest is not written."""
    (rows, rank), width = latents.shape, weight.shape[1]
    tiling = _choose_tiling(latents.dtype.itemsize)
    height, breadth = tile_size(rows, 16, tiling.rows), tile_size(width, 16, tiling.columns)
    depth, across = tile_size(rank, 16, tiling.depth), pl.cdiv(width, breadth)
    most = pl.cdiv(rows, height) * across
    workers = count_workers(most, 1, tiling.programs_per_sm)

    def kernel(program: Array, latents: Ref, weight: Ref, used: Ref, out: Ref) -> None:
        down = cdiv(jnp.minimum(used[0], rows), height)

        def run(item: Array) -> None:
            band, place = divide(item, tiling.band * across)
            column, row = divide(place, jnp.minimum(tiling.band, down - band * tiling.band))
            some = block(band * tiling.band + row, height, rows)
            columns = block(column, breadth, width)

            def add(i: Array, total: Array) -> Array:
                inner = block(i, depth, rank)
                return total + dot(load(latents, some, inner), load(weight, inner, columns))

            zeros = jnp.zeros((height, breadth), jnp.float32)
            total = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(rank, depth)), add, zeros)
            store(out, some, columns, value=total)

        for_each(program, workers, down * across, run, most)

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
