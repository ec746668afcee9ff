"""A language model around the library's layers: embedding, norms, MLPs and output head."""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import recurrent_jax as rj

Tree: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class Model:
    """`pattern`, so many times over. Each place in it has stacks of weights and caches.

    A place without a mixer, None, has only an MLP. The three factors are Granite's.
    """

    pattern: tuple[rj.layers.Layer | None, ...]
    repeats: int
    eps: float = 1e-6
    backend: rj.Backend = "auto"
    embedding_factor: float = 1
    residual_factor: float = 1
    logits_factor: float = 1

    @property
    def window(self) -> int | None:
        """The most positions that any layer sees in its pages, if all have a bound."""
        windows = [mix.window for mix in self.pattern if isinstance(mix, rj.layers.Attention)]
        paged = [mix for mix in self.pattern if mix and "state" not in mix.cache_shapes()]
        bounded = [window for window in windows if window]
        return max(bounded, default=None) if len(bounded) == len(paged) else None

    def init_caches(self, capacity: rj.Capacity, dtype: DTypeLike) -> list[Tree]:
        return [
            mix and mix.init_cache(capacity, layers=self.repeats, dtype=dtype)
            for mix in self.pattern
        ]

    def forward(
        self, weights: Tree, caches: list[Tree], tokens: Array, plan: rj.Plan, *, mixed: bool
    ) -> tuple[Array, list[Tree], list[Tree]]:
        """The last hidden states, the caches, and each layer's records of speculative requests."""

        def repeat(carry: Tree, scanned: Tree) -> tuple[Tree, list[Tree]]:
            (x, caches), (blocks, index) = carry, scanned
            caches, records = list(caches), [None] * len(caches)
            for i, (mix, block) in enumerate(zip(self.pattern, blocks, strict=True)):
                if mix:
                    arguments = block["mixer"], self._norm(x, block["norm"]), caches[i], plan
                    options: Tree = {"layer": index, "backend": self.backend}
                    if plan.capacity.speculative_tokens:
                        y, caches[i], records[i] = mix.verify(*arguments, mixed=mixed, **options)
                    else:
                        y, caches[i] = mix.step(*arguments, **options)
                    x += self.residual_factor * y
                if "mlp_norm" in block:
                    x += self.residual_factor * _mlp(block, self._norm(x, block["mlp_norm"]))
            return (x, caches), records

        # The caches are carried whole: scanning over them would copy them.
        x = self.embedding_factor * weights["embedding"][tokens]
        scanned = weights["blocks"], jnp.arange(self.repeats)
        (x, caches), records = lax.scan(repeat, (x, caches), scanned)
        return x, caches, records

    def commit(
        self, records: list[Tree], caches: list[Tree], plan: rj.Plan, accepted: Array
    ) -> list[Tree]:
        return [
            mix and mix.commit(record, cache, plan, accepted, backend=self.backend)
            for mix, record, cache in zip(self.pattern, records, caches, strict=True)
        ]

    def logits(self, weights: Tree, x: Array) -> Array:
        head = weights.get("head", weights["embedding"])
        return self.logits_factor * _linear(self._norm(x, weights["norm"]), head)

    def _norm(self, x: Array, gain: Array) -> Array:
        u = x.astype(jnp.float32)
        return (gain * u * lax.rsqrt(jnp.mean(u * u, -1, keepdims=True) + self.eps)).astype(x.dtype)


def _mlp(block: Tree, x: Array) -> Array:
    """SwiGLU, or without a gate Nemotron's squared ReLU."""
    up = _linear(x, block["up"])
    inner = jax.nn.silu(_linear(x, block["gate"])) * up if "gate" in block else jax.nn.relu(up) ** 2
    return _linear(inner, block["down"])


def _linear(x: Array, weight: Array) -> Array:
    x, weight = lax.optimization_barrier((x, weight))  # Or XLA joins gate and up in every step.
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("...i,oi->...o", x, weight, precision=precision)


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
