"""Tiles and columns, which are spread over the registers of a warpgroup's 128 threads.

A *tile* is `[64, width]`, in the layout of wgmma's accumulator. Warp w holds the 16 rows from 16·w.
Of those, lane l holds rows l // 4 and l // 4 + 8, and in every 8 columns the pair that starts at
2·(l % 4). That is the thread's *fragment*. Its elements are numbered like this:

                      columns 0 to 7    columns 8 to 15    …
    row l // 4             0, 1              4, 5
    row l // 4 + 8         2, 3              6, 7

A *column* is `[64]`, with one value for each row. A thread holds the values of its own two rows, so
a column is broadcast across a tile with no traffic between threads.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.tracing import compiling_mosaic
from pallas_kernels.mosaic_lib.ptx import COLUMN, TILE, WORD, as_tile, assemble, inline, ptx

ROWS = 64  # The rows of a tile, which wgmma fixes.


def filled(value: float, width: int | None = None, dtype: DTypeLike = jnp.float32) -> Array:
    """Returns a tile that is full of one value, or a column if there is no `width`."""
    shape, layout = ((ROWS,), COLUMN) if width is None else ((ROWS, width), TILE)
    return jnp.asarray(plgpu.layout_cast(jnp.full(shape, value, dtype), layout))


def row_numbers() -> Array:
    """Returns the column 0, 1, …, 63."""
    return jnp.asarray(plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=COLUMN))


def column_numbers(width: int) -> tuple[Array, Array]:
    """Returns a tile and a column that add up to each element's column number.

    The tile is the same in all threads, so it takes no registers. The column is the thread's own
    offset, 2·(lane % 4). To keep the tile constant, move the column to the other side of a
    comparison.
    """
    if not compiling_mosaic():
        return lax.broadcasted_iota(jnp.int32, (ROWS, width), 1), filled(0, dtype=jnp.int32)

    def constants() -> Any:
        word = mgpu.utils.dtype_to_ir_type(jnp.int32)
        numbers = [mgpu.c(i // 4 * 8 + i % 2, word) for i in range(width // 2)]
        return as_tile(numbers, jnp.int32, width)

    def lane_offset() -> Any:
        code = "mov.b32 $0, %laneid; and.b32 $0, $0, 3; shl.b32 $0, $0, 1;"
        (offset,) = ptx(code, results=1)
        return mgpu.FragmentedArray.splat(offset, (ROWS,), COLUMN.to_mgpu(), is_signed=True)

    tile, column = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((ROWS, width), (ROWS,)))
    return inline(constants, [], tile, TILE)(), inline(lane_offset, [], column, COLUMN)()


def broadcast_column(column: Array, width: int) -> Array:
    """Returns the tile that repeats a column `width` times."""
    return lax.broadcast_in_dim(column, (ROWS, width), (0,))


def widen(tile: Array) -> Array:
    """Converts a 16-bit tile to float32, in one instruction for each element.

    A bfloat16 is the top half of a float32, so a shift and a mask unpack a register's pair.
    """
    if not compiling_mosaic() or tile.dtype != jnp.bfloat16:
        return tile.astype(jnp.float32)

    def write(out: list[str], pairs: list[str]) -> str:
        return "".join(
            f"shl.b32 {out[2 * i]}, {pair}, 16; and.b32 {out[2 * i + 1]}, {pair}, 0xffff0000;"
            for i, pair in enumerate(pairs)
        )

    return jnp.asarray(assemble(write, tile, like=jax.ShapeDtypeStruct(tile.shape, jnp.float32)))


def concatenate(tiles: Sequence[Array]) -> Array:
    """Puts tiles side by side, which only renames their registers."""
    if not compiling_mosaic():
        return jnp.concatenate(tiles, axis=1)

    def write(out: list[str], *parts: list[str]) -> str:
        return "".join(
            f"mov.b32 {x}, {y};" for x, y in zip(out, itertools.chain(*parts), strict=True)
        )

    like = jax.ShapeDtypeStruct((ROWS, sum(x.shape[1] for x in tiles)), tiles[0].dtype)
    return jnp.asarray(assemble(write, *tiles, like=like))


def no_hoist(number: Array) -> Array:
    """Returns the same int32, through a `mov` that the compiler cannot see into.

    What is computed from the result is not hoisted out of its loop, where it would occupy
    registers.
    """
    if not compiling_mosaic():
        return number
    return jnp.asarray(assemble(lambda out, x: f"mov.b32 {out[0]}, {x};", number, like=WORD))


def any_above(tile: Array, limit: Array) -> Array:
    """Returns whether any element exceeds its row's limit, among at least this warp's rows.

    Each lane compares its own fragment, and a ballot joins the warp's answers. The interpreter
    looks at all 64 rows.
    """
    if not compiling_mosaic():
        return jnp.any(tile > limit[:, None])

    def write(out: list[str], tile: list[str], limit: list[str]) -> str:
        code = ".reg .pred p; mov.pred p, 0;"
        code += "".join(
            f"setp.gt.or.f32 p, {x}, {limit[i // 2 % 2]}, p;" for i, x in enumerate(tile)
        )
        return f"{code} vote.sync.ballot.b32 {out[0]}, p, -1;"

    return jnp.asarray(assemble(write, tile, limit, like=WORD)) != 0


def optimization_barrier(*values: Array) -> tuple[Array, ...]:
    """Makes the compiler compute the values here, rather than where they are used.

    ptxas serialises a series of wgmmas if an accumulator is computed between them.
    """
    return tuple(lax.optimization_barrier(values))
