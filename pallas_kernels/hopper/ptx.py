"""Inline PTX and Mosaic calls inside a Pallas kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.hopper.launch import SWIZZLE

# What an operand can be. A tile is 64 rows in a warpgroup's registers, laid out as the tensor cores
# do, and a column is one value for each of those rows.
TILE, COLUMN, SCALAR = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WG_SPLAT(())
PLAIN, SWIZZLED = plgpu.RefType(), plgpu.RefType(SWIZZLE)


def inline(emit: Callable[..., Any], types: list[Any], like: Any = None, layout: Any = None) -> Any:
    """`emit` takes and gives Mosaic's own values. Its result has the shape and dtype of `like`."""
    result = None if like is None else plgpu.ShapeDtypeStruct(like.shape, like.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=tuple(types), return_type=result)(lambda _, *x: emit(*x))


def ptx(code: str, *operands: Any, results: int = 0, start: Sequence[Any] = ()) -> list[Any]:
    """`$0` and on are the 32-bit results, and then the operands, which have 32 or 64 bits.

    `start` gives the results their first values.
    """
    word = ir.IntegerType.get_signless(32)
    values = [
        x if mgpu.bitwidth(x.type) == 64 else mgpu.utils.bitcast(x, word)
        for x in (*operands, *start)
    ]
    constraints = ["=&r"] * results + ["r" if x.type == word else "l" for x in values]
    constraints[results + len(operands) :] = map(str, range(len(start)))
    kind = llvm.StructType.get_literal([word] * results) if results > 1 else word
    out = llvm.inline_asm(
        kind if results else ir.Type.parse("!llvm.void"),
        values,
        "{" + code + "}",
        ",".join([*constraints, "~{memory}"]),
        has_side_effects=True,
    )
    return [llvm.extractvalue(word, out, [i]) if results > 1 else out for i in range(results)]


def address(memory: Any) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(memory))


def registers(value: Any) -> list[Any]:
    """A thread's part: a column's two rows; or for every 8 columns of a tile, each row's pair."""
    return list(value.registers.flat)


def elements(tile: Any) -> list[Any]:
    """Likewise for a 32-bit tile, one at a time."""
    return [mgpu.utils.vector_slice(x, slice(i, i + 1)) for x in registers(tile) for i in (0, 1)]


def numbered(first: int, count: int) -> str:
    """Consecutive operands, as a PTX vector."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def ptx_type(dtype: Any) -> str:
    return {"bfloat16": "bf16", "float16": "f16"}[np.dtype(dtype).name]


def as_tile(words: list[Any], dtype: Any, width: int) -> Any:
    """The tile whose `registers` hold these words. A 16-bit pair takes one, and a 32-bit two."""
    element = mgpu.utils.dtype_to_ir_type(dtype)
    pair, layout = ir.VectorType.get((2,), element), TILE.to_mgpu()
    if mgpu.bitwidth(element) == 32:
        single = ir.VectorType.get((1,), element)
        halves = [mgpu.utils.bitcast(x, single) for x in words]
        pairs = [mgpu.utils.vector_concat(halves[i : i + 2]) for i in range(0, len(halves), 2)]
    else:
        pairs = [mgpu.utils.bitcast(x, pair) for x in words]
    held = np.empty(layout.registers_shape((64, width)), object)
    for index, value in zip(np.ndindex(held.shape), pairs, strict=True):
        held[index] = value
    return mgpu.FragmentedArray(
        _registers=held, _layout=layout, _is_signed=mgpu.utils.is_signed(dtype)
    )
