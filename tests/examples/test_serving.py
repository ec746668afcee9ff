"""Whatever the engine does, a request gets the tokens that it would get alone."""

import contextlib
import dataclasses
import functools
import gc
import tracemalloc

import jax
import numpy as np
import pytest

from examples.serving import model
from examples.serving.engine import Engine, Settings
from examples.serving.sampling import _sample, ngram_drafts

pytestmark = [pytest.mark.serving, pytest.mark.slow]

NEW = 24
BATCHING = Settings(tokens=48, requests=3, context=112, pages=32, drafts=0, prefix_cache=False)
HITS = dataclasses.replace(BATCHING, prefix_cache=True)
SPECULATION = dataclasses.replace(BATCHING, drafts=3)
SHORT = dataclasses.replace(HITS, drafts=3, slots=6, pages=10)


@functools.cache
def hybrid():
    return model.random_hybrid()


def prompts():
    """Some share one or more blocks, some are equal, and some end on a block's boundary."""
    rng = np.random.default_rng(0)
    shared = rng.integers(8, size=64).tolist()
    sizes = (32, 5), (0, 1), (64, 0), (0, 15), (32, 21), (64, 0), (64, 17), (0, 70), (32, 1)
    return [shared[:common] + rng.integers(8, size=own).tolist() for common, own in sizes]


@functools.cache
def alone():
    """From the layers' dense calls, with no plan, cache or engine."""
    network, weights = hybrid()

    def norm(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + network.eps)

    @jax.jit
    def best(tokens):
        x = weights["embedding"][tokens]
        for i in range(network.repeats):
            for layer, block in zip(network.pattern, weights["blocks"], strict=True):
                own = {name: stack[i] for name, stack in block["mixer"].items()}
                x += layer.dense(own, norm(x), backend="xla")
        return network.logits(weights, x).argmax(-1)

    texts = prompts()
    for _ in range(NEW):
        following = np.asarray(best(np.array([t + [0] * (112 - len(t)) for t in texts])))
        texts = [[*t, int(row[len(t) - 1])] for t, row in zip(texts, following, strict=True)]
    outputs = [text[-NEW:] for text in texts]
    assert len({tuple(output) for output in outputs}) == len({tuple(p) for p in prompts()})
    return outputs


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        if event.startswith("/jax/core/compile/"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_nothing_leaked(engine):
    while engine.prefixes.evict():
        pass
    assert sorted(engine.slots.free) == list(range(engine.settings.slots))
    assert sorted(engine.pages.free) == list(range(engine.settings.pages))


def test_compilations_are_noticed():
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(1)
    assert seen


@pytest.mark.parametrize(
    ("settings", "events"),
    [
        (BATCHING, set()),
        (HITS, {"cached"}),
        (SPECULATION, {"accepted", "rejected"}),
        (SHORT, {"cached", "accepted", "rejected", "preemptions"}),
    ],
    ids=["batching", "prefix hits", "speculation", "all, short of memory"],
)
def test_tokens_are_those_of_each_request_alone(settings, events):
    engine, requests, most = Engine(*hybrid(), settings), [], 0
    with compilations() as seen:
        for prompt in prompts():  # They arrive while others run.
            requests.append(engine.submit(prompt, NEW))
            engine.step()
            most = max(most, len(engine.running))
        list(engine.stream())
    assert [request.output for request in requests] == alone()
    assert set(+engine.stats) == events | {"steps", "prefilled", "decoded"}
    assert most > 1
    assert seen == []
    assert_nothing_leaked(engine)


def test_a_stop_token_ends_a_request_even_among_accepted_drafts():
    engine = Engine(*hybrid(), SHORT)
    for stop in range(8):
        requests = [engine.submit(prompt, NEW, {stop}) for prompt in prompts()]
        streamed = list(engine.stream())
        for request, whole in zip(requests, alone(), strict=True):
            assert request.output == whole[: [*whole, stop].index(stop) + 1]
            assert request.output == [token for owner, token in streamed if owner is request]
    assert_nothing_leaked(engine)


def test_samples_follow_their_seed_alone_whatever_else_runs():
    def outputs(settings, seeds):
        engine = Engine(*hybrid(), settings)
        requests = [engine.submit(prompts()[0], NEW, temperature=3, seed=seed) for seed in seeds]
        list(engine.stream())
        return [request.output for request in requests], engine.stats

    (first, second, third), stats = outputs(SHORT, [1, 2, 1])
    assert outputs(BATCHING, [1])[0] == [first] == [third]
    assert len({tuple(x) for x in (first, second, alone()[0])}) == 3
    assert stats["accepted"] > 0


def test_samples_have_the_softmax_at_their_temperature():
    logits, draws = np.log([1.0, 4, 9, 16], dtype=np.float32), 4000
    tokens = _sample(np.tile(logits, (draws, 1)), np.arange(draws), 2.0, 7)
    np.testing.assert_allclose(np.bincount(tokens) / draws, [0.1, 0.2, 0.3, 0.4], atol=0.025)


@functools.cache
def windowed():
    """The hybrid's weights, with a window on its attention."""
    network, weights = hybrid()
    *recurrent, attention = network.pattern
    pattern = (*recurrent, dataclasses.replace(attention, window=20))
    return dataclasses.replace(network, pattern=pattern), weights


# Without eviction, its pages hold a hundredth of its context.
WINDOWED = dataclasses.replace(SHORT, context=10_240, pages=7)


def test_eviction_changes_no_token():
    def outputs(evict):
        engine = Engine(*windowed(), dataclasses.replace(WINDOWED, evict=evict))
        requests, holes = [engine.submit(prompt, NEW) for prompt in prompts()], 0
        for _ in engine.stream():
            holes += sum(request.pages.count(-1) for request in engine.running)
        assert (holes > 0) == evict
        assert_nothing_leaked(engine)
        return [request.output for request in requests]

    assert outputs(True) == outputs(False) != alone()


def test_a_cached_prefix_leaves_room_for_the_request_that_hits_it():
    engine, prompt = Engine(*windowed(), WINDOWED), prompts()[7] * 3
    for length in (49, 200):
        request = engine.submit(prompt[:length], 1)
        for _ in range(9):
            engine.step()
        assert request.done
    assert engine.stats["cached"] == 48


def test_a_system_prompt_that_was_submitted_alone_is_cached():
    engine, system = Engine(*hybrid(), HITS), prompts()[2][:35]
    for prompt in system, [*system, *[1] * 20]:
        engine.submit(prompt, 1)
        list(engine.stream())
    assert engine.stats["cached"] == 32


def one_place(network, weights, i):
    """A model of one kind of layer, for long runs."""
    blocks = weights["blocks"][i : i + 1]
    return dataclasses.replace(network, pattern=network.pattern[i : i + 1]), weights | {
        "blocks": blocks
    }


def test_a_windowed_requests_pages_stay_bounded_over_10000_steps():
    settings = dataclasses.replace(WINDOWED, drafts=0, prefix_cache=False)
    engine = Engine(*one_place(*windowed(), 2), settings)
    request = engine.submit(prompts()[0], 10_001)
    held = {settings.pages - len(engine.pages.free) for _ in engine.stream()}
    assert (engine.stats["decoded"], len(request.output), max(held)) == (10_000, 10_001, 3)


def test_memory_stays_flat_over_10000_decode_steps():
    engine, rng = Engine(*one_place(*hybrid(), 1), SHORT), np.random.default_rng(1)

    def held_after(steps):
        end = engine.stats["decoded"] + steps
        while engine.stats["decoded"] < end:  # One request at a time, so each is a step.
            engine.submit(rng.integers(8, size=17), 90)
            list(engine.stream())
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays()), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (device, host), (device_after, host_after) = held_after(500), held_after(10_000)
    finally:
        tracemalloc.stop()
    assert device_after == device
    assert host_after - host < 80_000  # Less than a pointer a step.
    assert_nothing_leaked(engine)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([], 1), ValueError, "needs a prompt"),
        (([8], 1), ValueError, "vocabulary of 8"),
        (([0], 112), ValueError, "needs 113 tokens"),
        (([0.5], 1), TypeError, "prompt and stop hold integers"),
        (([0], 2.5), TypeError, "max_new is one"),
        (([0], 1, 2), TypeError, "prompt and stop hold integers"),
    ],
)
def test_a_bad_request_is_refused(arguments, error, message):
    engine = Engine(*hybrid(), SHORT)
    with pytest.raises(error, match=message):
        engine.submit(*arguments)
    assert not engine.waiting


def test_drafts_follow_the_longest_recent_match():
    assert ngram_drafts([1, 2, 3, 4, 9, 2, 5, 1, 2], 2) == [3, 4]
    assert ngram_drafts([1, 2, 3], 2) == []
