import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests.support import BACKENDS, BF16, F16, F32, jitted, normal, same_bits

STARTS = np.array([0, 10, 20, 30, 40, 50])


@pytest.fixture(params=[*BACKENDS, pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


def arrays(*layers):
    rng = np.random.default_rng(0)
    sources = normal(rng, 50, 2100, dtype=F16), normal(rng, 5, 3, 24, 30)
    return (
        *sources,
        normal(rng, *layers, 6, 5, 2100, dtype=BF16),
        normal(rng, *layers, 6, 3, 24, 30, dtype=BF16),
    )


@pytest.mark.parametrize(("state_len", "null_slot"), [(None, None), (3, 0)])
def test_each_row_of_the_table(backend, state_len, null_slot):
    raw, saved, conv_pool, pool = arrays()
    offsets, slots = np.array([7, 2, 0, 10, 5]), np.array([4, 2, 5, 0, -1])
    options = {"state_len": state_len, "null_slot": null_slot, "keep_stale_history": True}
    call = jitted(rj.export_checkpoints, **options, backend=backend)

    got = call(saved, raw, pool, conv_pool, STARTS, offsets, slots)

    rows = state_len or 5
    pool[4], pool[2], conv_pool[4, :rows] = saved[0], saved[1], raw[7 - rows : 7]
    if null_slot is None:
        pool[0], conv_pool[0] = saved[3], raw[35:40]
    assert same_bits(got[1], conv_pool)
    assert same_bits(got[0], pool)


def test_a_traced_offset_too_short_for_its_history_resumes_as_nan(backend):
    raw, saved, conv_pool, pool = arrays()
    offsets, slots = np.array([1, 3, 2, 2, 0]), np.array([4, 2, 1, -1, 3])
    call = jitted(rj.export_checkpoints, state_len=3, backend=backend)

    states, histories = call(saved, raw, pool, conv_pool, STARTS, offsets, slots)

    pool[[4, 2, 1]], conv_pool[2, :3] = saved[:3], raw[10:13]
    short = np.zeros(conv_pool.shape, bool)
    short[[4, 1], :3] = True
    assert same_bits(states, pool)
    assert np.isnan(np.asarray(histories, F32)[short]).all()
    assert same_bits(np.asarray(histories)[~short], conv_pool[~short])

    capacity = rj.Capacity(tokens=2, requests=2, slots=6, tokens_per_request=1)
    plan = rj.plan_batch([1, 1], computed=[1, 3], slots=[4, 2], capacity=capacity)
    y, _ = rj.conv_decode(raw[:2], np.ones((2100, 4), F32), histories, plan)
    assert np.isnan(y[0]).all()
    assert np.isfinite(y[1]).all()


def test_traced_indices_never_leave_their_pool(backend):
    raw, saved, conv_pool, pool = arrays(3)
    offsets, slots = np.array([7, -4, 2**31 - 1, 7, 7]), np.array([1, 2, 3, 6, 2**31 - 1])
    call = jitted(rj.export_checkpoints, backend=backend)
    for layer in (-1, 3, 1):
        got = call(saved, raw, pool, conv_pool, STARTS, offsets, slots, layer=jnp.int32(layer))
        if layer == 1:
            pool[1, 1], conv_pool[1, 1] = saved[0], raw[2:7]
        assert same_bits(got[1], conv_pool)
        assert same_bits(got[0], pool)


@pytest.mark.parametrize(
    "starts", [STARTS, [-5, 5, 20, 15, 45, 60], [0, -(2**31), 2**31 - 1, 45, 45, 45]]
)
def test_a_traced_offset_that_leaves_its_request_copies_nothing(backend, starts):
    raw, saved, conv_pool, pool = arrays()
    offsets, call = np.array([11, 16, 11, 0, 11]), jitted(rj.export_checkpoints, backend=backend)
    got = call(saved, raw, pool, conv_pool, np.array(starts), offsets, np.arange(5))
    assert all(map(same_bits, got, (pool, conv_pool)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"checkpoint_offsets": [8, 11, 8, 8, 8]}, r"\[1\] is 11, past request 1's 10 tokens"),
        ({"checkpoint_offsets": [8, 8, 4, 8, 8]}, r"\[2\] is 4, but must be at least state_len=5"),
        ({"checkpoint_slots": [1, 2, 3, 4, 6]}, r"checkpoint_slots\[4\] is 6, past"),
        ({"checkpoint_slots": [1, 2, 3, 4, 4]}, "slot 4 is written twice"),
        ({"checkpoint_offsets": [8] * 4}, "checkpoint_offsets must have shape"),
        ({"cu_seqlens": STARTS[1:]}, "cu_seqlens must have shape"),
        ({"cu_seqlens": STARTS[::-1]}, "cu_seqlens must ascend"),
        ({"cu_seqlens": 2 * STARTS}, "within the 50 rows"),
        ({"state_len": 6}, "state_len must be at most 5"),
        ({"checkpoint": np.ones((5, 3, 30, 24), F32)}, "pool must have shape.*from checkpoint"),
    ],
)
def test_bad_input(change, message):
    valid = dict(zip(("raw_qkv", "checkpoint", "conv_pool", "pool"), arrays(), strict=True))
    valid |= {"cu_seqlens": STARTS, "checkpoint_offsets": [8] * 5, "checkpoint_slots": range(5)}
    with pytest.raises(ValueError, match=message):
        rj.export_checkpoints(**valid | change)
