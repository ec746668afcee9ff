"""Says which mixer each layer of a hybrid model has.

Both kinds are read for every layer, so that all entries of the config count as read.
"""

from collections.abc import Callable

from recurrent_jax.layers.loading import attention_models, latent_models, recurrent_models
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import Mixers, Recipe

_KINDS = _LINEAR, _FULL = "linear_attention", "full_attention"


def _either(config: Options, index: int, usual: str, linear: Recipe, full: Recipe) -> Recipe:
    return linear if config.layer_type(index, _KINDS, usual) == _LINEAR else full


def qwen3_5(config: Options, index: int) -> Recipe:
    return _qwen(config, index, recurrent_models.qwen3_5)


def qwen3_next(config: Options, index: int) -> Recipe:
    return _qwen(config, index, recurrent_models.qwen3_next)


def _qwen(config: Options, index: int, linear: Callable[[Options], Recipe]) -> Recipe:
    usual = _LINEAR if (index + 1) % config.size("full_attention_interval", 4) else _FULL
    return _either(config, index, usual, linear(config), attention_models.qwen_gated(config))


def olmo_hybrid(config: Options, index: int) -> Recipe:
    period = min(4, config.size("num_hidden_layers"))
    linear, full = recurrent_models.olmo_hybrid(config), attention_models.olmo_hybrid(config)
    return _either(config, index, _LINEAR if (index + 1) % period else _FULL, linear, full)


def granite(config: Options, index: int) -> Recipe:
    config.fixed(normalization_function="rmsnorm")
    linear, full = recurrent_models.granite(config), attention_models.granite(config)
    return _either(config, index, _LINEAR, linear, full)


def nemotron_h(config: Options, index: int) -> Mixers:
    """A layer is a mixer or an MLP, and never both."""
    linear, full = recurrent_models.nemotron_h(config), attention_models.nemotron_h(config)
    return {_LINEAR: linear, _FULL: full}.get(config.layer_type(index, (*_KINDS, "mlp", "moe")))


def falcon_h1(config: Options, index: int) -> Mixers:
    config.layer_type(index, ["hybrid"], "hybrid")
    return recurrent_models.falcon_h1(config), attention_models.falcon_h1(config)


def kimi(config: Options, index: int) -> Recipe:
    """Kimi-K3 has Kimi-Linear's config, and vLLM tells them apart by the output gate."""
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
    if config.get("model_type") == "kimi_k3":
        own.get("use_full_rank_gate")  # It is required.
        own.fixed(use_full_rank_gate=True)
    is_k3 = own.flag("use_full_rank_gate", False)
    linear = recurrent_models.kimi_delta(config, is_k3)
    return _either(config, index, usual, linear, latent_models.kimi_attention(config, is_k3))
