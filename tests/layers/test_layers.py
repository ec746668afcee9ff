import dataclasses
import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests.layers import small, stepping
from tests.layers.small import HIDDEN, LAYERS
from tests.layers.stepping import CHUNKED, DECODE, LENGTHS, MIXED, quick_jit
from tests.support import assert_close, row_slices

EACH = [
    name if name == "Mamba-2" else pytest.param(name, marks=pytest.mark.slow) for name in LAYERS
]


@functools.cache
def dense_outputs(name):
    """Padding after a sequence does not change it, so one batch serves all."""
    layer = LAYERS[name]
    batch = np.stack([np.pad(x, ((0, max(LENGTHS) - len(x)), (0, 0))) for x in small.sequences()])
    outputs = quick_jit(functools.partial(layer.dense, backend="xla"))(small.weights(layer), batch)
    return [np.asarray(y[:n]) for y, n in zip(outputs, LENGTHS, strict=True)]


def scanned(layer, count):
    """Every layer of the stack reads the same input."""

    def step(weights, x, cache, plan):
        def body(cache, scanned):
            y, cache = layer.step(scanned[0], x, cache, plan, layer=scanned[1])
            return cache, y

        cache, outputs = jax.lax.scan(body, cache, (weights, jnp.arange(count)))
        return outputs[1], cache

    return step


@pytest.mark.parametrize("name", EACH)
def test_steps_in_a_scan_equal_the_dense_call(name):
    layer = LAYERS[name]
    stack = jax.tree.map(lambda *w: np.stack(w), *(small.weights(layer, i) for i in (1, 0, 2)))
    cache = stepping.dirty_cache(layer, layers=3)
    got, _ = stepping.serve(quick_jit(scanned(layer, 3)), stack, cache, small.sequences(), CHUNKED)
    assert_close(np.concatenate(got), np.concatenate(dense_outputs(name)))


@pytest.mark.covering
@pytest.mark.parametrize("capacity", [MIXED, DECODE], ids=["mixed", "decode"])
@pytest.mark.parametrize("name", EACH)
def test_a_scan_copies_no_pool(name, capacity):
    layer = LAYERS[name]
    capacity = dataclasses.replace(capacity, slots=2**14, pages=2**14, conv_pages=2**15)
    cache = jax.eval_shape(lambda: layer.init_cache(capacity, layers=2))
    stack = {key: np.stack([w, w]) for key, w in small.weights(layer).items()}
    x = np.zeros((capacity.tokens, HIDDEN), np.float32)
    plan = stepping.plan_for([1, 1, 1], [3, 3, 3], capacity)
    lowered = quick_jit(scanned(layer, 2), donate_argnums=2).lower(stack, x, cache, plan)
    memory, sizes = lowered.compile().memory_analysis(), [4 * c.size for c in cache.values()]
    assert memory.alias_size_in_bytes >= sum(sizes)
    assert memory.temp_size_in_bytes < min(sizes) / 2


@pytest.mark.parametrize("name", EACH)
def test_rejected_drafts_leave_no_trace(name):
    layer, inputs = LAYERS[name], small.sequences()
    weights, capacity = small.weights(layer), dataclasses.replace(MIXED, speculative_tokens=4)

    @quick_jit
    def step(x, cache, plan, accepted):
        y, cache, records = layer.verify(weights, x, cache, plan)
        return y, layer.commit(records, cache, plan, accepted)

    cache, computed = stepping.dirty_cache(layer), np.zeros(3, int)
    # The new tokens, those that are kept, and which requests speculate.
    for new, kept, speculative in (
        ([14, 1, 6], [14, 1, 6], [False, False, False]),
        ([4, 3, 9], [2, 1, 9], [True, True, False]),
        ([4, 2, 4], [4, 1, 3], [True, True, True]),
        ([20, 2, 1], [20, 2, 1], [False, False, True]),
    ):
        x = np.array(stepping.pack(inputs, new, computed, capacity))
        for rows, count in zip(row_slices(new), kept, strict=True):
            x[rows][count:] *= -1
        plan = stepping.plan_for(new, computed, capacity, speculative=speculative)
        y, cache = step(x, cache, plan, np.array([*kept, 0], np.int32))
        for i, rows in enumerate(row_slices(new)):
            assert_close(y[rows][: kept[i]], dense_outputs(name)[i][computed[i] :][: kept[i]])
        computed += kept


def test_verify_moves_on_only_the_requests_that_are_not_speculative():
    layer, capacity = LAYERS["Mamba-2"], dataclasses.replace(MIXED, speculative_tokens=4)
    new, computed = [9, 4, 0], [0, 1, 0]
    plan = stepping.plan_for(new, computed, capacity, speculative=[False, True, False])
    x = stepping.pack(small.sequences(), new, computed, capacity)
    before = jax.tree.map(np.ones_like, stepping.dirty_cache(layer))
    _, after, _ = quick_jit(layer.verify)(small.weights(layer), x, before, plan)
    for name, pool in before.items():
        changed = (np.asarray(after[name]) != pool).reshape(len(pool), -1).any(axis=1)
        assert np.flatnonzero(changed).tolist() == [4], name  # The prefill's slot.


@pytest.mark.slow
def test_mla_expands_its_prefills_and_needs_no_chunks():
    layer, inputs = LAYERS["sliding MLA"], small.sequences()
    cache, computed = stepping.dirty_cache(layer), np.zeros(3, int)
    verify = functools.partial(layer.verify, small.weights(layer))
    step = quick_jit(verify)
    chunks = rj.plan_mla_chunks([], capacity=MIXED, window=layer.window, decode_tokens=1)
    for new in (19, 1, 3), (2, 1, 29), (46, 2, 1):
        x = stepping.pack(inputs, new, computed, MIXED)
        plan = stepping.plan_for(new, computed, MIXED)
        y, cache, _ = step(x, cache, plan, chunks=chunks)
        for i, rows in enumerate(row_slices(new)):
            assert_close(y[rows], dense_outputs("sliding MLA")[i][computed[i] :][: new[i]])
        computed += new
    assert "mla_prefill" in dict(rj.backends_of(verify, x, cache, plan))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "sparse MLA"])
def test_bfloat16_steps_follow_float32(name):
    """Rounding changes which keys a sparse layer keeps, so that one has no such bound."""
    layer, inputs = LAYERS[name], [x.astype(jnp.bfloat16) for x in small.sequences()]
    cache = stepping.dirty_cache(layer, dtype=jnp.bfloat16)
    got, _ = stepping.serve(jax.jit(layer.step), small.weights(layer), cache, inputs, CHUNKED)
    got, expected = np.concatenate(got), np.concatenate(dense_outputs(name))
    assert got.dtype == jnp.bfloat16
    assert np.linalg.norm(got.astype(np.float32) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.flax
@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mamba-2", "GQA"])
def test_a_flax_module_serves_and_trains(name):
    nnx = importlib.import_module("flax.nnx")
    layer, inputs = LAYERS[name], small.sequences()

    class Mixer(nnx.Module):
        def __init__(self):
            self.weights = nnx.Param(jax.device_put(small.weights(layer)))
            self.cache = nnx.Cache(layer.init_cache(MIXED))

    @nnx.jit
    def step(module, x, plan):
        y, cache = layer.step(module.weights.get_value(), x, module.cache.get_value(), plan)
        module.cache.set_value(cache)
        return y

    def loss(module):
        return layer.dense(module.weights.get_value(), inputs[1][None]).var()

    module = Mixer()
    got, _ = stepping.serve(lambda _, x, __, p: (step(module, x, p), 0), 0, 0, inputs, CHUNKED)
    assert_close(np.concatenate(got), np.concatenate(dense_outputs(name)))
    gradients = jax.tree.leaves(nnx.jit(nnx.grad(loss))(module))
    assert len(gradients) == len(small.weights(layer))
    assert all(0 < np.abs(gradient).max() < np.inf for gradient in gradients)


@pytest.mark.parametrize("name", LAYERS)
def test_initial_weights_take_the_dtype_in_matrices_alone(name):
    init = functools.partial(LAYERS[name].init_weights, dtype=jnp.bfloat16)
    weights = jax.eval_shape(init, jax.random.key(0)).values()
    assert {w.dtype.name for w in weights if w.ndim == 1} == {"float32"}
    assert jnp.bfloat16 in [w.dtype for w in weights]


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("Mamba-2", {"groups": 3}, ValueError, "Mamba2.groups must divide heads=4"),
        ("Mamba-2", {"hidden": 0}, ValueError, "Mamba2.hidden"),
        ("KDA", {"heads": 2.5}, TypeError, "KDA.heads"),
        ("GQA", {"kv_heads": 3}, ValueError, "Attention.kv_heads must divide"),
        ("GQA", {"rope": 10000}, TypeError, "Attention.rope must be a Rope"),
        ("GQA", {"rope": rj.layers.Rope(dim=32)}, ValueError, "rope"),
        ("sliding MLA", {"window": 0}, ValueError, "MLA.window"),
    ],
)
def test_a_bad_config_is_named(name, changes, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(LAYERS[name], **changes)


@pytest.mark.parametrize("name", LAYERS)
def test_bad_arguments_are_named(name):
    layer = LAYERS[name]
    weights, cache = small.weights(layer), stepping.dirty_cache(layer)
    x, plan = np.zeros((4, HIDDEN), np.float32), stepping.plan_for([1, 1, 1], [3, 3, 3], DECODE)
    stack = {key: w[None] for key, w in weights.items()}
    for arguments, error, message in (
        ((weights | {"extra": x}, x, cache, plan), ValueError, r"unexpected \['extra'\]"),
        ((stack, x, cache, plan), ValueError, "pass one layer's, not the stack"),
        ((weights, x[:, :8], cache, plan), ValueError, "hidden"),
        ((weights, x[:3], cache, plan), ValueError, "plan.capacity.tokens"),
        ((weights, x, {}, plan), ValueError, "wrong cache .* missing"),
        ((weights, x, cache, DECODE), TypeError, "plan must be a Plan"),
    ):
        with pytest.raises(error, match=message):
            layer.step(*arguments)
    with pytest.raises(ValueError, match="backend must be one of"):
        layer.dense(weights, x[None], backend="fast")
    with pytest.raises(ValueError, match=r"capacity\.\w+ must be set"):
        layer.init_cache(rj.Capacity(tokens=4, requests=4))
