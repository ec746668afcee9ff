"""A layer's cache in fp8, forked, and left alone once its request has finished."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.layers import small, stepping
from tests.layers.small import HIDDEN, LAYERS
from tests.layers.stepping import CHUNKED, DECODE, MIXED, quick_jit
from tests.support import BF16, FP8, cases, same_bits


@pytest.mark.parametrize("name", cases(["GQA", "sliding MLA", "sparse MLA"]))
def test_an_fp8_cache_holds_the_values_over_their_scale(name):
    layer = dataclasses.replace(LAYERS[name], cache_scales=True)
    weights, inputs, step = small.weights(layer), small.sequences(), quick_jit(layer.step)
    # In short requests a sparse layer keeps every key, so rounding changes no choice.
    schedule = [(10, 5, 3)] if name == "sparse MLA" else CHUNKED[:3]
    (got, narrow), (expected, wide) = (
        stepping.serve(step, weights, layer.init_cache(MIXED, dtype=dtype), inputs, schedule)
        for dtype in (FP8, jnp.float32)
    )
    for key in narrow.keys() - {"index"}:
        assert narrow[key].dtype == FP8
        stored = np.float32(narrow[key]) * weights[f"{key}_scale"]
        np.testing.assert_allclose(stored, wide[key], rtol=2**-4, atol=2**-10)
    got, expected = np.concatenate(got), np.concatenate(expected)
    assert 0 < np.linalg.norm(got - expected) < 0.06 * np.linalg.norm(expected)


def trace_step(layer, cache_dtype):
    cache = jax.eval_shape(lambda: layer.init_cache(DECODE, dtype=cache_dtype))
    x, plan = np.zeros((4, HIDDEN), BF16), stepping.plan_for([1, 1, 1], [3, 3, 3], DECODE)
    return jax.eval_shape(layer.step, small.weights(layer), x, cache, plan)


@pytest.mark.filterwarnings("error")
def test_a_float32_cache_under_16_bit_inputs_is_pointed_out():
    with pytest.warns(UserWarning, match="cache is float32 and x is bfloat16.*dtype=jnp.bfloat16"):
        trace_step(LAYERS["GQA"], jnp.float32)
    for name, dtype in (("GQA", BF16), ("GQA", FP8), ("Mamba-2", jnp.float32)):
        assert trace_step(LAYERS[name], dtype)[0].dtype == BF16


@pytest.mark.parametrize("name", ["Mamba-2", "Inkling"])
def test_a_layer_without_an_fp8_cache_says_so(name):
    with pytest.raises(TypeError, match="only Attention and MLA caches"):
        LAYERS[name].init_cache(MIXED, dtype=FP8)


def numbered(layer, stack=()):
    """A cache in which each slot and page holds its own number."""
    shapes = jax.eval_shape(lambda: layer.init_cache(MIXED))
    return {
        name: np.broadcast_to(np.indices(x.shape, np.float32)[0], (*stack, *x.shape))
        for name, x in shapes.items()
    }


def numbers(array, stacked=False):
    entries = np.moveaxis(array, 1, 0) if stacked else np.asarray(array)
    return [np.unique(entry).item() for entry in entries[:6]]


@pytest.mark.parametrize("stack", [(), (2,)])
@pytest.mark.parametrize("name", ["KDA", "sparse MLA", "Inkling"])
def test_a_fork_copies_every_array_of_every_layer(name, stack):
    layer = LAYERS[name]
    moves = {"slots": ([1, 2, -1], [2, 1, 0]), "pages": ([3, 3, 9], [0, 5, -1])}
    forked = jax.jit(layer.fork)(numbered(layer, stack), **moves, conv_pages=([4], [1]))
    expected = {
        "slots": [0, 2, 1, 3, 4, 5],
        "pages": [3, 1, 2, 3, 4, 3],
        "conv_pages": [0, 4, 2, 3, 4, 5],
    }
    for key, dims in layer.cache_shapes().items():
        assert numbers(forked[key], bool(stack)) == expected[dims[0]]


@pytest.mark.parametrize(
    ("slots", "message", "traced"),
    [
        (([6], [0]), "slots names 6, and the cache has 6", [np.nan, 1, 2, 3, 4, 5]),
        (([0], [6]), "slots names 6, and the cache has 6", [0, 1, 2, 3, 4, 5]),
        (([1, 2], [3, 3]), "two sources for the target 3", [0, 1, 2, np.nan, 4, 5]),
    ],
)
def test_a_bad_fork_is_refused_or_gives_nan(slots, message, traced):
    layer = LAYERS["Mamba-2"]
    with pytest.raises(ValueError, match=message):
        layer.fork(numbered(layer), slots=slots)
    forked = jax.jit(layer.fork)(numbered(layer), slots=tuple(map(np.array, slots)))
    np.testing.assert_array_equal(numbers(forked["state"]), traced)


def test_a_fork_cannot_leave_out_part_of_a_cache_and_copies_no_pool():
    layer = LAYERS["Inkling"]
    with pytest.raises(ValueError, match="conv_pages must be given"):
        layer.fork(numbered(layer), pages=([0], [1]))
    large = dataclasses.replace(MIXED, pages=2**12, conv_pages=2**12)
    cache = jax.eval_shape(lambda: layer.init_cache(large, layers=2))
    fork = jax.jit(layer.fork, donate_argnames="cache")
    lowered = fork.lower(cache, pages=([0], [1]), conv_pages=([], []))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.covering
@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("name", cases(["Mamba-2", "GQA", "sparse MLA", "Inkling"]))
def test_a_finished_request_changes_nothing_while_the_others_go_on(name, backend):
    layer, inputs = LAYERS[name], small.sequences()
    weights, step = small.weights(layer), stepping.jitted_step(layer, backend)
    empty = layer.init_cache(MIXED)
    expected, after = stepping.serve(step, weights, empty, inputs, [(1, 1, 1), *[(1, 0, 1)] * 6])

    plan, cache = stepping.plan_for([1, 1, 1], [0, 0, 0], DECODE), empty
    for t in range(7):
        x = np.stack([inputs[0][t], inputs[1][0], inputs[2][t], inputs[2][t]])
        y, cache = step(weights, x, cache, plan)
        assert same_bits(y[2], expected[2][t])
        assert np.any(y[1]) == (t == 0)
        plan = plan.advance(finished=np.array([False, t == 0, False, False]))
    assert all(same_bits(cache[key], after[key]) for key in cache)
    assert plan.computed.tolist() == [7, 1, 7, 0]


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("GQA", {"bias": ("q", "o")}, ValueError, "each of Attention.bias must be one of"),
        ("GQA", {"bias": "qkv"}, TypeError, "Attention.bias must be True, False or a tuple"),
        ("GQA", {"qk_norm": "head"}, ValueError, "Attention.qk_norm must be one of"),
        ("GQA", {"soft_cap": 0}, ValueError, "Attention.soft_cap must be positive"),
        ("GQA", {"copies": 2}, ValueError, "Attention.copies needs a heads_axis"),
        ("KDA", {"lower_bound": 1}, ValueError, "KDA.lower_bound must be from -5"),
    ],
)
def test_a_bad_option_is_named(name, changes, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(LAYERS[name], **changes)
