"""`sinks` and `soft_cap`. `tests/transforms/test_attention_options.py` has their gradients."""

import numpy as np
import pytest

import recurrent_jax as rj
from tests import oracles
from tests.attention import EXTREME_SINKS, LARGEST, assert_attends, assert_padding, unseen
from tests.support import BF16, F16, F32, FP8, jitted, normal, pad_rows, page_table, row_slices

slow = pytest.mark.slow


def assert_attends_beside_sinks(out, lse, expected, dtype):
    """An LSE that is all sink may be of any size, and is held to float32's rounding."""
    huge = np.abs(expected[1]) > 1e4
    np.testing.assert_allclose(np.asarray(lse)[huge], expected[1][huge], rtol=3e-7)
    rest = np.where(huge, 0, lse), np.where(huge, 0, expected[1])
    assert_attends(out, rest[0], (expected[0], rest[1]), dtype)


@pytest.mark.parametrize("soft_cap", [1.5, pytest.param(LARGEST, marks=slow)])
def test_dense(backend, soft_cap):
    """The first three queries see no key, so their LSEs are the sinks."""
    rng = np.random.default_rng(0)
    q, (k, v) = 2 * normal(rng, 2, 12, 8, 16), normal(rng, 2, 2, 9, 2, 16)
    call = jitted(rj.attention, soft_cap=soft_cap, return_lse=True, backend=backend)
    for sinks in (2 * normal(rng, 8), EXTREME_SINKS):
        out, lse = call(q, k, v, sinks=sinks)
        for i in range(2):
            expected = oracles.attention(q[i], k[i], v[i], sinks=sinks, soft_cap=soft_cap)
            assert_attends_beside_sinks(out[i], lse[i], expected, F32)


@slow
@pytest.mark.covering("dtype", backend=["pallas"])
@pytest.mark.covering("backend")
@pytest.mark.parametrize(
    ("dtype", "has_sinks", "options"),
    [
        (F16, True, {"window": 40, "causal": False}),
        (F32, False, {"soft_cap": 30.0, "scale": 3.0}),
    ],
)
def test_packed(backend, dtype, has_sinks, options):
    rng = np.random.default_rng(1)
    lengths, key_lengths = [70, 0, 1, 7, 4, 1], [70, 6, 300, 3, 0, 0]
    capacity = rj.Capacity(tokens=90, key_tokens=400, requests=7)
    q = pad_rows(normal(rng, sum(lengths), 6, 32, dtype=dtype), 90)
    k, v = (pad_rows(x, 400) for x in normal(rng, 2, sum(key_lengths), 2, 32, dtype=dtype))
    sinks = normal(rng, 6, dtype=BF16) + BF16.type(3) if has_sinks else None
    plan = rj.plan_batch(lengths, key_lengths=key_lengths, capacity=capacity)

    call = jitted(rj.packed_attention, return_lse=True, backend=backend, **options)
    out, lse = call(q, k, v, plan, sinks=sinks)

    assert_padding(out, lse, sum(lengths))
    for rows, keys in zip(row_slices(lengths), row_slices(key_lengths), strict=True):
        if rows.stop > rows.start:
            expected = oracles.attention(q[rows], k[keys], v[keys], sinks=sinks, **options)
            assert_attends(out[rows], lse[:, rows], expected, dtype)


@slow
@pytest.mark.covering("lengths", backend=["pallas"])
@pytest.mark.covering("backend")
@pytest.mark.parametrize(
    ("lengths", "cache_dtype", "window"), [((40, 1, 4, 1), FP8, 700), ((1, 1, 1, 1), BF16, None)]
)
def test_paged(backend, lengths, cache_dtype, window):
    """The long requests' keys are split, and the last request has only holes."""
    rng, computed = np.random.default_rng(2), (3, 1100, 900, 20)
    totals = np.add(lengths, computed)
    paging = {"pages": 140, "page_size": 16, "pages_per_request": 90}
    capacity = rj.Capacity(tokens=50, requests=5, tokens_per_request=max(lengths), **paging)
    table = page_table(rng, totals, 16, 140)
    table[-1] = [-1, -1]
    plan = rj.plan_batch(lengths, computed=computed, page_table=table, capacity=capacity)
    scales = {"k_scale": 4.0, "v_scale": 0.5} if cache_dtype == FP8 else {}
    q = pad_rows(normal(rng, sum(lengths), 8, 64, dtype=BF16), 50)
    caches, requests = np.full((2, 140, 16, 2, 64), np.nan, cache_dtype), []
    for rows, total, row in zip(row_slices(lengths), totals, table, strict=True):
        column, offset = np.divmod(np.arange(total), 16)
        page, kv = np.array(row)[column], normal(rng, 2, total, 2, 64, dtype=cache_dtype)
        stored = (page >= 0) & (np.arange(total) >= unseen(len(q[rows]), total, window))
        caches[:, page[stored], offset[stored]] = kv[:, stored]
        k, v = (x.astype(F32) * scales.get(f"{n}_scale", 1) for n, x in zip("kv", kv, strict=True))
        requests.append((rows, k, v, page >= 0))
    options = {"window": window, "soft_cap": 3.0}
    call = jitted(rj.paged_attention, return_lse=True, backend=backend, **options, **scales)

    for sinks in (7 + normal(rng, 8), EXTREME_SINKS):  # 7 weighs about as much as 1000 keys.
        out, lse = call(q, *caches, plan, sinks=sinks)
        assert_padding(out, lse, sum(lengths))
        for rows, k, v, present in requests:
            expected = oracles.attention(q[rows], k, v, sinks=sinks, present=present, **options)
            assert_attends_beside_sinks(out[rows], lse[:, rows], expected, BF16)


@pytest.mark.gpu
@pytest.mark.mosaic
@pytest.mark.parametrize(("lengths", "cache_dtype"), [((40, 1, 4, 1), FP8), ((1, 1, 1, 1), BF16)])
def test_paged_on_mosaic(lengths, cache_dtype):
    test_paged("mosaic", lengths, cache_dtype, window=None)
