"""A warpgroup's loads and stores in smem."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.indexing import Index
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.ptx import (
    COLUMN,
    SCALAR,
    SWIZZLED,
    TILE,
    address,
    assemble,
    inline,
    ptx,
    smem_address,
    thread,
    vector,
)


def load_tile(ref: Ref) -> Array:
    """Loads an operand of 64 rows as a tile. The operand may hold its rows as two axes."""
    if not compiling_mosaic():
        return as_matrix(ref)

    def emit(memory: Any) -> Any:
        return mgpu.FragmentedArray.load_tiled(_tiled(memory), swizzle=128, layout=TILE.to_mgpu())

    like = jax.ShapeDtypeStruct((ROWS, ref.shape[0] * STRIP), ref.dtype)
    return jnp.asarray(inline(emit, [SWIZZLED], like, TILE)(ref))


def load_matrix(ref: Ref) -> Array:
    """Loads a plain, unswizzled `[64, width]` array as a tile, from smem or from gmem."""
    return jnp.asarray(plgpu.load(ref, layout=TILE, optimized=False))


def load_column(ref: Ref) -> Array:
    """Loads a plain array of 64 values as a column."""
    return jnp.asarray(plgpu.load(ref, layout=COLUMN, optimized=False))


def load_row(ref: Ref, first: Index = 0, width: int | None = None) -> Array:
    """Returns the tile whose every row is `ref[first:][:width]`, for float32 in smem.

    A thread loads each of its pairs of columns once, and copies it to its second row.
    """
    width = width or ref.shape[0]
    if not compiling_mosaic():
        return jnp.broadcast_to(ref[pl.ds(first, width)], (ROWS, width))

    def write(out: list[str], at: str) -> str:
        return "".join(
            f"ld.shared.v2.b32 {vector(out[i : i + 2])}, [{at} + {8 * i}];"
            f"mov.b32 {out[i + 2]}, {out[i]}; mov.b32 {out[i + 3]}, {out[i + 1]};"
            for i in range(0, len(out), 4)
        )

    like = jax.ShapeDtypeStruct((ROWS, width), jnp.float32)
    at = smem_address(ref) + 8 * (thread() & 3) + 4 * first
    return jnp.asarray(assemble(write, at, like=like))


def zero_outside(*parts: tuple[Ref, Index, Index]) -> None:
    """Zeroes the operand of each (operand, low, high) outside its rows [low, high).

    It ends with a fence, so that wgmma sees the zeros. Two consumers may zero the same operand at
    once.
    """
    for part in parts:
        _keep_rows(*part)
    if compiling_mosaic():
        plgpu.commit_smem()


def _keep_rows(ref: Ref, low: Index, high: Index) -> None:
    strips, rows, _ = ref.shape
    if not compiling_mosaic():
        row = lax.broadcasted_iota(jnp.int32, ref.shape, 1)
        ref[...] = jnp.where((row >= low) & (row < high), ref[...], 0)
        return

    def emit(memory: Any, low: Any, high: Any) -> None:
        # Eight threads zero a row, with 16 bytes each, so a round takes 16 rows of every strip. The
        # swizzle can be ignored, since it stays within a row. $1 and $2 are `low` and `high`.
        code = """
            .reg .pred drop; .reg .b32 row, at, x, zero; mov.b32 zero, 0; cvt.u32.u64 at, $0;
            mov.b32 x, %tid.x; bfe.u32 row, x, 3, 4; and.b32 x, x, 127; mad.lo.s32 at, x, 16, at;
        """
        stride = memory.type.get_strides_and_offset()[0][0] // STRIP
        for first in range(0, rows, 16):
            code += f"""
                add.s32 x, row, {first}; setp.lt.s32 drop, x, $1; setp.ge.or.s32 drop, x, $2, drop;
            """
            for row in range(first, strips * stride, stride):
                code += f"@drop st.shared.v4.b32 [at + {128 * row}], {{zero, zero, zero, zero}};\n"
        ptx(code, address(memory), low.registers.item(), high.registers.item())

    inline(emit, [SWIZZLED, SCALAR, SCALAR])(ref, jnp.int32(low), jnp.int32(high))


def as_matrix(ref: Ref) -> Array:
    """Reads an operand with its strips side by side, in the interpreter."""
    return jnp.concatenate(list(ref[...].reshape(ref.shape[0], -1, STRIP)), axis=1)


def _tiled(memory: Any) -> Any:
    """Views an operand in Mosaic's own tiling, `[rows / 8, strips, 8, 64]`."""
    if memory.type.rank == 4:
        memory = mgpu.memref_fold(memory, 1, 2)
    return mgpu.memref_transpose(mgpu.memref_unfold(memory, 1, (None, 8)), (1, 0, 2, 3))
