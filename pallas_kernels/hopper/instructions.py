"""What Hopper kernels need beyond Pallas. Each has a plain twin, for the interpreter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.hopper.launch import STRIP
from pallas_kernels.hopper.ptx import (
    COLUMN,
    PLAIN,
    SCALAR,
    SWIZZLED,
    TILE,
    WORD,
    address,
    as_tile,
    assemble,
    inline,
    numbered,
    ptx,
    ptx_type,
    registers,
    shared_address,
    thread,
    vector,
    words,
)
from pallas_kernels.launch import Ref, compiling_mosaic
from pallas_kernels.tiles import Index

ROWS = 64
_SWIZZLED_ROWS = 0x40000040  # A descriptor's top half: 128-byte rows, in groups of 8.
_FIRST_FREE_BARRIER = 8  # Mosaic takes the lower ones.


def filled(value: float, width: int | None = None, dtype: DTypeLike = jnp.float32) -> Array:
    """A tile, or without a width a column."""
    shape, layout = ((ROWS,), COLUMN) if width is None else ((ROWS, width), TILE)
    return jnp.asarray(plgpu.layout_cast(jnp.full(shape, value, dtype), layout))


def row_numbers() -> Array:
    return jnp.asarray(plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=COLUMN))


def column_numbers(width: int) -> tuple[Array, Array]:
    """A tile and a column that add up to each element's column number.

    The tile is the same in all threads, so it takes no registers. The column, which is less than 8,
    is each thread's own: move it to the other side of a comparison.
    """
    if not compiling_mosaic():
        return lax.broadcasted_iota(jnp.int32, (ROWS, width), 1), filled(0, dtype=jnp.int32)

    def constants() -> Any:
        word = mgpu.utils.dtype_to_ir_type(jnp.int32)
        numbers = [mgpu.c(i // 4 * 8 + i % 2, word) for i in range(width // 2)]
        return as_tile(numbers, jnp.int32, width)

    def own() -> Any:
        code = "mov.b32 $0, %laneid; and.b32 $0, $0, 3; shl.b32 $0, $0, 1;"
        (offset,) = ptx(code, results=1)
        return mgpu.FragmentedArray.splat(offset, (ROWS,), COLUMN.to_mgpu(), is_signed=True)

    tile, column = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((ROWS, width), (ROWS,)))
    return inline(constants, [], tile, TILE)(), inline(own, [], column, COLUMN)()


def across(column: Array, width: int) -> Array:
    return lax.broadcast_in_dim(column, (ROWS, width), (0,))


def widen(tile: Array) -> Array:
    """bfloat16 to float32, in one instruction for each element."""
    if not compiling_mosaic():
        return tile.astype(jnp.float32)

    def write(out: list[str], pairs: list[str]) -> str:
        return "".join(
            f"shl.b32 {out[2 * i]}, {pair}, 16; and.b32 {out[2 * i + 1]}, {pair}, 0xffff0000;"
            for i, pair in enumerate(pairs)
        )

    return jnp.asarray(assemble(write, tile, like=jax.ShapeDtypeStruct(tile.shape, jnp.float32)))


def afresh(number: Array) -> Array:
    """The same number. What is computed from it is not hoisted out of its loop, into registers."""
    if not compiling_mosaic():
        return number
    return jnp.asarray(assemble(lambda out, x: f"mov.b32 {out[0]}, {x};", number, like=WORD))


def any_above(tile: Array, limit: Array) -> Array:
    """Whether any element exceeds its row's limit, among at least this warp's rows."""
    if not compiling_mosaic():
        return jnp.any(tile > limit[:, None])

    def write(out: list[str], tile: list[str], limit: list[str]) -> str:
        code = ".reg .pred p; mov.pred p, 0;"
        code += "".join(
            f"setp.gt.or.f32 p, {x}, {limit[i // 2 % 2]}, p;" for i, x in enumerate(tile)
        )
        return f"{code} vote.sync.ballot.b32 {out[0]}, p, -1;"

    return jnp.asarray(assemble(write, tile, limit, like=WORD)) != 0


def load_tile(ref: Ref) -> Array:
    """An operand of 64 rows, which may be held as two axes."""
    if not compiling_mosaic():
        return _matrix(ref)

    def emit(memory: Any) -> Any:
        return mgpu.FragmentedArray.load_tiled(_tiled(memory), swizzle=128, layout=TILE.to_mgpu())

    like = jax.ShapeDtypeStruct((ROWS, ref.shape[0] * STRIP), ref.dtype)
    return jnp.asarray(inline(emit, [SWIZZLED], like, TILE)(ref))


def load_matrix(ref: Ref) -> Array:
    """Plain memory of 64 rows, as a tile."""
    return jnp.asarray(plgpu.load(ref, layout=TILE, optimized=False))


def load_column(ref: Ref) -> Array:
    return jnp.asarray(plgpu.load(ref, layout=COLUMN, optimized=False))


def load_row(ref: Ref, first: Index = 0, width: int | None = None) -> Array:
    """The tile whose every row is `ref[first:][:width]`, for float32 in shared memory."""
    width = width or ref.shape[0]
    if not compiling_mosaic():
        return jnp.broadcast_to(ref[pl.ds(first, width)], (ROWS, width))

    def write(out: list[str], at: str) -> str:
        return "".join(
            f"ld.shared.v2.b32 {vector(out[i : i + 2])}, [{at} + {8 * i}];"
            f"mov.b32 {out[i + 2]}, {out[i]}; mov.b32 {out[i + 3]}, {out[i + 1]};"
            for i in range(0, len(out), 4)
        )

    like = jax.ShapeDtypeStruct((ROWS, width), jnp.float32)
    at = shared_address(ref) + 8 * (thread() & 3) + 4 * first
    return jnp.asarray(assemble(write, at, like=like))


def copy_rows(strip: Ref, ref: Ref, row: Array, first: Array, count: Array) -> None:
    """`ref[row:, first:]` in global memory takes the first rows of a strip.

    A proxy fence follows its reads, so the strip can then be released to TMA. Placed after the
    stores to global memory, that fence would wait for them.
    """
    if not compiling_mosaic():
        index = jnp.where(row_numbers() < count, row + row_numbers(), -1)
        store_rows(ref, index, strip[...], first)
        return
    pitch, own, piece = 2 * ref.shape[1], thread() >> 3, thread() & 7

    def write(_: list[str], memory: str, at: str, row: str, column: str, left: str) -> str:
        code = f"""
            .reg .pred live; .reg .b64 to; .reg .b32 x<16>;
            mad.wide.s32 to, {row}, {pitch}, {memory}; mad.wide.s32 to, {column}, 2, to;
        """
        pieces = [vector([f"x{4 * i + j}" for j in range(4)]) for i in range(4)]
        for i, x in enumerate(pieces):
            code += f"ld.shared.v4.b32 {x}, [{at} + {2048 * i}];"
        code += "fence.proxy.async.shared::cta;"
        for i, x in enumerate(pieces):
            code += f"setp.gt.s32 live, {left}, {16 * i};"
            code += f"@live st.global.v4.b32 [to + {16 * i * pitch}], {x};"
        return code

    at = shared_address(strip, SWIZZLED) + 128 * own + 16 * (piece ^ (own & 7))
    assemble(write, ref, at, row + own, first + 8 * piece, count - own, stores=True)


def fence() -> None:
    """Orders a thread's loads and stores in shared memory before later copies and products."""
    if compiling_mosaic():
        _run("fence.proxy.async.shared::cta;")


class Columns(NamedTuple):
    """Some of an operand's, in multiples of 16. A part, or a left operand, must be of one strip."""

    operand: Ref
    first: Index
    width: int

    def values(self) -> Array:
        return lax.dynamic_slice_in_dim(_matrix(self.operand), self.first, self.width, axis=1)


def multiply(
    total: Array | None,
    pairs: Sequence[tuple[Array | Columns, Ref | Columns]],
    *,
    transposed: bool = False,
) -> Array:
    """Starts total + Σ a·b, or Σ a·bᵀ, of tiles a and operands b. None is a total of zero.

    The result must pass through `finish` before any other use. Mosaic's own `wgmma` would copy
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


def settle(*values: Array) -> tuple[Array, ...]:
    """Computes the values here. ptxas serialises products if an accumulator is made among them."""
    return tuple(lax.optimization_barrier(values))


def finish(pending: int, *values: Array) -> tuple[Array, ...]:
    """Waits for all products but the `pending` latest, and holds back every use of `values`."""
    if not compiling_mosaic():
        return values
    values = lax.optimization_barrier(values) if len(values) > 1 else values
    plgpu.wgmma_wait(pending)
    return tuple(lax.optimization_barrier(values))


def await_turn(consumer: Array) -> None:
    """Consumers take turns to start products, so that one multiplies while the other is busy."""
    _barrier("bar.sync", consumer)


def pass_turn(consumer: Array) -> None:
    _barrier("bar.arrive", 1 - consumer)


def meet() -> None:
    """Waits for the other warps of the warpgroup, and for what they stored."""
    if compiling_mosaic():
        inline(mgpu.utils.warpgroup_barrier, [])()


def load_rows(ref: Ref, row: Array, first: Array, width: int) -> Array:
    """`ref[row, first:][:width]` in global memory, as a 16-bit tile; negative rows give zeros."""
    if not compiling_mosaic():
        return jnp.where(row[:, None] >= 0, ref[:, pl.ds(first, width)][row], 0)

    def write(out: list[str], memory: str, rows: list[str], column: str) -> str:
        code = ".reg .pred live; .reg .b64 at;"
        for half, row in enumerate(rows):
            code += f"""
                setp.ge.s32 live, {row}, 0; mad.wide.s32 at, {row}, {2 * ref.shape[1]}, {memory};
                mad.wide.s32 at, {column}, 2, at;
            """
            for i, word in enumerate(out[half::2]):
                code += f"mov.b32 {word}, 0; @live ld.global.nc.b32 {word}, [at + {16 * i}];"
        return code

    like = jax.ShapeDtypeStruct((ROWS, width), ref.dtype)
    return jnp.asarray(assemble(write, ref, row, first + 2 * (thread() & 3), like=like))


def store_rows(ref: Ref, row: Array, tile: Array, first: Array | int = 0) -> None:
    """`ref[row, first:][:width] = tile` in global memory, for a 16-bit tile; negative rows skip."""
    width = tile.shape[1]
    if not compiling_mosaic():
        _each_row(row, lambda i, at: ref.__setitem__((at, pl.ds(first, width)), tile[i]))
        return

    def emit(memory: Any, first: Any, row: Any, tile: Any) -> None:
        for index, pairs in zip(row.registers.flat, tile.registers.reshape(-1, 2).T, strict=True):
            # Neighbouring threads swap halves, so that four of them fill a 32-byte sector.
            code = f"""
                .reg .pred live, odd; .reg .b32 lane, a, b, c; .reg .b64 at;
                setp.ge.s32 live, $1, 0;
                mov.b32 lane, %laneid; and.b32 a, lane, 1; setp.ne.b32 odd, a, 0;
                and.b32 b, lane, 2; shl.b32 b, b, 1; mad.lo.s32 a, a, 8, b; add.s32 a, a, $2;
                mad.wide.s32 at, $1, {2 * ref.shape[1]}, $0; mad.wide.s32 at, a, 2, at;
            """
            for i in range(0, len(pairs), 2):
                low, high = f"${3 + i}", f"${4 + i}"
                code += f"""
                    selp.b32 c, {low}, {high}, odd; shfl.sync.bfly.b32 c, c, 1, 31, -1;
                    selp.b32 a, c, {low}, odd; selp.b32 b, {high}, c, odd;
                    @live st.global.v2.b32 [at + {16 * i}], {{a, b}};
                """
            ptx(code, address(memory), index, *registers(first), *pairs)

    inline(emit, [PLAIN, SCALAR, COLUMN, TILE])(ref, jnp.int32(first), row, tile)


def store_each(ref: Ref, index: Array, column: Array) -> None:
    """`ref[index] = column` in global memory, for float32; negative indices skip."""
    if not compiling_mosaic():
        _each_row(index, lambda i, at: ref.__setitem__(at, column[i]))
        return

    def emit(memory: Any, index: Any, column: Any) -> None:
        code = """
            .reg .pred live; .reg .b64 at; setp.ge.s32 live, $1, 0;
            mad.wide.s32 at, $1, 4, $0; @live st.global.b32 [at], $2;
        """
        for pair in zip(index.registers.flat, column.registers.flat, strict=True):
            ptx(code, address(memory), *pair)

    inline(emit, [PLAIN, COLUMN, COLUMN])(ref, index, column)


def keep_rows(*parts: tuple[Ref, Index, Index]) -> None:
    """Zeroes each (operand, low, high) outside rows [low, high). Two consumers may, at once."""
    for part in parts:
        _keep_rows(*part)
    if compiling_mosaic():
        plgpu.commit_smem()


def _keep_rows(ref: Ref, low: Index, high: Index) -> None:
    strips, rows, _ = ref.shape
    if not compiling_mosaic():
        row = lax.broadcasted_iota(jnp.int32, ref.shape, 1)
        ref[...] = jnp.where((row >= low) & (row < high), ref[...], 0)
        return

    def emit(memory: Any, low: Any, high: Any) -> None:
        # Swizzling stays within a row. Each round takes 16 rows.
        code = """
            .reg .pred drop; .reg .b32 row, at, x, zero; mov.b32 zero, 0; cvt.u32.u64 at, $0;
            mov.b32 x, %tid.x; bfe.u32 row, x, 3, 4; and.b32 x, x, 127; mad.lo.s32 at, x, 16, at;
        """
        stride = memory.type.get_strides_and_offset()[0][0] // STRIP
        for first in range(0, rows, 16):
            code += f"""
                add.s32 x, row, {first}; setp.lt.s32 drop, x, $1; setp.ge.or.s32 drop, x, $2, drop;
            """
            for row in range(first, strips * stride, stride):
                code += f"@drop st.shared.v4.b32 [at + {128 * row}], {{zero, zero, zero, zero}};\n"
        ptx(code, address(memory), low.registers.item(), high.registers.item())

    inline(emit, [SWIZZLED, SCALAR, SCALAR])(ref, jnp.int32(low), jnp.int32(high))


def claim(counter: Ref, last: Array, programs: int) -> Array:
    """The producer's next item. Program p starts with item p, and the counter with 0."""
    if not compiling_mosaic():
        return last + programs

    def emit(memory: Any) -> Any:
        code = """
            .reg .pred first; .reg .b32 lane; mov.b32 lane, %laneid; setp.eq.b32 first, lane, 0;
            mov.b32 $0, 0; @first atom.global.add.u32 $0, [$1], 1;
            shfl.sync.idx.b32 $0, $0, 0, 31, -1;
        """
        (value,) = ptx(code, address(memory), results=1)
        return mgpu.FragmentedArray.splat(value, (), is_signed=True)

    return jnp.asarray(inline(emit, [PLAIN], last, SCALAR)(counter)) + programs


def _matrix(ref: Ref) -> Array:
    return jnp.concatenate(list(ref[...].reshape(ref.shape[0], -1, STRIP)), axis=1)


def _tiled(memory: Any) -> Any:
    """An operand as Mosaic's `[rows / 8, strips, 8, 64]`."""
    if memory.type.rank == 4:
        memory = mgpu.memref_fold(memory, 1, 2)
    return mgpu.memref_transpose(mgpu.memref_unfold(memory, 1, (None, 8)), (1, 0, 2, 3))


def _barrier(instruction: str, consumer: Array) -> None:
    if compiling_mosaic():
        _run(f"{instruction} $0, 256;", _FIRST_FREE_BARRIER + consumer)


def _run(code: str, *scalars: Array) -> None:
    def emit(*values: Any) -> None:
        ptx(code, *(value.registers.item() for value in values))

    inline(emit, [SCALAR] * len(scalars))(*scalars)


def _each_row(index: Array, body: Callable[[Array, Array], None]) -> None:
    lax.fori_loop(0, ROWS, lambda i, _: pl.when(index[i] >= 0)(lambda: body(i, index[i])), None)
