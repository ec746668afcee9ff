"""The probes of `test_faults.py`, on the delta rule, checkpoints and speculation.

The Delta probe has q = k = 1, scale 1, and activated g and β: s ← (1 − β)·eᵍ·s + β·v.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import recurrent_jax as rj
from tests.delta import ACTIVATED
from tests.probes import counter_inputs, counter_pool, digits, flat, pool_plan
from tests.support import BF16, F32, jitted, pad_rows

NAN = math.nan
PREFILL = rj.Capacity(tokens=256, requests=4, slots=4)
DECODE = rj.Capacity(tokens=3, requests=3, slots=4, tokens_per_request=1)


@pytest.fixture(params=[1, 2], ids=["gdn", "kda"])
def width(request):
    """The key size. With 2, the gate has a value for each channel."""
    return request.param


def inputs(width, length, *, v=1, g=0, beta=1, dtype=F32, rows=None):
    key = np.tile(np.eye(1, width), (length, 1, 1))
    v, g, beta = (np.broadcast_to(x, length)[:, None] for x in (v, g, beta))
    gate = g if width == 1 else np.repeat(g[..., None], width, axis=-1)
    return [pad_rows(x.astype(dtype), rows or length) for x in (key, key, v[..., None], gate, beta)]


def states(width, values):
    return counter_pool(values) * np.eye(1, width, dtype=F32)


def delta(backend, width, lengths, initial, *, metadata=None, options=ACTIVATED, **values):
    """Unless `rows` is given, every batch is padded to one capacity, and shares its compilation."""
    decode = max(lengths) == 1
    if "rows" in values:
        pool = states(width, initial)
        plan = pool_plan(lengths, pool, tokens=values["rows"], **metadata or {})
    else:
        capacity = DECODE if decode else PREFILL
        pool, values["rows"] = pad_rows(states(width, initial), capacity.slots), capacity.tokens
        resumed = {"slots": range(len(lengths)), "computed": [1] * len(lengths)}
        plan = rj.plan_batch(lengths, capacity=capacity, **resumed | (metadata or {}))
    op = rj.delta_rule_decode if decode else rj.delta_rule_prefill
    o, pool = jax.device_get(
        jitted(op, backend=backend, **options)(*inputs(width, sum(lengths), **values), pool, plan)
    )
    return flat((o[: sum(lengths)], pool[: len(initial), ..., 0]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-5), (BF16, 4e-3)])
def test_strong_decay_does_not_overflow(backend, width, dtype, tolerance):
    for g, later in ((-5, 0.50169), (-100, 0.5), (-math.inf, 0.5)):
        o, state = delta(backend, width, [128], [0], g=g, beta=0.5, dtype=dtype)
        assert [o[0], *o[2:], *state] == approx([0.5] + [later] * 127, rel=tolerance)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_equal_keys_do_not_explode_the_inverse(backend, width, dtype):
    v = np.arange(256) % 7
    assert delta(backend, width, [256], [0], v=v, dtype=dtype)[0] == approx(v, abs=1e-5)


def test_beta_is_not_rounded_on_its_way_into_the_state(backend, width):
    options = ACTIVATED | {"activate_beta": True}
    _, state = delta(backend, width, [1], [0], beta=0.5, dtype=BF16, options=options)
    assert state == approx([0.622459], rel=1e-6)


def test_running_state_is_not_kept_in_16_bits(backend, width):
    arrays, pool = inputs(width, 1, beta=2**-10, dtype=BF16), states(width, [0])
    plan = pool_plan([1], pool)

    def step(_, pool):
        return rj.delta_rule_decode(*arrays, pool, plan, backend=backend, **ACTIVATED)[1]

    assert jax.lax.fori_loop(0, 1000, step, pool).ravel()[0] == approx(
        1 - (1 - 2**-10) ** 1000, rel=1e-4
    )


def test_padding_lanes_stay_dead_after_activation(backend, width):
    options = {"scale": 1, "normalize_qk": False}  # Raw zeros halve the state twice a token.
    _, state = delta(backend, width, [5], [1], v=0, beta=0, options=options, rows=5)
    assert state == approx([4**-5], rel=1e-4)


def test_initial_state_decays_from_its_requests_start(backend, width):
    _, state = delta(backend, width, [60, 10], [1, 1], beta=0, g=-math.log(2))
    assert state == approx([2**-60, 2**-10], rel=1e-4, abs=0)


def test_a_batch_of_one_keeps_its_initial_state(backend, width):
    assert delta(backend, width, [3], [96], v=0, beta=0.5, rows=3) == ([48, 24, 12], [12])


@pytest.mark.parametrize("length", [1, 2])
def test_a_new_request_inherits_nothing_from_its_slot(backend, width, length):
    o, _ = delta(backend, width, [length], [NAN], beta=0.5, metadata={"computed": [0]})
    assert o == [0.5, 0.75][:length]


def test_empty_requests_and_null_slots_change_nothing(backend, width):
    assert delta(backend, width, [0, 70, 0, 3], [10, 20, 30, 40], v=7)[1] == [10, 7, 30, 7]
    result = delta(
        backend, width, [1, 1, 1], [10, 20, 30, 40], v=7, metadata={"slots": [1, -1, -1]}
    )
    assert result == ([7, 0, 0], [10, 7, 30, 40])


def test_a_partial_chunk_reads_no_padding_or_neighbour(backend, width):
    assert delta(backend, width, [63], [0], v=np.arange(63), rows=64)[1] == [62]
    o, state = delta(backend, width, [2, 2, 2], [0, 0, 0], v=[NAN, NAN, 4, 5, NAN, NAN])
    assert (o[2:4], state[1]) == ([4, 5], 5)


def test_a_pool_that_is_not_donated_survives(backend, width):
    pool = jnp.asarray(states(width, [10]))
    decode = jitted(rj.delta_rule_decode, backend=backend, **ACTIVATED)
    both = jax.jit(lambda pool: (pool, decode(*inputs(width, 1), pool, pool_plan([1], pool))[1]))
    for _ in range(3):
        assert [x.ravel()[0] for x in both(pool)] == [10, 1]


@pytest.mark.parametrize("offset", [128, 80])
def test_a_checkpoint_is_counted_from_its_requests_start(backend, offset):
    metadata = {"checkpoint_offsets": [0, offset], "checkpoint_slots": [-1, 2]}
    pool = counter_pool([0, 0, NAN])
    plan = pool_plan([100, 200], pool, **metadata)
    assert flat(jitted(rj.ssd_prefill, backend=backend)(*counter_inputs(300), pool, plan)[1]) == [
        100,
        200,
        offset,
    ]
    for width in (1, 2):
        v = np.arange(300) - 99
        _, state = delta(
            backend, width, [100, 200], [0, 0, NAN], v=v, metadata=metadata, dtype=BF16, rows=300
        )
        assert state == [0, 200, offset]


@pytest.mark.parametrize(
    ("accepted", "history", "output"), [(2, [3, 4, 5], 9543), (0, [1, 2, 3], 9321)]
)
def test_rejected_drafts_leave_the_conv_window(backend, accepted, history, output):
    pool, weight = np.array([[[1], [2], [3]]], F32), np.array([[1, 10, 100, 1000]], F32)
    plan = pool_plan([4], pool, speculative=True)
    y, window = rj.conv_verify(
        np.array([[4], [5], [6], [7]], F32), weight, pool, plan, backend=backend
    )
    assert flat((y, window)) == ([4321, 5432, 6543, 7654], [1, 2, 3, 4, 5, 6, 7])
    _, pool = rj.recoverssm_commit(None, window, None, pool, plan, [accepted], backend=backend)
    assert flat(pool) == history
    assert digits(backend, rj.conv_decode, [[9]], pool[..., 0])[0] == [output]


@pytest.mark.parametrize(("accepted", "expected"), [(4, 11), (0, 10), (-1, 10)])
def test_placeholder_drafts_are_not_committed(backend, accepted, expected):
    pool = counter_pool([10])
    plan = pool_plan([1], pool, tokens=4, speculative=True)
    y, records = rj.ssd_verify(*counter_inputs(4), pool, plan, backend=backend)
    pool, _ = rj.recoverssm_commit(records, None, pool, None, plan, [accepted], backend=backend)
    assert flat((y, pool)) == ([11, 0, 0, 0], [expected])
