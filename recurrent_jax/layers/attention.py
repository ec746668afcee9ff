"""Grouped-query attention with RoPE."""

import dataclasses

import jax
from jax import Array

from recurrent_jax.layers.base import Cache, CacheShapes, Layer, LayerIndex
from recurrent_jax.layers.docstrings import LAYERS
from recurrent_jax.layers.rope import Rope, dense_positions, rotate
from recurrent_jax.layers.weights import (
    Arrays,
    Parameters,
    gains,
    linear,
    merge_heads,
    project,
    rms_norm,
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

    _HEAD_FIELDS = ("heads", "kv_heads")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_divides("kv_heads", "heads")

    def _cache_shapes(self) -> CacheShapes:
        return dict.fromkeys("kv", ("pages", "page_size", self.kv_heads, self.dim))


@documented(LAYERS)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(GroupedHeads):
    """Causal grouped-query attention, as in Llama, Mistral and Qwen3.5. Its plans need pages.

    Attributes:
        $hidden
        $grouped_heads
        rope: A `Rope`, which rotates the first channels of each head. None, the default, leaves
            positions out.
        bias: Whether the projections have biases. False by default.
        qk_norm: Whether each head's query and key get an RMSNorm before RoPE. False by default.
        eps: The epsilon of those norms; 1e-6 by default.
        gated: Whether a sigmoid gate scales each channel before the output projection. False by
            default.

    Weights:
        q_proj: `[hidden, heads × dim]`.
        k_proj, v_proj: `[hidden, kv_heads × dim]`.
        z_proj: `[hidden, heads × dim]`, if `gated`.
        q_norm, k_norm: `[dim]`, if `qk_norm`.
        out_proj: `[heads × dim, hidden]`.
        q_proj_bias, k_proj_bias, v_proj_bias, z_proj_bias, out_proj_bias: A value for each column
            of that matrix, if `bias`.

    Cache:
        $kv_cache

    References:
        Ainslie et al., "GQA: Training Generalized Multi-Query Transformer Models from Multi-Head
        Checkpoints", 2023. https://arxiv.org/abs/2305.13245
    """

    rope: Rope | None = None
    bias: bool = False
    qk_norm: bool = False
    gated: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope and self.rope.dim > self.dim:
            raise ValueError(f"Attention.rope turns {self.rope.dim} channels of dim={self.dim}")

    def _parameters(self) -> Parameters:
        inner, shared = self.heads * self.dim, self.kv_heads * self.dim
        return {
            **linear("q_proj", self.hidden, inner, self.bias),
            **linear("k_proj", self.hidden, shared, self.bias),
            **linear("v_proj", self.hidden, shared, self.bias),
            **(linear("z_proj", self.hidden, inner, self.bias) if self.gated else {}),
            **(gains(q_norm=self.dim, k_norm=self.dim) if self.qk_norm else {}),
            **linear("out_proj", inner, self.hidden, self.bias),
        }

    def _dense(self, weights: Arrays, x: Array, backend: Backend) -> Array:
        q, k, v = self._qkv(weights, x, dense_positions(x))
        return self._output(weights, x, attention(q, k, v, window=self.window, backend=backend))

    def _step(
        self,
        weights: Arrays,
        x: Array,
        cache: Cache,
        plan: Plan,
        layer: LayerIndex,
        backend: Backend,
    ) -> tuple[Array, Cache]:
        q, k, v = self._qkv(weights, x, plan.positions)
        k, v = write_kv_cache(k, v, cache["k"], cache["v"], plan, layer=layer, backend=backend)
        y = paged_attention(q, k, v, plan, window=self.window, layer=layer, backend=backend)
        return self._output(weights, x, y), {"k": k, "v": v}

    def _qkv(self, weights: Arrays, x: Array, positions: Array) -> tuple[Array, Array, Array]:
        def turned(name: str, heads: int) -> Array:
            u = split_heads(project(weights, f"{name}_proj", x), heads)
            if self.qk_norm:
                u = rms_norm(u, weights[f"{name}_norm"], self.eps)
            return rotate(self.rope, u, positions)

        v = split_heads(project(weights, "v_proj", x), self.kv_heads)
        return turned("q", self.heads), turned("k", self.kv_heads), v

    def _output(self, weights: Arrays, x: Array, y: Array) -> Array:
        y = merge_heads(y)
        if self.gated:
            y *= jax.nn.sigmoid(project(weights, "z_proj", x))
        return self._project_out(weights, y)
