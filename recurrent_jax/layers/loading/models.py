"""Chooses the recipe of each layer of each supported model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from recurrent_jax.layers.loading import attention_models, defaults, latent_models, recurrent_models
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import Recipe
from recurrent_jax.layers.recurrent import Recurrent

_KINDS = _LINEAR, _FULL = "linear_attention", "full_attention"
# The entries of a multimodal model that reach its text model.
_OUTER = (
    "model_type",
    "quantization_config",
    "tie_word_embeddings",
    "transformers_weights",
    "is_causal",
)


class _Model(NamedTuple):
    recipe: Callable[[Options, int], Recipe]
    defaults: Mapping[str, Any]


def text_model(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's text config. As in transformers, most outer entries do not reach it."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    outer, inner = config.get("model_type"), text.get("model_type")
    if model := _MODELS.get(str(outer)):
        if inner and (str(inner) not in _MODELS or _MODELS[inner].recipe is not model.recipe):
            raise NotImplementedError(
                f"config.json's text_config.model_type is {inner!r}, which is not {outer!r}'s own"
            )
        if outer not in _MULTIMODAL:
            raise NotImplementedError(
                f"config.json has a text_config, which {outer!r} does not read"
            )
    return text | {key: config[key] for key in _OUTER if key in config}


def read_recipes(entries: dict[str, Any]) -> list[Recipe]:
    name = entries.get("model_type")
    if not isinstance(name, str) or name not in _MODELS:
        raise NotImplementedError(
            f"config.json's model_type is {name!r}, and these are implemented: {', '.join(_MODELS)}"
        )
    model = _MODELS[name]
    config = Options({**model.defaults, **entries})
    config.skip("model_type", *model.defaults)
    if "quantization_config" in config:
        raise NotImplementedError(
            f"{config.name('quantization_config')} is not implemented: dequantise the checkpoint"
        )
    recipes = [model.recipe(config, i) for i in range(config.size("num_hidden_layers"))]
    causal = config.flag("is_causal", not config.is_null("is_causal"))
    if not causal and not all(isinstance(recipe.layer, Recurrent) for recipe in recipes):
        raise NotImplementedError(
            f"{config.name('is_causal')} is not true, and only causal attention is implemented"
        )
    config.check_all_read()
    return recipes


def _qwen3_5(config: Options, index: int) -> Recipe:
    usual = _LINEAR if (index + 1) % config.size("full_attention_interval", 4) else _FULL
    linear, full = recurrent_models.qwen_delta(config), attention_models.qwen_attention(config)
    return linear if config.layer_type(index, _KINDS, usual) == _LINEAR else full


def _kimi_linear(config: Options, index: int) -> Recipe:
    own = config.child("linear_attn_config")
    own.skip("kda_layers", "full_attn_layers")
    if "layer_types" not in config and ("kda_layers" in own or "full_attn_layers" in own):
        kda, others = own.items("kda_layers"), own.items("full_attn_layers")
        if 0 in kda + others or index + 1 not in kda + others:
            raise ValueError(
                f"{own.name('kda_layers')} and full_attn_layers must list every layer, counting "
                f"from 1; got {kda} and {others}"
            )
        usual = _LINEAR if index + 1 in kda else _FULL
    else:
        usual = _FULL if index and index % 4 == 0 else _LINEAR
    linear, full = recurrent_models.kimi_delta(config), latent_models.kimi_attention(config)
    return linear if config.layer_type(index, _KINDS, usual) == _LINEAR else full


_TEXT = {
    "deepseek_v32": _Model(latent_models.deepseek_v32, defaults.DEEPSEEK_V32),
    "dots3_note_text": _Model(latent_models.dots3_note, defaults.DOTS3_NOTE),
    "inkling_text": _Model(attention_models.inkling, defaults.INKLING),
    "kimi_linear": _Model(_kimi_linear, defaults.KIMI_LINEAR),
    "llama": _Model(attention_models.llama, defaults.LLAMA),
    "mamba2": _Model(recurrent_models.mamba2, defaults.MAMBA2),
    "mistral": _Model(attention_models.mistral, defaults.MISTRAL),
    "qwen3_5_text": _Model(_qwen3_5, defaults.QWEN3_5),
    "qwen3_5_moe_text": _Model(_qwen3_5, defaults.QWEN3_5_MOE),
}
_MULTIMODAL = {
    "dots3_note": _TEXT["dots3_note_text"],
    "inkling_mm_model": _TEXT["inkling_text"],
    "qwen3_5": _TEXT["qwen3_5_text"],
    "qwen3_5_moe": _TEXT["qwen3_5_moe_text"],
}
_MODELS = _TEXT | _MULTIMODAL
