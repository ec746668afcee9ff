"""The values that transformers takes for entries that `config.json` leaves out, by model."""

from typing import Any

_GQA = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_SPARSE = _LATENT | {
    "num_attention_heads": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}

LLAMA = _GQA | {"max_position_embeddings": 2048}
MISTRAL = _GQA | {
    "num_key_value_heads": 8,
    "sliding_window": 4096,
    "max_position_embeddings": 131072,
}
QWEN3_5: dict[str, Any] = _GQA | {
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
QWEN3_5_MOE = QWEN3_5 | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
MAMBA2 = {
    "hidden_size": 4096,
    "num_hidden_layers": 64,
    "num_heads": 128,
    "head_dim": 64,
    "state_size": 128,
    "n_groups": 8,
}
KIMI_LINEAR = _LATENT | {"hidden_size": 2304, "num_hidden_layers": 27, "num_attention_heads": 32}
DEEPSEEK_V32 = _SPARSE | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "q_lora_rank": 1536,
    "max_position_embeddings": 163840,
}
DOTS3_NOTE = _SPARSE | {
    "hidden_size": 5120,
    "num_hidden_layers": 46,
    "q_lora_rank": 1024,
    "max_position_embeddings": 524288,
    "use_sliding_window": True,
}
INKLING = {
    "hidden_size": 6144,
    "num_hidden_layers": 66,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "swa_num_attention_heads": 64,
    "swa_num_key_value_heads": 16,
    "swa_head_dim": 128,
}
QWEN2 = _GQA | {"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768}
QWEN3 = QWEN2 | {"head_dim": 128}
QWEN3_MOE = QWEN2 | {"hidden_size": 2048, "num_hidden_layers": 24, "num_key_value_heads": 4}
QWEN3_NEXT = QWEN3_5_MOE | {"num_hidden_layers": 48}
GPT_OSS = {
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "max_position_embeddings": 131072,
}
GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_GEMMA = {
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
GEMMA2 = _GEMMA | {"attn_logit_softcapping": 50.0, "max_position_embeddings": 8192}
GEMMA3 = _GEMMA | {"max_position_embeddings": 131072}
OLMO_HYBRID = _GQA | {
    "hidden_size": 3840,
    "num_attention_heads": 30,
    "max_position_embeddings": 65536,
}
NEMOTRON_H = _GQA | {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
}
_HYBRID = _GQA | {"mamba_n_heads": 128, "mamba_d_state": 256, "mamba_expand": 2}
GRANITE = _HYBRID | {"attention_multiplier": 1.0, "max_position_embeddings": 2048}
FALCON_H1 = _HYBRID | {
    "num_key_value_heads": 8,
    "mamba_d_ssm": 1024,
    "mamba_norm_before_gate": True,
    "max_position_embeddings": 8192,
}
DEEPSEEK_V3 = _LATENT | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "max_position_embeddings": 4096,
}
GLM_MOE_DSA = _SPARSE | {
    "hidden_size": 6144,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "max_position_embeddings": 202752,
}
