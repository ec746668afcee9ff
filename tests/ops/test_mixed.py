"""The one-token requests of a prefill, which the decode kernels take."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks.workloads import Builder
from pallas_kernels.batch.table import COUNT, END, FIELDS, START
from pallas_kernels.recurrence import mixed
from recurrent_jax.plans.plan import batch_of
from tests import delta, oracles, ssd
from tests.support import BF16, F32, Requests, check_pool_op, normal, only

slow, gpu, mosaic = pytest.mark.slow, pytest.mark.gpu, pytest.mark.mosaic

# Decodes that come first, are null, are fresh, and fork a prefix, around prefills of those kinds.
REQUESTS = Requests(
    lengths=(1, 1, 70, 0, 1, 1, 3, 2, 1),
    computed=(4, 9, 16, 5, 0, 17, 17, 3, 1),
    slots=(3, -1, 0, 1, 2, 8, 4, -1, 6),
    sources=(3, -1, 0, 1, 2, 5, 5, -1, 6),
    capacity=rj.Capacity(tokens=90, requests=11, slots=10, checkpoints=True),
    checkpoints=((2, 48, 9),),
)


@pytest.fixture
def at_any_size():
    jax.clear_caches()
    spy = mock.Mock(wraps=mixed.separate)
    with mock.patch.multiple(mixed, _pays=lambda *_: True, separate=spy):
        yield
    jax.clear_caches()
    assert spy.called


def test_each_request_keeps_its_column():
    rng, capacity = np.random.default_rng(0), rj.Capacity(tokens=2000, requests=600, slots=600)
    separate = jax.jit(mixed.separate)
    for choices in ([0, 1, 1, 3], [1], [2], [0]):
        for size in (1, 513, 600):
            lengths = rng.choice(choices, size)
            batch = batch_of(rj.plan_batch(lengths, slots=range(size), capacity=capacity))
            fields = np.array(batch.table[: FIELDS * 601]).reshape(FIELDS, -1)
            longer = [0, *(np.flatnonzero(lengths[1:] > 1) + 1)]
            emptied = fields.copy()
            emptied[END, 0] = fields[END if lengths[0] > 1 else START, 0]
            parts = (emptied, longer), (fields, np.flatnonzero(lengths == 1))
            for got, (source, kept) in zip(separate(batch), parts, strict=True):
                expected = source[:, [*kept, *[600] * (601 - len(kept))]]
                expected[COUNT] = len(kept)
                np.testing.assert_array_equal(got.table, expected.ravel())


@pytest.mark.usefixtures("at_any_size")
def test_the_convolution():
    rng = np.random.default_rng(0)
    weight, x = normal(rng, 40, 4), normal(rng, sum(REQUESTS.lengths), 40)
    run = jax.jit(functools.partial(rj.conv_prefill, backend="pallas"))
    check_pool_op(
        lambda tokens, pool, plan: run(tokens["x"], weight, pool, plan),
        lambda tokens, state: oracles.conv(tokens["x"], weight, state),
        REQUESTS,
        {"x": x},
        normal(rng, 10, 3, 40),
        F32,
    )


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("gate", "backend", "dim", "dtype"),
    [
        *only(slow, ("ssd", "pallas", 16, F32), ("kda", "pallas", 16, F32)),
        *only([mosaic, slow], ("gdn", "mosaic", 64, BF16)),
        *only([mosaic, gpu], ("ssd", "mosaic", 64, BF16), ("bounded", "mosaic", 128, BF16)),
    ],
)
def test_a_recurrence(gate, backend, dim, dtype):
    rng, rows = np.random.default_rng(0), sum(REQUESTS.lengths)
    pool = normal(rng, 10, 1, dim, dim)
    if gate == "ssd":
        arrays = ssd.operands(rng, rows, heads=1, groups=1, dim=dim, state=dim, dtype=dtype)
        ssd.check(rj.ssd_prefill, backend, REQUESTS, *arrays, pool, dt_softplus=True)
    else:
        sizes = {"key_heads": 1, "heads": 1, "key_dim": dim, "value_dim": dim}
        arrays = delta.operands(rng, gate, rows, **sizes, dtype=dtype)
        delta.check(rj.delta_rule_prefill, backend, REQUESTS, *arrays, pool, **delta.GATES[gate])


@pytest.mark.parametrize("family", ["conv", "ssd", "delta"])
def test_a_servers_capacity_has_the_decode_kernel_and_a_small_one_does_not(family):
    def has_decode(requests):
        call = getattr(Builder(), family)([1] * (requests - 1) + [64])
        return f"{family}_decode" in str(jax.make_jaxpr(call.function("pallas"))(*call.shapes()))

    assert has_decode(256)
    assert not has_decode(4)
