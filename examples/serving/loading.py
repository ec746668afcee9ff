"""Loads the parts of a model that lie around its mixers: embedding, norms, MLPs and head."""

import math
import re

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import recurrent_jax as rj
from examples.serving.model import Model, Tree

_MAMBAS = "mamba2", "nemotron_h"
_GRANITE = "granitemoehybrid"
_KINDS = "llama", "mistral", "qwen2", "qwen3", "qwen3_5", _GRANITE, *_MAMBAS
_IMPLEMENTED = {"hidden_act": ("silu", "swish"), "mlp_hidden_act": ("relu2",), "mlp_bias": (False,)}


def load(
    pretrained: rj.layers.Pretrained, dtype: DTypeLike = jnp.float32, *, scan: bool = True
) -> tuple[Model, Tree]:
    """Loads a model of one of `_KINDS`, without experts.

    A scan compiles sooner, but XLA copies each layer's weights out of their stack. Without one,
    the pattern is the whole model.
    """
    config, layers, prefix = pretrained.config, pretrained.layers, pretrained.prefix
    if (kind := config["model_type"].removesuffix("_text")) not in _KINDS:
        raise NotImplementedError(f"this example has no MLP or embedding for model_type {kind}")
    if any("expert" in name or "_moe." in name for name in pretrained.names if prefix in name):
        raise NotImplementedError("this example has no mixture of experts")
    for key, same in _IMPLEMENTED.items():
        if config.get(key, same[0]) not in same:
            raise NotImplementedError(f"this example needs {key}={same[0]}, got {config[key]}")
    hidden, count = next(filter(None, layers)).hidden, len(layers)
    periods = (n for n in range(1, count + 1) if layers == layers[:n] * (count // n))
    period = next(periods) if scan else count
    unused = {name for name in pretrained.names if name.startswith((prefix, "lm_head."))}
    found = (
        re.match(r".*layers\.(\d+)\.(self_attn|linear_attn|mixer|mamba)\..*", n) for n in unused
    )
    unused -= {x[0] for x in found if x and int(x[1]) < count and layers[int(x[1])]}

    def size(key: str) -> int:
        if not isinstance(value := config.get(key), int) or value < 1:
            raise ValueError(f"config.json's {key} must be a positive integer, got {value!r}")
        return value

    def number(key: str, default: float) -> float:
        if (
            not isinstance(value := config.get(key, default), int | float)
            or not 0 < value < math.inf
        ):
            raise ValueError(f"config.json's {key} is {value!r}, not > 0")
        return value

    def matrix(name: str | list[str], shape: list[int], dtype: DTypeLike = dtype) -> Array:
        for each in [name] if isinstance(name, str) else name:  # With any fp8 scales.
            scales = f"{each}_scale", f"{each}_scale_inv", each.replace("weight", "input_scale")
            unused.difference_update([each, *scales])
        return pretrained.tensor(name, shape, dtype=dtype)

    def gain(name: str | list[str]) -> Array:
        return matrix(name, [hidden], jnp.float32) + (kind == "qwen3_5")  # It stores gain − 1.

    def block(indices: range) -> Tree:
        def names(module: str) -> list[str]:
            return [f"{prefix}layers.{i}.{module}.weight" for i in indices]

        def mlp(module: str, *parts: str) -> Tree:
            shape = [size("intermediate_size"), hidden]
            down = {"down": matrix(names(f"{module}.down_proj"), shape[::-1])}
            return down | {part: matrix(names(f"{module}.{part}_proj"), shape) for part in parts}

        if (mixer := pretrained.weights(indices, dtype=dtype)) is None:
            return {"mlp_norm": gain(names("norm")), **mlp("mixer", "up")}
        if kind in _MAMBAS:
            return {"mixer": mixer, "norm": gain(names("norm"))}
        own = {"mixer": mixer, "norm": gain(names("input_layernorm"))}
        own["mlp_norm"] = gain(names("post_attention_layernorm"))
        if kind != _GRANITE:
            return own | mlp("mlp", "gate", "up")
        inner = size("shared_intermediate_size")
        both = matrix(names("shared_mlp.input_linear"), [2 * inner, hidden])
        own["gate"], own["up"] = jnp.split(both, 2, axis=1)
        return own | {"down": matrix(names("shared_mlp.output_linear"), [hidden, inner])}

    embedding, norm = ("embeddings", "norm_f") if kind in _MAMBAS else ("embed_tokens", "norm")
    table = [size("vocab_size"), hidden]
    eps = number("layer_norm_epsilon", 1e-5) if kind in _MAMBAS else number("rms_norm_eps", 1e-6)
    weights = {
        "embedding": matrix(f"{prefix}{embedding}.weight", table),
        "blocks": [block(range(first, count, period)) for first in range(period)],
        "norm": gain(f"{prefix}{norm}.weight"),
    }
    if "lm_head.weight" in unused or not config.get("tie_word_embeddings"):
        weights["head"] = matrix("lm_head.weight", table)
    if unused:
        raise ValueError(f"this example does not use {', '.join(sorted(unused))}")
    factors: Tree = {}
    if kind == _GRANITE:
        factors = {f"{x}_factor": number(f"{x}_multiplier", 1) for x in ("embedding", "residual")}
        factors["logits_factor"] = 1 / number("logits_scaling", 1)
    return Model(layers[:period], count // period, eps, **factors), weights
