"""Chooses the recipe of each layer of each supported model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from recurrent_jax.layers.loading import (
    attention_models,
    defaults,
    hybrid_models,
    inkling_models,
    latent_models,
    recurrent_models,
)
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import Mixers, Recipe
from recurrent_jax.layers.recurrent import Recurrent

_NEMOTRON_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
# The entries of a multimodal model that reach its text model.
_OUTER = (
    "model_type",
    "quantization_config",
    "tie_word_embeddings",
    "transformers_weights",
    "is_causal",
)


class _Model(NamedTuple):
    recipe: Callable[[Options, int], Mixers]
    defaults: Mapping[str, Any]
    respell: Callable[[dict[str, Any]], dict[str, Any]] = dict  # Into the usual entries.


def text_model(config: dict[str, Any], *, check: bool) -> dict[str, Any]:
    """Returns a model's text config. As in transformers, most outer entries do not reach it."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    outer, inner = config.get("model_type"), text.get("model_type")
    if check and (model := _MODELS.get(str(outer))):
        if inner and (str(inner) not in _MODELS or _MODELS[inner].recipe is not model.recipe):
            raise NotImplementedError(
                f"config.json's text_config.model_type is {inner!r}, which is not {outer!r}'s own"
            )
        if outer not in _MULTIMODAL:
            raise NotImplementedError(
                f"config.json has a text_config, which {outer!r} does not read"
            )
    return text | {key: config[key] for key in _OUTER if key in config}


def read_recipes(entries: dict[str, Any]) -> list[Mixers]:
    """Returns each layer's recipes. Their modules still lack the prefix of the checkpoint."""
    name = entries.get("model_type")
    if not isinstance(name, str) or name not in _MODELS:
        raise NotImplementedError(
            f"config.json's model_type is {name!r}, and these have recipes: {', '.join(_MODELS)}. "
            "For another model, give Pretrained your own `recipes`"
        )
    model = _MODELS[name]
    config = Options(model.respell({**model.defaults, **entries}))
    config.skip("model_type", "quantization_config", *model.defaults)
    count = config.size("num_hidden_layers")
    recipes = [_in_layer(i, model.recipe(config, i)) for i in range(count)]
    causal = config.flag("is_causal", not config.is_null("is_causal"))
    if not causal and not all(
        isinstance(recipe.layer, Recurrent) for recipe in jax.tree.leaves(recipes)
    ):
        raise NotImplementedError(
            f"{config.name('is_causal')} is not true, and only causal attention is implemented"
        )
    config.check_all_read()
    return recipes


def _in_layer(index: int, mixers: Mixers) -> Any:
    def place(recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, module=f"layers.{index}.{recipe.module}")

    return jax.tree.map(place, mixers)


def _gpt_oss_entries(entries: dict[str, Any]) -> dict[str, Any]:
    has_rope = entries.get("rope_parameters") is not None
    return entries if has_rope else entries | {"rope_parameters": defaults.GPT_OSS_ROPE}


def _with_layer_types(entries: dict[str, Any]) -> dict[str, Any]:
    if (kinds := entries.pop("layers_block_type", None)) is not None:
        entries["layer_types"] = kinds
    return entries


def _nemotron_entries(entries: dict[str, Any]) -> dict[str, Any]:
    """Its kinds of layers come as a list or as letters, and say how many layers there are."""
    letters = entries.pop("hybrid_override_pattern", None) or "ME*-"
    if not isinstance(letters, str) or not set(letters) <= _NEMOTRON_KINDS.keys():
        raise ValueError(
            f"config.json's hybrid_override_pattern must be made of {', '.join(_NEMOTRON_KINDS)}; "
            f"got {letters!r}"
        )
    entries = _with_layer_types(entries)
    kinds = Options(entries).items("layer_types", [_NEMOTRON_KINDS[x] for x in letters])
    return entries | {"layer_types": kinds, "num_hidden_layers": len(kinds)}


_TEXT = {
    "deepseek_v3": _Model(latent_models.deepseek_v3, defaults.DEEPSEEK_V3),
    "deepseek_v32": _Model(latent_models.deepseek_v32, defaults.DEEPSEEK_V32),
    "dots3_note_text": _Model(latent_models.dots3_note, defaults.DOTS3_NOTE),
    "falcon_h1": _Model(hybrid_models.falcon_h1, defaults.FALCON_H1),
    "gemma2": _Model(attention_models.gemma2, defaults.GEMMA2),
    "gemma3_text": _Model(attention_models.gemma3, defaults.GEMMA3),
    "glm_moe_dsa": _Model(latent_models.glm_moe_dsa, defaults.GLM_MOE_DSA),
    "gpt_oss": _Model(attention_models.gpt_oss, defaults.GPT_OSS, _gpt_oss_entries),
    "granitemoehybrid": _Model(hybrid_models.granite, defaults.GRANITE, _with_layer_types),
    "inkling_text": _Model(inkling_models.inkling, defaults.INKLING),
    "kimi_k2": _Model(latent_models.deepseek_v3, defaults.DEEPSEEK_V3),
    "kimi_linear": _Model(hybrid_models.kimi, defaults.KIMI_LINEAR),
    "llama": _Model(attention_models.llama, defaults.LLAMA),
    "mamba2": _Model(recurrent_models.mamba2, defaults.MAMBA2),
    "mistral": _Model(attention_models.mistral, defaults.MISTRAL),
    "nemotron_h": _Model(hybrid_models.nemotron_h, defaults.NEMOTRON_H, _nemotron_entries),
    "olmo_hybrid": _Model(hybrid_models.olmo_hybrid, defaults.OLMO_HYBRID),
    "qwen2": _Model(attention_models.qwen2, defaults.QWEN2),
    "qwen3": _Model(attention_models.qwen3, defaults.QWEN3),
    "qwen3_5_text": _Model(hybrid_models.qwen3_5, defaults.QWEN3_5),
    "qwen3_5_moe_text": _Model(hybrid_models.qwen3_5, defaults.QWEN3_5_MOE),
    "qwen3_moe": _Model(attention_models.qwen3_moe, defaults.QWEN3_MOE),
    "qwen3_next": _Model(hybrid_models.qwen3_next, defaults.QWEN3_NEXT),
}
_MULTIMODAL = {
    "dots3_note": _TEXT["dots3_note_text"],
    "gemma3": _TEXT["gemma3_text"],
    "inkling_mm_model": _TEXT["inkling_text"],
    "kimi_k3": _TEXT["kimi_linear"],
    "qwen3_5": _TEXT["qwen3_5_text"],
    "qwen3_5_moe": _TEXT["qwen3_5_moe_text"],
}
_MODELS = _TEXT | _MULTIMODAL
