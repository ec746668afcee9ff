import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized

import recurrent_jax as rj
from tests import oracles
from tests.attention import assert_attends, assert_padding, unseen
from tests.support import (
    BACKENDS,
    BF16,
    F16,
    F32,
    FP8,
    assert_close,
    jitted,
    normal,
    pad_rows,
    page_table,
    row_slices,
)

slow = pytest.mark.slow


@slow
class DenseTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(
        ({"time": 70, "keys": 150}, {"time": 1, "keys": 40}, {"time": 9, "keys": 4}),
        backend=BACKENDS,
    )
    def test_matches_formula(self, backend, time, keys):
        rng = np.random.default_rng(0)
        q, k, v = (
            normal(rng, 2, time, 4, 24),
            normal(rng, 2, keys, 2, 24),
            normal(rng, 2, keys, 2, 8),
        )
        k[:, : unseen(time, keys, 33)] = v[:, : unseen(time, keys, 33)] = np.nan
        call = self.variant(
            lambda *x: rj.attention(*x, window=33, return_lse=True, backend=backend)
        )
        out, lse = call(q, k, v)
        for i in range(2):
            assert_attends(out[i], lse[i], oracles.attention(q[i], k[i], v[i], window=33), F32)


@pytest.mark.parametrize("window", [None, 20])
def test_dense_without_causality(backend, window):
    q, k, v = normal(np.random.default_rng(1), 3, 1, 150, 2, 16)
    out = rj.attention(q, k, v, causal=False, window=window, scale=0.4, backend=backend)
    expected, _ = oracles.attention(q[0], k[0], v[0], causal=False, window=window, scale=0.4)
    assert_close(out[0], expected)


@slow
@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_dense_gradients_match_the_reference(backend):
    rng = np.random.default_rng(2)
    arrays = normal(rng, 1, 90, 4, 8), *normal(rng, 2, 1, 80, 2, 8)

    def gradients(backend):
        def loss(arrays):
            return (rj.attention(*arrays, window=11, backend=backend) ** 2).sum()

        return jax.jit(jax.grad(loss))(arrays)

    for got, expected in zip(gradients(backend), gradients("reference"), strict=True):
        assert_close(got, expected)


@pytest.mark.covering("heads", backend=["xla", "pallas"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "qk_dim", "v_dim", "dtype", "causal", "window"),
    [
        (4, 1, 128, 128, BF16, True, None),
        pytest.param(2, 2, 256, 128, BF16, True, 70, marks=slow),
        (6, 2, 20, 12, F32, False, 40),
        pytest.param(2, 1, 192, 128, F16, True, 1, marks=slow),
        pytest.param(3, 1, 80, 80, BF16, False, None, marks=slow),
        pytest.param(40, 1, 64, 64, F16, True, 200, marks=slow),
        pytest.param(2, 1, 256, 256, BF16, True, None, marks=slow),
        pytest.param(1, 1, 512, 512, BF16, True, None, marks=slow),
        pytest.param(2, 1, 128, 128, F32, True, 100, marks=slow),
        pytest.param(2, 1, 200, 256, F32, True, None, marks=slow),
    ],
)
def test_packed(backend, heads, kv_heads, qk_dim, v_dim, dtype, causal, window):
    rng = np.random.default_rng(3)
    lengths, key_lengths = [150, 0, 1, 7, 4, 33, 1], [150, 6, 300, 3, 0, 260, 0]
    capacity = rj.Capacity(tokens=210, key_tokens=730, requests=9)
    q = pad_rows(normal(rng, sum(lengths), heads, qk_dim, dtype=dtype), 210)
    k = pad_rows(normal(rng, sum(key_lengths), kv_heads, qk_dim, dtype=dtype), 730)
    v = pad_rows(normal(rng, sum(key_lengths), kv_heads, v_dim, dtype=dtype), 730)
    requests = list(zip(row_slices(lengths), row_slices(key_lengths), strict=True))
    for rows, keys in requests:
        hidden = unseen(len(q[rows]), len(k[keys]), window)
        k[keys][:hidden] = v[keys][:hidden] = np.nan
    options = {"causal": causal, "window": window}

    out, lse = jitted(rj.packed_attention, return_lse=True, backend=backend, **options)(
        q, k, v, rj.plan_batch(lengths, key_lengths=key_lengths, capacity=capacity)
    )

    chex.assert_type([out, lse], [dtype, F32])
    assert_padding(out, lse, sum(lengths))
    for rows, keys in requests:
        if rows.stop > rows.start:
            expected = oracles.attention(q[rows], k[keys], v[keys], **options)
            assert_attends(out[rows], lse[:, rows], expected, dtype)


@pytest.mark.covering("page_size", backend=["xla", "pallas"])
@pytest.mark.covering("lengths", "backend")
@pytest.mark.parametrize(
    ("lengths", "computed"),
    [((90, 1, 0, 5, 1, 1), (0, 700, 20, 200, 0, 31)), ((1, 0, 1, 1), (1100, 9, 0, 130))],
    ids=["mixed", "decode"],
)
@pytest.mark.parametrize(
    ("page_size", "heads", "dim", "dtype", "cache_dtype", "window"),
    [
        pytest.param(128, 8, 128, BF16, BF16, None, marks=slow),
        pytest.param(5, 6, 24, F32, F32, 150, marks=slow),
        (16, 4, 64, BF16, FP8, 300),
        pytest.param(64, 40, 96, F16, F16, 9, marks=slow),
        pytest.param(1, 2, 256, F16, FP8, None, marks=slow),
        pytest.param(256, 2, 32, F32, BF16, 400, marks=slow),
    ],
)
def test_paged(backend, lengths, computed, page_size, heads, dim, dtype, cache_dtype, window):
    rng = np.random.default_rng(4)
    totals = np.add(lengths, computed)
    width, pages = -(-1200 // page_size), 1400 // page_size + 8
    capacity = rj.Capacity(
        tokens=sum(lengths) + 9,
        requests=7,
        tokens_per_request=max(lengths),
        pages=pages,
        page_size=page_size,
        pages_per_request=width,
    )
    table = page_table(rng, totals, page_size, pages)
    longest = table[totals.argmax()]
    longest[-2] = longest[0] = -1
    scales = {"k_scale": 0.5, "v_scale": np.float32(3)} if cache_dtype == FP8 else {}
    q = pad_rows(normal(rng, sum(lengths), heads, dim, dtype=dtype), capacity.tokens)
    caches = np.full((2, pages, page_size, 2, dim), np.nan, cache_dtype)
    expected = []
    for rows, total, row in zip(row_slices(lengths), totals, table, strict=True):
        column, offset = np.divmod(np.arange(total), page_size)
        page = np.array(row, int)[column]
        kv = normal(rng, 2, total, 2, dim, dtype=cache_dtype)
        stored = (page >= 0) & (np.arange(total) >= unseen(len(q[rows]), total, window))
        caches[:, page[stored], offset[stored]] = kv[:, stored]
        k, v = (
            kv[0].astype(F32) * scales.get("k_scale", 1),
            kv[1].astype(F32) * scales.get("v_scale", 1),
        )
        expected.append(oracles.attention(q[rows], k, v, window=window, present=page >= 0))

    out, lse = jitted(rj.paged_attention, window=window, return_lse=True, backend=backend)(
        q,
        *caches,
        rj.plan_batch(lengths, computed=computed, page_table=table, capacity=capacity),
        **scales,
    )

    assert_padding(out, lse, sum(lengths))
    for rows, wanted in zip(row_slices(lengths), expected, strict=True):
        if rows.stop > rows.start:
            assert_attends(out[rows], lse[:, rows], wanted, dtype)
