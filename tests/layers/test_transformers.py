"""Every layer, loaded from what transformers saved, against what transformers computes."""

import functools
import importlib
import json

import numpy as np
import pytest

import recurrent_jax as rj
from tests.layers import stepping
from tests.layers.checkpoints import llama, save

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
# These add options and recipes to the same ops. A number counts the model's mixers.
VARIANTS = {
    f"{name}, {index}": (name, index)
    for name, indices in {
        **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "glm_moe_dsa"), (1,)),
        **dict.fromkeys(("gpt_oss", "gemma2", "gemma3"), (0,)),
        **dict.fromkeys(
            ("qwen3_next", "olmo_hybrid", "nemotron_h", "granite", "falcon_h1"), (0, 1)
        ),
    }.items()
    for index in indices
}


def mixers(pretrained):
    """Each mixer of each layer, with its weights."""
    for i, layer in enumerate(pretrained.layers):
        weights = pretrained.weights(i)
        assert (layer is None) == (weights is None)
        if layer:
            yield from (
                zip(layer, weights, strict=True) if type(layer) is tuple else [(layer, weights)]
            )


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
        name, index = (LAYERS | VARIANTS)[title]
        pretrained, calls = saved(name)
        inputs, outputs = zip(*(call[index] for call in calls), strict=True)
        return *list(mixers(pretrained))[index], inputs, outputs

    return load


def assert_matches(got, expected):
    assert np.std(expected) > 0.1
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)


@pytest.mark.covering
@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("title", LAYERS)
def test_steps_match(case, title, backend):
    layer, weights, inputs, outputs = case(title)
    step = stepping.jitted_step(layer, backend)
    for schedule in (stepping.WHOLE, stepping.CHUNKED):
        got, _ = stepping.serve(step, weights, stepping.dirty_cache(layer), inputs, schedule)
        assert_matches(np.concatenate(got), np.concatenate(outputs))


@pytest.mark.parametrize("title", VARIANTS)
def test_chunked_prefill_and_then_decode_matches(case, title):
    layer, weights, inputs, outputs = case(title)
    step, cache = stepping.jitted_step(layer, "xla"), stepping.dirty_cache(layer)
    got, _ = stepping.serve(step, weights, cache, inputs, stepping.CHUNKED)
    assert_matches(np.concatenate(got), np.concatenate(outputs))


@pytest.mark.parametrize("title", LAYERS | VARIANTS)
def test_dense_matches(case, title):
    layer, weights, inputs, outputs = case(title)
    assert_matches(stepping.jitted_dense(layer)(weights, inputs[0][None])[0], outputs[0])


def check_dense(tiny, model, folder):
    pretrained = rj.layers.Pretrained(folder)
    calls = tiny.mixer_calls(model, np.arange(stepping.LENGTHS[0]))
    for (layer, weights), (x, y) in zip(mixers(pretrained), calls, strict=True):
        assert_matches(stepping.jitted_dense(layer)(weights, x[None])[0], y)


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


@pytest.mark.parametrize("name", ["qwen3_5", "inkling", "gemma3"])
def test_the_text_layers_of_a_multimodal_checkpoint_match(tiny, tmp_path, name):
    model = tiny.build_multimodal(name)
    model.save_pretrained(tmp_path)
    check_dense(tiny, model, tmp_path)


ABSENT = object()
KIMI = {"num_heads": 2, "head_dim": 8, "short_conv_kernel_size": 3}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR = {"rope_type": "linear", "factor": 8.0}
DOTS = {"num_hidden_layers": 3, "mlp_layer_types": ["dense"] * 3}
OLD = {"layer_types": ABSENT, "rope_parameters": ABSENT}
SPELLINGS = [
    ("llama", OLD | {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("llama", {"rope_parameters": YARN | {"truncate": None, "factor": None}}),
    ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 4}),
    ("mistral", {"sliding_window": None, "head_dim": None}),
    ("mistral", {"num_attention_heads": 16, "num_key_value_heads": ABSENT}),
    ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    ("mamba2", {"time_step_limit": [0.0, float("inf")], "norm_before_gate": True}),
    ("qwen3_5", OLD | {"full_attention_interval": 2}),
    ("qwen3_5", {"rope_parameters": ABSENT, "partial_rotary_factor": None, "head_dim": ABSENT}),
    ("deepseek_v32", {"q_lora_rank": ABSENT, "layer_types": ["deepseek_sparse_attention"] * 2}),
    (
        "kimi_linear",
        OLD | {"linear_attn_config": KIMI | {"kda_layers": [2], "full_attn_layers": [1]}},
    ),
    ("inkling", OLD | {"local_layer_ids": [1], "sliding_window": 5}),
    ("dots3_note", OLD | DOTS | {"use_dsa": False}),
    ("dots3_note", {"per_layer_config": {"0": {"kv_lora_rank": 12}}, "rope_parameters": {}}),
    ("gemma3", {"rope_theta": 300, "rope_local_base_freq": 50, "rope_scaling": LINEAR}),
    ("gemma2", {"attn_logit_softcapping": None, "num_hidden_layers": 1}),
    ("gpt_oss", {"rope_theta": 300, "rope_scaling": YARN, "layer_types": ["full_attention"] * 2}),
    ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
    ("olmo_hybrid", OLD | {"rope_parameters": {"rope_theta": None}}),
    ("olmo_hybrid", {"rope_parameters": None, "linear_allow_neg_eigval": False}),
    ("nemotron_h", {"hybrid_override_pattern": ABSENT, "layers_block_type": ["mamba", "mlp"]}),
    ("granite", {"layer_types": ["attention", "mamba"], "position_embedding_type": "rope"}),
    ("falcon_h1", {"mamba_rms_norm": True, "mamba_proj_bias": False, "projectors_bias": True}),
    ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_d_ssm": None}),
]


@pytest.mark.parametrize(("name", "changes"), SPELLINGS, ids=[n for n, _ in SPELLINGS])
def test_a_config_that_transformers_has_not_rewritten_means_the_same(tiny, tmp_path, name, changes):
    kind, options = tiny.MODELS[name]
    entries = tiny.COMMON | options | changes
    entries["model_type"] = getattr(tiny.tf, kind).config_class.model_type
    written = json.dumps({key: value for key, value in entries.items() if value is not ABSENT})
    (tmp_path / "config.json").write_text(written)
    config = tiny.tf.AutoConfig.from_pretrained(tmp_path, attn_implementation="eager")
    model = tiny.randomised(tiny.tf.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(written)
    check_dense(tiny, model, tmp_path)


@pytest.mark.parametrize(
    "model_type",
    [
        *("llama", "mistral", "mamba2", "qwen3_5_text", "qwen3_5_moe_text", "kimi_linear"),
        *("deepseek_v32", "dots3_note_text", "inkling_text", "qwen2", "qwen3", "qwen3_moe"),
        *("gpt_oss", "gemma2", "gemma3_text", "deepseek_v3", "glm_moe_dsa", "qwen3_next"),
        *("olmo_hybrid", "nemotron_h", "granitemoehybrid", "falcon_h1"),
    ],
)
def test_absent_entries_take_the_defaults_of_transformers(tiny, tmp_path, model_type):
    """The YaRN options leave out the original context, so that the longest one shows too."""
    bare = {"model_type": model_type}
    if model_type not in ("mamba2", "kimi_linear", "inkling_text", "gemma3_text", "nemotron_h"):
        bare["rope_parameters"] = {"rope_type": "yarn", "factor": 4.0}
    for entries in ({"model_type": model_type}, bare):
        expected = rj.layers.Pretrained(save(tmp_path, entries, llama()[1])).layers
        config = tiny.tf.AutoConfig.from_pretrained(tmp_path)
        config.to_json_file(tmp_path / "config.json", use_diff=False)
        assert rj.layers.Pretrained(tmp_path).layers == expected


def test_bfloat16_tensors_load_exactly(tiny, tmp_path):
    model = tiny.build("mamba2").bfloat16()
    model.save_pretrained(tmp_path)
    check_dense(tiny, model.float(), tmp_path)
