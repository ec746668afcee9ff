"""Mamba-2 and the delta rule on `mosaic`. Its interpreter is slow, so most cases need a GPU."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import recurrent_jax as rj
from tests import delta, oracles, ssd
from tests.probes import flat, pool_plan
from tests.support import (
    BF16,
    CHECKPOINTED,
    DECODES,
    F16,
    F32,
    MIXED,
    Requests,
    assert_close,
    jitted,
    normal,
    only,
    pad_rows,
)

pytestmark = pytest.mark.mosaic
slow, gpu = pytest.mark.slow, pytest.mark.gpu
NAN = math.nan

# A null slot, and a request that resumes and has a checkpoint in its second stage.
SHORT = Requests(
    lengths=(2, 83),
    computed=(1, 9),
    slots=(-1, 0),
    sources=(-1, 1),
    capacity=rj.Capacity(tokens=88, requests=3, slots=3, checkpoints=True),
    checkpoints=((1, 80, 2),),
)
EMPTY = dataclasses.replace(MIXED, lengths=(0,) * 7)


@pytest.mark.parametrize(
    ("requests", "heads", "groups", "width", "pool_dtype", "changes"),
    [
        (SHORT, 2, 1, 64, F32, {}),
        *only(
            gpu,
            (CHECKPOINTED, 8, 2, 128, F32, {}),
            (MIXED, 6, 1, 64, BF16, {"D": np.linspace(-1, 1, 384, dtype=F32).reshape(6, 64)}),
            (DECODES, 4, 2, 128, F16, {"D": None, "dt_bias": None}),
            (EMPTY, 2, 1, 128, F32, {}),
        ),
    ],
)
def test_mamba2(requests, heads, groups, width, pool_dtype, changes):
    rng, sizes = np.random.default_rng(0), {"heads": heads, "groups": groups, "state": width}
    tokens, params = ssd.operands(rng, sum(requests.lengths), dim=64, dtype=BF16, **sizes)
    del tokens["z"]
    pool = normal(rng, requests.capacity.slots, heads, 64, width, dtype=pool_dtype)
    options = {"dt_softplus": True, "dt_limit": (0.01, 0.9) if changes else (0, math.inf)}
    ssd.check(rj.ssd_prefill, "mosaic", requests, tokens, params | changes, pool, **options)


@pytest.mark.parametrize(
    ("requests", "heads", "dim", "width", "gated"),
    [
        *only(slow, (SHORT, (1, 1), 128, 256, True)),
        *only(
            gpu,
            (SHORT, (2, 1), 192, 64, True),
            (CHECKPOINTED, (32, 2), 64, 128, True),
            (CHECKPOINTED, (32, 2), 64, 256, False),
            (MIXED, (32, 2), 64, 256, True),
            (MIXED, (16, 1), 128, 256, False),
            (MIXED, (12, 6), 192, 128, False),
            (DECODES, (3, 3), 128, 64, True),
        ),
    ],
)
def test_mamba2_with_z_and_larger_states(requests, heads, dim, width, gated):
    """D has a value for each dim. The larger cases on a GPU have two consumers."""
    rng, sizes = np.random.default_rng(0), {"heads": heads[0], "groups": heads[1], "state": width}
    tokens, params = ssd.operands(rng, sum(requests.lengths), dim=dim, dtype=BF16, **sizes)
    if not gated:
        del tokens["z"]
    params["D"] = normal(rng, heads[0], dim)
    pool = normal(rng, requests.capacity.slots, heads[0], dim, width)
    ssd.check(rj.ssd_prefill, "mosaic", requests, tokens, params, pool, dt_softplus=True)


@pytest.mark.parametrize("gate", delta.GATES)
@pytest.mark.parametrize(
    ("requests", "heads", "dims", "pool_dtype", "options"),
    [
        pytest.param(SHORT, (1, 1), (64, 128), F32, {}, marks=slow),
        *only(
            gpu,
            (CHECKPOINTED, (2, 4), (128, 128), F32, {}),
            (MIXED, (3, 3), (64, 256), BF16, {"negative_eigenvalues": True, "scale": 1.0}),
            (DECODES, (1, 3), (128, 128), F32, {}),
        ),
    ],
)
def test_delta_rule(gate, requests, heads, dims, pool_dtype, options):
    rng, names = np.random.default_rng(0), ("key_heads", "heads", "key_dim", "value_dim")
    sizes = dict(zip(names, (*heads, *dims), strict=True))
    tokens, params = delta.operands(rng, gate, sum(requests.lengths), dtype=BF16, **sizes)
    pool = normal(rng, requests.capacity.slots, heads[1], *dims[::-1], dtype=pool_dtype)
    options = options | delta.GATES[gate]
    delta.check(rj.delta_rule_prefill, "mosaic", requests, tokens, params, pool, **options)


@pytest.mark.parametrize("gate", [pytest.param("kda", marks=slow), *only(gpu, ("bounded",))])
def test_a_float32_gate_for_each_channel(gate):
    rng, sizes = np.random.default_rng(0), {"key_heads": 1, "heads": 1}
    sizes |= {"key_dim": 64, "value_dim": 64}
    tokens, params = delta.operands(rng, gate, sum(SHORT.lengths), dtype=BF16, **sizes)
    tokens["gate"] = tokens["gate"].astype(F32) * 1.001
    pool, options = normal(rng, SHORT.capacity.slots, 1, 64, 64), delta.GATES[gate]
    delta.check(rj.delta_rule_prefill, "mosaic", SHORT, tokens, params, pool, **options)


@gpu
@pytest.mark.parametrize("gate", delta.GATES)
@pytest.mark.parametrize(("keys", "values"), [(1, 1), (1e6, 1e12), (1e-2, 1e-12)])
def test_a_dense_delta_rule_at_any_scale(gate, keys, values):
    rng, options = np.random.default_rng(0), delta.GATES[gate]
    tokens, params = delta.operands(rng, gate, 2, 150, key_dim=128, value_dim=128)
    scales = {"q": keys, "k": keys, "v": values}
    tokens = {name: (x * scales.get(name, 1)).astype(BF16) for name, x in tokens.items()}
    state = normal(rng, 2, 4, 128, 128) * values
    got = rj.delta_rule(**tokens, **params, **options, initial_state=state, backend="mosaic")
    for i in range(2):
        own = {name: x[i] for name, x in tokens.items()}
        expected = oracles.delta_rule(**own, **params, **options, state=state[i])
        for ours, theirs in zip(got, expected, strict=True):
            assert_close(ours[i], theirs, BF16)


def probe(op, lengths, initial, tokens, params, rows=None, computed=1, **options):
    """The first output of each token, and the first element of each state.

    `tokens` gives each array's values by token, and its shape; of a key, only one element is set.
    """

    def array(name, values, *shape):
        x = np.broadcast_to(values, sum(lengths)).reshape(-1, *[1] * len(shape)) * np.ones(shape)
        return pad_rows((x * np.eye(1, 64) if name in "qkBC" else x).astype(BF16), rows or len(x))

    arrays = {name: array(name, *x) for name, x in tokens.items()}
    shape = arrays["x" if "x" in arrays else "v"].shape[1:]
    pool = (np.reshape(initial, (-1, 1, 1, 1)) * np.ones((*shape, 64))).astype(F32)
    plan = pool_plan(lengths, pool, rows, computed=[computed] * len(lengths))
    y, pool = jitted(op, backend="mosaic", **options)(**arrays, **params, pool=pool, plan=plan)
    return flat((y[:, 0, 0], pool[:, 0, 0, 0]))


@slow
def test_a_write_too_weak_for_float16_reaches_the_output():
    tokens = {"q": (1, 1, 64), "k": (1, 1, 64), "v": (2**30, 1, 64)}
    tokens |= {"gate": (-99, 1), "beta": (2**-30, 1)}
    o, _ = probe(rj.delta_rule_prefill, [3], [0], tokens, {}, scale=1, activate_beta=False)
    assert o == approx([1, 2, 3], rel=1e-2)


@slow
def test_an_activated_gate_for_each_channel_may_decay_by_anything():
    """Each token keeps eᵍ of half of the state, and adds a half."""
    g = np.resize([-5, -100, 0, -math.inf, -0.25, -1e4, -40, -(2**-9), -1], 70)
    tokens = {
        "q": (1, 1, 64),
        "k": (1, 1, 64),
        "v": (1, 1, 64),
        "gate": (g, 1, 64),
        "beta": (0.5, 1),
    }
    options = {"scale": 1, "activate_gate": False, "activate_beta": False}
    o, state = probe(rj.delta_rule_prefill, [70], [1e12], tokens, {}, rows=72, **options)
    expected = list(
        itertools.accumulate(np.exp(g), lambda s, kept: (kept * s + 1) / 2, initial=1e12)
    )
    assert [*o, *state] == approx([*expected[1:], 0, 0, expected[-1]], rel=1.5e-2)


def counter(lengths, initial, x=1, dt=1, A=0, **options):
    tokens = {"x": (x, 2, 64), "dt": (dt, 2), "B": (1, 1, 64), "C": (1, 1, 64)}
    return probe(rj.ssd_prefill, lengths, initial, tokens, {"A": np.full(2, A, F32)}, **options)


@gpu
def test_the_faults_of_ssd():
    _, state = counter([64], [0], x=[0] + [10] * 63, dt=[1e8] + [0.125] * 63, A=-1)
    assert state == approx([1.25 * (1 - math.exp(-63 / 8)) / (1 - math.exp(-1 / 8))], rel=4e-3)
    assert counter([5], [1], x=0, dt=0, A=-1, dt_softplus=True)[1] == approx([1 / 32], rel=1e-4)
    state = counter([60, 10], [1, 1], x=0, A=-math.log(2))[1]
    assert state == approx([2**-60, 2**-10], rel=1e-4, abs=0)
    assert counter([3], [100]) == ([101, 102, 103], [103])
    assert counter([3], [NAN], computed=0) == ([1, 2, 3], [3])
    assert counter([0, 70, 0, 3], [10, 20, 30, 40])[1] == [10, 90, 30, 43]
    y, state = counter([2, 3, 2], [0, 10, 0], x=[NAN] * 2 + [1] * 3 + [NAN] * 2)
    assert (y[2:5], state[1]) == ([11, 12, 13], 13)
    assert counter([5000], [0])[1] == [5000]
    assert np.isnan(counter([2], [0], dt=[1, NAN], dt_limit=(0.1, 2))[1]).all()


@gpu
@pytest.mark.parametrize("channels", [(), (64,)], ids=["gdn", "kda"])
def test_the_faults_of_the_delta_rule(channels):
    """q = k = e₀. A raw gate of −99 is no decay, and one of 99 is g = −5."""

    def run(lengths, initial, v=1, gate=-99, beta=1, **options):
        tokens = {"q": (1, 1, 64), "k": (1, 1, 64), "v": (v, 1, 128), "beta": (beta, 1)}
        options = {"scale": 1, "lower_bound": -5.0, "activate_beta": False} | options
        tokens["gate"] = gate, 1, *channels
        return probe(rj.delta_rule_prefill, lengths, initial, tokens, {}, **options)

    o, state = run([128], [0], gate=99, beta=0.5)
    assert [o[0], *o[2:], *state] == approx([0.5] + [0.50169] * 127, rel=1.5e-2)
    assert run([128], [0], gate=1e4, beta=0.5, lower_bound=None)[0] == [0.5] * 128
    v = np.arange(256) % 7
    assert run([256], [0], v=v)[0] == approx(v, abs=1e-4)
    state = run([1], [1], v=0, gate=0, beta=0, activate_beta=True)[1]
    assert state == approx([math.exp(-2.5) / 2], rel=1.5e-2)
    assert run([3], [96], v=0, beta=0.5) == ([48, 24, 12], approx([12], rel=1e-4))
    assert run([2], [NAN], beta=0.5, computed=0)[0] == [0.5, 0.75]
    assert run([0, 70, 0, 3], [10, 20, 30, 40], v=7)[1] == approx([10, 7, 30, 7], rel=1e-4)
    assert run([63], [0], v=np.arange(63), rows=64)[1] == approx([62], rel=1e-4)
    o, state = run([2, 2, 2], [0, 0, 0], v=[NAN, NAN, 4, 5, NAN, NAN])
    assert [*o[2:4], state[1]] == approx([4, 5, 5], rel=1e-4)
