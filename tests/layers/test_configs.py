"""An entry of `config.json` has its meaning, or is refused by name, or has no effect.

`test_transformers.py` checks the meanings against transformers.
"""

import numpy as np
import pytest

import recurrent_jax as rj
from tests.layers.checkpoints import llama, save

MODELS = ["llama", "mistral", "qwen3_5_text", "mamba2", "kimi_linear", "deepseek_v32"]
MODELS += ["dots3_note_text", "inkling_text", "gemma3_text", "nemotron_h", "falcon_h1"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.fixture
def layers(tmp_path):
    def read(model, **entries):
        config = {"model_type": model, "num_hidden_layers": 4} | entries
        return rj.layers.Pretrained(save(tmp_path, config, llama()[1])).layers

    return read


def test_absent_and_null_entries_have_their_models_meaning(layers):
    assert layers("qwen3_5_text", hidden_size=64)[3].dim == 256
    assert layers("qwen3_5_text")[3].rope.dim == 64
    assert layers("qwen3_5_text", partial_rotary_factor=None)[3].rope.dim == 256
    assert [layers(model)[0].kv_heads for model in ("llama", "mistral")] == [32, 8]
    assert [layers(model, num_hidden_layers=5)[4].q_rank for model in MODELS[4:6]] == [None, 1536]
    null, false, true = (
        layers("llama", rope_parameters=YARN | {"truncate": x}) for x in (None, False, True)
    )
    assert null == false != true


def test_yarn_keeps_every_rate_if_no_pair_turns_in_the_original_context(layers):
    rope = layers("llama", rope_parameters=YARN | {"original_max_position_embeddings": 4})[0].rope
    np.testing.assert_array_equal(rope.stretch, np.ones(64))


@pytest.mark.parametrize("model", MODELS)
def test_entries_about_anything_else_have_no_effect(layers, model):
    entries = {
        **{"max_length": 20, "min_length": 0, "do_sample": False, "top_k": 50, "num_beams": 1},
        **{"temperature": 0.6, "repetition_penalty": 1.1, "suppress_tokens": [1]},
        **{"return_dict": True, "output_attentions": False, "chunk_size_feed_forward": 0},
        **{"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "pruned_heads": {}},
        **{"is_decoder": False, "is_encoder_decoder": False, "add_cross_attention": False},
        **{"torchscript": False, "tf_legacy_loss": False, "tie_encoder_decoder": False},
        **{"gradient_checkpointing": True, "unsloth_fixed": True, "attn_implementation": "sdpa"},
        **{"is_causal": True, "attention_bias": False, "tokenizer_class": "LlamaTokenizer"},
    }
    assert layers(model, **entries) == layers(model)


@pytest.mark.parametrize(
    ("model", "entries"),
    [
        ("qwen3_5_text", {"output_gate_type": "swish", "hidden_act": "swish"}),
        ("qwen3_5_text", {"use_sliding_window": False, "decoder_sparse_step": 1}),
        ("mamba2", {"norm_before_gate": True, "rms_norm": True, "time_step_init_scheme": "random"}),
        ("mamba2", {"is_causal": False}),
        ("deepseek_v32", {"layer_types": ["deepseek_sparse_attention"] * 4}),
        ("deepseek_v32", {"rope_interleave": True, "aux_loss_alpha": 0.001, "seq_aux": True}),
        ("deepseek_v32", {"rope_scaling": {"type": "default", "factor": 4, "mscale_all_dim": 1}}),
        ("llama", {"partial_rotary_factor": 1.0, "layer_types": ["full_attention"] * 4}),
        ("llama", {"rope_scaling": {}, "rope_parameters": {"rope_theta": 1e4}}),
        ("kimi_linear", {"linear_attn_config": {"use_full_rank_gate": False}}),
        ("nemotron_h", {"mamba_num_groups": 8, "mamba_state_dim": 128, "num_query_groups": 8}),
        ("inkling_text", {"use_sconv": True, "q_bias": False, "gate_activation": "sigmoid"}),
    ],
)
def test_other_spellings_of_the_defaults_have_no_effect(layers, model, entries):
    assert layers(model, **entries) == layers(model)


@pytest.mark.parametrize(
    ("model", "entries", "key"),
    [
        ("llama", {"partial_rotary_factor": 0.5}, None),
        ("mistral", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("deepseek_v32", {"partial_rotary_factor": 0.5}, None),
        ("qwen3_5_text", {"partial_rotary_factor": 0.1}, None),
        ("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": None}}, "rotary_factor"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, None),
        ("qwen3_5_text", {"attn_output_gate": False}, None),
        ("mamba2", {"hidden_act": "gelu"}, None),
        ("mistral", {"attention_bias": True}, None),
        ("mistral", {"use_sliding_window": False}, None),
        ("llama", {"is_causal": False}, None),
        ("llama", {"is_causal": None}, None),
        ("llama", {"rope_theta": None}, None),
        ("llama", {"sliding_window": 8}, None),
        ("llama", {"layer_types": ["sliding_attention"] * 4}, None),
        ("llama", {"attn_logit_softcapping": 50.0}, None),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, None),
        ("llama", {"text_config": {"hidden_size": 64}}, None),
        ("qwen3_5", {"is_causal": False, "text_config": {}}, None),
        ("inkling_text", {"q_bias": True}, None),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, None),
        ("gemma2", {"use_bidirectional_attention": True}, None),
        ("qwen2", {"layer_types": ["sliding_attention"] * 4}, None),
        ("qwen3_moe", {"dual_chunk_attention_config": {"chunk_size": 8}}, None),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared"] * 2}, None),
        ("glm_moe_dsa", {"index_topk_freq": 4}, None),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, None),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, None),
        ("nemotron_h", {"sliding_window": 8}, None),
        ("nemotron_h", {"attention_head_dim": 64}, None),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, None),
        ("falcon_h1", {"ssm_multipliers": [1, 1]}, None),
        ("kimi_k3", {"text_config": {"num_hidden_layers": 4}}, "use_full_rank_gate"),
        ("kimi_linear", {"mla_use_output_gate": True}, None),
        ("kimi_linear", {"dsa_config": {"dsa_layers": [4]}}, None),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
        ("kimi_linear", {"linear_attn_config": {"kda_layers": [1]}}, "full_attn_layers"),
        (
            "kimi_linear",
            {"linear_attn_config": {"kda_layers": [0, 1, 2], "full_attn_layers": [3]}},
            "kda_layers",
        ),
        ("dots3_note_text", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("dots3_note_text", {"rope_parameters": {"indexed_attention": {}}}, "sliding_attention"),
    ],
)
def test_an_entry_that_matters_is_named_and_ignoring_it_is_not_advised(layers, model, entries, key):
    with pytest.raises(
        (NotImplementedError, ValueError), match=key or next(iter(entries))
    ) as error:
        layers(model, **entries)
    assert "ignore" not in str(error.value)
