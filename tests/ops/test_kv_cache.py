import chex
import numpy as np
import pytest
from absl.testing import parameterized

import recurrent_jax as rj
from tests.support import BACKENDS, BF16, F32, FP8, jitted, normal, pad_rows, page_table, same_bits


def one_request(length, page_size=4):
    capacity = rj.Capacity(
        tokens=length, requests=1, pages=1, page_size=page_size, pages_per_request=1
    )
    return rj.plan_batch([length], page_table=[[0]], capacity=capacity)


class Fp8Test(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(backend=BACKENDS)
    def test_scales_and_saturates(self, backend):
        x = np.array([3, 1e6, -np.inf, 34], F32).reshape(4, 1, 1)
        cache = np.zeros((1, 4, 1, 1), FP8)
        k, v = self.variant(
            lambda scale: rj.write_kv_cache(
                x, x, cache, cache, one_request(4), k_scale=scale, v_scale=0.5, backend=backend
            )
        )(np.float32(2))
        assert k.astype(F32).ravel().tolist() == [1.5, 448, -448, 16]
        assert v.astype(F32).ravel().tolist() == [6, 448, -448, 64]


@pytest.mark.parametrize(
    ("lengths", "page_size", "dtype"),
    [((37, 0, 1, 20), 16, BF16), ((1, 1, 0, 1), 3, F32), ((5, 9, 1, 40), 8, FP8)],
)
def test_writes_new_tokens_and_nothing_else(backend, lengths, page_size, dtype):
    rng = np.random.default_rng(0)
    computed = [0, 7, 33, 15]
    table = page_table(rng, np.add(lengths, computed), page_size, 30)
    table[3][computed[3] // page_size] = -1
    if lengths[3] == 1:  # Only a null request has no page for its last token.
        table[3] = [-1] * len(table[3])
    capacity = rj.Capacity(
        tokens=70,
        requests=5,
        tokens_per_request=max(lengths),
        pages=30,
        page_size=page_size,
        pages_per_request=12,
    )
    new = [pad_rows(normal(rng, sum(lengths), 3, dim, dtype=BF16), 70) for dim in (200, 7)]
    caches = [normal(rng, 30, page_size, 3, dim, dtype=dtype) for dim in (200, 7)]
    scales = {"k_scale": 1.0, "v_scale": 1.0} if dtype == FP8 else {}
    plan = rj.plan_batch(lengths, computed=computed, page_table=table, capacity=capacity)

    written = jitted(rj.write_kv_cache, backend=backend, **scales)(*new, *caches, plan)

    places = [(i, computed[i] + t) for i, length in enumerate(lengths) for t in range(length)]
    for x, cache, got in zip(new, caches, written, strict=True):
        expected = cache.copy()
        for row, (i, position) in enumerate(places):
            if (page := table[i][position // page_size]) >= 0:
                expected[page, position % page_size] = x[row].astype(F32).astype(dtype)
        assert same_bits(got, expected)
