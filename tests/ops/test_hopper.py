"""The `mosaic` backend. Its interpreter is slow, so most cases run only on a GPU."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from tests import mla, oracles
from tests.paging import DRAFTS, HOLES, MIXED, Paged
from tests.support import (
    BF16,
    F16,
    FP8,
    assert_close,
    jitted,
    normal,
    only,
    pad_rows,
    row_slices,
    same_bits,
)

pytestmark = pytest.mark.mosaic
slow, gpu = pytest.mark.slow, pytest.mark.gpu

SHORT = Paged((1, 20, 0, 2), (150, 135, 5, 0), holes=((1, 7),))
LONG = Paged((300, 1, 129, 2), (700, 900, 0, 127), page_size=128)


@pytest.mark.parametrize(
    ("lengths", "keys", "heads", "dims", "options", "dtype"),
    [
        ((70, 0, 5), (140, 9, 3), (2, 1), (64, 64), {"window": 100}, BF16),
        *only(
            gpu,
            ((300, 1, 129, 7), (300, 500, 700, 0), (8, 2), (128, 128), {}, BF16),
            ((300, 1, 129, 200), (300, 1, 129, 70), (3, 3), (256, 128), {"window": 65}, F16),
            ((300, 0, 129), (310, 4, 129), (6, 2), (192, 128), {"causal": False}, BF16),
            ((300, 2), (310, 99), (32, 1), (64, 128), {"causal": False, "window": 1}, BF16),
            ((0,), (0,), (2, 1), (128, 64), {}, BF16),
        ),
    ],
)
def test_packed(lengths, keys, heads, dims, options, dtype):
    """The second request's keys and values are NaN, where it has no queries."""
    rng, tokens = np.random.default_rng(0), sum(lengths) + 70
    q = normal(rng, sum(lengths), heads[0], dims[0], dtype=dtype)
    k, v = (pad_rows(normal(rng, sum(keys), heads[1], d, dtype=dtype), sum(keys) + 3) for d in dims)
    pairs = list(zip(row_slices(lengths), row_slices(keys), strict=True))
    for own, theirs in pairs:
        if own.start == own.stop:
            k[theirs] = v[theirs] = np.nan
    capacity = rj.Capacity(tokens=tokens, key_tokens=len(k), requests=len(lengths) + 1)
    plan = rj.plan_batch(lengths, key_lengths=keys, capacity=capacity)
    op = jitted(rj.packed_attention, return_lse=True, backend="mosaic", **options)

    out, lse = map(np.asarray, op(pad_rows(q, tokens), k, v, plan))

    expected, sums = np.zeros(out.shape), np.full(lse.shape, -np.inf)
    for own, theirs in pairs:
        expected[own], sums[:, own] = oracles.attention(q[own], k[theirs], v[theirs], **options)
    assert_close(out, expected, dtype)
    assert not out[sum(lengths) :].any()
    np.testing.assert_allclose(lse, sums, atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "heads", "window", "dtype", "rel"),
    [
        *only(slow, *[(SHORT, (4, 1), 60, BF16, rel) for rel in (None, (40,), (16, 21))]),
        *only(
            gpu,
            *[
                (*case, rel)
                for rel in (None, (200,), (16, 201))
                for case in [
                    (HOLES, (4, 2), 40, F16),
                    (LONG, (16, 2), None, BF16),
                    (dataclasses.replace(LONG, page_size=8), (3, 3), 200, BF16),
                    (dataclasses.replace(LONG, page_size=192, holes=((0, 2),)), (8, 2), 513, BF16),
                    (DRAFTS, (32, 1), None, BF16),
                    # The first tiles of the long request have empty pieces.
                    (Paged((1500, 1), (0, 3000)), (4, 1), None, BF16),
                ]
            ],
        ),
    ],
)
def test_paged_with_any_bias(batch, heads, window, dtype, rel):
    """`rel` is the extent of stored logits, or the shape of a projection."""
    rng, tokens, dim = np.random.default_rng(0), sum(batch.lengths), 64 if batch is SHORT else 128
    q = normal(rng, tokens, heads[0], dim, dtype=dtype)
    k, v = ([normal(rng, n, heads[1], dim, dtype=dtype) for n in batch.totals] for _ in "kv")
    op, queries, logits = rj.paged_attention, [batch.padded(q)], None
    if rel:
        logits = bias = batch.padded(normal(rng, tokens, heads[0], rel[0], dtype=dtype))
        if len(rel) == 2:
            bias = rj.RelativeFeatures(bias, (normal(rng, *rel) / 4).astype(dtype))
            logits = np.matmul(*oracles.f64(*bias))
        op, queries = rj.relative_attention, [*queries, bias]
    caches, options = (batch.cache(x, window) for x in (k, v)), {"window": window, "scale": 0.1}

    out = jitted(op, backend="mosaic", **options)(*queries, *caches, batch.plan())

    def oracle(i, own, present):
        bias = None if logits is None else logits[own]
        return oracles.attention(q[own], k[i], v[i], present=present, rel=bias, **options)[0]

    batch.check(out, oracle, dtype)


FEW = Paged((4, 1, 0, 2), (2900, 130, 5, 1500), holes=((0, 70),), longest=4)
CHUNK = Paged((1, 37, 3, 1), (1800, 2100, 0, 40), page_size=32, holes=((1, 9),))


@pytest.mark.parametrize(
    ("batch", "heads", "dim", "dtype", "fp8", "options"),
    [
        *only(
            slow,
            (FEW, (7, 1), 80, BF16, True, {"sinks": True}),
            (CHUNK, (3, 1), 256, F16, False, {"soft_cap": 3.0, "window": 1300}),
        ),
        *only(
            gpu,
            (FEW, (8, 2), 128, BF16, False, {}),
            (FEW, (4, 2), 256, BF16, True, {"soft_cap": 5.0}),
            (FEW, (48, 1), 64, F16, True, {"window": 2000}),
            (CHUNK, (14, 2), 96, BF16, False, {"sinks": True}),
            (CHUNK, (10, 2), 128, BF16, True, {"sinks": True, "soft_cap": 50.0}),
            (CHUNK, (71, 1), 64, BF16, False, {}),
            (dataclasses.replace(CHUNK, page_size=48), (8, 1), 256, BF16, True, {}),
            (CHUNK, (12, 1), 192, F16, True, {"window": 100}),
            (LONG, (16, 2), 256, BF16, False, {"sinks": True}),
            (HOLES, (2, 2), 16, BF16, False, {"window": 40}),
        ),
    ],
)
def test_long_histories_and_any_heads(batch, heads, dim, dtype, fp8, options):
    """With an fp8 cache, bfloat16 queries lie outside float16's range, on either side."""
    rng, tokens = np.random.default_rng(0), sum(batch.lengths)
    size = 2.0 ** (20 if dim > 128 else -30) if fp8 and dtype == BF16 else 1
    scales = {"k_scale": 0.5 / size, "v_scale": 3.0} if fp8 else {}
    q = (normal(rng, tokens, heads[0], dim) * size).astype(dtype)
    stored = FP8 if fp8 else dtype
    k, v = ([normal(rng, n, heads[1], dim, dtype=stored) for n in batch.totals] for _ in "kv")
    if "sinks" in options:
        options = options | {"sinks": 5 + normal(rng, heads[0])}
    caches = (batch.cache(x, options.get("window")) for x in (k, v))
    op = functools.partial(rj.paged_attention, return_lse=True, backend="mosaic", **options)

    out, lse = jax.jit(functools.partial(op, **scales))(batch.padded(q), *caches, batch.plan())

    def oracle(i, own, present):
        keys, values = oracles.f64(k[i], v[i])
        keys, values = keys * scales.get("k_scale", 1), values * scales.get("v_scale", 1)
        expected, sums = oracles.attention(q[own], keys, values, present=present, **options)
        np.testing.assert_allclose(lse[:, own], sums, atol=2e-4)
        return expected

    batch.check(out, oracle, dtype)


@pytest.mark.parametrize(
    ("batch", "model", "window"),
    [
        *only(slow, (Paged((1, 20, 30), (9, 70, 0)), mla.Model(1, 64, 64, 64), 40)),
        *only(
            gpu,
            (HOLES, mla.Model(2, 192, 64, 128, 64), 40),
            (MIXED, mla.Model(3, 128, 0, 128, 64, F16, 0.5), 40),
        ),
    ],
)
def test_mla_prefill(batch, model, window):
    mla.check("mosaic", batch, model, window, {"workspace": 80})


@gpu
def test_dense():
    q, k, v = normal(np.random.default_rng(0), 3, 2, 333, 4, 128, dtype=BF16)
    out = rj.attention(q, k, v, backend="mosaic")
    for i in range(2):
        assert_close(out[i], oracles.attention(q[i], k[i], v[i])[0], BF16)
    mapped = jax.vmap(lambda q: rj.attention(q, k, v, backend="mosaic"))(np.stack([k, q]))
    assert same_bits(mapped[1], out)
