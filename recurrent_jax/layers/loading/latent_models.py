"""Reads the MLA layers of each model from its config."""

from typing import Any

from recurrent_jax.layers.indexer import Indexer
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import Recipe, modules
from recurrent_jax.layers.loading.rotary import (
    read_rope,
    rope_options,
    score_gain,
    skip_rope,
    whole_rope,
)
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


def kimi_attention(config: Options, is_k3: bool) -> Recipe:
    config.fixed(mla_use_nope=True)
    skip_rope(config)
    if not is_k3:
        return _recipe(config, _sizes(config))
    config.fixed(attention_bias=False)
    gated = config.flag("mla_use_output_gate", False) and "channels"
    return _recipe(config, _sizes(config), gated=gated, eps=config.number("rms_norm_eps", 1e-6))


def deepseek_v3(config: Options, index: int) -> Recipe:
    config.layer_type(index, ["full_attention"], "full_attention")
    interleaved = config.flag("rope_interleave", not config.is_null("rope_interleave"))
    return _deepseek(config, interleaved=interleaved)


def deepseek_v32(config: Options, index: int) -> Recipe:
    return _sparse(config, index, indexer_interleaves=False)


def glm_moe_dsa(config: Options, index: int) -> Recipe:
    """Later GLMs let a layer reuse the keys that an earlier one chose, which is not implemented."""
    config.fixed(index_topk_freq=1)
    config.skip("index_skip_topk_offset")
    for key in ("indexer_types", "index_topk_pattern"):
        if not set(config.get(key, ())) <= {"full", "F"}:
            raise NotImplementedError(
                f"{config.name(key)} has layers that share an indexer, which is not implemented"
            )
    return _sparse(config, index, indexer_interleaves=True)


def _sparse(config: Options, index: int, *, indexer_interleaves: bool) -> Recipe:
    config.layer_type(index, ["indexed_attention"], "indexed_attention")
    config.fixed(rope_interleave=True, indexer_rope_interleave=indexer_interleaves)
    indexer = _indexer(config, _deepseek_rope(config, indexer_interleaves))
    return _deepseek(config, interleaved=True, indexer=indexer)


def _deepseek(config: Options, *, interleaved: bool, indexer: Indexer | None = None) -> Recipe:
    sizes, rope = _sizes(config), _deepseek_rope(config, interleaved)
    scale = score_gain(rope_options(config)) * (sizes["nope_dim"] + sizes["rope_dim"]) ** -0.5
    return _recipe(config, sizes, rope=rope, indexer=indexer, scale=scale)


def _deepseek_rope(config: Options, interleaved: bool) -> Rope:
    whole_rope(config)
    dim, theta = config.size("qk_rope_head_dim"), config.number("rope_theta", 1e4)
    return read_rope(config, rope_options(config), dim, theta=theta, interleaved=interleaved)


def dots3_note(config: Options, index: int) -> Recipe:
    kind = _dots_kind(config, index)
    sliding = kind == "sliding_attention"
    window = config.size("sliding_window", config.size("sliding_window_size", 512))
    own = _dots_layer(config, index)
    sizes = _dots_sizes(config, own, sliding)
    rope = _dots_rope(config, kind, sizes["rope_dim"])
    config.skip(*_INDEXER.values())
    return _recipe(
        config,
        sizes,
        rope=rope,
        window=window if sliding else None,
        indexer=_indexer(config, rope) if kind == "indexed_attention" else None,
        eps=own.number("rms_norm_eps", config.number("rms_norm_eps", 1e-5)),
        **dict.fromkeys(("rescale", "rope_key_norm", "gated"), True),
    )


def _dots_kind(config: Options, index: int) -> str:
    slides = config.flag("use_sliding_window", False) and index >= 2 and index % 4 != 1
    kind = config.layer_type(index, _DOTS_KINDS, _DOTS_KINDS[0 if slides else 2])
    as_listed = config.is_null("use_dsa") or _lists_layers(config)
    sparse = config.flag("use_dsa", kind == "indexed_attention" or not as_listed)
    return kind if kind == "sliding_attention" else _DOTS_KINDS[2 if sparse else 1]


def _lists_layers(config: Options) -> bool:
    """Says whether the config has the newer form, with `per_layer_config`. A null one counts."""
    return config.has("per_layer_config")


def _dots_layer(config: Options, index: int) -> Options:
    """Finds one layer's entry of `per_layer_config`, whose number may have leading zeros."""
    layers = config.child("per_layer_config")
    digits = len(str(config.size("num_hidden_layers")))
    keys = (str(index).zfill(width) for width in range(digits + 1))
    return layers.child(next((key for key in keys if key in layers), str(index)))


def _dots_rope(config: Options, kind: str, dim: int) -> Rope:
    """Reads the RoPE options, which are for all layers or nested by the kind of layer."""
    config.fixed(rope_interleave=True, original_max_position_embeddings=None)
    theta, sliding_theta = config.number("rope_theta", 8e7), config.number("swa_rope_theta", 5e4)
    own = rope_options(config)
    if any(name in own for name in _DOTS_KINDS):
        own.skip(*_DOTS_KINDS)
        own.get(kind)  # It is required.
        own = own.child(kind)
    elif not ("rope_parameters" in config or config.get("rope_scaling", None)):
        theta = sliding_theta if kind == "sliding_attention" else theta
    if own.is_null("truncate") or not own.flag("truncate", True):
        raise NotImplementedError(f"{own.name('truncate')} must be true or absent for this model")
    for options in (config, own):
        options.skip("partial_rotary_factor")  # The sizes say how many channels turn.
    return read_rope(config, own, dim, theta=theta, interleaved=True)


def _dots_sizes(config: Options, own: Options, sliding: bool) -> dict[str, Any]:
    """Reads a layer's sizes from `per_layer_config`, or else from the `swa_` entries."""
    sizes = _sizes(config)
    config.skip(*(f"swa_{key}" for key in (*_SIZES.values(), *_DERIVED)))
    if _lists_layers(config):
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
