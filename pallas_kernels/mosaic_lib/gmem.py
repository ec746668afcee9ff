"""A warpgroup's loads and stores in gmem, for rows that are ragged or scattered."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu

from pallas_kernels.common.indexing import iota
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib.fragments import ROWS, row_numbers
from pallas_kernels.mosaic_lib.ptx import (
    COLUMN,
    PLAIN,
    SCALAR,
    SWIZZLED,
    TILE,
    address,
    assemble,
    inline,
    ptx,
    registers,
    smem_address,
    thread,
    vector,
)


def copy_to_gmem(strip: Ref, ref: Ref, row: Array, first: Array, count: Array) -> None:
    """Copies the first `count` rows of a strip in smem to `ref[row:, first:]` in gmem.

    Eight threads share a row and move 16 bytes each, so the warpgroup covers 16 rows in a round,
    and the strip in four rounds.

    A proxy fence follows the reads, so the strip can then be released to TMA. Placed after the
    stores to gmem, that fence would wait for them.
    """
    if not compiling_mosaic():
        index = jnp.where(row_numbers() < count, row + row_numbers(), -1)
        store_gmem_rows(ref, index, strip[...], first)
        return
    pitch = 2 * ref.shape[1]  # The bytes in a row of `ref`.
    own_row = thread() >> 3
    piece = thread() & 7

    def write(_: list[str], memory: str, at: str, row: str, column: str, left: str) -> str:
        code = f"""
            .reg .pred live; .reg .b64 to; .reg .b32 x<16>;
            mad.wide.s32 to, {row}, {pitch}, {memory}; mad.wide.s32 to, {column}, 2, to;
        """
        pieces = [vector([f"x{4 * i + j}" for j in range(4)]) for i in range(4)]
        for i, x in enumerate(pieces):
            code += f"ld.shared.v4.b32 {x}, [{at} + {2048 * i}];"
        code += "fence.proxy.async.shared::cta;"
        for i, x in enumerate(pieces):
            code += f"setp.gt.s32 live, {left}, {16 * i};"
            code += f"@live st.global.v4.b32 [to + {16 * i * pitch}], {x};"
        return code

    at = smem_address(strip, SWIZZLED) + 128 * own_row + 16 * (piece ^ (own_row & 7))
    assemble(write, ref, at, row + own_row, first + 8 * piece, count - own_row, stores=True)


def load_gmem_column(ref: Ref, index: Array) -> Array:
    """Gathers `ref[index]` from a float32 array in gmem, which the kernel must not write."""
    if not compiling_mosaic():
        return jnp.asarray(ref[...][index])

    def write(out: list[str], memory: str, indices: list[str]) -> str:
        return ".reg .b64 at;" + "".join(
            f"mad.wide.s32 at, {i}, 4, {memory}; ld.global.nc.b32 {word}, [at];"
            for word, i in zip(out, indices, strict=True)
        )

    return jnp.asarray(assemble(write, ref, index, like=jax.ShapeDtypeStruct((ROWS,), jnp.float32)))


def load_gmem_row(ref: Ref, first: Array, width: int) -> Array:
    """Returns the tile whose every row is `ref[first:][:width]`, for float32 that is only read.

    Entries past the array's end repeat its last.
    """
    last = len(ref) - 1
    if not compiling_mosaic():
        return jnp.broadcast_to(ref[...][jnp.minimum(first + iota(width), last)], (ROWS, width))

    def write(out: list[str], memory: str, own: str) -> str:
        return ".reg .b32 index; .reg .b64 at;" + "".join(
            f"add.s32 index, {own}, {i // 4 * 8 + i % 2}; min.s32 index, index, {last};"
            f"mad.wide.s32 at, index, 4, {memory}; ld.global.nc.b32 {out[i]}, [at];"
            f"mov.b32 {out[i + 2]}, {out[i]};"
            for i in range(len(out))
            if i % 4 < 2
        )

    like = jax.ShapeDtypeStruct((ROWS, width), jnp.float32)
    return jnp.asarray(assemble(write, ref, first + 2 * (thread() & 3), like=like))


def load_gmem_rows(ref: Ref, row: Array) -> Array:
    """Gathers a tile from a read-only 16-bit array. `row` counts over all but its last axis."""
    width = ref.shape[-1]
    if not compiling_mosaic():
        return jnp.asarray(ref[...].reshape(-1, width)[row])

    def write(out: list[str], memory: str, rows: list[str], column: str) -> str:
        code = ".reg .b64 at;"
        for half, row in enumerate(rows):
            code += (
                f"mad.wide.s32 at, {row}, {2 * width}, {memory}; mad.wide.s32 at, {column}, 2, at;"
            )
            for i, pair in enumerate(out[half::2]):
                code += f"ld.global.nc.b32 {pair}, [at + {16 * i}];"
        return code

    like = jax.ShapeDtypeStruct((ROWS, width), ref.dtype)
    return jnp.asarray(assemble(write, ref, row, 2 * (thread() & 3), like=like))


def store_gmem_rows(ref: Ref, row: Array, tile: Array, first: Array | int = 0) -> None:
    """Scatters a 16-bit tile to `ref[row, first:][:width]` in gmem.

    `row` is a column of row numbers, and a negative one is skipped.
    """
    width = tile.shape[1]
    if not compiling_mosaic():

        def store_row(i: Array, at: Array) -> None:
            ref[at, pl.ds(first, width)] = tile[i]

        _each_row(row, store_row)
        return

    def emit(memory: Any, first: Any, row: Any, tile: Any) -> None:
        for index, pairs in zip(row.registers.flat, tile.registers.reshape(-1, 2).T, strict=True):
            # $0 is the array, $1 the row, $2 the first column, and the rest are the row's pairs.
            # Neighbouring threads swap halves, so that four of them fill a 32-byte sector.
            code = f"""
                .reg .pred live, odd; .reg .b32 lane, a, b, c; .reg .b64 at;
                setp.ge.s32 live, $1, 0;
                mov.b32 lane, %laneid; and.b32 a, lane, 1; setp.ne.b32 odd, a, 0;
                and.b32 b, lane, 2; shl.b32 b, b, 1; mad.lo.s32 a, a, 8, b; add.s32 a, a, $2;
                mad.wide.s32 at, $1, {2 * ref.shape[1]}, $0; mad.wide.s32 at, a, 2, at;
            """
            for i in range(0, len(pairs), 2):
                low, high = f"${3 + i}", f"${4 + i}"
                code += f"""
                    selp.b32 c, {low}, {high}, odd; shfl.sync.bfly.b32 c, c, 1, 31, -1;
                    selp.b32 a, c, {low}, odd; selp.b32 b, {high}, c, odd;
                    @live st.global.v2.b32 [at + {16 * i}], {{a, b}};
                """
            ptx(code, address(memory), index, *registers(first), *pairs)

    inline(emit, [PLAIN, SCALAR, COLUMN, TILE])(ref, jnp.int32(first), row, tile)


def store_gmem_float_rows(ref: Ref, row: Array, tile: Array, first: Array | int = 0) -> None:
    """Does what `store_gmem_rows` does, for float32. Four threads fill a 32-byte sector."""
    if not compiling_mosaic():
        store_gmem_rows(ref, row, tile, first)
        return

    def write(_: list[str], memory: str, rows: list[str], column: str, tile: list[str]) -> str:
        code = ".reg .pred live; .reg .b64 at;"
        for half, row in enumerate(rows):
            code += f"""
                setp.ge.s32 live, {row}, 0; mad.wide.s32 at, {row}, {4 * ref.shape[1]}, {memory};
                mad.wide.s32 at, {column}, 4, at;
            """
            for i in range(0, len(tile), 4):
                code += (
                    f"@live st.global.v2.b32 [at + {8 * i}], {vector(tile[i + 2 * half :][:2])};"
                )
        return code

    assemble(write, ref, row, first + 2 * (thread() & 3), tile, stores=True)


def store_gmem_transposed(ref: Ref, row: Array, first: Array, tile: Array) -> None:
    """Stores a float32 tile, transposed, to `ref[row:, first:]`. Eight threads fill a sector."""
    if not compiling_mosaic():
        ref[pl.ds(row, tile.shape[1]), pl.ds(first, ROWS)] = tile.T
        return
    pitch = 4 * ref.shape[1]

    def write(_: list[str], memory: str, row: str, column: str, tile: list[str]) -> str:
        code = f"""
            .reg .b64 at; mad.wide.s32 at, {row}, {pitch}, {memory};
            mad.wide.s32 at, {column}, 4, at;
        """
        for i, x in enumerate(tile):
            code += f"st.global.b32 [at + {(i // 4 * 8 + i % 2) * pitch + i // 2 % 2 * 32}], {x};"
        return code

    own_row = 16 * (thread() >> 5) + ((thread() & 31) >> 2)
    assemble(write, ref, row + 2 * (thread() & 3), first + own_row, tile, stores=True)


def store_gmem_column(ref: Ref, index: Array, column: Array) -> None:
    """Scatters a float32 column to `ref[index]` in gmem, and skips negative indices."""
    if not compiling_mosaic():

        def store_element(i: Array, at: Array) -> None:
            ref[at] = column[i]

        _each_row(index, store_element)
        return

    def emit(memory: Any, index: Any, column: Any) -> None:
        code = """
            .reg .pred live; .reg .b64 at; setp.ge.s32 live, $1, 0;
            mad.wide.s32 at, $1, 4, $0; @live st.global.b32 [at], $2;
        """
        for pair in zip(index.registers.flat, column.registers.flat, strict=True):
            ptx(code, address(memory), *pair)

    inline(emit, [PLAIN, COLUMN, COLUMN])(ref, index, column)


def claim(counter: Ref, last: Array, programs: int) -> Array:
    """Takes the next item of work from a counter that all programs share. One warp calls it.

    Program p starts with item p, and the counter at 0. Lane 0 increments the counter atomically,
    and a shuffle hands the old value to the other lanes. The interpreter has no atomics, and steps
    on from the `last` item instead.
    """
    if not compiling_mosaic():
        return last + programs

    def emit(memory: Any) -> Any:
        code = """
            .reg .pred first; .reg .b32 lane; mov.b32 lane, %laneid; setp.eq.b32 first, lane, 0;
            mov.b32 $0, 0; @first atom.global.add.u32 $0, [$1], 1;
            shfl.sync.idx.b32 $0, $0, 0, 31, -1;
        """
        (value,) = ptx(code, address(memory), results=1)
        return mgpu.FragmentedArray.splat(value, (), is_signed=True)

    return jnp.asarray(inline(emit, [PLAIN], last, SCALAR)(counter)) + programs


def _each_row(index: Array, body: Callable[[Array, Array], None]) -> None:
    """Calls `body(i, index[i])` wherever the index is not negative, in the interpreter."""
    lax.fori_loop(0, ROWS, lambda i, _: pl.when(index[i] >= 0)(lambda: body(i, index[i])), None)
