"""Reads the attention layers of each model from its config. Inkling has a module of its own."""

import dataclasses
from typing import Any

from recurrent_jax.layers.attention import Attention
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import Recipe, Source, bare, fused, modules, scaled
from recurrent_jax.layers.loading.rotary import (
    read_rope,
    rope_options,
    skip_rope,
    turned_dim,
    whole_rope,
)
from recurrent_jax.layers.rope import Rope

_KINDS = _FULL, _SLIDING = "full_attention", "sliding_attention"
_SOURCES = {
    **modules(q_proj="q_proj", k_proj="k_proj", v_proj="v_proj", out_proj="o_proj"),
    **modules(q_norm="q_norm", k_norm="k_norm"),
    **bare("sinks"),
}
_GAINS_LESS_1 = {name: Source(f"{name}.weight", plus=1) for name in ("q_norm", "k_norm")}


def llama(config: Options, index: int) -> Recipe:
    config.layer_type(index, [_FULL], _FULL)
    return _recipe(config, rope=_rope(config))


def mistral(config: Options, index: int) -> Recipe:
    config.fixed(attention_bias=False)
    slides = config.layer_type(index, _KINDS, _SLIDING) == _SLIDING
    window = config.size("sliding_window", None)
    config.skip("use_sliding_window")
    if window:  # transformers slides whatever this says, and other libraries do not.
        config.fixed(use_sliding_window=True)
    return _recipe(config, rope=_rope(config), window=window if slides else None)


def qwen2(config: Options, index: int) -> Recipe:
    config.fixed(attention_bias=True)
    window = _qwen_window(config, index)
    return _recipe(config, rope=_rope(config), window=window, bias=("q", "k", "v"))


def qwen3(config: Options, index: int) -> Recipe:
    return _qwen3(config, _qwen_window(config, index))


def qwen3_moe(config: Options, index: int) -> Recipe:
    """Either all of its layers slide, or none."""
    window = config.size("sliding_window", None) if _qwen_slides(config) else None
    config.layer_type(index, [kind := _SLIDING if window else _FULL], kind)
    return _qwen3(config, window)


def _qwen3(config: Options, window: int | None) -> Recipe:
    config.fixed(use_qk_norm=True)
    return _recipe(config, rope=_rope(config), window=window, qk_norm=True, eps=_eps(config))


def _qwen_slides(config: Options) -> bool:
    return config.flag("use_sliding_window", False) and "sliding_window" in config


def _qwen_window(config: Options, index: int) -> int | None:
    slides = _qwen_slides(config)
    usual = _SLIDING if slides and index >= config.count("max_window_layers", 28) else _FULL
    kind = config.layer_type(index, _KINDS if slides else [_FULL], usual)
    return config.size("sliding_window") if kind == _SLIDING else None


def gpt_oss(config: Options, index: int) -> Recipe:
    window = _window(config, index, period=2)
    return _recipe(config, rope=_rope(config, theta=150000.0), window=window, sinks=True)


def gemma2(config: Options, index: int) -> Recipe:
    config.fixed(sliding_window_size=config.size("sliding_window", None))
    return _recipe(
        config,
        rope=_rope(config),
        window=_window(config, index, period=2),
        scale=_gemma_scale(config),
        soft_cap=config.number("attn_logit_softcapping", None),
    )


def gemma3(config: Options, index: int) -> Recipe:
    window = _window(config, index, config.size("sliding_window_pattern", 6))
    recipe = _recipe(
        config,
        rope=_gemma3_ropes(config)[_SLIDING if window else _FULL],
        window=window,
        scale=_gemma_scale(config),
        qk_norm=True,
        eps=_eps(config),
    )
    return dataclasses.replace(recipe, sources=_SOURCES | _GAINS_LESS_1)


def _gemma_scale(config: Options) -> float:
    config.fixed(use_bidirectional_attention=False)
    return float(config.number("query_pre_attn_scalar") ** -0.5)


def _gemma3_ropes(config: Options) -> dict[str, Rope]:
    """Each kind of layer has its own RoPE, and `rope_scaling` is only for the full ones."""
    nested, ropes = config.child("rope_parameters"), {}
    thetas = config.number("rope_theta", 1e6), config.number("rope_local_base_freq", 1e4)
    for kind, theta in zip(_KINDS, thetas, strict=True):
        own = nested.child(kind)
        if kind == _FULL and config.get("rope_scaling", None):
            own.fixed(rope_type="default")
            theta, own = own.number("rope_theta", theta), config.child("rope_scaling")
        ropes[kind] = read_rope(config, own, _dim(config), theta=theta)
    return ropes


def qwen_gated(config: Options) -> Recipe:
    """The attention of Qwen3-Next and Qwen3.5."""
    config.fixed(attn_output_gate=True)
    rope_options(config).skip("mrope_section", "mrope_interleaved")  # For text, its axes agree.
    rope = _rope(config, partial=True)
    recipe = _recipe(config, rope=rope, qk_norm=True, eps=_eps(config))
    layer = recipe.layer
    assert isinstance(layer, Attention)
    queries = fused("q_proj", {"q_proj": layer.dim, "z_proj": layer.dim}, repeats=layer.heads)
    gated = dataclasses.replace(layer, gated=True)
    return Recipe(gated, recipe.module, _SOURCES | queries | _GAINS_LESS_1)


def olmo_hybrid(config: Options) -> Recipe:
    """A null `rope_theta` leaves positions out."""
    own = rope_options(config)
    if (own if own.has("rope_theta") else config).is_null("rope_theta"):
        own.skip("rope_type", "type")
        config.skip("rope_theta")
        return _recipe(config, qk_norm="all_heads", eps=_eps(config))
    return _recipe(config, rope=_rope(config), qk_norm="all_heads", eps=_eps(config))


def nemotron_h(config: Options) -> Recipe:
    config.fixed(attention_bias=False, attention_head_dim=_dim(config))
    config.fixed(num_query_groups=config.size("num_key_value_heads", None))
    skip_rope(config)
    return dataclasses.replace(_recipe(config), module="mixer")


def granite(config: Options) -> Recipe:
    rotates = config.word("position_embedding_type", ("nope", "rope"), "nope") == "rope"
    if not rotates:
        skip_rope(config)
    scale = config.number("attention_multiplier")
    return _recipe(config, rope=_rope(config) if rotates else None, scale=scale)


def falcon_h1(config: Options) -> Recipe:
    """The keys' factor goes into their projection, since a cache's scale is for the product."""
    inputs, keys = config.factor("attention_in_multiplier"), config.factor("key_multiplier")
    sources = scaled(_SOURCES, inputs, q_proj=1, k_proj=keys, v_proj=1)
    sources = scaled(sources, out_proj=config.factor("attention_out_multiplier"))
    return dataclasses.replace(_recipe(config, rope=_rope(config)), sources=sources)


def _recipe(config: Options, **options: Any) -> Recipe:
    config.skip("max_window_layers")  # It qualifies `use_sliding_window`.
    heads = config.size("num_attention_heads")
    layer = Attention(
        hidden=config.size("hidden_size"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        dim=_dim(config),
        **{"bias": config.flag("attention_bias", False), **options},
    )
    return Recipe(layer, "self_attn", _SOURCES)


def _dim(config: Options) -> int:
    usual = config.size("hidden_size") // config.size("num_attention_heads")
    return int(config.size("head_dim", usual))


def _eps(config: Options) -> float:
    return float(config.number("rms_norm_eps", 1e-6))


def _rope(config: Options, *, theta: float = 1e4, partial: bool = False) -> Rope:
    config.fixed(rope_interleaved=False)
    if not partial:
        whole_rope(config)
    own = rope_options(config)
    turned = turned_dim(config, own, _dim(config))
    return read_rope(config, own, turned, theta=config.number("rope_theta", theta))


def _window(config: Options, index: int, period: int) -> int | None:
    """Reads a layer's window, where by default the last layer of each period has none."""
    usual = _SLIDING if (index + 1) % period else _FULL
    slides = config.layer_type(index, _KINDS, usual) == _SLIDING
    return config.size("sliding_window") if slides else None
