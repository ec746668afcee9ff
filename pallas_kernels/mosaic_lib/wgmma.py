"""wgmma, Hopper's asynchronous matrix product, which a whole warpgroup runs.

One instruction multiplies 64 × 16 elements of a by 16 rows of b, and adds to float32 registers. It
reads a from registers or from smem, and b from smem. A matrix in smem is passed as a 64-bit
*descriptor* of its address, its strides and its swizzle.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.indexing import Index
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.ptx import (
    SCALAR,
    SWIZZLED,
    TILE,
    address,
    as_tile,
    inline,
    numbered,
    ptx,
    ptx_type,
    registers,
    words,
)
from pallas_kernels.mosaic_lib.smem import as_matrix

# A descriptor's top half selects the 128-byte swizzle, and 1,024 bytes for each group of 8 rows.
_SWIZZLED_ROWS = 0x40000040


class Columns(NamedTuple):
    """The `width` columns of an operand from `first` on. Both are multiples of 16.

    They must lie within one strip, unless they are the whole of a right operand.
    """

    operand: Ref
    first: Index
    width: int

    def values(self) -> Array:
        """Reads the columns, in the interpreter."""
        return lax.dynamic_slice_in_dim(as_matrix(self.operand), self.first, self.width, axis=1)


def by_strips(operand: Ref, columns: int) -> list[Columns]:
    """Cuts an operand's first so many columns at its strips."""
    firsts = enumerate(range(0, columns, STRIP))
    return [Columns(operand.at[i : i + 1], 0, min(STRIP, columns - at)) for i, at in firsts]


def wgmma(
    total: Array | None,
    pairs: Sequence[tuple[Array | Columns, Ref | Columns]],
    *,
    transposed: bool = False,
    most_width: int = 256,
) -> Array:
    """Starts total + Σ a·b over the pairs (a, b), or total + Σ a·bᵀ if `transposed`.

    The result must pass through `wgmma_wait` before any other use. Mosaic's own `wgmma` would copy
    every a, which doubles the registers of one that a loop keeps.

    Args:
        total: A float32 tile, or None for zero.
        pairs: Each a is a 16-bit tile, or `Columns` in smem. Each b is an operand, or `Columns` of
            one.
        transposed: Whether to contract the columns of b, rather than its rows.
        most_width: The most columns of an untransposed b in one instruction, a multiple of 64.
            ptxas refuses one whose operands need more registers than a thread starts with.
    """
    terms = [
        (a, b if isinstance(b, Columns) else Columns(b, 0, STRIP * b.shape[0])) for a, b in pairs
    ]
    right = terms[0][1]
    width = right.operand.shape[1] if transposed else right.width
    if not compiling_mosaic():
        return _interpret(total, terms, transposed)
    sums = width // 2  # A thread's registers of the accumulator, which are the first operands.
    kind = ptx_type(right.operand.dtype)
    assert width <= most_width or not transposed

    def head(column: int) -> str:
        """Writes the start of the instruction for the accumulator's columns from this one on."""
        n = min(most_width, width - column)
        name = f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind}"
        return f"{name} {numbered(column // 2, n // 2)}"

    def emit(*operands: Any) -> Any:
        code = ".reg .b32 left, right, low; .reg .b64 a, b; wgmma.fence.sync.aligned;"
        values: list[Any] = []
        given = iter(operands)
        adds = total is not None  # Otherwise the first instruction overwrites the accumulator.

        def locate(name: str) -> tuple[str, int]:
            """Takes the next `Columns`, and writes PTX that puts its address in `name`.

            It also returns the stride between strips. Both are in a descriptor's units of 16 bytes.
            """
            memory, at = next(given), sums + len(values)
            values.extend([address(memory), *registers(next(given))])
            code = f"cvt.u32.u64 low, ${at}; mad.lo.s32 low, ${at + 1}, 2, low;"
            stride = memory.type.get_strides_and_offset()[0][0] // 8
            return code + f"bfe.u32 {name}, low, 4, 14;", stride

        def describe(name: str, start: str, low: int) -> str:
            """Writes the PTX that builds descriptor `name`, whose low half is `start + low`."""
            return f"add.s32 low, {start}, {low}; mov.b64 {name}, {{low, {_SWIZZLED_ROWS}}};"

        for a, _ in terms:
            if isinstance(a, Columns):
                text, _stride = locate("left")
                code += text
                depth = a.width
            else:
                first, depth = sums + len(values), a.shape[1]
                values += registers(next(given))
            text, stride = locate("right")
            code += text
            for step in range(depth // 16):
                if transposed:  # A step is 16 columns, and a strip has four steps.
                    low = step // 4 * stride + step % 4 * 2
                else:  # A step is 16 rows, and the descriptor also holds the strips' stride.
                    low = step * 128 + (stride << 16)
                for column in range(0, width, most_width):
                    code += describe("b", "right", low + column // STRIP * stride)
                    # The flags are: add to the accumulator, the signs of a and b, transpose a (only
                    # in smem), and transpose b. To the hardware, a·bᵀ is the untransposed form.
                    if isinstance(a, Columns):
                        code += f"{describe('a', 'left', 2 * step)} {head(column)}, a, b,"
                        code += f" {int(adds)}, 1, 1, 0,"
                    else:
                        code += f"{head(column)}, {numbered(first + 4 * step, 4)}, b,"
                        code += f" {int(adds)}, 1, 1,"
                    code += f" {int(not transposed)};\n"
                adds = True
        start = [] if total is None else words(next(given))
        results = ptx(code + "wgmma.commit_group.sync.aligned;", *values, results=sums, start=start)
        return as_tile(results, jnp.float32, width)

    matrices = [x for term in terms for x in term]
    if total is not None:
        matrices.append(total)
    arguments: list[Any] = []
    for x in matrices:
        if isinstance(x, Columns):
            arguments += [(x.operand, SWIZZLED), (jnp.int32(x.first), SCALAR)]
        else:
            arguments.append((x, TILE))
    given, types = zip(*arguments, strict=True)
    like = jax.ShapeDtypeStruct((ROWS, width), jnp.float32)
    return jnp.asarray(inline(emit, list(types), like, TILE)(*given))


def _interpret(
    total: Array | None, terms: Sequence[tuple[Array | Columns, Columns]], transposed: bool
) -> Array:
    """Computes `wgmma` in the interpreter."""
    for a, b in terms:
        left = a.values() if isinstance(a, Columns) else a
        right = b.values().T if transposed else b.values()
        product = jnp.dot(left, right, preferred_element_type=jnp.float32)
        total = product if total is None else total + product
    return jnp.asarray(total)


def wgmma_wait(pending: int, *values: Array) -> tuple[Array, ...]:
    """Waits for all calls of `wgmma` but the `pending` latest, and returns `values`.

    The optimization barriers keep every use of the returned values after the wait.
    """
    if not compiling_mosaic():
        return values
    values = lax.optimization_barrier(values) if len(values) > 1 else values
    plgpu.wgmma_wait(pending)
    return tuple(lax.optimization_barrier(values))
