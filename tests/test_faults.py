"""Kinds of fault that kernel libraries have shipped, and that random inputs miss."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import recurrent_jax as rj
from tests.probes import counter, counter_inputs, counter_pool, digits, flat, mean, pool_plan
from tests.support import BF16, cases, jitted

NAN = math.nan
CONV_OPS = pytest.mark.parametrize("op", [rj.conv_prefill, rj.conv_decode])
FORMS = pytest.mark.parametrize(
    "form",
    cases(
        ["dense", "packed", "paged", "latent", "relative", "expanded", "sparse"],
        fast=["dense", "paged", "latent"],
    ),
)


def test_a_huge_decay_does_not_spoil_later_ones(backend):
    y, state = counter(backend, [64], [0], x=[0] + [10] * 63, dt=[1e8] + [0.1] * 63, A=-1)
    assert [y[-1], *state] == approx([10.489] * 2, rel=1e-4)


def test_running_state_is_not_kept_in_16_bits(backend):
    inputs, pool = counter_inputs(1, dtype=BF16), counter_pool([0])

    def step(carry, _):
        pool, plan = carry
        y, pool = rj.ssd_decode(*inputs, pool, plan, backend=backend)
        return (pool, plan.advance()), y

    (pool, _), y = jax.lax.scan(step, (pool, pool_plan([1], pool, computed=[0])), length=1000)
    assert flat((pool, y[-1])) == ([1000], [1000])


def test_padding_lanes_stay_dead_after_softplus(backend):
    _, state = counter(backend, [5], [1], x=0, dt=0, A=-1, dt_softplus=True)
    assert state == approx([1 / 32], rel=1e-5)


def test_initial_state_decays_from_its_requests_start(backend):
    _, state = counter(backend, [60, 10], [1, 1], x=0, A=-math.log(2))
    assert state == approx([2**-60, 2**-10], rel=1e-4, abs=0)


def test_a_batch_of_one_keeps_its_initial_state(backend):
    assert counter(backend, [3], [100]) == ([101, 102, 103], [103])
    dense = rj.ssd(*counter_inputs(1, 3), initial_state=counter_pool([100]), backend=backend)
    assert flat(dense) == ([101, 102, 103], [103])


@CONV_OPS
def test_a_new_request_inherits_nothing_from_its_slot(backend, op):
    assert digits(backend, op, [[7]], [[NAN] * 3], computed=[0]) == ([7000], [[0, 0, 7]])


@CONV_OPS
def test_a_short_chunk_leaves_a_shared_prefix_alone(backend, op):
    result = digits(backend, op, [[4]], [[1, 2, 3], [NAN] * 3], source_slots=[0], slots=[1])
    assert result == ([4321], [[1, 2, 3], [2, 3, 4]])


def test_empty_requests_shift_nothing(backend):
    y, state = counter(backend, [0, 70, 0, 3], [10, 20, 30, 40])
    assert (y, state) == ([*range(21, 91), 41, 42, 43], [10, 90, 30, 43])


def test_a_null_slot_does_not_wrap_to_the_last(backend):
    result = counter(backend, [1, 1, 1], [10, 20, 30, 40], slots=[1, -1, -1])
    assert result == ([21, 0, 0], [10, 21, 30, 40])


def test_packed_neighbours_do_not_leak(backend):
    y, pool = digits(backend, rj.conv_prefill, [[NAN] * 3, [4, 5]], [[9] * 3] * 2, computed=[0, 0])
    assert (y[3:], pool[1]) == ([4000, 5400], [0, 4, 5])
    y, state = counter(backend, [2, 3, 2], [0, 10, 0], x=[NAN] * 2 + [1] * 3 + [NAN] * 2)
    assert (y[2:5], state[1]) == ([11, 12, 13], 13)


@pytest.mark.covering("form", backend=["xla", "pallas"])
@FORMS
def test_nan_past_the_last_key_is_not_read(backend, form):
    assert mean(backend, form, 1, 13) == approx(6)


@pytest.mark.covering("form", backend=["xla", "pallas"])
@FORMS
@pytest.mark.parametrize("queries", [1, 2])
def test_nan_behind_the_window_is_not_read(backend, form, queries):
    assert mean(backend, form, queries, 40, window=8, nan_before=33 - queries)[-1] == approx(35.5)


@pytest.mark.covering("form", backend=["pallas"])
@FORMS
def test_the_window_counts_the_querys_own_token(backend, form):
    assert mean(backend, form, 9, 9, window=4)[8] == approx(6.5)


@pytest.mark.covering("form", backend=["pallas"])
@FORMS
def test_the_causal_mask_is_aligned_bottom_right(backend, form):
    assert mean(backend, form, 2, 5)[:, 0] == approx([1.5, 2])


@pytest.mark.covering("form", backend=["pallas"])
@FORMS
def test_dims_and_lengths_off_the_tile_size(backend, form):
    assert mean(backend, form, 3, 193, heads=(18, 6), dim=96)[-1] == approx(96, rel=1e-5)


@pytest.mark.gpu
@pytest.mark.mosaic
@pytest.mark.parametrize("form", ["dense", "packed", "paged", "relative", "latent", "sparse"])
def test_the_attention_faults_on_mosaic(form):
    test_nan_past_the_last_key_is_not_read("mosaic", form)
    test_nan_behind_the_window_is_not_read("mosaic", form, 2)
    test_the_window_counts_the_querys_own_token("mosaic", form)
    test_the_causal_mask_is_aligned_bottom_right("mosaic", form)
    test_dims_and_lengths_off_the_tile_size("mosaic", form)


def test_a_new_length_gets_a_new_grid(backend):
    for length in (128, 320, 192, 256):
        assert counter(backend, [length], [0]) == ([*range(1, length + 1)], [length])


def test_a_pool_that_is_not_donated_survives(backend):
    pool = jnp.asarray(counter_pool([10]))
    arguments = (*counter_inputs(1), pool, pool_plan([1], pool))
    both = jax.jit(lambda *args: (args[5], rj.ssd_decode(*args, backend=backend)[1]))
    for _ in range(3):
        assert flat(both(*arguments)) == ([10], [11])
        assert flat((pool, rj.ssd_decode(*arguments, backend=backend)[1])) == ([10], [11])


def test_a_nan_step_is_not_swallowed_by_the_clamp(backend):
    y, pool = jitted(rj.ssd_prefill, dt_limit=(0.1, 2), backend=backend)(
        *counter_inputs(2, dt=[1, NAN]), counter_pool([0]), pool_plan([2], [0])
    )
    assert np.isnan([y[1].item(), pool.item()]).all()
