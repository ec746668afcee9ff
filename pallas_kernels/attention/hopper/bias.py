"""A block's relative bias, as a tile in registers to which the wgmma then adds the scores.

It is either read from stored logits, or projected from features. In the PTX here, a thread holds
two rows of the tile, `top` and `bottom`, 8 apart, and two neighbouring columns out of every 8.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common.indexing import iota
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.ptx import (
    COLUMN,
    PLAIN,
    SCALAR,
    TILE,
    address,
    as_tile,
    inline,
    ptx,
    ptx_type,
    registers,
)

FEATURES = 16  # The depth of one mma, and the only number of features that the kernel takes.
_COPY_ROWS = 32  # So many rows of the table make up the last axis of its TMA copy.
_ROW_NAMES = ("top", "bottom")


def stored_width(keys: int, tokens: int) -> int:
    """How many distances a consumer fetches for a block, starting from a multiple of 8.

    An odd number of 16-byte units keeps a warp's rows in different banks.
    """
    needed = (keys + tokens - 1) + 7  # Rounding the first distance down adds at most 7.
    return pl.cdiv(needed - 8, 16) * 16 + 8


def stored_bias(logits_smem: Ref, first: Array, keys: int) -> Array:
    """Reads the bias from `[tokens, heads, distances]`: key j of a row takes entry `first` − j."""
    width = logits_smem.shape[-1]
    if not compiling_mosaic():
        logits = logits_smem[...].reshape(ROWS, -1)
        return jnp.take_along_axis(logits, first[:, None] - iota(keys), axis=1).astype(jnp.float32)
    if logits_smem.dtype == jnp.bfloat16:
        widen = "shl.b32 {0}, h, 16;"
    else:
        widen = "cvt.u16.u32 s, h; cvt.f32.f16 {0}, s;"
    count = keys // 2  # A thread's results. The operands are numbered after them.
    base, top_entry, bottom_entry = (f"${count + i}" for i in range(3))

    def emit(memory: Any, first: Any) -> Any:
        code = f"""
            .reg .b32 x, row, top, bottom, h; .reg .b16 s;
            mov.b32 x, %tid.x; bfe.u32 row, x, 5, 2; bfe.u32 h, x, 2, 3; mad.lo.s32 row, row, 16, h;
            cvt.u32.u64 top, {base}; mad.lo.s32 top, row, {2 * width}, top;
            and.b32 x, x, 3; mad.lo.s32 top, x, -4, top; add.s32 bottom, top, {16 * width};
            mad.lo.s32 top, {top_entry}, 2, top;
            mad.lo.s32 bottom, {bottom_entry}, 2, bottom;
        """
        for i in range(count):
            row = _ROW_NAMES[i // 2 % 2]
            key = i // 4 * 8 + i % 2
            code += f"ld.shared.u16 h, [{row} + {-2 * key}]; {widen.format(f'${i}')}\n"
        words = ptx(code, address(memory), *registers(first), results=count)
        return as_tile(words, jnp.float32, keys)

    return jnp.asarray(inline(emit, [PLAIN, COLUMN], _bias_type(keys), TILE)(logits_smem, first))


@dataclasses.dataclass(frozen=True)
class ProjectionTable:
    """The layout of `rel_proj` in smem: from its last distance to its first, between zero margins.

    Consecutive keys take consecutive rows. Its two planes of 8 features have rows of 16 bytes, so
    an ldmatrix can start at any of them.
    """

    extent: int
    margin: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return 2, pl.cdiv(self.extent + 2 * self.margin, _COPY_ROWS), 8 * _COPY_ROWS

    def pack(self, rel_proj: Array) -> Array:
        """Rearranges `[features, extent]` into this layout, outside the kernel."""
        after = self.shape[1] * _COPY_ROWS - self.extent - self.margin
        padded = jnp.pad(rel_proj[:, ::-1], [(0, 0), (self.margin, after)])
        return padded.reshape(2, 8, -1).swapaxes(1, 2).reshape(self.shape)

    def row(self, distance: Array) -> Array:
        return self.margin + self.extent - 1 - distance


def load_features(ref: Ref) -> Array:
    """Loads a consumer's features `[tokens, heads, 16]` from smem, as a tile."""
    if not compiling_mosaic():
        return jnp.reshape(ref[...], (ROWS, FEATURES))

    def emit(memory: Any) -> Any:
        code = """
            .reg .b32 x, at, y; mov.b32 x, %tid.x; cvt.u32.u64 at, $4;
            bfe.u32 y, x, 5, 2; mad.lo.s32 at, y, 512, at;
            and.b32 y, x, 15; mad.lo.s32 at, y, 32, at;
            and.b32 y, x, 16; add.s32 at, at, y;
            ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [at];
        """
        return as_tile(ptx(code, address(memory), results=4), ref.dtype, FEATURES)

    like = jax.ShapeDtypeStruct((ROWS, FEATURES), ref.dtype)
    return jnp.asarray(inline(emit, [PLAIN], like, TILE)(ref))


def projected_bias(table: Ref, features: Array, first: Array, heads: int, keys: int) -> Array:
    """Multiplies features by a `ProjectionTable`: key j of token t takes its row `first` − t + j.

    Each warp multiplies its own 16 rows, once for each token in them, with the others' rows zero.
    """
    if not compiling_mosaic():
        rows = jnp.concatenate(list(table[...].reshape(2, -1, 8)), axis=1)
        chosen = rows[first - iota(ROWS)[:, None] // heads + iota(keys)].astype(jnp.float32)
        return jnp.sum(features.astype(jnp.float32)[:, None] * chosen, axis=2)
    kind = ptx_type(table.dtype)
    plane_bytes = 2 * table.shape[1] * table.shape[2]
    shift = heads.bit_length() - 1  # A row's token is its number shifted right by this.
    count = keys // 2  # A thread's results. The operands are numbered after them.
    base, *feature_words, first_row = (f"${count + i}" for i in range(6))

    def emit(memory: Any, features: Any, first: Any) -> Any:
        code = f"""
            .reg .b32 x, y, at, a<4>, b<4>, zero; .reg .pred top, bottom; mov.b32 zero, 0;
            mov.b32 x, %tid.x; cvt.u32.u64 at, {base}; mad.lo.s32 at, {first_row}, 16, at;
            bfe.u32 y, x, 5, 2; shl.b32 y, y, 4; shr.u32 y, y, {shift}; mad.lo.s32 at, y, -16, at;
            and.b32 y, x, 7; mad.lo.s32 at, y, 16, at; bfe.u32 y, x, 3, 1;
            mad.lo.s32 at, y, {plane_bytes}, at; bfe.u32 y, x, 4, 1; mad.lo.s32 at, y, 128, at;
            bfe.u32 x, x, 2, 3; add.s32 y, x, 8; shr.u32 x, x, {shift}; shr.u32 y, y, {shift};
        """
        for token in range(max(16 // heads, 1)):
            code += f"setp.eq.s32 top, x, {token}; setp.eq.s32 bottom, y, {token};"
            for i, word in enumerate(feature_words):
                code += f"selp.b32 a{i}, {word}, 0, {_ROW_NAMES[i % 2]};"
            for group in range(keys // 8):
                if group % 2 == 0:  # One ldmatrix serves two groups of 8 keys.
                    code += "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {b0, b1, b2, b3}, "
                    code += f"[at + {16 * (8 * group - token)}];"
                sums = ", ".join(f"${4 * group + i}" for i in range(4))
                code += f"""
                    mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {{{sums}}},
                    {{a0, a1, a2, a3}}, {{b{group % 2 * 2}, b{group % 2 * 2 + 1}}},
                    {{{sums if token else "zero, zero, zero, zero"}}};
                """
        words = ptx(code, address(memory), *registers(features), *registers(first), results=count)
        return as_tile(words, jnp.float32, keys)

    return jnp.asarray(
        inline(emit, [PLAIN, TILE, SCALAR], _bias_type(keys), TILE)(table, features, first)
    )


def _bias_type(keys: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((ROWS, keys), jnp.float32)
