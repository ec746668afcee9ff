"""How a batch is scheduled changes no result beyond rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import model
from tests.support import assert_close, same_bits

CAPACITY = model.capacity(tokens=560, requests=4)
SEEDS = pytest.mark.parametrize("seed", range(6))


def draw(seed):
    rng = np.random.default_rng(seed)
    lengths = {int(slot): int(rng.integers(1, 140)) for slot in rng.permutation(model.SLOTS)[:4]}
    return rng, lengths, {slot: model.tokens(rng, length) for slot, length in lengths.items()}


def assert_same(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
        assert_close(a, b)


@SEEDS
def test_splitting_a_prefill_anywhere(backend, seed):
    rng, lengths, requests = draw(seed)
    cuts = {slot: np.sort(rng.integers(0, n + 1, 2)) for slot, n in lengths.items()}
    sizes = {s: np.diff([0, a, min(a + seed % 3, b), b, lengths[s]]) for s, (a, b) in cuts.items()}
    schedule = [{slot: int(size[i]) for slot, size in sizes.items()} for i in range(4)]
    whole = model.serve(requests, [lengths], CAPACITY, backend)
    assert not any(np.isnan(y).any() for y in whole[0].values())
    assert_same(model.serve(requests, schedule, CAPACITY, backend), whole)


@SEEDS
def test_reordering_requests(backend, seed):
    rng, lengths, requests = draw(seed)
    order = np.roll(list(lengths), rng.integers(1, 4)).tolist()
    reordered = model.serve(requests, [{slot: lengths[slot] for slot in order}], CAPACITY, backend)
    assert_same(reordered, model.serve(requests, [lengths], CAPACITY, backend))


@pytest.mark.covering
@SEEDS
@pytest.mark.slow
def test_adding_padding(backend, seed):
    _, lengths, requests = draw(seed)
    roomy = model.serve(requests, [lengths], model.capacity(tokens=1500, requests=300), backend)
    assert_same(roomy, model.serve(requests, [lengths], CAPACITY, backend))


@pytest.mark.slow
def test_a_decode_loop_in_scan_equals_a_prefill(backend):
    tokens = model.tokens(np.random.default_rng(0), 50, 2)
    plan = model.plan([3, 1], [1, 1], [0, 0], model.capacity(2, 2, tokens_per_request=1))

    def advance(carry, tokens):
        y, state = model.step(tokens, *carry, backend=backend)
        return (state, carry[1].advance()), y

    (state, _), y = jax.lax.scan(advance, (model.blank_state(), plan), tokens)

    requests = {slot: jax.tree.map(lambda x, i=i: x[:, i], tokens) for i, slot in enumerate([3, 1])}
    expected = model.serve(requests, [{3: 50, 1: 50}], CAPACITY, backend)
    assert_same(({3: y[:, 0], 1: y[:, 1]}, state), expected)


@pytest.mark.covering("capacity", backend=["pallas"])
@pytest.mark.parametrize("capacity", [CAPACITY, model.capacity(2, 2, 1)], ids=["prefill", "decode"])
@pytest.mark.slow
def test_a_traced_layer_reaches_its_own_pool_and_no_other(backend, capacity):
    tokens = model.tokens(np.random.default_rng(0), capacity.tokens)
    plan = model.plan([4, 0], [1, capacity.tokens_per_request or 30], [0, 0], capacity)
    alone, written = model.step(tokens, model.blank_state(), plan, backend=backend)
    for layer in (0, 2, -1, 3, 2**31 - 1, 2**30):
        y, stack = model.step(tokens, model.blank_state(3), plan, jnp.int32(layer), backend=backend)
        if 0 <= layer < 3:
            assert_same((y, jax.tree.map(lambda x, i=layer: x[i], stack)), (alone, written))
        else:
            used = int(plan.lengths.sum())
            assert np.isnan(np.asarray(y)[:used]).all()
            assert not np.asarray(y)[used:].any()
        for name, blank in model.blank_state().items():
            assert all(same_bits(stack[name][i], blank) for i in range(3) if i != layer)


def test_tokens_that_outrun_the_page_table_are_not_cached(backend):
    capacity = model.capacity(2, 2, tokens_per_request=1)
    plan = model.plan([0], [1], [model.WIDTH * model.PAGE_SIZE - 1], capacity).advance()
    tokens = model.tokens(np.random.default_rng(0), 2)
    _, state = model.step(tokens, model.blank_state(), plan, backend=backend)
    assert np.isnan(state["k"]).all()
    assert np.isnan(state["v"]).all()


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_100_batches_of_one_capacity_compile_once(backend):
    rng = np.random.default_rng(0)
    capacity, state = model.capacity(tokens=48, requests=4), model.blank_state()
    before = model.step._cache_size()
    for _ in range(100):
        size = rng.integers(1, 5)
        slots, lengths = rng.permutation(model.SLOTS)[:size], rng.integers(0, 13, size)
        plan = model.plan(slots, lengths, rng.integers(0, 99, size), capacity)
        _, state = model.step(model.tokens(rng, 48), state, plan, backend=backend)
    assert model.step._cache_size() == before + 1


@pytest.mark.covering("decode", backend=["pallas"])
@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.slow
def test_64_bit_mode_changes_nothing(backend, decode):
    _, lengths, requests = draw(0)
    capacity = model.capacity(4, 4, 1) if decode else CAPACITY
    schedule = [dict.fromkeys(lengths, 1)] * 2 if decode else [lengths]
    expected = model.serve(requests, schedule, capacity, backend)
    with jax.enable_x64(True):
        assert_same(model.serve(requests, schedule, capacity, backend), expected)
