import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax import P

import recurrent_jax as rj
from recurrent_jax.layers import Shards
from tests.layers import small, stepping
from tests.layers.stepping import MIXED, quick_jit
from tests.support import F32, cases, normal, same_bits
from tests.transforms.cases import assert_trees_close, loss_of
from tests.transforms.meshes import collectives, mesh_of
from tests.transforms.shards import steps

pytestmark = [pytest.mark.transforms, pytest.mark.usefixtures("on_cpu")]

LAYERS = {
    name: dataclasses.replace(layer, bias=True) if hasattr(layer, "bias") else layer
    for name, layer in small.LAYERS.items()
}


def sharded(name):
    mesh = mesh_of(data=2, model=2)
    shards = Shards(LAYERS[name], mesh, heads="model", requests="data")
    return mesh, shards, small.weights(LAYERS[name])


def serve(name, method, backend, capacity, **more):
    """Checks `method(layer, weights, x, cache, plan)`, and returns it compiled for the mesh."""
    mesh, shards, weights = sharded(name)
    on_mesh = jax.shard_map(
        functools.partial(method, shards.local, backend=backend),
        mesh=mesh,
        in_specs=(shards.weight_specs(), P("data"), shards.cache_specs(), P("data")),
        out_specs=(P("data"), shards.cache_specs()),
    )
    alone = quick_jit(functools.partial(method, LAYERS[name], backend="xla"))
    placed, cache, compiled = shards.place(weights), shards.init_cache(capacity), None
    caches = [LAYERS[name].init_cache(capacity)] * 2
    for xs, plans in steps(capacity, **more):
        arguments = placed, np.concatenate(xs), cache, rj.join_plans(plans)
        compiled = compiled or quick_jit(on_mesh, donate_argnums=2).lower(*arguments).compile()
        y, cache = compiled(*arguments)
        ys, caches = zip(*map(functools.partial(alone, weights), xs, caches, plans), strict=True)
        expected = np.concatenate(ys), jax.tree.map(lambda *x: np.concatenate(x), *caches)
        assert_trees_close((y, cache), expected)
    return compiled


@pytest.mark.covering
@pytest.mark.parametrize("backend", cases(["xla", "pallas"], fast=["xla"]))
@pytest.mark.parametrize("name", cases(LAYERS, fast=["Inkling"]))
def test_steps_equal_unsharded_ones_and_only_the_output_crosses(name, backend):
    compiled = serve(
        name, lambda layer, *arrays, **options: layer.step(*arrays, **options), backend, MIXED
    )
    assert collectives(compiled) == [("all-reduce", MIXED.tokens * small.HIDDEN)]


@pytest.mark.parametrize("name", cases(["Mamba-2", "KDA"]))
def test_speculation(name):
    def speculate(layer, weights, x, cache, plan, backend):
        y, cache, records = layer.verify(weights, x, cache, plan, backend=backend)
        return y, layer.commit(records, cache, plan, [1] * 4, backend=backend)

    serve(
        name, speculate, "xla", dataclasses.replace(MIXED, speculative_tokens=2), speculative=True
    )


@pytest.mark.parametrize("name", cases(LAYERS))
def test_training_under_checkpoint_equals_one_device(name):
    mesh, shards, weights = sharded(name)
    x = normal(np.random.default_rng(0), 2, 20, small.HIDDEN)
    specs = shards.weight_specs(), P("data")
    dense = jax.shard_map(
        jax.checkpoint(shards.local.dense), mesh=mesh, in_specs=specs, out_specs=P("data")
    )

    def gradients(dense, weights):
        return quick_jit(jax.grad(loss_of(lambda *x: [dense(*x)]), (0, 1)))(weights, x)

    of_weights, of_x = gradients(dense, shards.place(weights))
    expected = gradients(functools.partial(LAYERS[name].dense, backend="reference"), weights)
    assert_trees_close((shards.collect(of_weights), of_x), expected)


COPIED = {
    "Mamba-2": LAYERS["Mamba-2"],
    "Mamba-2, one group": dataclasses.replace(LAYERS["Mamba-2"], groups=1, norm_before_gate=True),
    "Gated DeltaNet": LAYERS["Gated DeltaNet"],
    "GQA": dataclasses.replace(LAYERS["GQA"], qk_norm="all_heads", sinks=True, cache_scales=True),
    "Inkling": LAYERS["Inkling"],
}


@pytest.mark.parametrize("name", cases(COPIED, spare=["Mamba-2, one group"]))
def test_more_devices_than_kv_heads_or_groups_serve_and_train_alike(name):
    layer, mesh = COPIED[name], mesh_of(model=4)
    shards, weights = Shards(layer, mesh, heads="model"), small.weights(layer)
    placed, specs = shards.place(weights), (shards.weight_specs(), P())
    x = normal(np.random.default_rng(0), 1, 20, small.HIDDEN)

    def gradients(dense, weights):
        return quick_jit(jax.value_and_grad(loss_of(lambda *x: [dense(*x)])))(weights, x)

    dense = jax.shard_map(shards.local.dense, mesh=mesh, in_specs=specs, out_specs=P())
    loss, got = gradients(dense, placed)
    expected = gradients(functools.partial(layer.dense, backend="reference"), weights)
    assert_trees_close((loss, shards.collect(got)), expected)
    assert_trees_close(got, shards.place(expected[1]))  # So the copies stay equal in training.

    step = jax.shard_map(
        shards.local.step,
        mesh=mesh,
        in_specs=(*specs, shards.cache_specs(), P()),
        out_specs=(P(), shards.cache_specs()),
    )
    cache, schedule = shards.init_cache(MIXED), [(12, 0, 0), (8, 0, 0)]
    (y, *_), _ = stepping.serve(quick_jit(step), placed, cache, [x[0]] * 3, schedule)
    assert_trees_close(
        y, quick_jit(functools.partial(layer.dense, backend="reference"))(weights, x)[0]
    )


@pytest.mark.parametrize("name", COPIED)
def test_copied_heads_are_collected_once(name):
    shards = Shards(COPIED[name], mesh_of(model=4), heads="model")
    stack = {key: np.stack([w, -w]) for key, w in small.weights(COPIED[name]).items()}
    back = shards.collect(shards.place(stack, stacked=True), stacked=True)
    assert shards.local.copies > 1
    assert all(same_bits(back[key], w) for key, w in stack.items())


@pytest.mark.parametrize(
    "make_mesh",
    [
        lambda: mesh_of(model=2),
        lambda: jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2]),
    ],
)
def test_stacks_are_placed_and_collected_whole(make_mesh):
    layer = LAYERS["Inkling"]
    shards = Shards(layer, make_mesh(), heads="model")
    stack = jax.tree.map(lambda *x: np.stack(x), *(small.weights(layer, seed) for seed in range(3)))
    placed, cache = shards.place(stack, stacked=True), shards.init_cache(MIXED, layers=3)
    assert placed["qkvr_proj"].addressable_shards[0].data.shape == (3, 32, 1, 72)
    assert cache["k"].addressable_shards[0].data.shape == (3, 12, 16, 1, 16)
    assert all(
        same_bits(x, stack[name]) for name, x in shards.collect(placed, stacked=True).items()
    )
    with pytest.raises(ValueError, match="must come from place"):
        shards.collect(stack, stacked=True)
    with pytest.raises(ValueError, match=r"k_norm.*must be a stack of shape"):
        shards.collect(placed | {"k_norm": np.ones(1, F32)}, stacked=True)
    with pytest.raises(ValueError, match="pass one layer's, not the stack"):
        shards.place(stack)
    with pytest.raises(ValueError, match="must be a stack"):
        shards.place(small.weights(layer), stacked=True)


@pytest.mark.parametrize("name", LAYERS)
def test_a_lone_device_along_the_heads_has_the_same_specs(name):
    one, two = (Shards(LAYERS[name], mesh_of(model=n), heads="model") for n in (1, 2))
    assert (one.weight_specs(), one.cache_specs()) == (two.weight_specs(), two.cache_specs())


def test_inkling_refuses_columns_that_were_not_placed():
    layer = LAYERS["Inkling"]
    local = Shards(layer, mesh_of(model=2), heads="model").local
    weights = small.weights(local) | {"qkvr_proj": small.weights(layer)["qkvr_proj"][:, :72]}
    with pytest.raises(ValueError, match=r"qkvr_proj.*must have shape \(32, 1, 72\)"):
        local.dense(weights, np.ones((1, 3, 32), F32))


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"heads": "model"}, "Mamba2.groups is 3, which the 4 devices along 'model' do not divide"),
        ({"requests": "batch"}, "requests must be one of the axes .*'batch'"),
        ({"heads": "data", "requests": "data"}, "must be different axes"),
    ],
)
def test_bad_axes(axes, message):
    layer = dataclasses.replace(LAYERS["Mamba-2"], heads=12, groups=3)
    with pytest.raises(ValueError, match=message):
        Shards(layer, mesh_of(data=1, model=4), **axes)
