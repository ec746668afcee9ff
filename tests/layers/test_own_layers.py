"""A user writes a layer, rotates with `Rope` and loads a model, through public names alone."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
import pytest
from jax import P

import recurrent_jax as rj
from recurrent_jax.layers import Parameter, Recipe, Source
from tests.layers import small, stepping
from tests.layers.checkpoints import save
from tests.support import assert_close, normal
from tests.transforms.meshes import mesh_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortConv(rj.layers.Layer):
    channels: int
    shift: float = -1.0  # The library's own fields would have to be positive.

    head_fields = ("channels",)

    def parameters(self):
        return {
            "in_proj": Parameter("matrix", (self.hidden, self.channels)),
            "conv": Parameter("filter", (self.channels, 3)),
            "out_proj": Parameter("matrix", (self.channels, self.hidden)),
        }

    def cache_shapes(self):
        return {"conv": ("slots", 2, self.channels)}

    def mix_dense(self, weights, x, segment_ids, backend):
        y, _ = rj.causal_conv(
            self.project_in(weights, x), weights["conv"], segment_ids=segment_ids, backend=backend
        )
        return self.project_out(weights, y)

    def mix_step(self, weights, x, cache, plan, layer, backend):
        arrays = self.project_in(weights, x), weights["conv"], cache["conv"]
        y, pool = rj.conv_prefill(*arrays, plan, layer=layer, backend=backend)
        return self.project_out(weights, y), {"conv": pool}

    def project_in(self, weights, x):
        return jax.numpy.matmul(x, weights["in_proj"], precision="highest") + self.shift


LAYER = ShortConv(hidden=small.HIDDEN, channels=8)


@pytest.mark.slow
def test_a_layer_of_ones_own_serves_and_shards():
    weights, inputs = small.weights(LAYER), small.sequences()
    expected = LAYER.dense(weights, inputs[0][None])[0]
    step, cache = stepping.jitted_step(LAYER, "auto"), stepping.dirty_cache(LAYER)
    assert_close(stepping.serve(step, weights, cache, inputs, stepping.CHUNKED)[0][0], expected)

    mesh = mesh_of(model=2)
    shards = rj.layers.Shards(LAYER, mesh, heads="model")
    specs = shards.weight_specs(), P()
    dense = jax.shard_map(shards.local.dense, mesh=mesh, in_specs=specs, out_specs=P())
    assert_close(jax.jit(dense)(shards.place(weights), inputs[0][None])[0], expected)


def test_each_part_of_a_fused_matrix_is_split_by_its_heads():
    class Fused(ShortConv):
        def parameters(self):
            shape, parts = (self.hidden, 2 * self.channels), (self.channels,) * 2
            return super().parameters() | {"in_proj": Parameter("matrix", shape, parts)}

    layer = Fused(hidden=1, channels=4)
    shards = rj.layers.Shards(layer, mesh_of(model=2), heads="model")
    placed = shards.place(small.weights(layer) | {"in_proj": np.arange(8, dtype="f")[None]})
    assert placed["in_proj"].tolist() == [[0, 1, 4, 5, 2, 3, 6, 7]]
    assert shards.collect(placed)["in_proj"].tolist() == [list(range(8))]


def test_a_source_cannot_reorder_rows():
    with pytest.raises(ValueError, match="keep their order"):
        Source("a", rows=slice(None, None, -1))


def test_its_default_verify_cannot_skip_a_speculative_request():
    capacity = dataclasses.replace(stepping.MIXED, speculative_tokens=4)
    plan = stepping.plan_for([2, 2, 2], [1, 1, 1], capacity, speculative=[True] * 3)
    x = np.zeros((capacity.tokens, small.HIDDEN), np.float32)
    with pytest.raises(ValueError, match="which a layer with slots must implement"):
        LAYER.verify(small.weights(LAYER), x, stepping.dirty_cache(LAYER), plan)


@pytest.fixture
def load(tmp_path):
    """An unknown model, with its input projection in two halves, of which one is fused."""
    w = small.weights(LAYER)
    fused = np.concatenate([np.ones((3, small.HIDDEN), np.float32), w["in_proj"].T[1:]])
    tensors = {"a": w["in_proj"].T[:1], "b": fused, "taps": w["conv"][:, None] / 2}
    tensors = {
        f"h.1.mix.{name}": x.copy() for name, x in (tensors | {"out": w["out_proj"]}).items()
    }
    save(tmp_path, {"model_type": "unknown", "n_layer": 2, "anything": 1}, tensors)
    return lambda recipes: rj.layers.Pretrained(tmp_path, recipes=recipes)


SOURCES = {
    "in_proj": ["a", Source("b", rows=slice(3, None))],
    "conv": Source("taps", times=2),
    "out_proj": Source("out", shape=(8, small.HIDDEN)),
}


def test_a_model_without_a_recipe_loads_through_ones_own(load):
    with pytest.raises(NotImplementedError, match="give Pretrained your own `recipes`"):
        load(None)
    mixer = Recipe(LAYER, "h.1.mix", SOURCES)
    pretrained = load(lambda config: [None] * (config["n_layer"] - 1) + [mixer])
    assert (pretrained.layers, pretrained.weights(0)) == ((None, LAYER), None)
    jax.tree.map(np.testing.assert_array_equal, pretrained.weights(1), small.weights(LAYER))
    assert load(lambda _: []).tensor("h.1.mix.a").shape == (1, small.HIDDEN)


@pytest.mark.parametrize(
    ("sources", "error", "message"),
    [
        ({"conv": "taps"}, ValueError, r"lacks the weights \['in_proj', 'out_proj'\]"),
        (
            SOURCES | {"in_proj": ["a", "b"]},
            ValueError,
            "h.1.mix.b would give 11 outputs to a weight with 8",
        ),
        (SOURCES | {"in_proj": ["a", "a"]}, ValueError, "does not use h.1.mix.b"),
        (SOURCES | {"out_proj": "out"}, ValueError, r"out must have shape \(32, 8\)"),
        (SOURCES | {"conv": None}, ValueError, r"lacks the weights \['conv'\]"),
        (SOURCES | {"conv": Source("taps", shape=(5,))}, ValueError, "h.1.mix.taps.* has \\(5,\\)"),
        (SOURCES | {"conv": Source("taps", rows=[0, 1])}, TypeError, "slice or a boolean mask"),
    ],
)
def test_a_bad_recipe_is_named(load, sources, error, message):
    with pytest.raises(error, match=message):
        load(lambda _: [Recipe(LAYER, "h.1.mix", sources)]).weights(0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_turns_each_pair_in_its_place(interleaved):
    x, positions = normal(np.random.default_rng(0), 2, 5, 3, 6), np.arange(5) * 7
    rope = rj.layers.Rope(dim=4, theta=100, interleaved=interleaved)
    first, second = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(positions[:, None, None] * [1j, 0.1j])
    expected = x.copy()
    expected[..., first], expected[..., second] = turned.real, turned.imag
    assert_close(jax.jit(rope.apply)(x, positions), expected)
    with pytest.raises(ValueError, match=r"positions must broadcast to \(2, 5\)"):
        rope.apply(x, positions[:2])
    with pytest.raises(ValueError, match="x must have shape"):
        rope.apply(x[..., :3], positions)
    with pytest.raises(TypeError, match="positions must have dtype an integer"):
        rope.apply(x, positions / 2)
