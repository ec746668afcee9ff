"""Each primitive that the writer translates: compiled without a GPU, and run on one.

On a GPU the standard is Pallas's interpreter, which gets the same jaxpr.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from benchmarks import offline
from pallas_kernels.common import intrinsics, maths, versions
from pallas_kernels.common.indexing import iota
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.primitives import RULES
from pallas_kernels.triton_lib.tiles import Axis, block, load, span, store
from tests.support import BF16, F16, F32, FP8, distance, normal

I32, SIZE = np.dtype(np.int32), 16
AWKWARD = {
    "float": [
        np.nan,
        np.inf,
        -np.inf,
        0,
        -0.0,
        1,
        -1,
        0.5,
        -2.5,
        3,
        7.25,
        -40,
        60,
        2**-10,
        300,
        -9e3,
    ],
    "int": [0, 1, -1, 2, -2, 3, -3, 7, -7, 8, -8, 100, -101, 65537, 2**31 - 1, -(2**31) + 1],
}


def pairs(dtype):
    """Two tiles that hold every pair of awkward values."""
    values = np.array(AWKWARD["int" if dtype == I32 else "float"]).astype(dtype)
    return np.tile(values[:, None], (1, SIZE)), np.tile(values, (SIZE, 1))


def on_tiles(fn, *arrays):
    """`fn` of whole arrays, as a kernel of one program. It returns a list."""

    def whole(ref):
        return [block(0, size, size) for size in ref.shape]

    def kernel(_, operands, results):
        values = fn(*(load(ref, *whole(ref)) for ref in operands))
        for ref, value in zip(results, values, strict=True):
            store(ref, *whole(ref), value=value)

    types = jax.eval_shape(fn, *arrays)
    results = [jax.ShapeDtypeStruct(x.shape or (1,), x.dtype) for x in types]
    outputs = {"results": results}
    found = launch(
        kernel, name="probe", inputs={"operands": arrays}, outputs=outputs, programs=1, warps=4
    )
    return found["results"]


def comparisons(a, b):
    return [a == b, a != b, a < b, a <= b, a > b, a >= b]


def arithmetic(a, b):
    extremes = jnp.maximum(a, b), jnp.minimum(a, b), jnp.maximum(a, 2), jnp.where(a < b, 1, b)
    return [a + b, a - b, a * b, -a, jnp.abs(a), a**2, *extremes, *comparisons(a, b)]


def on_integers(a, b):
    one, seven = jnp.int32(1), jnp.int32(-7)
    quotients = lax.div(a, jnp.where(b == 0, one, b)), lax.div(a, jnp.int32(4)), lax.div(seven, 2)
    return [*arithmetic(a, b), *quotients, a & b, a | b, a ^ b, ~a, a >> 1, a >> 16]


def on_booleans(a, b):
    p, q = a > 0, b > 0
    return [p & q, p | q, p ^ q, ~p, p == q, p.astype(F32), p.astype(I32), jnp.where(p, q, True)]


def special(a, b):
    functions = jnp.exp, jnp.exp2, jnp.log, jnp.log2, jnp.log1p, jnp.ceil, lax.rsqrt, lax.logistic
    scalar = jnp.sum(jnp.where(a == 3, a, 0)) / 16
    return [a / b, lax.reciprocal(a), jnp.tanh(a), *(f(x) for f in functions for x in (a, scalar))]


def with_intrinsics(a, b):
    kept = lax.optimization_barrier(a.astype(BF16)).astype(F32)
    bits = lax.bitcast_convert_type(a, I32)
    negative = lax.bitcast_convert_type(bits | -(2**31), F32)
    exact = kept, intrinsics.relu(a), bits >> 16, negative
    return [maths.fma(a, b, a), intrinsics.approximate_log2(a), maths.softplus(a), *exact]


def quick_tanh(a, _):
    return [intrinsics.approximate_tanh(a)]


def casts(a, _):
    return [a.astype(dtype) for dtype in (F32, BF16, F16, I32, bool)]


def reductions(a, b):
    """The last columns of `b` hold no NaN."""
    reduced = (f(b, axis=axis) for f in (jnp.max, jnp.min) for axis in (0, 1, None))
    small = jnp.where(jnp.abs(a) < 8, a, 0)
    sums = jnp.sum(b, 0), jnp.sum(small), jnp.cumsum(small, 0), lax.cumsum(small, 0, reverse=True)
    return [*reduced, *sums, jnp.max(jnp.where(a < 0, a, -1))]


def shapes(a, b):
    row, column = jnp.max(b, axis=0), iota(SIZE).astype(a.dtype)
    spread = jnp.broadcast_to(row, a.shape)
    return [
        *(a.T, spread, spread.T, jnp.sum(spread, axis=0), a.reshape(4, 64), spread.reshape(-1)),
        *(row.reshape(SIZE, 1), row[None, :].squeeze(0), jnp.full((2, 4), 3, a.dtype).T),
        lax.broadcasted_iota(I32, (4, 8), 0),
        jnp.transpose(a.reshape(2, 8, SIZE), (2, 0, 1)),
        row[:, None] - column[None, :],
    ]


def control(a, b):
    count = jnp.max(jnp.where(a == 7, a, 0))

    def swap(i, carry):
        return carry[1], carry[0] + i, carry[2]

    def collatz(carry):
        x, steps = carry
        return jnp.where(x & 1 == 0, lax.div(x, 2), 3 * x + 1), steps + 1

    def count_up(first):
        return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, c[1] + c[0]), (first, 0))

    return [
        *lax.fori_loop(-count, count, swap, (a, jnp.zeros_like(a), b)),
        *lax.fori_loop(count, -count, swap, (a, b, b)),
        *lax.fori_loop(2, 5, swap, (a, b, b)),
        lax.fori_loop(0, count, lambda _, carry: (2 * carry[0], carry[0]), (b, b))[1],
        *lax.while_loop(lambda carry: carry[0] != 1, collatz, (count, 0)),
        *count_up(count - 3),
        *count_up(count + 3),
        *(lax.cond(count > n, lambda: a - b, lambda: jnp.ones_like(a)) for n in (0, 9)),
    ]


CASES = {
    f"{fn.__name__}-{dtype}": (fn, dtype)
    for fn, dtypes in {
        arithmetic: (F32, BF16, F16),
        on_integers: (I32,),
        on_booleans: (I32,),
        special: (F32, BF16),
        quick_tanh: (F32,),
        with_intrinsics: (F32,),
        casts: (F32, BF16, F16, I32),
        reductions: (F32, BF16, I32),
        shapes: (F32, I32),
        control: (I32,),
    }.items()
    for dtype in dtypes
}


def masked_update(source, target):
    """Adds rows 1, 2 and 5 of `source` to the wider `target`. Absent elements read as −3."""

    def kernel(program, source, target):
        rows, columns = span(2 * program - 1, 2, 6), span(0, 8, 5)
        rows = Axis(rows.index, rows.valid & (rows.index > 0))
        tile = load(source, rows, columns, other=-3) + load(target, rows, span(0, 8, 7))
        target.finish_reads()
        pl.when(program != 2)(lambda: store(target, rows, span(0, 8, 7), value=tile + source[0, 1]))
        store(target, 0, program, value=program, where=program > 1)

    inputs, outputs = {"source": source}, {"target": target}
    return launch(kernel, name="probe", inputs=inputs, outputs=outputs, programs=4, warps=1)


def product(a, b):
    return [maths.dot(a, b), maths.dot(a.T, b.T)]


def programs():
    square = np.ones((32, 32), F32)
    yield from ((lambda *x, fn=fn: on_tiles(fn, *x), pairs(dtype)) for fn, dtype in CASES.values())
    yield masked_update, (np.ones((6, 5), F32), np.ones((7, 7), F32))
    yield lambda *x: on_tiles(product, *x), (square, square)


def kernels_of(fn, *arrays, target=offline.H100):
    with offline.tracing_for(target):
        return offline.triton_kernels(jax.make_jaxpr(fn)(*arrays))


def interpreted(fn, *arrays):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(lambda *x: fn(*x))(*arrays))


def test_these_tests_use_every_rule():
    with jax.default_device(jax.devices("cpu")[0]):
        equations = [e for fn, x in programs() for e in versions.equations(jax.make_jaxpr(fn)(*x))]
    used = {e.primitive.name for e in equations} | {e.params.get("name") for e in equations}
    assert set(RULES) - used <= {"broadcast_to", "log2"}  # Not primitives in every JAX.


@pytest.mark.slow
@pytest.mark.triton
def test_every_rule_compiles():
    for fn, arrays in programs():
        (kernel,) = kernels_of(fn, *arrays)
        assert offline.cubin(kernel).asm["cubin"]


@pytest.mark.triton
def test_a_carry_that_starts_as_another_and_then_follows_it_keeps_its_loop():
    def lagging(a):
        return [lax.fori_loop(0, 5, lambda _, carry: (2 * carry[0], carry[0]), (a, a))[1]]

    (kernel,) = kernels_of(lambda a: on_tiles(lagging, a), np.ones(SIZE, F32))
    assert "scf.for" in offline.cubin(kernel).asm["ttir"]


def test_a_kernel_is_the_same_while_jit_is_disabled():
    arrays = np.ones((6, 5), F32), np.ones((7, 7), F32)
    expected = kernels_of(masked_update, *arrays), interpreted(masked_update, *arrays)["target"]
    with jax.disable_jit():
        assert kernels_of(lambda *x: masked_update(*x), *arrays) == expected[0]
        np.testing.assert_array_equal(masked_update(*arrays)["target"], expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_primitive_gives_what_the_interpreter_does(case):
    fn, dtype = CASES[case]
    a, b = pairs(dtype)
    got = jax.device_get(jax.jit(lambda *x: on_tiles(fn, *x))(a, b))
    if fn is special:  # JAX's own 16-bit exp2 rounds the exponent, and is 10% off.
        a, b = a.astype(F32), b.astype(F32)
    expected = interpreted(lambda *x: on_tiles(fn, *x), a, b)
    for n, (x, y) in enumerate(zip(got, expected, strict=True)):
        if fn in (special, with_intrinsics):  # XLA's exp2 is good to 4e-6 at 60.
            close = {"rtol": 5e-6 if dtype == F32 else 2**-7, "atol": 2**-100}
            np.testing.assert_allclose(
                x.astype(F32), y.astype(dtype).astype(F32), **close, err_msg=str(n)
            )
        elif fn is quick_tanh:
            np.testing.assert_allclose(x, y, rtol=2**-11)
        else:
            np.testing.assert_array_equal(x.astype(np.float64), y.astype(np.float64), str(n))


@pytest.mark.gpu
def test_every_fp8_value_widens_as_in_the_interpreter():
    values = np.arange(256, dtype=np.uint8).view(FP8)
    (got,) = jax.jit(lambda x: on_tiles(lambda x: [x.astype(F16)], x))(values)
    np.testing.assert_array_equal(got, values.astype(F16))


def test_masked_accesses_touch_only_the_elements_that_exist():
    source, target = normal(np.random.default_rng(0), 2, 7, 7)
    source, expected = source[:6, :5], target.copy()
    for row in (1, 2, 5):
        expected[row] += np.pad(source[row], (0, 2), constant_values=-3) + source[0, 1]
    expected[0, 2:4] = 2, 3
    np.testing.assert_allclose(jax.jit(masked_update)(source, target)["target"], expected, 1e-5)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_products_are_as_exact_as_float32_and_keep_nan(dtype):
    a, b = normal(np.random.default_rng(0), 2, 64, 64, dtype=dtype)
    a[3, 5], b[7, 9] = np.nan, np.inf
    got, _ = jax.jit(lambda *x: on_tiles(product, *x))(a, b)
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float64) @ b.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.where(finite, 0, got), np.where(finite, 0, expected))
    assert distance(np.where(finite, got, 0), np.where(finite, expected, 0)) < 1e-6


def last_rows(array):
    """Copies the last row but one into the last."""

    def kernel(program, array):
        row, columns = program + len(array) - 1, block(0, 1024, 1024)
        store(array, row, columns, value=load(array, row - 1, columns))

    return launch(kernel, name="probe", inputs={}, outputs={"array": array}, programs=1, warps=4)


@pytest.mark.parametrize(("rows", "is_wide"), [(2**21 - 1, False), (2**21, True)])
def test_offsets_have_64_bits_from_2_to_the_31_elements(rows, is_wide):
    (kernel,) = kernels_of(lambda n: last_rows(jnp.full((rows, 1024), n, FP8)), 1.0)
    assert ("tl.int64" in kernel.code) == is_wide


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2**21 - 1, 2**21 + 2, 2**22 + 2])
def test_the_end_of_a_large_array_is_reached(rows):
    array = jax.jit(lambda: jnp.zeros((rows, 1024), jnp.uint8).at[-2].set(7))()
    array = jax.jit(last_rows, donate_argnums=0)(array)["array"]
    assert np.flatnonzero(array.max(axis=1)).tolist() == [rows - 2, rows - 1]
    assert (array[-1] == 7).all()


@pytest.mark.parametrize(
    ("fn", "name", "reason"),
    [
        (lambda a: jnp.sin(a), "sin", "no rule"),
        (lambda a: jnp.concatenate([a, a]), "concatenate", "no rule"),
        (lambda a: a + jnp.sum(iota(24)), "iota", r"powers of two, got \[24\]"),
        (lambda a: a + jnp.sum(iota(2**21)), "iota", "at most 1048576 elements"),
        (lambda a: lax.broadcast_in_dim(a, (16, 16, 2), (1, 0)), "broadcast_in_dim", "reorder"),
        (lambda a: a.astype(FP8), "convert_element_type", "saturates"),
        (lambda a: a.astype(jnp.float8_e5m2fnuz), "convert_element_type", "no float8_e5m2fnuz"),
        (lambda a: a.reshape(32, 8) @ a.reshape(8, 32), "dot_general", "sizes of 16"),
        (lambda a: lax.dot(a, a.astype(BF16)), "dot_general", "like floats"),
        (lambda a: lax.scan(lambda c, x: (c + x, None), a.sum(0), a)[0], "scan", "no arrays"),
        (lambda a: lax.select_n(a.astype(I32), a, -a, 2 * a), "select_n", "two cases"),
    ],
)
def test_what_cannot_be_written_is_named_with_its_line(fn, name, reason):
    line = f"kernels/test_writer.py:{fn.__code__.co_firstlineno}"
    with pytest.raises(NotImplementedError, match=f"probe: .*`{name}`.* {line}: .*{reason}"):
        kernels_of(lambda a: on_tiles(lambda a: [fn(a)], a), np.ones((SIZE, SIZE), F32))


@pytest.mark.parametrize("index", [0, (0, slice(None))])
def test_a_buffer_takes_an_index_for_every_axis(index):
    outputs = {"x": jnp.ones((2, 2))}
    with pytest.raises(IndexError, match="for each axis"):
        launch(lambda _, x: x[index], name="probe", inputs={}, outputs=outputs, programs=1, warps=1)


def test_the_source_names_its_arrays_and_its_lines():
    (kernel,) = kernels_of(masked_update, np.ones((6, 5), F32), np.ones((7, 7), F32))
    assert "tl.load(source_ptr" in kernel.code
    lines = {int(n) for n in re.findall(r"# kernels/test_writer.py:(\d+)", kernel.code)}
    assert len(lines) >= 5
    assert 0 < min(lines) - masked_update.__code__.co_firstlineno < 5
