"""Latent attention on `mosaic`. Its interpreter is slow, so most cases run only on a GPU."""

import dataclasses

import numpy as np
import pytest

import recurrent_jax as rj
from tests import mla
from tests.mla import Model
from tests.paging import DECODES, DRAFTS, HOLES, MIXED, Paged
from tests.support import BF16, F16, FP8, only

pytestmark = pytest.mark.mosaic
slow, gpu = pytest.mark.slow, pytest.mark.gpu

SHORT = Paged((1, 0, 2), (200, 5, 20), holes=((0, 9),))


@pytest.mark.parametrize(
    ("batch", "model", "window"),
    [
        (SHORT, Model(rope=64, rank=128, padding=8), 170),
        *only(
            gpu,
            (DECODES, Model(64, rope=64, rank=1024), 513),
            (DRAFTS, Model(80, rope=64, rank=1024, cache_scale=2.0), 64),
            (HOLES, Model(8, rope=64, rank=512, dtype=F16, padding=24), None),
            (MIXED, Model(130, rope=64, rank=256, dtype=F16, cache_scale=0.5, padding=16), 40),
            (dataclasses.replace(MIXED, page_size=5), Model(rope=64, rank=1024), 1),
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
def test_masked_blocks_and_long_sums():
    cache = np.random.default_rng(0).uniform(1, 1.9, (131072, 192)).astype(FP8)
    rows = np.full((3, len(cache)), -1)
    rows[0], rows[1, -2:] = np.arange(len(cache)), (3, 5)
    options = {"rank": 128, "scale": 1, "cache_scale": 1, "backend": "mosaic"}
    out = rj.sparse_latent_attention(np.zeros((3, 1, 192), BF16), cache, rows, **options)
    values = cache[:, :128].astype(np.float64)
    expected = [values.mean(axis=0), values[[3, 5]].mean(axis=0), np.zeros(128)]
    np.testing.assert_allclose(np.asarray(out[:, 0], np.float64), expected, rtol=0.01)
