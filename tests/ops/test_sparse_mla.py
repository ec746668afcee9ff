import jax
import numpy as np
import pytest

import recurrent_jax as rj
from tests import oracles
from tests.mla import Model, check_sparse
from tests.paging import MIXED
from tests.support import BF16, F16, F32, FP8, jitted, same_bits


@pytest.mark.parametrize(
    ("options", "rows", "count"),
    [
        ({}, [10, 21, -1, -1], 2),
        ({"page_stride": 10}, [22, 51, -1, -1], 2),
        ({"compact": False}, [10, -1, 21, -1], 4),
    ],
)
def test_a_worked_conversion(backend, options, rows, count):
    got = rj.sparse_mla_rows(
        [[6, -1, 1, 9]], [0], [[5, 2]], page_size=4, backend=backend, **options
    )
    assert [x.tolist() for x in got] == [[rows], [count]]


@pytest.mark.parametrize("k", [1, 77, pytest.param(5000, marks=pytest.mark.slow)])
def test_conversion_keeps_the_order_and_drops_what_has_no_row(backend, k):
    rng = np.random.default_rng(0)
    indices, table = rng.integers(-9, 60, (6, k)), rng.integers(-1, 9, (3, 10))
    table[0, 1], owners = 2**31 // 7, [2, 0, -1, 1, 3, 0]
    op = jitted(rj.sparse_mla_rows, page_size=5, page_stride=7, backend=backend)
    rows, counts = op(indices, np.array(owners), table)
    for token, owner in enumerate(owners):
        pages = [
            (table[owner, x // 5], x % 5) for x in indices[token] if 0 <= x < 50 and 0 <= owner < 3
        ]
        valid = [page * 7 + offset for page, offset in pages if 0 <= page < 9]
        assert rows[token].tolist() == valid + [-1] * (k - len(valid))
        assert counts[token] == (len(valid) if owner < 3 else -1)


@pytest.mark.parametrize(
    ("tokens", "heads", "k", "dtype", "stored"),
    [
        (5, 3, 77, BF16, BF16),
        *[
            pytest.param(*sizes, marks=pytest.mark.slow)
            for sizes in [
                (3, 70, 1, F16, F16),
                (5, 3, 130, BF16, FP8),
                (2, 3, 700, F32, F32),
                (2, 3, 4200, BF16, BF16),
                (5, 20, 4200, BF16, BF16),
            ]
        ],
    ],
)
def test_each_token_attends_its_first_rows(backend, tokens, heads, k, dtype, stored):
    check_sparse(backend, tokens, heads, k, dtype, stored, (32, 40, 47))


@pytest.mark.parametrize("compact", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_all_earlier_positions_give_dense_causal_attention(backend, compact):
    """The cache is one layer of a stack, and other data lies between its pages."""
    q, up, cache, rows = Model(padding=5).arrays(MIXED)
    stack = np.full((2, len(cache), 19, cache.shape[-1]), np.nan, BF16)
    stack[1, :, :16] = cache
    plan, order = MIXED.plan(), np.random.default_rng(0).permutation(170)
    indices = np.tile(order, (MIXED.capacity.tokens, 1))
    selection = rj.sparse_mla_rows(indices, plan, stack, compact=compact, backend=backend)

    op = jitted(rj.sparse_mla, rope_dim=8, layer=np.int32(1), backend=backend)
    out = op(MIXED.padded(q), up, stack, *selection)

    MIXED.check(out, lambda request, own, _: oracles.mla(q[own], up, rows[request], 8), BF16)
    if not compact:
        flat = jitted(rj.sparse_mla, rope_dim=8, backend=backend)
        assert same_bits(out, flat(MIXED.padded(q), up, stack[1].reshape(-1, 61), selection[0]))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_fully_masked_first_block_does_not_poison_the_softmax(backend, dtype):
    cache = np.tile(np.arange(8, dtype=dtype)[:, None], 16)
    rows = np.full((2, 128), -1)
    rows[0, -2:] = 3, 5
    op = jitted(rj.sparse_latent_attention, rank=16, scale=1.0, backend=backend)
    assert op(np.zeros((2, 1, 16), dtype), cache, rows).tolist() == [[[4] * 16], [[0] * 16]]


def test_requests_may_share_a_prefix_and_pad_their_tables_with_zeros():
    indices, table = [[1, 5], [2, 6], [8, 9]], [[3, 1, 0], [3, 2, 0]]
    rows, _ = rj.sparse_mla_rows(indices, [0, 1, -1], table, page_size=4, backend="xla")
    assert rows.tolist() == [[13, 5], [14, 10], [-1, -1]]


def test_rows_after_the_count_may_hold_anything():
    q, cache = np.zeros((1, 1, 16), F32), np.ones((8, 16), F32)
    out = rj.sparse_latent_attention(q, cache, [[7, 99]], [1], rank=16, scale=1.0, backend="xla")
    assert out.tolist() == [[[1] * 16]]


CAPACITY = rj.Capacity(tokens=3, requests=1, pages=3, page_size=4, pages_per_request=1)
PLAN = rj.plan_batch([2], page_table=[[2]], capacity=CAPACITY)


@pytest.mark.parametrize("stride", [4, 6])
def test_a_plain_top_k_reaches_only_the_tokens_so_far(backend, stride):
    cache = np.full((3, stride, 16), 1000, F32)
    cache[2, :2] = [[1], [3]]
    _, indices = jax.lax.top_k(np.zeros((3, 4), F32), 4)
    rows = rj.sparse_mla_rows(indices, PLAN, cache, backend=backend)
    op = jitted(rj.sparse_latent_attention, rank=16, scale=1.0, backend=backend)
    assert op(np.zeros((3, 1, 16), F32), cache, *rows)[:, 0, 0].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("tokens", "shape", "options", "message"),
    [
        (2, (3, 4, 16), {}, r"indices must have shape \[tokens=3, k\]"),
        (3, (12, 16), {}, "cache must have shape"),
        (3, (2, 4, 16), {}, "at least the plan's 3 pages of 4"),
        (3, (3, 3, 16), {}, "at least the plan's 3 pages of 4"),
        (3, (3, 4, 16), {"page_size": 4}, "come from the plan and the cache"),
    ],
)
def test_indices_and_cache_must_fit_the_plan(tokens, shape, options, message):
    with pytest.raises(ValueError, match=message):
        rj.sparse_mla_rows(np.zeros((tokens, 4), int), PLAN, np.zeros(shape, F32), **options)
