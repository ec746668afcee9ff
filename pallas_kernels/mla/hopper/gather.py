"""Copies any 32 rows of a cache into a wgmma operand, by cp.async: TMA takes only whole boxes.

All four warps of the producer hold the same row numbers, one to a lane, and each copies eight rows.
An fp8 row lands in half of each strip, and the threads that copied it widen it in place.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.ptx import SWIZZLED, assemble, smem_address, thread, vector

BLOCK_KEYS = warp.LANES
_STRIP_BYTES = 2 * BLOCK_KEYS * STRIP


@dataclasses.dataclass(frozen=True)
class Gather:
    """Fills operands with some columns of a cache's rows.

    An operand takes `width` latent columns from `first`, and then one strip from `rope_first`.
    """

    cache: Ref
    first: Array
    width: int
    rope_first: int

    def start(self, row: Array, target: Ref) -> None:
        """Starts to copy each lane's `row` of the cache. A negative row gives zeros."""
        if not compiling_mosaic():
            found = jnp.where(row[:, None] >= 0, self.cache[...][row].astype(target.dtype), 0)
            own = self.first + jnp.arange(self.width)
            columns = jnp.concatenate([own, self.rope_first + jnp.arange(STRIP)])
            target[...] = found[:, columns].reshape(BLOCK_KEYS, -1, STRIP).swapaxes(0, 1)
            return
        itemsize = self.cache.dtype.itemsize

        def write(_: list[str], memory: str, row: str, piece: str, first: str, at: str) -> str:
            code = f"""
                .reg .pred live; .reg .b32 bytes, x; .reg .b64 from, own;
                setp.ge.s32 live, {row}, 0; selp.b32 bytes, 16, 0, live; max.s32 x, {row}, 0;
                mad.wide.s32 from, x, {itemsize * self.cache.shape[1]}, {memory};
                mad.wide.s32 from, {piece}, 16, from; mad.wide.s32 own, {first}, {itemsize}, from;
            """
            sources = [f"own + {itemsize * i}" for i in range(0, self.width, STRIP)]
            for i, source in enumerate([*sources, f"from + {itemsize * self.rope_first}"]):
                code += "cp.async.cg.shared.global.L2::128B "
                code += f"[{at} + {i * _STRIP_BYTES}], [{source}], 16, bytes;"
            return code

        # Loads return in order, so one that ptxas moved behind these copies would wait for them.
        assemble(lambda _: "bar.warp.sync -1;")
        for turn in range(itemsize):  # In one turn, a warp copies 8 fp8 rows or 4 16-bit ones.
            key, piece, at = self._place(turn, target)
            assemble(write, self.cache, warp.shuffle(row, key), piece, self.first, at)

    def wait(self, target: Ref) -> None:
        """Waits for this thread's copies, and widens them if they are fp8."""
        if compiling_mosaic():
            assemble(lambda _: "cp.async.wait_all;")
            if self.cache.dtype.itemsize == 1:
                self._widen(target)

    def _widen(self, target: Ref) -> None:
        """Converts in place, loading each strip's bytes while the one before is converted."""
        strips = target.shape[0]
        wide = [f"w{i}" for i in range(8)]

        def narrow(strip: int) -> list[str]:
            """The registers of a strip's fp8 bytes. Strips take two sets in turn."""
            return [f"n{strip % 2 * 4 + i}" for i in range(4)]

        def write(_: list[str], landed: str, at: str, other: str) -> str:
            def load(strip: int) -> str:
                words = vector(narrow(strip))
                return f"ld.shared.v4.b32 {words}, [{landed} + {strip * _STRIP_BYTES}];"

            code = ".reg .b32 n<8>, w<8>; .reg .b16 a, b; .reg .f32 x, y;" + load(0)
            for strip in range(strips):
                if strip + 1 < strips:
                    code += load(strip + 1)
                code += "bar.warp.sync -1;"
                for word, low, high in zip(narrow(strip), wide[::2], wide[1::2], strict=True):
                    code += f"mov.b32 {{a, b}}, {word}; cvt.rn.f16x2.e4m3x2 {low}, a;"
                    code += f"cvt.rn.f16x2.e4m3x2 {high}, b;"
                if target.dtype == jnp.bfloat16:
                    # The value is exact in bfloat16, so the top halves of two floats are the pair.
                    for word in wide:
                        code += f"mov.b32 {{a, b}}, {word}; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
                        code += f"prmt.b32 {word}, x, y, 0x7632;"
                code += f"st.shared.v4.b32 [{at} + {strip * _STRIP_BYTES}], {vector(wide[:4])};"
                code += f"st.shared.v4.b32 [{other} + {strip * _STRIP_BYTES}], {vector(wide[4:])};"
            return code

        key, piece, landed = self._place(0, target)
        at = _address(target, key, 2 * piece)
        assemble(write, landed, at, at ^ 16)

    def _place(self, turn: int, target: Ref) -> tuple[Array, Array, Array]:
        """Returns this thread's key, which 16 bytes of each strip it copies, and their target."""
        itemsize = self.cache.dtype.itemsize
        number = thread()
        key = 8 * (number >> 5) + 4 * turn + ((number & 31) >> (1 + itemsize))
        piece = number & (4 * itemsize - 1)
        # Neighbouring fp8 rows land in different halves, and so in different banks.
        return key, piece, _address(target, key, number & 7)


def _address(target: Ref, key: Array, piece: Array) -> Array:
    """The address of a 16-byte piece of a key's row in the first strip, after swizzling."""
    return smem_address(target, SWIZZLED) + 128 * key + 16 * (piece ^ (key & 7))
