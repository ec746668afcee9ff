"""Inline PTX and Mosaic calls inside a Pallas kernel.

There are three levels. `assemble` takes Pallas arrays, and a function that writes PTX for their
registers; most callers need no more. `inline` hands Mosaic's own values to a function, and `ptx`
emits one block of assembly on such values.
"""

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

# The layouts of values in registers. `fragments` describes tiles and columns.
TILE, COLUMN, SCALAR = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WG_SPLAT(())
# The types of refs: ordinary memory, and the operands that `operands` describes.
PLAIN, SWIZZLED = plgpu.RefType(), plgpu.RefType(SWIZZLE)
WORD = jax.ShapeDtypeStruct((), jnp.int32)


def inline(emit: Callable[..., Any], types: list[Any], like: Any = None, layout: Any = None) -> Any:
    """Makes `emit`, which takes and returns Mosaic's own values, callable from Pallas.

    `types` has each argument's layout or ref type. The result, if there is one, has the shape and
    dtype of `like`, in `layout`.
    """
    result = None if like is None else plgpu.ShapeDtypeStruct(like.shape, like.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=tuple(types), return_type=result)(lambda _, *x: emit(*x))


def assemble(
    write: Callable[..., str], *operands: Any, like: Any = None, stores: bool = False
) -> Any:
    """Runs the PTX that `write(the result's registers, each operand's registers)` returns.

    `write` receives the registers as names such as "$3". A scalar has one name, as does a ref in
    gmem, which stands for its address. A column or a tile has a list of them, in the order of
    `words`.

    Args:
        write: Returns the PTX. Its first argument is always a list, which is empty without a
            result.
        operands: Scalars, columns, tiles and refs.
        like: The shape and dtype of the result, if there is one. A column has 32-bit elements.
        stores: Whether the PTX writes to the refs. Otherwise they are declared as only read.
    """
    count = 0 if like is None else _count_words(like)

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
        if len(like.shape) == 2:
            return as_tile(results, like.dtype, like.shape[1])
        return _column(results, like.dtype) if like.shape else _scalar(results[0], like.dtype)

    layouts = SCALAR, COLUMN, TILE  # By the number of axes.
    ref_type = PLAIN if stores else read_only(PLAIN)
    types = [layouts[x.ndim] if isinstance(x, Array) else ref_type for x in operands]
    return inline(emit, types, like, None if like is None else layouts[len(like.shape)])(*operands)


def _count_words(like: Any) -> int:
    """Counts the 32-bit registers that a scalar, a column or a tile takes in each thread."""
    if len(like.shape) == 2:
        return int(like.shape[1] * like.dtype.itemsize // 8)
    return 2 if like.shape else 1


def elementwise(instruction: str, *operands: Array) -> Array:
    """Applies one PTX instruction to each element of float32 scalars, columns or tiles."""

    def write(out: list[str], *names: Any) -> str:
        each = zip(out, *([x] if isinstance(x, str) else x for x in names), strict=True)
        return "".join(f"{instruction} {', '.join(arguments)};" for arguments in each)

    return jnp.asarray(assemble(write, *operands, like=operands[0]))


def thread() -> Array:
    """Returns the thread's number in its warpgroup, from 0 to 127.

    Mosaic takes a scalar to be the same in all threads, but never checks, so this one can differ.
    """
    number = inline(lambda: _scalar(nvvm.read_ptx_sreg_tid_x(), jnp.int32), [], WORD, SCALAR)()
    return jnp.asarray(number) & 127


def smem_address(ref: Ref, kind: Any = PLAIN) -> Array:
    """Returns the 32-bit address of a ref in smem. `kind` is `PLAIN` or `SWIZZLED`."""

    def emit(memory: Any) -> Any:
        word = ir.IntegerType.get_signless(32)
        return _scalar(llvm.ptrtoint(word, mgpu.utils.memref_ptr(memory)), jnp.int32)

    return jnp.asarray(inline(emit, [kind], WORD, SCALAR)(ref))


def _scalar(word: Any, dtype: Any) -> Any:
    value = mgpu.utils.bitcast(word, mgpu.utils.dtype_to_ir_type(dtype))
    return mgpu.FragmentedArray.splat(value, (), is_signed=mgpu.utils.is_signed(dtype))


def _column(words: list[Any], dtype: Any) -> Any:
    single, layout = ir.VectorType.get((1,), mgpu.utils.dtype_to_ir_type(dtype)), COLUMN.to_mgpu()
    return _from_registers([mgpu.utils.bitcast(x, single) for x in words], (64,), layout, dtype)


def _from_registers(values: list[Any], shape: tuple[int, ...], layout: Any, dtype: Any) -> Any:
    held = np.empty(layout.registers_shape(shape), object)
    for index, value in zip(np.ndindex(held.shape), values, strict=True):
        held[index] = value
    return mgpu.FragmentedArray(
        _registers=held, _layout=layout, _is_signed=mgpu.utils.is_signed(dtype)
    )


def ptx(code: str, *operands: Any, results: int = 0, start: Sequence[Any] = ()) -> list[Any]:
    """Emits a block of PTX on MLIR values, and returns its results.

    `$0` and on are the 32-bit results, and then the operands, which have 32 or 64 bits. `start`
    gives the results their first values, as an accumulator needs. The block is volatile and
    clobbers memory, so LLVM neither drops it nor moves a load or a store past it.
    """
    word = ir.IntegerType.get_signless(32)
    values = [
        x if mgpu.bitwidth(x.type) == 64 else mgpu.utils.bitcast(x, word)
        for x in (*operands, *start)
    ]
    # "=&r" keeps a result out of the operands' registers, and a number ties a first value to a
    # result.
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
    """Returns the 64-bit address of an MLIR memref."""
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(memory))


def registers(value: Any) -> list[Any]:
    """Returns a thread's fragment: a column's two rows, or each pair of a tile's elements.

    For every 8 columns of a tile, the upper row's pair comes before the lower row's.
    """
    return list(value.registers.flat)


def words(value: Any) -> list[Any]:
    """Returns `registers` as 32-bit words, so that a pair of 32-bit elements makes two."""
    held = registers(value)
    if mgpu.bitwidth(held[0].type) == 32:
        return held
    return [mgpu.utils.vector_slice(x, slice(i, i + 1)) for x in held for i in (0, 1)]


def vector(names: Sequence[str]) -> str:
    """Writes registers as a PTX vector, such as `{$0, $1}`."""
    return "{" + ", ".join(names) + "}"


def numbered(first: int, count: int) -> str:
    """Writes `count` consecutive operands as a PTX vector."""
    return vector([f"${first + i}" for i in range(count)])


def ptx_type(dtype: Any) -> str:
    return {"bfloat16": "bf16", "float16": "f16"}[np.dtype(dtype).name]


def as_tile(words: list[Any], dtype: Any, width: int) -> Any:
    """Builds Mosaic's tile from a thread's 32-bit words. It is the inverse of `words`."""
    element = mgpu.utils.dtype_to_ir_type(dtype)
    pair, layout = ir.VectorType.get((2,), element), TILE.to_mgpu()
    if mgpu.bitwidth(element) == 32:
        single = ir.VectorType.get((1,), element)
        halves = [mgpu.utils.bitcast(x, single) for x in words]
        pairs = [mgpu.utils.vector_concat(halves[i : i + 2]) for i in range(0, len(halves), 2)]
    else:
        pairs = [mgpu.utils.bitcast(x, pair) for x in words]
    return _from_registers(pairs, (64, width), layout, dtype)
