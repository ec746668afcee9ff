"""A warpgroup's asynchronous matrix products."""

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

_SWIZZLED_ROWS = 0x40000040  # A descriptor's top half: 128-byte rows, in groups of 8.


class Columns(NamedTuple):
    """Some of an operand's, in multiples of 16. A part, or a left operand, must be of one strip."""

    operand: Ref
    first: Index
    width: int

    def values(self) -> Array:
        return lax.dynamic_slice_in_dim(as_matrix(self.operand), self.first, self.width, axis=1)


def wgmma(
    total: Array | None,
    pairs: Sequence[tuple[Array | Columns, Ref | Columns]],
    *,
    transposed: bool = False,
) -> Array:
    """Starts total + Σ a·b, or Σ a·bᵀ, of tiles a and operands b. None is a total of zero.

    The result must pass through `wgmma_wait` before any other use. Mosaic's own `wgmma` would copy
    every a, which doubles the registers of one that a loop keeps.
    """
    terms = [
        (a, b if isinstance(b, Columns) else Columns(b, 0, STRIP * b.shape[0])) for a, b in pairs
    ]
    right = terms[0][1]
    width = right.operand.shape[1] if transposed else right.width
    if not compiling_mosaic():
        for a, b in terms:
            left = a.values() if isinstance(a, Columns) else a
            matrix = b.values().T if transposed else b.values()
            product = jnp.dot(left, matrix, preferred_element_type=jnp.float32)
            total = product if total is None else total + product
        return jnp.asarray(total)
    sums, kind = width // 2, ptx_type(right.operand.dtype)
    head = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {numbered(0, sums)}"

    def emit(*operands: Any) -> Any:
        code = ".reg .b32 left, right, low; .reg .b64 a, b; wgmma.fence.sync.aligned;"
        values: list[Any] = []
        given, adds = iter(operands), total is not None

        def locate(name: str) -> tuple[str, int]:
            """A descriptor holds an address and the stride between strips, in units of 16 bytes."""
            memory, at = next(given), sums + len(values)
            values.extend([address(memory), *registers(next(given))])
            code = f"cvt.u32.u64 low, ${at}; mad.lo.s32 low, ${at + 1}, 2, low;"
            stride = memory.type.get_strides_and_offset()[0][0] // 8
            return code + f"bfe.u32 {name}, low, 4, 14;", stride

        def describe(name: str, start: str, low: int) -> str:
            return f"add.s32 low, {start}, {low}; mov.b64 {name}, {{low, {_SWIZZLED_ROWS}}};"

        for a, _ in terms:
            if isinstance(a, Columns):
                code, depth = code + locate("left")[0], a.width
            else:
                first, depth = sums + len(values), a.shape[1]
                values += registers(next(given))
            text, stride = locate("right")
            code += text
            for step in range(depth // 16):
                low = (
                    step // 4 * stride + step % 4 * 2 if transposed else step * 128 + (stride << 16)
                )
                code += describe("b", "right", low)
                if isinstance(a, Columns):
                    code += f"{describe('a', 'left', 2 * step)} {head}, a, b, {int(adds)}, 1, 1, 0,"
                else:
                    code += f"{head}, {numbered(first + 4 * step, 4)}, b, {int(adds)}, 1, 1,"
                code, adds = f"{code} {int(not transposed)};\n", True
        start = [] if total is None else words(next(given))
        results = ptx(code + "wgmma.commit_group.sync.aligned;", *values, results=sums, start=start)
        return as_tile(results, jnp.float32, width)

    arguments: list[Any] = []
    for x in (*(x for term in terms for x in term), *([] if total is None else [total])):
        if isinstance(x, Columns):
            arguments += [(x.operand, SWIZZLED), (jnp.int32(x.first), SCALAR)]
        else:
            arguments.append((x, TILE))
    given, types = zip(*arguments, strict=True)
    like = jax.ShapeDtypeStruct((ROWS, width), jnp.float32)
    return jnp.asarray(inline(emit, list(types), like, TILE)(*given))


def wgmma_wait(pending: int, *values: Array) -> tuple[Array, ...]:
    """Waits for all products but the `pending` latest, and holds back every use of `values`."""
    if not compiling_mosaic():
        return values
    values = lax.optimization_barrier(values) if len(values) > 1 else values
    plgpu.wgmma_wait(pending)
    return tuple(lax.optimization_barrier(values))
