import dataclasses

import numpy as np
import pytest

import recurrent_jax as rj
from tests import oracles
from tests.paging import DECODES, DRAFTS, HOLES, MIXED, Paged
from tests.support import BF16, F16, F32, cases, jitted, normal

slow = pytest.mark.slow


@pytest.mark.covering("batch", backend=["pallas"])
@pytest.mark.covering("features", "backend")
@pytest.mark.parametrize("features", cases([None, 16, 3], fast=[16]))
@pytest.mark.parametrize(
    ("batch", "heads", "extent", "window", "dtype"),
    [
        (MIXED, (8, 2), 50, None, BF16),
        pytest.param(HOLES, (6, 2), 40, 40, F16, marks=slow),
        pytest.param(dataclasses.replace(MIXED, page_size=64), (2, 2), 1, 100, F32, marks=slow),
        pytest.param(DECODES, (8, 1), 300, None, BF16, marks=slow),
        pytest.param(DRAFTS, (40, 2), 999, 70, BF16, marks=slow),
    ],
)
def test_matches_the_formula(backend, batch, heads, extent, window, dtype, features):
    rng, tokens = np.random.default_rng(0), sum(batch.lengths)
    q = normal(rng, tokens, heads[0], 24, dtype=dtype) * dtype.type(4)
    k, v = ([normal(rng, n, heads[1], d, dtype=dtype) for n in batch.totals] for d in (24, 20))
    rel = logits = normal(rng, tokens, heads[0], features or extent, dtype=dtype)
    rel = batch.padded(rel)
    if features:
        rel = rj.RelativeFeatures(
            rel, (normal(rng, features, extent) / features**0.5).astype(dtype)
        )
        logits = np.matmul(*oracles.f64(*rel))
    op = jitted(rj.relative_attention, window=window, backend=backend)

    caches = batch.cache(k, window), batch.cache(v, window)
    out = op(batch.padded(q), rel, *caches, batch.plan())

    def oracle(i, own, present):
        options = {"window": window, "scale": 1 / 24, "present": present, "rel": logits[own]}
        return oracles.attention(q[own], k[i], v[i], **options)[0]

    batch.check(out, oracle, dtype)


@pytest.mark.parametrize("queries", [1, pytest.param(2, marks=slow)])
def test_past_the_extent_a_key_is_seen_without_a_bias(backend, queries):
    """Keys 0 to 3 weigh 1, 1, 0 and 3, whatever the scale."""
    batch = Paged((queries,), (4 - queries,))
    cache = batch.cache([np.arange(4, dtype=F32).reshape(4, 1, 1)])
    q, rel = (
        np.zeros((queries, 1, 1), F32),
        np.tile(np.array([np.log(3), -np.inf], F32), (queries, 1, 1)),
    )
    arrays = batch.padded(q), batch.padded(rel), cache, cache, batch.plan()
    out = rj.relative_attention(*arrays, scale=7, backend=backend)
    assert out[queries - 1].item() == pytest.approx((0 + 1 + 9) / 5, rel=1e-5)
