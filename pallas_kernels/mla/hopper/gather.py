"""Copies any 32 rows of a matrix into a wgmma operand, by cp.async: TMA takes only whole boxes.

All four warps of the producer hold the same row numbers, one to a lane, and each copies eight rows.
"""

from collections.abc import Sequence

from jax import Array

from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mla.hopper.tiling import BLOCK_KEYS, Part
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.operands import ROW_BYTES
from pallas_kernels.mosaic_lib.ptx import SWIZZLED, assemble, smem_address, thread

STRIP_BYTES = BLOCK_KEYS * ROW_BYTES


def start(source: Ref, row: Array, first: Array, parts: Sequence[Part], target: Ref) -> None:
    """Starts to copy the parts of each lane's `row` of `source`. A negative row gives zeros.

    All parts but the last count their columns from `first`.
    """
    itemsize = source.dtype.itemsize

    def write(_: list[str], memory: str, row: str, piece: str, first: str, at: str) -> str:
        code = f"""
            .reg .pred live, inside; .reg .b32 bytes, x; .reg .b64 from, own;
            setp.ge.s32 live, {row}, 0; selp.b32 bytes, 16, 0, live; max.s32 x, {row}, 0;
            mad.wide.s32 from, x, {itemsize * source.shape[1]}, {memory};
            mad.wide.s32 from, {piece}, 16, from; mad.wide.s32 own, {first}, {itemsize}, from;
        """

        def copy(origin: str, part: Part) -> str:
            addresses = (
                f"[{at} + {part.strip * STRIP_BYTES}], [{origin} + {itemsize * part.column}]"
            )
            return f"cp.async.cg.shared.global.L2::128B {addresses}, 16, bytes;"

        code += "".join(copy("own", part) for part in parts[:-1])
        if itemsize == 1:  # The rotary key is half a part, and the array may end with it.
            code += f"setp.lt.s32 inside, {piece}, 4; @inside "
        return code + copy("from", parts[-1])

    # Loads return in order, so one that ptxas moved behind these copies would wait for them.
    assemble(lambda _: "bar.warp.sync -1;")
    piece = thread() & 7
    for turn in range(2):  # In one turn, a warp copies four rows.
        key = 8 * (thread() >> 5) + 4 * turn + (warp.lane_id() >> 3)
        assemble(write, source, warp.shuffle(row, key), piece, first, address(target, key, piece))
    assemble(lambda _: "cp.async.commit_group;")


def wait(pending: int) -> None:
    """Waits for this thread's copies, but for those of the `pending` latest calls of `start`."""
    if compiling_mosaic():
        assemble(lambda _: f"cp.async.wait_group {pending};")


def address(operand: Ref, key: Array, piece: Array) -> Array:
    """The address of a 16-byte piece of a key's row in the first strip, after swizzling."""
    return smem_address(operand, SWIZZLED) + ROW_BYTES * key + 16 * (piece ^ (key & 7))
