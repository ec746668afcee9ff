"""A language model around the library's layers: embedding, norms, MLPs and output head."""

import dataclasses
import functools
import math
import re
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import recurrent_jax as rj

Tree: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class Model:
    """`pattern`, so many times over. Each place in it has stacks of weights and caches."""

    pattern: tuple[rj.layers.Layer, ...]
    repeats: int
    eps: float = 1e-6
    backend: rj.Backend = "auto"

    def init_caches(self, capacity: rj.Capacity, dtype: DTypeLike) -> list[Tree]:
        return [mix.init_cache(capacity, layers=self.repeats, dtype=dtype) for mix in self.pattern]

    def forward(
        self, weights: Tree, caches: list[Tree], tokens: Array, plan: rj.Plan, *, mixed: bool
    ) -> tuple[Array, list[Tree], list[Tree]]:
        """The last hidden states, the caches, and each layer's records of speculative requests."""

        def repeat(carry: Tree, scanned: Tree) -> tuple[Tree, list[Tree]]:
            (x, caches), (blocks, index) = carry, scanned
            caches, records = list(caches), []
            for i, (mix, block) in enumerate(zip(self.pattern, blocks, strict=True)):
                arguments = block["mixer"], self._norm(x, block["norm"]), caches[i], plan
                if plan.capacity.speculative_tokens:
                    y, caches[i], record = mix.verify(
                        *arguments, mixed=mixed, layer=index, backend=self.backend
                    )
                    records.append(record)
                else:
                    y, caches[i] = mix.step(*arguments, layer=index, backend=self.backend)
                x += y
                if "mlp_norm" in block:
                    u = self._norm(x, block["mlp_norm"])
                    inner = jax.nn.silu(_linear(u, block["gate"])) * _linear(u, block["up"])
                    x += _linear(inner, block["down"])
            return (x, caches), records

        # The caches are carried whole: scanning over them would copy them.
        scanned = weights["blocks"], jnp.arange(self.repeats)
        (x, caches), records = lax.scan(repeat, (weights["embedding"][tokens], caches), scanned)
        return x, caches, records

    def commit(
        self, records: list[Tree], caches: list[Tree], plan: rj.Plan, accepted: Array
    ) -> list[Tree]:
        return [
            mix.commit(record, cache, plan, accepted, backend=self.backend)
            for mix, record, cache in zip(self.pattern, records, caches, strict=True)
        ]

    def logits(self, weights: Tree, x: Array) -> Array:
        return _linear(self._norm(x, weights["norm"]), weights.get("head", weights["embedding"]))

    def _norm(self, x: Array, gain: Array) -> Array:
        u = x.astype(jnp.float32)
        return (gain * u * lax.rsqrt(jnp.mean(u * u, -1, keepdims=True) + self.eps)).astype(x.dtype)


def _linear(x: Array, weight: Array) -> Array:
    x, weight = lax.optimization_barrier((x, weight))  # Or XLA joins gate and up in every step.
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("...i,oi->...o", x, weight, precision=precision)


def load(
    pretrained: rj.layers.Pretrained, dtype: DTypeLike = jnp.float32, *, scan: bool = True
) -> tuple[Model, Tree]:
    """A Llama, Mistral, Qwen3.5 or Mamba-2 model, without experts.

    A scan compiles sooner, but XLA copies each layer's weights out of their stack. Without one,
    the pattern is the whole model.
    """
    config, layers, prefix = pretrained.config, pretrained.layers, pretrained.prefix
    kind = config["model_type"].removesuffix("_text")
    if kind not in ("llama", "mistral", "qwen3_5", "mamba2"):
        raise NotImplementedError(f"this example has no MLP or embedding for model_type {kind}")
    for key, (only, *same) in (("hidden_act", ["silu", "swish"]), ("mlp_bias", [False])):
        if config.get(key, only) not in (only, *same):
            raise NotImplementedError(f"this example needs {key}={only}, got {config[key]}")
    mamba, hidden, count = kind == "mamba2", layers[0].hidden, len(layers)
    periods = (n for n in range(1, count + 1) if layers == layers[:n] * (count // n))
    period = next(periods) if scan else count
    eps = config.get("layer_norm_epsilon", 1e-5) if mamba else config.get("rms_norm_eps", 1e-6)
    if not isinstance(eps, int | float) or not 0 < eps < math.inf:
        raise ValueError(f"config.json's rms_norm_eps or layer_norm_epsilon is {eps!r}, not > 0")
    unused = {name for name in pretrained.names if name.startswith((prefix, "lm_head."))}
    mixers = (re.match(r".*layers\.(\d+)\.(self_attn|linear_attn|mixer)\..*", n) for n in unused)
    unused -= {mixer[0] for mixer in mixers if mixer and int(mixer[1]) < count}

    def size(key: str) -> int:
        if not isinstance(value := config.get(key), int) or value < 1:
            raise ValueError(f"config.json's {key} must be a positive integer, got {value!r}")
        return value

    def matrix(name: str | list[str], shape: list[int], dtype: DTypeLike = dtype) -> Array:
        unused.difference_update([name] if isinstance(name, str) else name)
        return pretrained.tensor(name, shape, dtype=dtype)

    def gain(name: str | list[str]) -> Array:
        return matrix(name, [hidden], jnp.float32) + (kind == "qwen3_5")  # It stores gain − 1.

    def block(indices: range) -> Tree:
        def names(module: str) -> list[str]:
            return [f"{prefix}layers.{i}.{module}.weight" for i in indices]

        mixer = pretrained.weights(indices, dtype=dtype)
        if mamba:
            return {"mixer": mixer, "norm": gain(names("norm"))}
        inner = size("intermediate_size")
        return {
            "mixer": mixer,
            "norm": gain(names("input_layernorm")),
            "mlp_norm": gain(names("post_attention_layernorm")),
            "gate": matrix(names("mlp.gate_proj"), [inner, hidden]),
            "up": matrix(names("mlp.up_proj"), [inner, hidden]),
            "down": matrix(names("mlp.down_proj"), [hidden, inner]),
        }

    embedding, norm = ("embeddings", "norm_f") if mamba else ("embed_tokens", "norm")
    table = [size("vocab_size"), hidden]
    weights = {
        "embedding": matrix(f"{prefix}{embedding}.weight", table),
        "blocks": [block(range(first, count, period)) for first in range(period)],
        "norm": gain(f"{prefix}{norm}.weight"),
    }
    if "lm_head.weight" in unused or not config.get("tie_word_embeddings"):
        weights["head"] = matrix("lm_head.weight", table)
    if unused:
        raise ValueError(f"this example does not use {', '.join(sorted(unused))}")
    return Model(layers[:period], count // period, eps), weights


def random_hybrid(vocabulary: int = 8, dtype: DTypeLike = jnp.float32) -> tuple[Model, Tree]:
    """A small model of Gated DeltaNet, Mamba-2 and attention layers, with random weights."""
    hidden, repeats = 32, 2
    pattern = (
        rj.layers.GatedDeltaNet(hidden=hidden, heads=2, key_dim=16, value_dim=16),
        rj.layers.Mamba2(hidden=hidden, heads=2, dim=16, state=16),
        rj.layers.Attention(
            hidden=hidden, heads=2, kv_heads=1, dim=16, rope=rj.layers.Rope(dim=16)
        ),
    )
    keys = jax.random.split(jax.random.key(0), (len(pattern) + 1, repeats))
    mixers = (
        jax.vmap(functools.partial(mix.init_weights, dtype=dtype))(own)
        for mix, own in zip(pattern, keys[1:], strict=True)
    )
    embedding, head = (jax.random.normal(key, (vocabulary, hidden), dtype) for key in keys[0])
    blocks = [{"mixer": mixer, "norm": jnp.ones((repeats, hidden))} for mixer in mixers]
    weights = {"embedding": embedding, "blocks": blocks, "norm": jnp.ones(hidden), "head": head}
    return Model(pattern, repeats), weights
