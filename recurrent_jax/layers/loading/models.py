"""Which recipe each layer of each model takes."""

from collections.abc import Callable
from typing import Any

from recurrent_jax.layers.loading import attention_models, latent_models, recurrent_models
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import Recipe

_KINDS = _LINEAR, _FULL = "linear_attention", "full_attention"
_OUTER = "model_type", "quantization_config", "tie_word_embeddings", "transformers_weights"


def text_model(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's text part. As in transformers, other outer entries do not reach it."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    outer, inner = config.get("model_type"), text.get("model_type")
    if outer and inner and _MODELS.get(str(outer)) not in (None, _MODELS.get(str(inner))):
        raise NotImplementedError(
            f"config.json's text_config.model_type is {inner!r}, which is not {outer!r}'s own"
        )
    return text | {key: config[key] for key in _OUTER if key in config}


def read_recipes(config: Options) -> list[Recipe]:
    model = config.get("model_type")
    if not isinstance(model, str) or model not in _MODELS:
        raise NotImplementedError(
            f"{config.name('model_type')} is {model!r}, and these are implemented: "
            f"{', '.join(_MODELS)}"
        )
    if "quantization_config" in config:
        raise NotImplementedError(
            f"{config.name('quantization_config')} is not implemented: dequantise the checkpoint. "
            "If its token mixers are not quantised, name it in `ignore`"
        )
    recipes = [_MODELS[model](config, i) for i in range(config.size("num_hidden_layers"))]
    config.check_all_read()
    return recipes


def _qwen3_5(config: Options, index: int) -> Recipe:
    usual = _LINEAR if (index + 1) % config.size("full_attention_interval", 4) else _FULL
    linear, full = recurrent_models.qwen_delta(config), attention_models.qwen_attention(config)
    return linear if config.layer_type(index, _KINDS, usual) == _LINEAR else full


def _kimi_linear(config: Options, index: int) -> Recipe:
    own = config.child("linear_attn_config")
    own.skip("full_attn_layers")  # All the others.
    if (numbers := own.items("kda_layers", None)) is not None:  # They count from 1.
        usual = _LINEAR if index + 1 in numbers else _FULL
    else:
        usual = _FULL if index and index % 4 == 0 else _LINEAR
    linear, full = recurrent_models.kimi_delta(config), latent_models.kimi_attention(config)
    return linear if config.layer_type(index, _KINDS, usual) == _LINEAR else full


_MODELS: dict[str, Callable[[Options, int], Recipe]] = {
    "deepseek_v32": latent_models.deepseek_v32,
    **dict.fromkeys(("dots3_note", "dots3_note_text"), latent_models.dots3_note),
    **dict.fromkeys(("inkling_mm_model", "inkling_text"), attention_models.inkling),
    "kimi_linear": _kimi_linear,
    "llama": attention_models.llama,
    "mamba2": recurrent_models.mamba2,
    "mistral": attention_models.mistral,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _qwen3_5),
}
