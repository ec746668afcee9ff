"""TMA copies of many small boxes into an operand, and the widening of those that are fp8.

`Ring.copy` has every lane arrive on an mbarrier twice for each copy, which is most of a producer's
time on small pages. Here a slot's copies share one arrival. Inline code cannot name Mosaic's
mbarriers, so a `Landing` has its own.

A box of fp8 has 128 columns. It lands in the second of the two strips that it will fill, and
`widen_fp8` then converts it to float16 in place. The interpreter converts as it copies.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm

from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import Index, divide, iota
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.common.versions import read_only
from pallas_kernels.mosaic_lib.fragments import no_hoist
from pallas_kernels.mosaic_lib.operands import ROW_BYTES, STRIP
from pallas_kernels.mosaic_lib.ptx import PLAIN, SCALAR, SWIZZLED, assemble, smem_address, thread

_UNROLLED = 2  # So many boxes are copied in each round of a loop.
_LOADS_AHEAD = 4  # `widen_fp8` keeps so many loads in flight.


class Boxes(NamedTuple):
    """Parts of an array `[rows, heads, columns]` in gmem. Elements outside it arrive as zeros.

    The boxes follow each other in the operand, whose rows are their (row, head) pairs.
    """

    source: Ref
    first_row: Callable[[Index], Array]  # It takes a box's number.
    number: int
    rows: int  # Those of one box.
    first_head: Index
    heads: int = 1
    first_column: int = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Landing:
    """An mbarrier for each slot of a ring, which completes when the slot's boxes have arrived."""

    barriers: Ref
    size: int = dataclasses.field(metadata={"static": True})
    first: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, size: int) -> "Landing":
        """Declares the mbarriers. A kernel must `initialise` them."""
        if current_device().is_nvidia:
            return cls(plgpu.SMEM((2 * size,), jnp.int32), size)
        return cls(plgpu.Barrier(num_barriers=size), size)

    def part(self, first: int, size: int) -> "Landing":
        """Some of the mbarriers. Rings share one buffer, since each is aligned to 1 KiB."""
        return Landing(self.barriers, size, first)

    def initialise(self) -> None:
        """One warp calls this. Others may use the mbarriers once they have waited for that warp."""

        def write(_: list[str], at: str) -> str:
            code = ".reg .pred one; elect.sync _|one, -1;"
            for slot in range(self.size):
                code += f"@one mbarrier.init.shared::cta.b64 [{at} + {8 * slot}], 1;"
            return code + "fence.mbarrier_init.release.cluster; bar.warp.sync -1;"

        if compiling_mosaic():
            assemble(write, smem_address(self.barriers))

    def copy(self, slot: Index, boxes: Boxes, target: Ref) -> int:
        """Starts to fill an operand's strips, from one warp. Returns the bytes, for `publish`."""
        strips, rows, _ = target.shape
        box_rows = boxes.rows * boxes.heads
        if not compiling_mosaic():
            target[:, : boxes.number * box_rows] = _read(boxes, strips).astype(target.dtype)
            return 0
        columns = ROW_BYTES // boxes.source.dtype.itemsize
        covered = columns // STRIP
        places = [(s * STRIP, min(s + covered, strips) - 1) for s in range(0, strips, covered)]

        def emit(context: Any, source: Any, *scalars: Any) -> None:
            barrier, base, head, first_column, *firsts = (x.registers.item() for x in scalars)
            shape = (boxes.rows, boxes.heads, columns)
            unused: Any = None  # The phases, which only a wait needs.
            mbarrier = mgpu.BarrierRef(_pointer(barrier), _add(None, 0), unused, 1)
            is_elected = nvvm.elect_sync()
            for i, first in enumerate(firsts):
                for column, strip in places:
                    at = _add(base, ROW_BYTES * (strip * rows + i * box_rows))
                    corner = first, head, _add(first_column, column)
                    context.async_copy(
                        src_ref=source,
                        dst_ref=_smem_array(at, shape, source.type.element_type),
                        gmem_slice=tuple(map(_slice, corner, shape)),
                        barrier=mbarrier,
                        swizzle=ROW_BYTES,
                        arrive=False,
                        predicate=is_elected,
                    )

        barrier, base = self._address(slot), smem_address(target, SWIZZLED)
        each = math.gcd(boxes.number, _UNROLLED)

        def copy_some(step: Index, _: None = None) -> None:
            if boxes.number > each:  # Unrolled, it would spill.
                assemble(lambda _: '.pragma "nounroll";')
            firsts = [boxes.first_row(step * each + i) for i in range(each)]
            at = base + step * (each * box_rows * ROW_BYTES)
            given = barrier, at, boxes.first_head, boxes.first_column, *firsts
            types = read_only(PLAIN), *[SCALAR] * len(given)
            plgpu.inline_mgpu(arg_types=types)(emit)(boxes.source, *map(jnp.int32, given))

        if boxes.number == each:
            copy_some(0)
        else:
            lax.fori_loop(jnp.int32(0), no_hoist(jnp.int32(boxes.number // each)), copy_some, None)
        return boxes.number * len(places) * box_rows * ROW_BYTES

    def publish(self, slot: Index, size: int) -> None:
        """Ends a slot's copies, of so many bytes in all, and publishes the warp's own stores."""
        if not compiling_mosaic():
            plgpu.barrier_arrive(self.barriers.at[self.first + slot])
            return

        def write(_: list[str], at: str) -> str:
            return f"""
                .reg .pred one; bar.warp.sync -1; elect.sync _|one, -1;
                @one mbarrier.arrive.expect_tx.shared::cta.b64 _, [{at}], {size};
            """

        assemble(write, self._address(slot))

    def wait(self, number: Array) -> None:
        """Waits for a ring's item of this number."""
        lap, slot = divide(number, self.size)
        if not compiling_mosaic():
            plgpu.barrier_wait(self.barriers.at[self.first + slot])
            return

        def write(_: list[str], at: str, parity: str) -> str:
            return f"""
                .reg .pred done;
                again: mbarrier.try_wait.parity.shared::cta.b64 done, [{at}], {parity}, 10000000;
                @!done bra again;
            """

        assemble(write, self._address(slot), lap & 1)

    def _address(self, slot: Index) -> Array:
        return smem_address(self.barriers) + 8 * (self.first + slot)


def widen_fp8(operand: Ref) -> None:
    """Converts the fp8 boxes in an operand to float16. A warpgroup calls it.

    A thread takes 8 columns of a row at a time. Each row belongs to one warp, which has read it
    before it writes it.
    """
    strips, rows, _ = operand.shape
    if not compiling_mosaic():
        return
    number, base = thread(), smem_address(operand, SWIZZLED)

    def convert(first: int, width: int, count: int) -> None:
        """Converts `count` boxes of `width` strips each, from strip `first` on."""
        if width == 2:
            row, unit = number >> 4, number & 15
        else:  # Rows that are 4 apart lie in different banks.
            row = (number >> 3 & 8) | (number >> 1 & 4) | (number >> 4 & 3)
            unit = number & 7
        at = base + ROW_BYTES * (first * rows + row)
        source = at + 16 * (unit >> 1 ^ row & 7) + 8 * (unit & 1)
        target = at + ROW_BYTES * rows * (unit >> 3) + 16 * (unit & 7 ^ row & 7)
        firsts = range(0, rows, 16 // width)
        offsets = [ROW_BYTES * (box * width * rows + r) for box in range(count) for r in firsts]

        def write(_: list[str], source: str, target: str) -> str:
            def load(i: int) -> str:
                n, offset = 2 * (i % _LOADS_AHEAD), offsets[i] + (width - 1) * ROW_BYTES * rows
                return f"ld.shared.v2.b32 {{n{n}, n{n + 1}}}, [{source} + {offset}];"

            code = f".reg .b32 n<{2 * _LOADS_AHEAD}>, w<4>; .reg .b16 h<4>;"
            code += "".join(map(load, range(min(_LOADS_AHEAD, len(offsets)))))
            for i, offset in enumerate(offsets):
                n = 2 * (i % _LOADS_AHEAD)
                code += f"mov.b32 {{h0, h1}}, n{n}; mov.b32 {{h2, h3}}, n{n + 1};"
                code += "".join(f"cvt.rn.f16x2.e4m3x2 w{j}, h{j};" for j in range(4))
                if i + _LOADS_AHEAD < len(offsets):
                    code += load(i + _LOADS_AHEAD)
                if i % _LOADS_AHEAD == 0:
                    code += "bar.warp.sync -1;"
                code += f"st.shared.v4.b32 [{target} + {offset}], {{w0, w1, w2, w3}};\n"
            return code

        assemble(write, source, target)

    if strips > 1:
        convert(0, width=2, count=strips // 2)
    if strips % 2:
        convert(strips - 1, width=1, count=1)


def _read(boxes: Boxes, strips: int) -> Array:
    """Reads the boxes as `[strips, rows, 64]`, in the interpreter."""
    rows = (
        jnp.stack([boxes.first_row(i) for i in range(boxes.number)])[:, None] + iota(boxes.rows)
    ).ravel()
    values = boxes.source[:, pl.ds(boxes.first_head, boxes.heads)].astype(jnp.float32)
    values = values.at[rows].get(mode="fill", fill_value=0)
    columns = boxes.first_column + iota(strips * STRIP)
    values = values.at[:, :, columns].get(mode="fill", fill_value=0)
    return lax.transpose(values.reshape(-1, strips, STRIP), (1, 0, 2))


def _add(word: Any, number: int) -> Any:
    constant = mgpu.c(number, ir.IntegerType.get_signless(32))
    return constant if word is None else arith.addi(word, constant)


def _slice(first: Any, size: int) -> Any:
    return mgpu.ds(arith.index_cast(ir.IndexType.get(), first), size)


def _pointer(address: Any) -> Any:
    return llvm.inttoptr(ir.Type.parse("!llvm.ptr<3>"), address)


def _smem_array(address: Any, shape: tuple[int, ...], element: Any) -> Any:
    kind = ir.MemRefType.get(shape, element, memory_space=mgpu.utils.smem())
    return mgpu.utils.ptr_as_memref(_pointer(address), kind)
