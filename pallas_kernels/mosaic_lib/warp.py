"""Code for a single warp, usually a producer's, in which each lane has a value of its own.

On a GPU such a value is traced as a scalar, which Mosaic does not know to differ between the lanes.
In the interpreter it is a vector of 32.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.batch.schedule import Lanes
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import Index, cdiv, iota
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mosaic_lib.operands import ROW_BYTES
from pallas_kernels.mosaic_lib.ptx import (
    SWIZZLED,
    WORD,
    assemble,
    ptx_type,
    smem_address,
    thread,
    vector,
)

LANES = 32

_Tree = TypeVar("_Tree")


def lane_id() -> Array:
    """Returns each lane's number, from 0 to 31."""
    return thread() & (LANES - 1) if compiling_mosaic() else iota(LANES)


def readable(refs: _Tree) -> _Tree:
    """Returns a pytree of refs in gmem in a form that each lane can index on its own."""
    arrays: _Tree = refs if compiling_mosaic() else jax.tree.map(lambda ref: ref[...], refs)
    return arrays


def read(ref: Ref, *index: Array) -> Any:
    """Reads each lane's element of an array in gmem, as float32. A ref of None gives None."""
    return None if ref is None else readable(ref)[index].astype(jnp.float32)


def store(ref: Ref, first: int, value: Array) -> None:
    """Stores each lane's float32 value to `ref[first + lane]` in smem."""
    if not compiling_mosaic():
        ref[pl.ds(first, LANES)] = jnp.broadcast_to(value, LANES)
        return
    at = smem_address(ref) + 4 * lane_id()
    assemble(lambda _, at, x: f"st.shared.b32 [{at} + {4 * first}], {x};", at, value)


def load_pair(strip: Ref, first: Array, row: int, dtype: DTypeLike) -> tuple[Array, Array]:
    """Loads each lane's two columns of a strip's row `first + row`, whose bits are of this dtype.

    Lane l has the columns 2·l and 2·l + 1, and gets them as float32.
    """
    if not compiling_mosaic():
        pairs = lax.bitcast_convert_type(strip[first + row], dtype).astype(jnp.float32)
        return pairs[0::2], pairs[1::2]
    at = _pair_address(strip, first, row)
    word = assemble(lambda out, at: f"ld.shared.b32 {out[0]}, [{at}];", at, like=WORD)

    def half(name: str) -> Array:
        def write(out: list[str], word: str) -> str:
            unpack = f".reg .b16 low, high; mov.b32 {{low, high}}, {word};"
            return f"{unpack} cvt.f32.{ptx_type(dtype)} {out[0]}, {name};"

        return jnp.asarray(assemble(write, word, like=jax.ShapeDtypeStruct((), jnp.float32)))

    return half("low"), half("high")


def store_pair(strip: Ref, first: Array, row: int, pair: Sequence[Array]) -> None:
    """Stores what `load_pair` would load, with the bits of float16."""
    if not compiling_mosaic():
        values = jnp.stack(pair, axis=1).ravel().astype(jnp.float16)
        strip[first + row] = lax.bitcast_convert_type(values, strip.dtype)
        return

    def write(_: list[str], at: str, low: str, high: str) -> str:
        return f".reg .b32 x; cvt.rn.f16x2.f32 x, {high}, {low}; st.shared.b32 [{at}], x;"

    assemble(write, _pair_address(strip, first, row), *pair)


def _pair_address(strip: Ref, first: Array, row: int) -> Array:
    """`first` must be a multiple of 8, so that the swizzle depends on `row` alone."""
    own = 4 * lane_id() ^ 16 * (row % 8)
    return smem_address(strip, SWIZZLED) + ROW_BYTES * (first + row) + own


def shuffle(value: Array, lane: Index) -> Array:
    """Returns the value that another lane holds, with a shuffle."""
    if not compiling_mosaic():
        return value[lane]

    def write(out: list[str], value: str, lane: str) -> str:
        return f"shfl.sync.idx.b32 {out[0]}, {value}, {lane}, 31, -1;"

    return jnp.asarray(assemble(write, value, jnp.int32(lane), like=value))


def uniform(value: Array) -> Array:
    """Returns a scalar that all lanes share, in a way that lets ptxas know that they do.

    What is computed from it can then stay in uniform registers, where wgmma wants its descriptors.
    """
    return shuffle(value, 0) if compiling_mosaic() else value


def running_sum(value: Array, width: int = LANES) -> Array:
    """Returns the inclusive prefix sum within each group of `width` lanes, a power of two."""
    lane = lane_id()
    for bit in range(width.bit_length() - 1):
        earlier = shuffle(value, lane - (1 << bit))
        value += jnp.where(lane & (width - 1) >= 1 << bit, earlier, 0)
    return value


def ballot(flag: Array) -> Array:
    """Returns the int32 whose bit l is lane l's flag."""
    if not compiling_mosaic():
        return jnp.sum(flag.astype(jnp.int32) << lane_id(), dtype=jnp.int32)

    def write(out: list[str], flag: str) -> str:
        return f".reg .pred p; setp.ne.s32 p, {flag}, 0; vote.sync.ballot.b32 {out[0]}, p, -1;"

    return jnp.asarray(assemble(write, jnp.where(flag, jnp.int32(1), jnp.int32(0)), like=WORD))


def lanes() -> Lanes:
    """Returns the warp's lanes, for a `search`."""

    def count(flag: Array) -> Array:
        if not compiling_mosaic():
            return jnp.sum(flag, dtype=jnp.int32)
        return jnp.asarray(
            assemble(lambda out, x: f"popc.b32 {out[0]}, {x};", ballot(flag), like=WORD)
        )

    return Lanes(LANES, lambda table, index: readable(table)[index], lane_id(), count)


def prefetch(ref: Ref) -> None:
    """Prefetches a contiguous part of gmem into L2. Its size must be a multiple of 16 bytes."""

    def write(_: list[str], memory: str, lane: str) -> str:
        return f"""
            .reg .pred first; setp.eq.s32 first, {lane}, 0;
            @first cp.async.bulk.prefetch.L2.global [{memory}], {ref.size * ref.dtype.itemsize};
        """

    if compiling_mosaic():
        assemble(write, ref, lane_id())


def read_tokens(ref: Ref, rows: Array, column: Array, ahead: int) -> Array:
    """Reads `ref[rows, column]` in gmem, as float32. Rows past the end read the last row.

    It also prefetches into L2 the elements that lie `ahead` rows further on, or back.
    """
    size, last = ref.dtype.itemsize, len(ref) - 1

    def write(_: list[str], memory: str, row: str, column: str) -> str:
        return f"""
            .reg .b64 at; mad.wide.s32 at, {row}, {size * ref.shape[1]}, {memory};
            mad.wide.s32 at, {column}, {size}, at; prefetch.global.L2 [at];
        """

    if compiling_mosaic():
        assemble(write, ref, jnp.clip(rows + ahead, 0, last), column)
    return jnp.asarray(read(ref, jnp.minimum(rows, last), column))


def blank_rows(
    ref: Ref, rows: tuple[Array, Array], first: Index, width: int, nan: Array | bool = False
) -> None:
    """Sets `ref[rows[0] : rows[1], first:][:width]` in gmem to 0, or to NaN if `nan`.

    The elements must have 16 bits, and each lane stores 8 of them at a time.
    """
    bits = jnp.where(nan, jnp.int32(-1), jnp.int32(0))  # All ones are NaN in any float type.

    def write(_: list[str], memory: str, row: str, column: str, end: str, bits: str) -> str:
        return f"""
            .reg .pred live; .reg .b64 at;
            setp.lt.s32 live, {column}, {end}; mad.wide.s32 at, {row}, {2 * ref.shape[1]}, {memory};
            mad.wide.s32 at, {column}, 2, at;
            @live st.global.v4.b32 [at], {vector([bits] * 4)};
        """

    def fill(row: Array, _: None) -> None:
        def fill_columns(i: Array, _: None) -> None:
            column = first + 8 * (i * LANES + lane_id())
            assemble(write, ref, row, column, jnp.int32(first + width), bits, stores=True)

        if compiling_mosaic():
            lax.fori_loop(jnp.int32(0), cdiv(width, 8 * LANES), fill_columns, None)
        else:
            ref[row, pl.ds(first, width)] = jnp.full(width, jnp.where(nan, jnp.nan, 0), ref.dtype)

    lax.fori_loop(*rows, fill, None)


def zero_padding(batch: Batch, program: Array, programs: int, *refs: Ref) -> None:
    """Zeroes this program's share of the rows past the batch's tokens."""
    share = cdiv(len(refs[0]) - batch.tokens, programs)
    first = batch.tokens + program * share
    for ref in refs:
        blank_rows(ref, (first, jnp.minimum(first + share, len(ref))), 0, ref.shape[1])
