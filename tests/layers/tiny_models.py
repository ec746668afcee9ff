"""Tiny transformers models, with every weight random."""

import copy
import functools

import torch
import transformers as tf

COMMON = {"hidden_size": 32, "vocab_size": 96, "num_hidden_layers": 2, "intermediate_size": 48}
COMMON |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
GQA = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-2}
LATENT = {
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 24, "v_head_dim": 12},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "mlp_layer_types": ["dense"] * 2},
    **{"attention_bias": True, "rms_norm_eps": 1e-2},
}
# With few heads, relu makes many scores exactly 0, and libraries break such ties differently.
INDEXED = {"q_lora_rank": 20, "index_topk": 12, "index_head_dim": 16, "index_n_heads": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 16.0}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
QWEN = {
    **GQA,
    **HYBRID,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "attention_bias": True},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_conv_kernel_dim": 3},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
        **{"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    },
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_d_conv": 3}
MAMBA |= {"mamba_chunk_size": 16, "time_step_limit": (0.3, 1.5), "attention_bias": True}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
GEMMA = GQA | {"sliding_window": 9, "query_pre_attn_scalar": 5, "attention_bias": True}
SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}

# Each model's class, and its options.
MODELS = {
    "mamba2": (
        "Mamba2ForCausalLM",
        {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "use_bias": True}
        | {"time_step_limit": (0.3, 1.5), "layer_norm_epsilon": 1e-2, "chunk_size": 16},
    ),
    "kimi_linear": (
        "KimiLinearForCausalLM",
        LATENT | HYBRID | {"linear_head_dim": 16, "linear_num_heads": 3},
    ),
    "qwen3_5": ("Qwen3_5ForCausalLM", QWEN),
    "dots3_note": (
        "Dots3NoteForCausalLM",
        {**LATENT, **INDEXED, "head_dim": 24, "sliding_window": 9, "swa_rope_theta": 300.0}
        | {"layer_types": ["sliding_attention", "indexed_attention"], "swa_q_lora_rank": 16}
        | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_kv_lora_rank": 28}
        | {"swa_head_dim": 32, "swa_qk_nope_head_dim": 20, "swa_v_head_dim": 8},
    ),
    "deepseek_v32": (
        "DeepseekV32ForCausalLM",
        LATENT | INDEXED | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "inkling": (
        "InklingForCausalLM",
        {**GQA, "layer_types": ["hybrid_sliding", "hybrid"], "mlp_layer_types": ["dense"] * 2}
        | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 1, "swa_head_dim": 8}
        | {"sliding_window_size": 9, "d_rel": 4, "rel_extent": 20, "conv_kernel_size": 3}
        | {"log_scaling_n_floor": 8, "log_scaling_alpha": 0.4},
    ),
    "llama": ("LlamaForCausalLM", GQA | {"attention_bias": True, "rope_parameters": LLAMA3}),
    "mistral": ("MistralForCausalLM", GQA | {"sliding_window": 9}),
    "qwen2": ("Qwen2ForCausalLM", GQA | SLIDING | {"max_window_layers": 1}),
    "qwen3": ("Qwen3ForCausalLM", GQA | {"attention_bias": True, "rope_parameters": YARN}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", GQA | SLIDING | EXPERTS),
    "gpt_oss": (
        "GptOssForCausalLM",
        GQA | {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 1},
    ),
    "gemma2": ("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3ForCausalLM", GEMMA | {"sliding_window_pattern": 2}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {**LATENT, "q_lora_rank": 20, "first_k_dense_replace": 2}
        | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", LATENT | INDEXED),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        {**QWEN, "mlp_only_layers": [0, 1], "rope_parameters": {"rope_theta": 500.0}},
    ),
    "olmo_hybrid": (
        "OlmoHybridForCausalLM",
        {**GQA, **HYBRID, "linear_num_key_heads": 4, "linear_conv_kernel_dim": 3},
    ),
    "nemotron_h": (
        "NemotronHForCausalLM",
        {**GQA, "hybrid_override_pattern": "M-*", "mamba_num_heads": 4, "mamba_head_dim": 16}
        | {"ssm_state_size": 8, "n_groups": 2, "use_bias": True, "layer_norm_epsilon": 1e-2}
        | {"chunk_size": 16, "time_step_limit": (0.3, 1.5)},
    ),
    "granite": (
        "GraniteMoeHybridForCausalLM",
        {**GQA, **HYBRID, **MAMBA, "mamba_proj_bias": True, "attention_multiplier": 0.4}
        | {"num_local_experts": 0, "shared_intermediate_size": 24, "logits_scaling": 4.0}
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6},
    ),
    "falcon_h1": (
        "FalconH1ForCausalLM",
        {**GQA, **MAMBA, "mamba_d_ssm": 48, "mamba_proj_bias": True, "key_multiplier": 0.7}
        | {"ssm_multipliers": [0.6, 0.8, 1.2, 1.4, 0.5], "ssm_in_multiplier": 1.3}
        | {"ssm_out_multiplier": 0.4, "attention_in_multiplier": 0.8}
        | {"attention_out_multiplier": 1.7, "num_hidden_layers": 1},
    ),
}


def build(name, **changes):
    kind, options = MODELS[name]
    model = getattr(tf, kind)
    config = model.config_class(**copy.deepcopy(COMMON | options | changes))
    config._attn_implementation = "eager"
    return randomised(model(config))


def build_multimodal(name):
    kind, towers = {
        "qwen3_5": ("Qwen3_5", {"vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2}}),
        "gemma3": ("Gemma3", {"vision_config": SIGLIP}),
        "inkling": ("Inkling", {"vision_config": {"patch_size": 4, "num_hidden_layers": 2}}),
    }[name]
    model = getattr(tf, f"{kind}ForConditionalGeneration")
    config = model.config_class(text_config=copy.deepcopy(COMMON | MODELS[name][1]), **towers)
    config._attn_implementation = "eager"
    return randomised(model(config))


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(generator=generator)
            if weight.ndim == 2 and "embed" not in name:
                weight /= weight.shape[1] ** 0.5
            elif "experts" in name:
                weight /= 8
            elif name.endswith("A_log"):
                weight -= 3  # Slow decays, so that a state which is lost between steps shows.
    return model.eval()


def mixer_calls(model, tokens):
    """Each mixer's input and output, as the whole model reads one sequence.

    Falcon-H1's multipliers around a mixer count as part of it.
    """
    calls, hooks = [], []

    def record(kind, _, args, kwargs, result):
        x = args[0] if args else kwargs["hidden_states"]
        y = result[0] if isinstance(result, tuple) else result
        before = getattr(model.config, "attention_in_multiplier", 1) if kind == "attention" else 1
        after = getattr(model.config, f"{kind}_out_multiplier", 1)
        calls.append((x[0].numpy() / before, y[0].numpy() * after))

    for name, module in model.named_modules():
        is_mixer = name.endswith((".mixer", ".self_attn", ".linear_attn", ".mamba"))
        if is_mixer and "MLP" not in type(module).__name__:
            hook = functools.partial(record, "ssm" if name.endswith("mamba") else "attention")
            hooks.append(module.register_forward_hook(hook, with_kwargs=True))
    with torch.no_grad():
        model(torch.tensor(tokens)[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return calls
