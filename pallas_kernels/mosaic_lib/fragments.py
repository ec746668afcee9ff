"""Tiles and columns in a warpgroup's registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.tracing import compiling_mosaic
from pallas_kernels.mosaic_lib.ptx import COLUMN, TILE, WORD, as_tile, assemble, inline, ptx

ROWS = 64


def filled(value: float, width: int | None = None, dtype: DTypeLike = jnp.float32) -> Array:
    """A tile, or without a width a column."""
    shape, layout = ((ROWS,), COLUMN) if width is None else ((ROWS, width), TILE)
    return jnp.asarray(plgpu.layout_cast(jnp.full(shape, value, dtype), layout))


def row_numbers() -> Array:
    return jnp.asarray(plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=COLUMN))


def column_numbers(width: int) -> tuple[Array, Array]:
    """A tile and a column that add up to each element's column number.

    The tile is the same in all threads, so it takes no registers. The column, which is less than 8,
    is each thread's own: move it to the other side of a comparison.
    """
    if not compiling_mosaic():
        return lax.broadcasted_iota(jnp.int32, (ROWS, width), 1), filled(0, dtype=jnp.int32)

    def constants() -> Any:
        word = mgpu.utils.dtype_to_ir_type(jnp.int32)
        numbers = [mgpu.c(i // 4 * 8 + i % 2, word) for i in range(width // 2)]
        return as_tile(numbers, jnp.int32, width)

    def own() -> Any:
        code = "mov.b32 $0, %laneid; and.b32 $0, $0, 3; shl.b32 $0, $0, 1;"
        (offset,) = ptx(code, results=1)
        return mgpu.FragmentedArray.splat(offset, (ROWS,), COLUMN.to_mgpu(), is_signed=True)

    tile, column = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((ROWS, width), (ROWS,)))
    return inline(constants, [], tile, TILE)(), inline(own, [], column, COLUMN)()


def across(column: Array, width: int) -> Array:
    return lax.broadcast_in_dim(column, (ROWS, width), (0,))


def widen(tile: Array) -> Array:
    """bfloat16 to float32, in one instruction for each element."""
    if not compiling_mosaic():
        return tile.astype(jnp.float32)

    def write(out: list[str], pairs: list[str]) -> str:
        return "".join(
            f"shl.b32 {out[2 * i]}, {pair}, 16; and.b32 {out[2 * i + 1]}, {pair}, 0xffff0000;"
            for i, pair in enumerate(pairs)
        )

    return jnp.asarray(assemble(write, tile, like=jax.ShapeDtypeStruct(tile.shape, jnp.float32)))


def no_hoist(number: Array) -> Array:
    """The same number. What is computed from it is not hoisted out of its loop, into registers."""
    if not compiling_mosaic():
        return number
    return jnp.asarray(assemble(lambda out, x: f"mov.b32 {out[0]}, {x};", number, like=WORD))


def any_above(tile: Array, limit: Array) -> Array:
    """Whether any element exceeds its row's limit, among at least this warp's rows."""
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
    """Computes the values here. ptxas serialises products if an accumulator is made among them."""
    return tuple(lax.optimization_barrier(values))
