"""Copies any 32 rows of a cache into an operand. TMA takes only whole boxes.

All four warps of the producer hold the same rows, one to a lane, and each copies eight. An fp8 row
lands in half of each strip, and the threads that copied it widen it in place.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.ptx import SWIZZLED, assemble, shared_address, thread, vector

KEYS = warp.LANES
_STRIP_BYTES = 2 * KEYS * STRIP


@dataclasses.dataclass(frozen=True)
class Gather:
    """The operand takes `width` columns of a row from `first`, and then a strip from `last`."""

    cache: Ref
    first: Array
    width: int
    last: int

    def start(self, row: Array, target: Ref) -> None:
        """A negative row gives zeros."""
        if not compiling_mosaic():
            found = jnp.where(row[:, None] >= 0, self.cache[...][row].astype(target.dtype), 0)
            own = self.first + jnp.arange(self.width)
            columns = jnp.concatenate([own, self.last + jnp.arange(STRIP)])
            target[...] = found[:, columns].reshape(KEYS, -1, STRIP).swapaxes(0, 1)
            return
        size = self.cache.dtype.itemsize

        def write(_: list[str], memory: str, row: str, piece: str, first: str, at: str) -> str:
            code = f"""
                .reg .pred live; .reg .b32 bytes, x; .reg .b64 from, own;
                setp.ge.s32 live, {row}, 0; selp.b32 bytes, 16, 0, live; max.s32 x, {row}, 0;
                mad.wide.s32 from, x, {size * self.cache.shape[1]}, {memory};
                mad.wide.s32 from, {piece}, 16, from; mad.wide.s32 own, {first}, {size}, from;
            """
            sources = [f"own + {size * i}" for i in range(0, self.width, STRIP)]
            for i, source in enumerate([*sources, f"from + {size * self.last}"]):
                code += "cp.async.cg.shared.global.L2::128B "
                code += f"[{at} + {i * _STRIP_BYTES}], [{source}], 16, bytes;"
            return code

        # Loads return in order, so one that ptxas moved behind these copies would wait for them.
        assemble(lambda _: "bar.warp.sync -1;")
        for turn in range(size):
            key, piece, at = self._place(turn, target)
            assemble(write, self.cache, warp.take(row, key), piece, self.first, at)

    def finish(self, target: Ref) -> None:
        """Waits for this thread's copies."""
        if compiling_mosaic():
            assemble(lambda _: "cp.async.wait_all;")
            if self.cache.dtype.itemsize == 1:
                self._widen(target)

    def _widen(self, target: Ref) -> None:
        narrow, wide = ([f"{name}{i}" for i in range(8)] for name in "nw")

        def write(_: list[str], landed: str, at: str, other: str) -> str:
            def load(strip: int) -> str:
                own = vector(narrow[strip % 2 * 4 :][:4])
                return f"ld.shared.v4.b32 {own}, [{landed} + {strip * _STRIP_BYTES}];"

            code = ".reg .b32 n<8>, w<8>; .reg .b16 a, b; .reg .f32 x, y;" + load(0)
            for strip in range(target.shape[0]):
                code += load(strip + 1) if strip + 1 < target.shape[0] else ""
                code += "bar.warp.sync -1;"
                for word, low, high in zip(
                    narrow[strip % 2 * 4 :], wide[::2], wide[1::2], strict=False
                ):
                    code += f"mov.b32 {{a, b}}, {word}; cvt.rn.f16x2.e4m3x2 {low}, a;"
                    code += f"cvt.rn.f16x2.e4m3x2 {high}, b;"
                for word in wide if target.dtype == jnp.bfloat16 else ():
                    # The value is exact in bfloat16, so the top halves of two floats are the pair.
                    code += f"mov.b32 {{a, b}}, {word}; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
                    code += f"prmt.b32 {word}, x, y, 0x7632;"
                code += f"st.shared.v4.b32 [{at} + {strip * _STRIP_BYTES}], {vector(wide[:4])};"
                code += f"st.shared.v4.b32 [{other} + {strip * _STRIP_BYTES}], {vector(wide[4:])};"
            return code

        key, piece, landed = self._place(0, target)
        at = _address(target, key, 2 * piece)
        assemble(write, landed, at, at ^ 16)

    def _place(self, turn: int, target: Ref) -> tuple[Array, Array, Array]:
        """This thread's key, its 16 bytes in each strip of the cache's row, and where they land."""
        size, number = self.cache.dtype.itemsize, thread()
        key = 8 * (number >> 5) + 4 * turn + ((number & 31) >> (1 + size))
        piece = number & (4 * size - 1)
        # Neighbouring fp8 rows land in different halves, and so in different banks.
        return key, piece, _address(target, key, number & 7)


def _address(target: Ref, key: Array, piece: Array) -> Array:
    return shared_address(target, SWIZZLED) + 128 * key + 16 * (piece ^ (key & 7))
