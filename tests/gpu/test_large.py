"""Faults that need a GPU's memory or its arithmetic."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks.workloads import Builder
from tests import oracles
from tests.delta import ACTIVATED
from tests.inkling import Layer
from tests.probes import paged_plan, pool_plan
from tests.support import BF16, F32, FP8, assert_close, jitted, normal

pytestmark = pytest.mark.gpu

GIB = 2**30


def touched(array):
    """The indices along the first axis that hold anything but zeros."""
    nonzero = jax.jit(lambda x: jnp.any(x.astype(jnp.float32) != 0, axis=range(1, x.ndim)))(array)
    return np.flatnonzero(nonzero).tolist()


@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("length", [1, 3])
def test_the_last_slot_of_a_5_gib_pool(backend, length):
    ssd, conv = (
        (rj.ssd_decode, rj.conv_decode) if length == 1 else (rj.ssd_prefill, rj.conv_prefill)
    )
    x, b = np.ones((length, 8, 64), BF16), np.ones((length, 1, 128), BF16)
    for op, arrays, shape, value in (
        (ssd, (x, x[..., 0], np.zeros(8, F32), b, b), (8, 64, 128), 2 * length),
        (conv, (np.ones((length, 32768), BF16), np.ones((32768, 3), BF16)), (2, 32768), 1),
    ):
        pool = jnp.zeros((5 * GIB // 2**17, *shape), BF16)
        last = len(pool) - 1
        plan = pool_plan([length], pool, slots=[last])
        call = jax.jit(
            lambda pool, op=op, a=arrays, p=plan: op(*a, pool, p, backend=backend), donate_argnums=0
        )
        _, pool = call(call(pool)[1])
        assert touched(pool) == [last]
        assert (pool[last] == value).all()
        pool.delete()


@pytest.mark.parametrize(
    ("backend", "gib", "dtype"),
    [
        *[(b, *size) for b in ("xla", "pallas") for size in [(3, FP8), (5, FP8), (3, BF16)]],
        ("auto", 5, BF16),
        ("auto", 5, FP8),
    ],
)
@pytest.mark.parametrize("queries", [1, 100])
def test_the_last_page_of_a_large_cache(backend, gib, dtype, queries):
    rng = np.random.default_rng(0)
    shape = (gib * GIB // 2**17 // dtype.itemsize, 128, 8, 128)
    k, v = normal(rng, 2, 100, 8, 128, dtype=FP8).astype(BF16)
    q = normal(rng, queries, 16, 128, dtype=BF16)
    options = {"backend": backend} | ({"k_scale": 1, "v_scale": 1} if dtype == FP8 else {})
    caches = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
    last = [shape[0] - 1]
    write = jax.jit(
        lambda caches, plan: rj.write_kv_cache(k, v, *caches, plan, **options), donate_argnums=0
    )

    caches = write(caches, paged_plan(100, 100, caches[0], last))
    out = jitted(rj.paged_attention, **options)(
        q, *caches, paged_plan(queries, 100, caches[0], last)
    )

    assert [touched(cache) for cache in caches] == [last, last]
    assert_close(out, rj.attention(q[None], k[None], v[None], backend="reference")[0], BF16)


@pytest.mark.parametrize("backend", ["xla", "pallas", "auto"])
@pytest.mark.parametrize("queries", [1, 2])
def test_a_long_sum_of_fp8_values_is_not_lost(backend, queries):
    cache = np.random.default_rng(0).uniform(1, 1.9, (1024, 128, 1, 64)).astype(FP8)
    q, plan = np.zeros((queries, 1, 64), BF16), paged_plan(queries, 131072, cache)
    out = rj.paged_attention(q, cache, cache, plan, k_scale=1, v_scale=1, backend=backend)
    expected = cache.astype(np.float64).mean(axis=(0, 1))
    np.testing.assert_allclose(out[-1].astype(F32), expected, rtol=0.01)


@pytest.mark.parametrize("op", [rj.ssd_decode, rj.ssd_prefill])
def test_more_than_65535_requests_times_heads(op):
    x = normal(np.random.default_rng(0), 8192, 32, 16)
    ones, pool = np.ones((8192, 1, 1), F32), jnp.zeros((8192, 32, 16, 1))
    plan = pool_plan([1] * 8192, pool)
    y, pool = op(x, np.ones((8192, 32), F32), np.zeros(32, F32), ones, ones, pool, plan)
    assert_close(y, x)
    assert_close(pool[..., 0], x)


@pytest.mark.parametrize("op", [rj.delta_rule_decode, rj.delta_rule_prefill])
@pytest.mark.parametrize("gate", [(), (16,)], ids=["gdn", "kda"])
def test_2048_one_token_requests_of_32_heads(op, gate):
    v = normal(np.random.default_rng(0), 2048, 32, 16)
    key, pool = np.tile(np.eye(1, 16, dtype=F32), (2048, 32, 1)), jnp.zeros((2048, 32, 16, 16))
    g, beta = np.zeros((2048, 32, *gate), F32), np.ones((2048, 32), F32)
    o, _ = op(key, key, v, g, beta, pool, pool_plan([1] * 2048, pool), **ACTIVATED)
    assert_close(o, v)


@pytest.mark.parametrize("backend", ["xla", "pallas", "triton"])
def test_the_delta_rule_and_its_companions_on_the_last_slots_of_5_gib_pools(backend):
    pools = jnp.zeros((40960, 4, 128, 128), BF16), jnp.zeros((40960, 2, 32768), BF16)
    key, v = np.tile(np.eye(1, 128, dtype=BF16), (20, 4, 1)), np.ones((20, 4, 128), BF16)
    operands, raw = (key, key, v, np.zeros((20, 4), F32), v[..., 0]), np.ones((20, 32768), BF16)
    options = ACTIVATED | {"backend": backend}

    def export(pool, conv_pool):
        saved = np.ones((1, 4, 128, 128), F32)
        return rj.export_checkpoints(
            saved, raw, pool, conv_pool, [0, 20], [16], [40959], backend=backend
        )

    def serve(pool, conv_pool):
        saving = {"slots": [40958], "checkpoint_offsets": [16], "checkpoint_slots": [40957]}
        _, pool = rj.delta_rule_prefill(*operands, pool, pool_plan([20], pool, **saving), **options)
        _, pool = rj.delta_rule_decode(
            *operands, pool, pool_plan([1], pool, 20, slots=[40956]), **options
        )
        plan = pool_plan([4], pool, 20, source_slots=[40959], slots=[40955], speculative=True)
        _, records = rj.delta_rule_verify(*operands, pool, plan, **options)
        _, window = rj.conv_verify(raw, np.ones((32768, 3), F32), conv_pool, plan, backend=backend)
        return rj.recoverssm_commit(records, window, pool, conv_pool, plan, [1], backend=backend)

    pools = jax.jit(export, donate_argnums=(0, 1))(*pools)
    assert [touched(pool) for pool in pools] == [[40959]] * 2
    if backend != "triton":
        pools = jax.jit(serve, donate_argnums=(0, 1))(*pools)
        assert [touched(pool) for pool in pools] == [list(range(40955, 40960)), [40955, 40959]]
        assert all((pool[40955] == 1).all() for pool in pools)


@pytest.mark.parametrize("backend", ["xla", "pallas", "auto"])
@pytest.mark.parametrize(("gib", "dtype"), [(3, FP8), (5, BF16)])
def test_the_last_page_of_a_large_latent_cache(backend, gib, dtype):
    rng, last = np.random.default_rng(0), gib * GIB // 2**17 // dtype.itemsize - 1
    rows, q = normal(rng, 100, 576, dtype=FP8).astype(BF16), normal(rng, 100, 4, 192, dtype=BF16)
    up, cache = (
        (normal(rng, 512, 4, 256) / 23).astype(BF16),
        jnp.zeros((last + 1, 128, 1024), dtype),
    )
    options = {"backend": backend, "cache_scale": 1 if dtype == FP8 else None}
    plan = paged_plan(100, 100, cache, [last])
    write = jax.jit(functools.partial(rj.write_latent_cache, **options), donate_argnums=2)

    cache = write(rows[:, :512], rows[:, 512:], cache, plan)

    assert touched(cache) == [last]
    expected = oracles.mla(q, up, rows, 64)
    chunks = rj.plan_mla_chunks([100], capacity=plan.capacity)
    picks = np.where(np.tri(100, dtype=bool), last * 128 + np.arange(100), -1)
    for op, rest in (
        (rj.mla_prefill, (plan, chunks)),
        (rj.mla_decode, (plan,)),
        (rj.sparse_mla, (np.pad(picks, [(0, 0), (0, 5000)], constant_values=-1),)),
    ):
        assert_close(jitted(op, rope_dim=64, **options)(q, up, cache, *rest), expected, BF16)


@pytest.mark.parametrize("backend", ["xla", "pallas", "auto"])
@pytest.mark.parametrize("queries", [1, 2])
def test_a_long_sum_of_fp8_latents_is_not_lost(backend, queries):
    cache = np.random.default_rng(0).uniform(1, 1.9, (1024, 128, 64)).astype(FP8)
    q, plan = np.zeros((queries, 1, 64), BF16), paged_plan(queries, 131072, cache)
    options = {"rank": 48, "scale": 1, "cache_scale": 1, "backend": backend}
    expected = cache[..., :48].astype(np.float64).mean(axis=(0, 1))
    for out in (
        rj.latent_attention(q, cache, plan, **options),
        rj.sparse_latent_attention(q, cache, np.tile(np.arange(131072), (queries, 1)), **options),
    ):
        np.testing.assert_allclose(out[-1, 0].astype(F32), expected, rtol=0.01)


@pytest.mark.parametrize("backend", ["xla", "pallas", "triton"])
def test_inkling_on_the_last_pages_of_5_gib_caches(backend):
    layer = Layer(2, 1, 128, 16, 64, 4, 128, 128, (0, 128))
    x, last = layer.inputs()[0, :9], 5 * GIB // 2**15 - 1
    caches = [jnp.zeros(((last + 1) // 2, 1, 128, 256), BF16)]
    caches += [jnp.zeros((last + 1, 128, 1, 128), BF16) for _ in "kv"]
    sizes = {"pages": last + 1, "conv_pages": len(caches[0])}
    tables = {"page_table": [[last]], "conv_table": [[last // 2]]}
    capacity = dataclasses.replace(layer.capacity(3), **sizes)

    @jax.jit(donate_argnums=0)
    def step(caches, x, plan):
        q, rel, *caches = rj.qkvr_prep(x, *layer.weights, *caches, plan, heads=2, backend=backend)
        attend = "xla" if backend == "xla" else "pallas"
        return caches, rj.relative_attention(q, rel, *caches[1:], plan, backend=attend)

    for first in (0, 3, 6):
        plan = rj.plan_batch([3], computed=[first], capacity=capacity, **tables)
        caches, out = step(caches, x[first : first + 3], plan)

    assert [touched(cache) for cache in caches] == [[last // 2], [last], [last]]
    q, rel, _, k, v = oracles.qkvr(x, *layer.weights, heads=2)
    assert_close(out, oracles.attention(q[6:], k, v, rel=rel[6:], scale=1 / 128)[0], BF16)


@pytest.mark.mosaic
@pytest.mark.parametrize("family", ["ssd", "delta"])
def test_a_hopper_scan_on_the_last_slot_of_a_5_gib_pool(family):
    call = getattr(Builder(shards=8), family)([100])
    (_, arrays), shape = call.draw(), call.state["pool"].shape[1:]
    del arrays["plan"]

    def twice(slots):
        pool = jnp.zeros((slots, *shape), BF16)
        op = functools.partial(call.op, **call.options, backend="mosaic")
        run = jax.jit(op, donate_argnames="pool")
        for computed in (0, 100):
            plan = pool_plan([100], pool, slots=[slots - 1], computed=[computed])
            y, pool = run(**arrays, pool=pool, plan=plan)
        assert touched(pool) == [slots - 1]
        return y

    assert (twice(5 * GIB // 2 // math.prod(shape)) == twice(1)).all()
