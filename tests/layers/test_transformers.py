"""Every layer, loaded from what transformers saved, against what transformers computes."""

import functools
import importlib
import json

import numpy as np
import pytest

import recurrent_jax as rj
from tests.layers import stepping

pytestmark = [pytest.mark.transformers, pytest.mark.slow]

LAYERS = {
    "Mamba-2": ("mamba2", 1),
    "KDA": ("kimi_linear", 0),
    "MLA without positions": ("kimi_linear", 1),
    "Gated DeltaNet": ("qwen3_5", 0),
    "gated attention": ("qwen3_5", 1),
    "sliding MLA": ("dots3_note", 0),
    "sparse MLA, Dots3": ("dots3_note", 1),
    "sparse MLA, DeepSeek": ("deepseek_v32", 1),
    "local Inkling": ("inkling", 0),
    "global Inkling": ("inkling", 1),
    "GQA": ("llama", 1),
    "sliding GQA": ("mistral", 1),
}


@pytest.fixture(scope="module")
def tiny():
    return importlib.import_module("tests.layers.tiny_models")


@pytest.fixture(scope="module")
def case(tiny, tmp_path_factory):
    @functools.cache
    def saved(name):
        model, folder = tiny.build(name), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder, max_shard_size="20KB")
        rng = np.random.default_rng(0)
        calls = [tiny.mixer_calls(model, rng.integers(96, size=n)) for n in stepping.LENGTHS]
        return rj.layers.Pretrained(folder), calls

    def load(title):
        name, index = LAYERS[title]
        pretrained, calls = saved(name)
        inputs, outputs = zip(*(call[index] for call in calls), strict=True)
        return pretrained.layers[index], pretrained.weights(index), inputs, outputs

    return load


def assert_matches(got, expected):
    assert np.std(expected) > 0.1
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("title", LAYERS)
def test_steps_match(case, title, backend):
    layer, weights, inputs, outputs = case(title)
    step = stepping.jitted_step(layer, backend)
    for schedule in (stepping.WHOLE, stepping.CHUNKED):
        got, _ = stepping.serve(step, weights, stepping.dirty_cache(layer), inputs, schedule)
        assert_matches(np.concatenate(got), np.concatenate(outputs))


@pytest.mark.parametrize("title", LAYERS)
def test_dense_matches(case, title):
    layer, weights, inputs, outputs = case(title)
    assert_matches(stepping.quick_jit(layer.dense)(weights, inputs[0][None])[0], outputs[0])


def check_dense(tiny, model, folder):
    pretrained = rj.layers.Pretrained(folder)
    calls = tiny.mixer_calls(model, np.arange(40))
    for i, (layer, (x, y)) in enumerate(zip(pretrained.layers, calls, strict=True)):
        assert_matches(stepping.quick_jit(layer.dense)(pretrained.weights(i), x[None])[0], y)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256},
        {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
        | {"truncate": False, "beta_fast": 8, "beta_slow": 2, "attention_factor": 1.5},
    ],
)
def test_rope_scaling_matches(tiny, tmp_path, rope):
    model = tiny.build("llama", rope_parameters=rope)
    model.save_pretrained(tmp_path)
    check_dense(tiny, model, tmp_path)


@pytest.mark.parametrize("name", ["qwen3_5", "inkling"])
def test_the_text_layers_of_a_multimodal_checkpoint_match(tiny, tmp_path, name):
    model = tiny.build_multimodal(name)
    model.save_pretrained(tmp_path)
    check_dense(tiny, model, tmp_path)


KIMI = {"num_heads": 2, "head_dim": 8, "short_conv_kernel_size": 3}
OLD_SPELLINGS = [
    ("llama", {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("mistral", {"sliding_window": None, "head_dim": None}),
    ("mamba2", {"time_step_limit": [0.0, float("inf")]}),
    ("qwen3_5", {"full_attention_interval": 2}),
    ("kimi_linear", {"linear_attn_config": KIMI | {"kda_layers": [2], "full_attn_layers": [1]}}),
    ("inkling", {"local_layer_ids": [1]}),
    ("dots3_note", {"num_hidden_layers": 3, "mlp_layer_types": ["dense"] * 3, "use_dsa": False}),
]


@pytest.mark.parametrize(("name", "changes"), OLD_SPELLINGS, ids=[n for n, _ in OLD_SPELLINGS])
def test_a_config_that_transformers_has_not_rewritten_means_the_same(tiny, tmp_path, name, changes):
    changes = dict.fromkeys({"layer_types", "rope_parameters"} & {*tiny.MODELS[name][1]}) | changes
    model = tiny.build(name, **changes)
    model.save_pretrained(tmp_path)
    written = tiny.COMMON | tiny.MODELS[name][1] | changes | {"model_type": model.config.model_type}
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert rj.layers.Pretrained(tmp_path).config.get("transformers_version") is None
    check_dense(tiny, model, tmp_path)


def test_bfloat16_tensors_load_exactly(tiny, tmp_path):
    model = tiny.build("mamba2").bfloat16()
    model.save_pretrained(tmp_path)
    check_dense(tiny, model.float(), tmp_path)
