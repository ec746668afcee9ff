"""The recipes of the MLA layers."""

import dataclasses
from typing import Any

from recurrent_jax.layers.indexer import Indexer
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import Recipe, modules
from recurrent_jax.layers.loading.rotary import read_rope, rope_options, score_gain
from recurrent_jax.layers.mla import MLA
from recurrent_jax.layers.rope import Rope

_SIZES = {
    "heads": "num_attention_heads",
    "rank": "kv_lora_rank",
    "nope_dim": "qk_nope_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "v_dim": "v_head_dim",
    "q_rank": "q_lora_rank",
}
_DERIVED = "head_dim", "qk_head_dim", "num_key_value_heads"
_INDEXER = {"heads": "index_n_heads", "dim": "index_head_dim", "top_k": "index_topk"}
_DOTS_KINDS = "sliding_attention", "full_attention", "indexed_attention"
_DOTS_SLIDING = {"heads": 64, "rank": 1024, "nope_dim": 192, "v_dim": 128, "q_rank": 1024}


def kimi_attention(config: Options) -> Recipe:
    config.fixed(mla_use_nope=True)
    config.skip("rope_theta", "rope_scaling", "rope_parameters")  # It turns nothing.
    return _recipe(config, _sizes(config))


def deepseek_v32(config: Options, index: int) -> Recipe:
    config.layer_type(index, ["indexed_attention"], "indexed_attention")
    sizes, own = _sizes(config), rope_options(config)
    rope = read_rope(config, own, sizes["rope_dim"], theta=config.number("rope_theta", 1e4))
    return _recipe(
        config,
        sizes,
        rope=dataclasses.replace(rope, interleaved=True),
        indexer=_indexer(config, rope),
        scale=score_gain(own) * (sizes["nope_dim"] + sizes["rope_dim"]) ** -0.5,
    )


def dots3_note(config: Options, index: int) -> Recipe:
    kind = _dots_kind(config, index)
    sliding = kind == "sliding_attention"
    window = config.size("sliding_window", config.size("sliding_window_size", 512))
    thetas = config.number("rope_theta", 8e7), config.number("swa_rope_theta", 5e4)
    own = rope_options(config)
    if any(name in own for name in _DOTS_KINDS):
        own.skip(*_DOTS_KINDS)
        own = own.child(kind)
    elif "rope_scaling" in config or "rope_parameters" in config:
        thetas = thetas[0], thetas[0]
    own.skip("partial_rotary_factor")  # The sizes say the same.
    sizes = _dots_sizes(config, index, sliding)
    rope = read_rope(config, own, sizes["rope_dim"], theta=thetas[sliding], interleaved=True)
    config.skip(*_INDEXER.values())
    return _recipe(
        config,
        sizes,
        rope=rope,
        window=window if sliding else None,
        indexer=_indexer(config, rope) if kind == "indexed_attention" else None,
        eps=config.number("rms_norm_eps", 1e-5),
        **dict.fromkeys(("rescale", "rope_key_norm", "gated"), True),
    )


def _dots_kind(config: Options, index: int) -> str:
    slides = config.flag("use_sliding_window", True) and index >= 2 and index % 4 != 1
    kind = config.layer_type(index, _DOTS_KINDS, _DOTS_KINDS[0 if slides else 2])
    sparse = config.flag("use_dsa", kind == "indexed_attention" or "per_layer_config" not in config)
    return kind if kind == "sliding_attention" else _DOTS_KINDS[2 if sparse else 1]


def _dots_sizes(config: Options, index: int, sliding: bool) -> dict[str, Any]:
    """A layer's own sizes are in `per_layer_config`, or else in the `swa_` entries."""
    sizes = _sizes(config)
    config.skip(*(f"swa_{key}" for key in (*_SIZES.values(), *_DERIVED)))
    if "per_layer_config" in config:
        layers = config.child("per_layer_config")
        digits = len(str(config.size("num_hidden_layers")))
        keys = (str(index).zfill(width) for width in range(digits + 1))
        own = layers.child(next((key for key in keys if key in layers), str(index)))
        own.skip(*_DERIVED)
        return {field: own.size(key, sizes[field]) for field, key in _SIZES.items()}
    if sliding:
        sizes = {f: config.size(f"swa_{_SIZES[f]}", usual) for f, usual in _DOTS_SLIDING.items()}
        rest = config.size("swa_head_dim", 256) - sizes["nope_dim"]
        sizes["rope_dim"] = config.size("swa_qk_rope_head_dim", rest)
    return sizes


def _sizes(config: Options) -> dict[str, Any]:
    config.skip(*_DERIVED)
    required = {field: config.size(key) for field, key in _SIZES.items() if field != "q_rank"}
    return required | {"q_rank": config.size("q_lora_rank", None)}


def _indexer(config: Options, rope: Rope) -> Indexer:
    return Indexer(**{field: config.size(key) for field, key in _INDEXER.items()}, rope=rope)


def _recipe(config: Options, sizes: dict[str, Any], **options: Any) -> Recipe:
    bias = config.flag("attention_bias", False)
    layer = MLA(hidden=config.size("hidden_size"), bias=bias, **sizes, **options)
    sources = modules(
        q_down="q_a_proj",
        q_norm="q_a_layernorm",
        q_proj="q_b_proj" if layer.q_rank else "q_proj",
        kv_down="kv_a_proj_with_mqa",
        kv_norm="kv_a_layernorm",
        kv_proj="kv_b_proj",
        rope_key_norm="k_rope_only_layernorm",
        z_proj="g_proj",
        out_proj="o_proj",
        index_q_proj="indexer.wq_b",
        index_k_proj="indexer.wk",
        index_k_norm="indexer.k_norm",
        index_weight_proj="indexer.weights_proj",
    )
    return Recipe(layer, "self_attn", sources)
