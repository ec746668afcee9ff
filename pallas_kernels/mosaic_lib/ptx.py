"""Inline PTX and Mosaic calls inside a Pallas kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from pallas_kernels.common.tracing import Ref
from pallas_kernels.common.versions import read_only
from pallas_kernels.mosaic_lib.operands import SWIZZLE

# What an operand can be. A tile is 64 rows in a warpgroup's registers, laid out as the tensor cores
# do, and a column is one value for each of those rows.
TILE, COLUMN, SCALAR = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WG_SPLAT(())
PLAIN, SWIZZLED = plgpu.RefType(), plgpu.RefType(SWIZZLE)
WORD = jax.ShapeDtypeStruct((), jnp.int32)


def inline(emit: Callable[..., Any], types: list[Any], like: Any = None, layout: Any = None) -> Any:
    """`emit` takes and gives Mosaic's own values. Its result has the shape and dtype of `like`."""
    result = None if like is None else plgpu.ShapeDtypeStruct(like.shape, like.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=tuple(types), return_type=result)(lambda _, *x: emit(*x))


def assemble(
    write: Callable[..., str], *operands: Any, like: Any = None, stores: bool = False
) -> Any:
    """Runs the PTX of `write(the result's names, each operand's names)`.

    A scalar or a ref in global memory has one name, and a column or a tile a list, in the order of
    `words`. The result is a scalar or a tile, with the shape and dtype of `like`. The refs are
    only read, unless it `stores`.
    """
    count = 0 if like is None else like.shape[1] * like.dtype.itemsize // 8 if like.shape else 1

    def emit(*values: Any) -> Any:
        flat: list[Any] = []
        names: list[Any] = []
        for value in values:
            is_ref = isinstance(value, ir.Value)
            parts = [address(value)] if is_ref else words(value)
            own = [f"${count + len(flat) + i}" for i in range(len(parts))]
            names.append(own[0] if is_ref or not value.shape else own)
            flat += parts
        results = ptx(write([f"${i}" for i in range(count)], *names), *flat, results=count)
        if like is None:
            return None
        if like.shape:
            return as_tile(results, like.dtype, like.shape[1])
        return _scalar(results[0], like.dtype)

    layouts, ref_type = (SCALAR, COLUMN, TILE), PLAIN if stores else read_only(PLAIN)
    types = [layouts[x.ndim] if isinstance(x, Array) else ref_type for x in operands]
    return inline(emit, types, like, None if like is None else layouts[len(like.shape)])(*operands)


def elementwise(instruction: str, *operands: Array) -> Array:
    """On float32 scalars or tiles."""

    def write(out: list[str], *names: Any) -> str:
        each = zip(out, *([x] if isinstance(x, str) else x for x in names), strict=True)
        return "".join(f"{instruction} {', '.join(arguments)};" for arguments in each)

    return jnp.asarray(assemble(write, *operands, like=operands[0]))


def thread() -> Array:
    """A thread's number in its warpgroup. Mosaic takes scalars to be uniform, but never checks."""
    number = inline(lambda: _scalar(nvvm.read_ptx_sreg_tid_x(), jnp.int32), [], WORD, SCALAR)()
    return jnp.asarray(number) & 127


def shared_address(ref: Ref, kind: Any = PLAIN) -> Array:
    def emit(memory: Any) -> Any:
        word = ir.IntegerType.get_signless(32)
        return _scalar(llvm.ptrtoint(word, mgpu.utils.memref_ptr(memory)), jnp.int32)

    return jnp.asarray(inline(emit, [kind], WORD, SCALAR)(ref))


def _scalar(word: Any, dtype: Any) -> Any:
    value = mgpu.utils.bitcast(word, mgpu.utils.dtype_to_ir_type(dtype))
    return mgpu.FragmentedArray.splat(value, (), is_signed=mgpu.utils.is_signed(dtype))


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


def words(value: Any) -> list[Any]:
    """Likewise, but a pair of 32-bit elements is two."""
    held = registers(value)
    if mgpu.bitwidth(held[0].type) == 32:
        return held
    return [mgpu.utils.vector_slice(x, slice(i, i + 1)) for x in held for i in (0, 1)]


def vector(names: Sequence[str]) -> str:
    return "{" + ", ".join(names) + "}"


def numbered(first: int, count: int) -> str:
    """Consecutive operands, as a PTX vector."""
    return vector([f"${first + i}" for i in range(count)])


def ptx_type(dtype: Any) -> str:
    return {"bfloat16": "bf16", "float16": "f16"}[np.dtype(dtype).name]


def as_tile(words: list[Any], dtype: Any, width: int) -> Any:
    """The tile that has these `words`."""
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
