"""Warp-level matrix instructions: `ldmatrix`, `stmatrix` and `mma.sync`.

They treat a tile as four *blocks* of 16 rows, each of which one warp holds and multiplies on its
own. So they compute four independent small products, where wgmma would compute one of 64 rows.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common.indexing import Index
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib.fragments import ROWS, filled
from pallas_kernels.mosaic_lib.ptx import (
    SWIZZLED,
    assemble,
    ptx_type,
    smem_address,
    thread,
    vector,
)
from pallas_kernels.mosaic_lib.smem import load_row

BLOCK = 16  # The rows of a tile that one warp holds.
BLOCKS = ROWS // BLOCK
HALF = BLOCK // 2
UPPER, LOWER = range(2)  # A block's first 8 rows and its last, which lie in separate registers.


class Place(NamedTuple):
    """Where a tile's four blocks lie in a strip. The default is the strip's first 64 rows.

    Attributes:
        row: The strip's row at which the first block starts.
        down: The rows from one block's start to the next one's.
        right: The columns from one block's start to the next one's.
        transposed: Whether the strip holds each block's transpose.
        column: The column at which the first block starts, a multiple of the tile's width.
    """

    row: Index = 0
    down: int = BLOCK
    right: int = 0
    transposed: bool = False
    column: Index = 0

    @classmethod
    def transpose(cls, row: Index = 0) -> "Place":
        """Returns the place of a tile that is the transpose of the strip's rows from `row` on."""
        return cls(row=row, down=0, right=BLOCK, transposed=True)

    def window(self, block: int, width: int) -> tuple[pl.Slice, pl.Slice]:
        """Returns the strip's rows and columns that one block covers, for the interpreter."""
        rows, columns = (width, BLOCK) if self.transposed else (BLOCK, width)
        row, column = self.row + block * self.down, self.column + block * self.right
        return pl.ds(row, rows), pl.ds(column, columns)

    def addresses(self, strip: Ref, width: int) -> list[Array]:
        """Returns the smem address that this lane supplies, for each 16 × 16 square of its block.

        `ldmatrix` and `stmatrix` move a square as four 8 × 8 matrices. Each group of 8 lanes points
        at the rows of one, which are pieces of 16 bytes. The XORs follow the strip's swizzle.
        """
        warp, lane = thread() >> 5, thread() & 31
        # The lane's matrix is in the square's lower half or not, and in its right half or not.
        low_bit, high_bit = (lane >> 3) & 1, lane >> 4
        lower, further = (high_bit, low_bit) if self.transposed else (low_bit, high_bit)
        row = self.row + warp * self.down + 8 * lower + (lane & 7)
        piece = (self.column // 8 + warp * (self.right // 8) + further) ^ (lane & 7)
        base = smem_address(strip, SWIZZLED) + 128 * row
        squares = range(width // BLOCK)
        if self.transposed:
            return [base + 16 * piece + 128 * BLOCK * i for i in squares]
        return [base + 16 * (piece ^ 2 * i) for i in squares]

    @property
    def instruction(self) -> str:
        """The PTX instruction that moves a square, without its leading `ld` or `st`."""
        transpose = ".trans" if self.transposed else ""
        return f"matrix.sync.aligned.m8n8.x4{transpose}.shared.b16"


def load(strip: Ref, place: Place, width: int) -> Array:
    """Loads a 16-bit tile of `width` columns from its place in a strip, with `ldmatrix`."""
    return _load(strip, place, width, place.instruction)


def load_by_columns(strip: Ref, place: Place, width: int) -> "ByColumns":
    """Does `by_columns` on the way, since `ldmatrix` can transpose each 8 × 8 matrix."""
    return ByColumns(_load(strip, place, width, Place(transposed=not place.transposed).instruction))


def _load(strip: Ref, place: Place, width: int, instruction: str) -> Array:
    if not compiling_mosaic():
        parts = (strip[place.window(block, width)] for block in range(BLOCKS))
        return jnp.concatenate([x.T if place.transposed else x for x in parts])

    def write(out: list[str], *addresses: str) -> str:
        return "".join(
            f"ld{instruction} {vector(out[4 * i :][:4])}, [{at}];" for i, at in enumerate(addresses)
        )

    like = jax.ShapeDtypeStruct((ROWS, width), strip.dtype)
    return jnp.asarray(assemble(write, *place.addresses(strip, width), like=like))


def store(strip: Ref, place: Place, tile: Array) -> None:
    """Rounds a tile to a strip's dtype and stores it in its place there, with `stmatrix`."""
    tile, width = tile.astype(strip.dtype), tile.shape[1]
    if not compiling_mosaic():
        for block, x in enumerate(_blocks(tile)):
            strip[place.window(block, width)] = x.T if place.transposed else x
        return

    def write(_: list[str], tile: list[str], *addresses: str) -> str:
        return "".join(
            f"st{place.instruction} [{at}], {vector(tile[4 * i :][:4])};"
            for i, at in enumerate(addresses)
        )

    assemble(write, tile, *place.addresses(strip, width))


def store_row(ref: Ref, first: Index, tile: Array, row: int) -> None:
    """Stores one row of each block of a float32 tile to `ref[block, first:][:width]` in smem.

    Only the four lanes of each warp that hold the row store anything.
    """
    if not compiling_mosaic():
        ref[:BLOCKS, pl.ds(first, tile.shape[1])] = _blocks(tile)[:, row]
        return

    def write(_: list[str], at: str, holder: str, tile: list[str]) -> str:
        return f".reg .pred holds; setp.eq.s32 holds, {holder}, {row % 8};" + "".join(
            f"@holds st.shared.v2.b32 [{at} + {8 * i}], {vector(tile[i + row // 8 * 2 :][:2])};"
            for i in range(0, len(tile), 4)
        )

    element = (thread() >> 5) * ref.shape[1] + first + 2 * (thread() & 3)
    assemble(write, smem_address(ref) + 4 * element, (thread() & 31) >> 2, tile)


def load_rows(ref: Ref, locate: Callable[[Index], tuple[Index, Index]], width: int) -> Array:
    """Loads a float32 tile from smem, in which each block repeats a row of its own.

    That row is `ref[row, first:][:width]`, where `row, first = locate(block)`.
    """
    if not compiling_mosaic():
        rows = [ref[row, pl.ds(first, width)] for row, first in map(locate, range(BLOCKS))]
        return jnp.repeat(jnp.stack(rows), BLOCK, axis=0)
    row, first = locate(thread() >> 5)
    return load_row(ref.at[0], row * ref.shape[1] + first, width)


def block_indices() -> tuple[Any, Any]:
    """Returns the row and the column of each entry of a 16 × 16 block, in NumPy.

    Masks that are made from these are known while tracing, and take few instructions.
    """
    row, column = np.indices((BLOCK, BLOCK))
    return row, column


def where(mask: np.ndarray, chosen: Array | float, other: Array | float) -> Array:
    """Selects between float32 tiles of 16 × 16 blocks, or numbers, by one mask for all blocks."""
    if not compiling_mosaic():
        return jnp.where(_traced(mask), chosen, other).astype(jnp.float32)

    def write(out: list[str], *choices: str | list[str]) -> str:
        pairs = zip(*([x] * len(out) if isinstance(x, str) else x for x in choices), strict=True)
        return _SELECTING + "".join(map(_select, out, _lane_masks(mask), pairs))

    choices = (jnp.asarray(x, jnp.float32) for x in (chosen, other))
    return jnp.asarray(
        assemble(write, *choices, like=jax.ShapeDtypeStruct((ROWS, BLOCK), jnp.float32))
    )


def ones_where(mask: np.ndarray, dtype: DTypeLike = jnp.float16) -> Array:
    """Returns a mask as a 16-bit left operand, whose products sum the rows that it picks."""
    if not compiling_mosaic():
        return _traced(mask).astype(dtype)
    one, lanes = int(np.ones((), dtype).view(np.uint16)), _lane_masks(mask)

    def write(out: list[str]) -> str:
        code = _SELECTING + ".reg .b32 low, high;"
        for i, name in enumerate(out):
            code += _select("low", lanes[2 * i], (one, 0))
            code += _select("high", lanes[2 * i + 1], (one << 16, 0))
            code += f"or.b32 {name}, low, high;"
        return code

    return jnp.asarray(assemble(write, like=jax.ShapeDtypeStruct((ROWS, BLOCK), dtype)))


_SELECTING = ".reg .pred p; .reg .b32 own, bit; mov.b32 own, %lanemask_eq;"


def _traced(mask: np.ndarray) -> Array:
    """Spreads a mask over a tile for the interpreter, where a kernel has no constant arrays."""
    row, column = (lax.broadcasted_iota(jnp.int32, (ROWS, BLOCK), axis) for axis in (0, 1))
    words = (jnp.full_like(row, int(x @ (1 << np.arange(BLOCK)))) for x in mask)
    return (lax.select_n(row % BLOCK, *words) >> column) & 1 != 0


def _lane_masks(mask: np.ndarray) -> list[int]:
    """Returns, for each element of a block's fragment, the word whose bit l is lane l's entry."""
    lane = np.arange(32)
    entries = (
        mask[lane // 4 + HALF * (i // 2 % 2), 2 * (lane % 4) + HALF * (i // 4) + i % 2]
        for i in range(8)
    )
    return [int(np.sum(x.astype(np.int64) << lane)) for x in entries]


def _select(result: str, lanes: int, choices: tuple[Any, ...]) -> str:
    """Writes the PTX that gives these lanes the first choice, and the others the second."""
    if lanes in (0, 2**32 - 1):
        return f"mov.b32 {result}, {choices[lanes == 0]};"
    test = f"and.b32 bit, own, {lanes}; setp.ne.b32 p, bit, 0;"
    return f"{test} selp.b32 {result}, {choices[0]}, {choices[1]}, p;"


def diagonal(blocks: Array) -> Array:
    """Returns the diagonals of 16 × 16 blocks, as a column."""
    return jnp.sum(where(np.eye(BLOCK, dtype=bool), blocks, 0), axis=1)


def broadcast_as_rows(column: Array) -> Array:
    """Returns 16 × 16 blocks, whose every row is that block's part of a float32 column.

    This is `broadcast_column`, transposed in each block. A lane needs four of the values, and
    shuffles each from a lane that holds it.
    """
    if not compiling_mosaic():
        return jnp.repeat(column.reshape(BLOCKS, BLOCK), BLOCK, axis=0)

    def write(out: list[str], column: list[str], *lanes: str) -> str:
        return "".join(
            f"shfl.sync.idx.b32 {out[i]}, {column[i // 4]}, {lanes[i % 2]}, 31, -1;"
            f"mov.b32 {out[i + 2]}, {out[i]};"
            for i in (0, 1, 4, 5)
        )

    lane, like = 8 * (thread() & 3), jax.ShapeDtypeStruct((ROWS, BLOCK), jnp.float32)
    return jnp.asarray(assemble(write, column, lane, lane + 4, like=like))


def stack(upper: tuple[Array, int], lower: tuple[Array, int]) -> Array:
    """Makes each block from half of one tile's rows, `UPPER` or `LOWER`, above half of another's.

    It only renames registers.
    """
    (first, i), (second, j) = upper, lower
    if not compiling_mosaic():
        parts = [_blocks(x)[:, HALF * half : HALF * (half + 1)] for x, half in (upper, lower)]
        return jnp.concatenate(parts, axis=1).reshape(first.shape)
    run = first.dtype.itemsize // 2  # The registers of a row's pair.

    def write(out: list[str], *tiles: list[str]) -> str:
        code = ""
        for n, name in enumerate(out):
            half = n // run % 2
            code += f"mov.b32 {name}, {tiles[half][n + ((i, j)[half] - half) * run]};"
        return code

    return jnp.asarray(assemble(write, first, second, like=first))


class ByColumns(NamedTuple):
    """A 16-bit tile in the form that `mma.sync` takes as a right operand."""

    registers: Array


def by_columns(b: Array) -> ByColumns:
    """Transposes a tile 8 × 8 at a time, with `movmatrix`, once for several calls of `matmul`."""
    if not compiling_mosaic():
        return ByColumns(b)

    def write(out: list[str], tile: list[str]) -> str:
        pairs = zip(out, tile, strict=True)
        return "".join(f"movmatrix.sync.aligned.m8n8.trans.b16 {x}, {y};" for x, y in pairs)

    return ByColumns(assemble(write, b, like=b))


def matmul(a: Array, b: Array | ByColumns, start: float | Array = 0) -> Array:
    """Returns start + a·b in float32, block by block. The blocks of `a` are 16 × 16."""
    (right,) = b if isinstance(b, ByColumns) else by_columns(b)
    if not compiling_mosaic():
        return start + _einsum("nts,nsc->ntc", a, right)

    def write(out: list[str], left: list[str], right: list[str], start: str | list[str]) -> str:
        sums = [start] * len(out) if isinstance(start, str) else start
        return "".join(
            _mma(a, out[2 * i :][:4], left, right[i : i + 2], sums[2 * i :][:4])
            for i in range(0, len(right), 2)
        )

    like = jax.ShapeDtypeStruct(right.shape, jnp.float32)
    return jnp.asarray(assemble(write, a, right, jnp.asarray(start, jnp.float32), like=like))


def sums_within_halves(masks: list[np.ndarray], b: ByColumns) -> list[Array]:
    """Returns `matmul(ones_where(mask), b)` for masks that never join a block's halves.

    One product of half the depth serves two masks for each half, so no zeros are multiplied.
    """
    assert not any(x[:HALF, HALF:].any() or x[HALF:, :HALF].any() for x in masks)
    right, width = b.registers, b.registers.shape[1]
    if not compiling_mosaic():
        return [matmul(ones_where(mask, right.dtype), b) for mask in masks]

    def write(out: list[str], left: list[str], right: list[str], zero: str) -> str:
        code, second = "", out[len(out) // 2 :]
        for i, rows in enumerate(right):
            result = out[2 * i :][:2] + second[2 * i :][:2]
            code += _mma(b.registers, result, left[i % 2 * 2 :][:2], [rows], [zero] * 4)
        return code

    like = jax.ShapeDtypeStruct((ROWS, 2 * width), jnp.float32)
    sums = []
    for pair in zip(masks[::2], [*masks[1::2], masks[-1]], strict=False):
        left = ones_where(np.block([[x[:HALF, :HALF], x[HALF:, HALF:]] for x in pair]), right.dtype)
        both = jnp.asarray(assemble(write, left, right, jnp.float32(0), like=like))
        sums += [both[:, :width], both[:, width:]]
    return sums[: len(masks)]


def matmul_transposed(a: Array | tuple[Array, Array | None], b: Array, total: Array) -> Array:
    """Returns total + a·bᵀ in float32, block by block. The result's blocks are 16 × 16.

    Each half of its columns is one `mma.sync`, so each may have an `a` of its own, or the second
    none. The fragments of b are already those that the instruction takes for bᵀ.
    """
    lefts = [x for x in a if x is not None] if isinstance(a, tuple) else [a, a]
    if not compiling_mosaic():
        half = lax.broadcasted_iota(jnp.int32, total.shape, 1) // HALF
        terms = (
            jnp.where(half == i, _einsum("ntc,nsc->nts", x, b), 0) for i, x in enumerate(lefts)
        )
        return sum(terms, total)

    def write(out: list[str], right: list[str], sums: list[str], *lefts: list[str]) -> str:
        code = "".join(f"mov.b32 {out[i]}, {sums[i]};" for i in range(4 * len(lefts), len(out)))
        for i in range(0, len(right), 4):
            for half, left in enumerate(lefts):
                result = out[4 * half :][:4]
                start = result if i else sums[4 * half :][:4]
                code += _mma(b, result, left[i : i + 4], right[i + half : i + 4 : 2], start)
        return code

    return jnp.asarray(assemble(write, b, total, *lefts, like=total))


def row_products(parts: Iterable[tuple[Array, Array]]) -> Array:
    """Returns each row's Σⱼ aᵢⱼ·bᵢⱼ, as the diagonal of a·bᵀ, from the tiles' parts of columns."""
    total = filled(0, BLOCK)
    for a, b in parts:
        total = matmul_transposed(a, b, total)
    return diagonal(total)


def _mma(like: Array, *operands: list[str]) -> str:
    """Writes d = a·b + c for 16 × 8 results, given the registers of d, a, b and c."""
    kind, vectors = ptx_type(like.dtype), ", ".join(map(vector, operands))
    return (
        f"mma.sync.aligned.m16n8k{HALF * len(operands[2])}.row.col.f32.{kind}.{kind}.f32 {vectors};"
    )


def _blocks(tile: Array) -> Array:
    return tile.reshape(BLOCKS, BLOCK, -1)


def _einsum(formula: str, *tiles: Array) -> Array:
    operands = (_blocks(x).astype(jnp.float32) for x in tiles)
    return jnp.einsum(formula, *operands).reshape(ROWS, -1)
