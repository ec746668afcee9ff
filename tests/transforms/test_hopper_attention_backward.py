"""Attention's backward kernel on `mosaic`. Its interpreter is slow, so most cases need a GPU."""

import functools

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from tests.support import BF16, F16, F32, TOLERANCE, distance, normal, only, pad_rows, same_bits

pytestmark = [pytest.mark.transforms, pytest.mark.mosaic]
slow, gpu = pytest.mark.slow, pytest.mark.gpu


def pull(op, backend, arrays, cotangents):
    return jax.vjp(lambda x: op(**x, return_lse=True, backend=backend), arrays)[1](cotangents)[0]


def check(op, arrays, cotangents):
    """Compares with `xla` in float32, which is given zeros in place of NaN."""
    ours = jax.jit(functools.partial(pull, op, "mosaic")).trace(arrays, cotangents)
    assert "hopper_attention_dq" in str(ours.jaxpr)
    run = ours.lower().compile()
    got = run(arrays, cotangents)
    wide = jax.tree.map(lambda x: np.nan_to_num(x.astype(F32)), (arrays, cotangents))
    expected = jax.jit(functools.partial(pull, op, "xla"))(*wide)

    def by_tokens(name, x):
        return x[None] if name == "sinks" else x.reshape(-1, x.shape[-2] * x.shape[-1])

    errors = {n: distance(by_tokens(n, got[n]), by_tokens(n, expected[n])) for n in arrays}
    assert max(errors.values()) <= TOLERANCE[arrays["q"].dtype], errors
    return got, run


def operands(rng, rows, key_rows, heads, dims, dtype, sinks):
    arrays = {
        "q": normal(rng, *rows, heads[0], dims[0], dtype=dtype),
        "k": normal(rng, *key_rows, heads[1], dims[0], dtype=dtype),
        "v": normal(rng, *key_rows, heads[1], dims[1], dtype=dtype),
    }
    cotangents = normal(rng, *rows, heads[0], dims[1], dtype=dtype), normal(rng, *rows, heads[0])
    return arrays, {"sinks": normal(rng, heads[0])} if sinks else {}, cotangents


@pytest.mark.parametrize(
    ("lengths", "heads", "dims", "dtype", "sinks", "options"),
    [
        *only(
            slow,
            ((140, 0, 3), (2, 1), (80, 64), BF16, True, {}),
            ((70, 2), (1, 1), (256, 192), F16, False, {"soft_cap": 2.0, "window": 20}),
        ),
        *only(
            gpu,
            ((700, 0, 1, 129, 64, 300), (8, 2), (128, 128), BF16, False, {}),
            ((700, 0, 1, 129, 64, 300), (6, 6), (64, 64), F16, True, {"window": 100}),
            ((1, 2500, 63), (7, 1), (96, 96), BF16, False, {"causal": False, "window": 300}),
            ((515, 257), (4, 2), (256, 256), BF16, True, {"soft_cap": 5.0}),
            ((515, 257), (3, 3), (256, 128), BF16, False, {"window": 1}),
            ((515, 257), (4, 1), (192, 128), F16, False, {"causal": False}),
            ((17,) * 90, (32, 32), (64, 128), BF16, False, {"soft_cap": 1.0}),
        ),
    ],
)
def test_packed_documents(lengths, heads, dims, dtype, sinks, options):
    """The padding holds NaN."""
    rng, used = np.random.default_rng(0), sum(lengths)
    capacity = rj.Capacity(tokens=used + 9, requests=len(lengths) + 1)
    arrays, parameters, cotangents = operands(rng, (used,), (used,), heads, dims, dtype, sinks)
    arrays, (d_out, d_lse) = jax.tree.map(lambda x: pad_rows(x, used + 9), (arrays, cotangents))
    plan = rj.plan_batch(lengths, capacity=capacity)
    op = functools.partial(rj.packed_attention, plan=plan, **options)
    got, _ = check(op, arrays | parameters, (d_out, d_lse.T))
    assert not any(got[name][used:].any() for name in "qkv")


@pytest.mark.parametrize(
    ("size", "time", "key_time", "heads", "dim", "options"),
    [
        pytest.param(2, 40, 150, (1, 1), 64, {"window": 70}, marks=slow),
        *only(
            gpu,
            (3, 300, 77, (4, 4), 128, {"causal": False}),
            (3, 300, 77, (4, 2), 64, {}),
            (2, 100, 1000, (2, 1), 256, {"window": 200}),
            (5, 1100, 1100, (16, 8), 128, {}),
        ),
    ],
)
def test_dense_rows_with_any_number_of_keys(size, time, key_time, heads, dim, options):
    """Keys that no query sees hold NaN."""
    rng, shapes = np.random.default_rng(0), ((size, time), (size, key_time))
    arrays, _, (d_out, d_lse) = operands(rng, *shapes, heads, (dim, dim), BF16, sinks=False)
    unseen = max(0, key_time - time - options.get("window", key_time) + 1)
    arrays["k"][:, :unseen] = arrays["v"][:, :unseen] = np.nan
    cotangents = d_out, d_lse.swapaxes(1, 2)
    got, run = check(functools.partial(rj.attention, **options), arrays, cotangents)
    if jax.default_backend() == "gpu":
        assert all(same_bits(x, got[name]) for name, x in run(arrays, cotangents).items())
