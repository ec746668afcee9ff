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
