"""Grouped-query attention with RoPE."""

import dataclasses
from typing import Any, Literal

import jax
from jax import Array, lax

from recurrent_jax.layers.base import Cache, CacheShapes, Layer, LayerIndex
from recurrent_jax.layers.config import is_chosen
from recurrent_jax.layers.docstrings import LAYERS
from recurrent_jax.layers.rope import Rope, dense_positions, rotate
from recurrent_jax.layers.weights import (
    Arrays,
    Parameter,
    Parameters,
    gains,
    linear,
    merge_heads,
    project,
    rms_norm,
    scales,
    split_heads,
)
from recurrent_jax.ops.attention.api import attention, paged_attention
from recurrent_jax.ops.attention.cache import write_kv_cache
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.plan import Plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedHeads(Layer):
    """Causal attention whose heads share paged keys and values."""

    heads: int
    kv_heads: int
    dim: int
    window: int | None = None
    eps: float = 1e-6

    head_fields = ("heads", "kv_heads")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_divides("kv_heads", "heads")

    def cache_shapes(self) -> CacheShapes:
        return dict.fromkeys("kv", ("pages", "page_size", self.kv_heads, self.dim))


@documented(LAYERS)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(GroupedHeads):
    """Causal grouped-query attention, as in Llama, Gemma and gpt-oss. Its plans need pages.

    Attributes:
        $hidden
        $grouped_heads
        rope: A `Rope`, which rotates the first channels of each head. None, the default, leaves
            positions out.
        bias: Whether the projections have biases; or which do, as a tuple of some of "q", "k", "v",
            "z" and "out". False by default.
        qk_norm: Whether queries and keys get an RMSNorm before RoPE. True normalises each head, and
            "all_heads" all of a token's heads together, as in Olmo. False by default.
        eps: The epsilon of those norms; 1e-6 by default.
        gated: Whether a sigmoid gate scales each channel before the output projection. False by
            default.
        scale: The factor on the scores; 1 / √dim by default.
        sinks: Whether each head has a learned logit that takes weight in its softmax, and has no
            value. False by default.
        soft_cap: A number c, which turns each scaled score s into c·tanh(s / c). No cap by default.
        $cache_scales

    Weights:
        q_proj: `[hidden, heads × dim]`.
        k_proj, v_proj: `[hidden, kv_heads × dim]`.
        z_proj: `[hidden, heads × dim]`, if `gated`.
        q_norm, k_norm: `[dim]`, if `qk_norm`; or `[heads × dim]` and `[kv_heads × dim]`, over all
            heads.
        sinks: `[heads]`, if that option is set.
        k_scale, v_scale: Scalars, if `cache_scales`.
        out_proj: `[heads × dim, hidden]`.
        q_proj_bias, k_proj_bias, v_proj_bias, z_proj_bias, out_proj_bias: A value for each column
            of that matrix, if it has a `bias`.

    Cache:
        $kv_cache

    References:
        Ainslie et al., "GQA: Training Generalized Multi-Query Transformer Models from Multi-Head
        Checkpoints", 2023. https://arxiv.org/abs/2305.13245
    """

    rope: Rope | None = None
    bias: bool | tuple[str, ...] = False
    qk_norm: bool | Literal["all_heads"] = False
    gated: bool = False
    scale: float | None = None
    sinks: bool = False
    soft_cap: float | None = None
    cache_scales: bool = False

    _FP8_ARRAYS = ("k", "v")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("bias", "q", "k", "v", *["z"] * self.gated, "out")
        if self.rope and self.rope.dim > self.dim:
            raise ValueError(f"Attention.rope turns {self.rope.dim} channels of dim={self.dim}")

    def parameters(self) -> Parameters:
        inner, shared = self.heads * self.dim, self.kv_heads * self.dim
        q_norm, k_norm = (inner, shared) if self.qk_norm == "all_heads" else (self.dim, self.dim)

        def projection(name: str, inputs: int, outputs: int) -> Parameters:
            return linear(f"{name}_proj", inputs, outputs, is_chosen(name, self.bias))

        return {
            **projection("q", self.hidden, inner),
            **projection("k", self.hidden, shared),
            **projection("v", self.hidden, shared),
            **(projection("z", self.hidden, inner) if self.gated else {}),
            **(gains(q_norm=q_norm, k_norm=k_norm) if self.qk_norm else {}),
            **projection("out", inner, self.hidden),
            **({"sinks": Parameter("bias", (self.heads,))} if self.sinks else {}),
            **(scales("k_scale", "v_scale") if self.cache_scales else {}),
        }

    def mix_dense(
        self, weights: Arrays, x: Array, segment_ids: Array | None, backend: Backend
    ) -> Array:
        q, k, v = self._qkv(weights, x, dense_positions(x, segment_ids))
        y = attention(
            q, k, v, segment_ids=segment_ids, **self._score_options(weights), backend=backend
        )
        return self._output(weights, x, y)

    def mix_step(
        self,
        weights: Arrays,
        x: Array,
        cache: Cache,
        plan: Plan,
        layer: LayerIndex,
        backend: Backend,
    ) -> tuple[Array, Cache]:
        q, k, v = self._qkv(weights, x, plan.positions)
        options: dict[str, Any] = {"layer": layer, "backend": backend}
        options |= {f"{name}_scale": self._cache_scale(weights, cache, name) for name in "kv"}
        k, v = write_kv_cache(k, v, cache["k"], cache["v"], plan, **options)
        y = paged_attention(q, k, v, plan, **self._score_options(weights), **options)
        return self._output(weights, x, y), {"k": k, "v": v}

    def _score_options(self, weights: Arrays) -> dict[str, Any]:
        static = {"window": self.window, "scale": self.scale, "soft_cap": self.soft_cap}
        return {**static, "sinks": weights.get("sinks")}

    def _qkv(self, weights: Arrays, x: Array, positions: Array) -> tuple[Array, Array, Array]:
        def across(mean: Array) -> Array:
            return mean if self.heads_axis is None else lax.pmean(mean, self.heads_axis)

        def turned(name: str, heads: int) -> Array:
            u = project(weights, f"{name}_proj", x)
            if self.qk_norm == "all_heads":
                u = rms_norm(u, weights[f"{name}_norm"], self.eps, across)
            u = split_heads(u, heads)
            if self.qk_norm is True:
                u = rms_norm(u, weights[f"{name}_norm"], self.eps)
            return rotate(self.rope, u, positions)

        v = split_heads(project(weights, "v_proj", x), self.kv_heads)
        return turned("q", self.heads), turned("k", self.kv_heads), v

    def _output(self, weights: Arrays, x: Array, y: Array) -> Array:
        y = merge_heads(y)
        if self.gated:
            y *= jax.nn.sigmoid(project(weights, "z_proj", x))
        return self.project_out(weights, y)
