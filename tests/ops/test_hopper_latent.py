"""Latent attention on `mosaic`. Its interpreter is slow, so most cases run only on a GPU."""

import dataclasses

import numpy as np
import pytest

import recurrent_jax as rj
from tests import mla
from tests.mla import Model
from tests.paging import DECODES, DRAFTS, HOLES, MIXED, Paged
from tests.support import BF16, F16, FP8, jitted, only

pytestmark = pytest.mark.mosaic
slow, gpu = pytest.mark.slow, pytest.mark.gpu

SHORT = Paged((1, 0, 2), (200, 5, 20), holes=((0, 9),))
# One request is so much longer than the others that its keys are split.
SKEWED = Paged((2, 1), (260, 9), page_size=32, holes=((0, 2),), longest=2)
LONG = Paged((4, 1, 0, 3), (1000, 40, 5, 300), page_size=64, holes=((0, 7), (3, 0)), longest=4)
SMALL_PAGES = dataclasses.replace(MIXED, page_size=5)


@pytest.mark.parametrize(
    ("batch", "model", "window"),
    [
        (SHORT, Model(rope=64, rank=128, padding=8), 170),
        pytest.param(SKEWED, Model(40, rope=64, rank=128, cache_scale=2.0), None, marks=slow),
        pytest.param(
            Paged((1, 0, 1), (40, 5, 3), page_size=5), Model(64, rope=64, rank=128), 36, marks=slow
        ),
        *only(
            gpu,
            (LONG, Model(16, rope=64, rank=512), None),
            (LONG, Model(64, rope=64, rank=512, cache_scale=0.5), 700),
            (LONG, Model(24, rope=64, rank=1024, dtype=F16), None),
            (SMALL_PAGES, Model(130, rope=64, rank=512, cache_scale=2.0), None),
            (DECODES, Model(64, rope=64, rank=1024), 513),
            (DRAFTS, Model(80, rope=64, rank=1024, cache_scale=2.0), 64),
            (HOLES, Model(8, rope=64, rank=512, dtype=F16, padding=24), None),
            (MIXED, Model(130, rope=64, rank=256, dtype=F16, cache_scale=0.5, padding=16), 40),
            (SMALL_PAGES, Model(rope=64, rank=1024), 1),
        ),
    ],
)
def test_latent_attention(batch, model, window):
    mla.check_latent_attention("mosaic", batch, model, window)


@pytest.mark.parametrize(
    ("tokens", "heads", "k", "dtype", "stored", "rank"),
    [
        pytest.param(3, 2, 40, BF16, FP8, 128, marks=slow),
        *only(gpu, (70, 128, 100, BF16, BF16, 512), (5, 20, 4200, F16, FP8, 1024)),
    ],
)
def test_sparse_latent_attention(tokens, heads, k, dtype, stored, rank):
    mla.check_sparse("mosaic", tokens, heads, k, dtype, stored, (rank, rank + 64, rank + 80))


@gpu
def test_with_the_projections():
    mla.check("mosaic", DRAFTS, Model(4, 192, 64, 128, 1024), 65)


@gpu
def test_a_layer_outside_the_stack_gives_nan_in_split_and_whole_requests():
    _, _, cache, _ = Model(rope=64, rank=128).arrays(LONG)
    q = np.ones((LONG.capacity.tokens, 16, 192), BF16)
    op = jitted(rj.latent_attention, rank=128, scale=1.0, backend="mosaic")
    out = np.asarray(op(q, cache[None], LONG.plan(), layer=np.int32(1)), np.float32)
    assert np.isnan(out[: sum(LONG.lengths)]).all()
    assert not out[sum(LONG.lengths) :].any()


@gpu
def test_masked_blocks_and_long_sums():
    cache = np.random.default_rng(0).uniform(1, 1.9, (131072, 192)).astype(FP8)
    rows = np.full((3, len(cache)), -1)
    rows[0], rows[1, -2:] = np.arange(len(cache)), (3, 5)
    options = {"rank": 128, "scale": 1, "cache_scale": 1, "backend": "mosaic"}
    out = rj.sparse_latent_attention(np.zeros((3, 1, 192), BF16), cache, rows, **options)
    values = cache[:, :128].astype(np.float64)
    expected = [values.mean(axis=0), values[[3, 5]].mean(axis=0), np.zeros(128)]
    np.testing.assert_allclose(np.asarray(out[:, 0], np.float64), expected, rtol=0.01)
