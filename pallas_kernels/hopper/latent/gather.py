"""Copies any 32 rows of a cache into an operand. The copy engine takes only whole boxes.

All four warps of the producer hold the same rows, one to a lane, and each copies eight. An fp8 row
lands in the first half of each 32 bytes, and the thread that copied those widens them in place.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_kernels.hopper import lanes
from pallas_kernels.hopper.launch import STRIP
from pallas_kernels.hopper.ptx import SWIZZLED, assemble, shared_address, thread, vector
from pallas_kernels.launch import Ref, compiling_kernel

KEYS = lanes.LANES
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
        if not compiling_kernel():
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

        for turn in range(size):
            key, piece, at = self._place(turn, target)
            assemble(write, self.cache, lanes.take(row, key), piece, self.first, at)
        assemble(lambda _: "cp.async.commit_group;")

    def wait(self, pending: int) -> None:
        """For all that was started, but the `pending` latest."""
        if compiling_kernel():
            assemble(lambda _: f"cp.async.wait_group {pending};")

    def widen(self, target: Ref) -> None:
        if not compiling_kernel() or self.cache.dtype.itemsize == 2:
            return
        narrow, wide = ([f"{name}{i}" for i in range(n)] for name, n in (("n", 4), ("w", 8)))

        def write(_: list[str], at: str, other: str) -> str:
            code = ".reg .b32 n<4>, w<8>; .reg .b16 a, b; .reg .f32 x, y;"
            for offset in range(0, target.shape[0] * _STRIP_BYTES, _STRIP_BYTES):
                code += f"ld.shared.v4.b32 {vector(narrow)}, [{at} + {offset}];"
                for word, low, high in zip(narrow, wide[::2], wide[1::2], strict=True):
                    code += f"mov.b32 {{a, b}}, {word}; cvt.rn.f16x2.e4m3x2 {low}, a;"
                    code += f"cvt.rn.f16x2.e4m3x2 {high}, b;"
                for word in wide if target.dtype == jnp.bfloat16 else ():
                    # The value is exact in bfloat16, so the top halves of two floats are the pair.
                    code += f"mov.b32 {{a, b}}, {word}; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
                    code += f"prmt.b32 {word}, x, y, 0x7632;"
                code += f"st.shared.v4.b32 [{at} + {offset}], {vector(wide[:4])};"
                code += f"st.shared.v4.b32 [{other} + {offset}], {vector(wide[4:])};"
            return code

        at = self._place(0, target)[2]
        assemble(write, at, at ^ 16)

    def _place(self, turn: int, target: Ref) -> tuple[Array, Array, Array]:
        """This thread's key, its 16 bytes in each strip of the cache's row, and their address."""
        size, number = self.cache.dtype.itemsize, thread()
        key = 8 * (number >> 5) + 4 * turn + ((number & 31) >> (1 + size))
        piece = number & (4 * size - 1)
        at = shared_address(target, SWIZZLED) + 128 * key + 16 * (piece * (2 // size) ^ (key & 7))
        return key, piece, at
