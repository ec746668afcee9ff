"""Multi-head latent attention: dense, sliding or sparse."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from recurrent_jax.layers import indexer as indexing
from recurrent_jax.layers.base import Cache, CacheShapes, Layer, LayerIndex
from recurrent_jax.layers.biased import biased_attention
from recurrent_jax.layers.docstrings import LAYERS
from recurrent_jax.layers.indexer import Indexer
from recurrent_jax.layers.rope import Rope, dense_positions, rotate
from recurrent_jax.layers.weights import (
    Arrays,
    Parameters,
    gains,
    linear,
    merge_heads,
    project,
    rms_norm,
    scales,
    split_heads,
)
from recurrent_jax.ops.attention.api import attention
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.ops.mla.api import mla_prefill, write_latent_cache
from recurrent_jax.ops.mla.docstrings import MLA as MLA_OPS
from recurrent_jax.ops.mla.indexer import sparse_mla_indices
from recurrent_jax.ops.mla.sparse import sparse_mla, sparse_mla_rows
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.mla_chunks import MLAChunkPlan
from recurrent_jax.plans.plan import Plan


class _Projected(NamedTuple):
    q: Array
    latent: Array
    rope_key: Array
    indexed: tuple[indexing.Queries, Array] | None


@documented(LAYERS, MLA_OPS)
@dataclasses.dataclass(frozen=True, kw_only=True)
class MLA(Layer):
    """Multi-head latent attention, as in DeepSeek-V3, GLM-5, Dots3 NOTE and Kimi's models.

    It caches one latent and one rotary key for each token, which all heads share. Its plans need
    pages.

    Attributes:
        $hidden
        heads: The number of heads.
        rank: The size of the cached latent.
        nope_dim: The channels of a head's query and key that RoPE leaves alone.
        rope_dim: The channels of a head's query, and of the shared key, that RoPE rotates.
        v_dim: The size of a head's value.
        q_rank: The size of the queries' own normed latent. By default they have none.
        rope: A `Rope` of `rope_dim` channels. None, the default, leaves positions out.
        window: Makes it a sliding layer, whose queries see so many positions, counting their own.
            No bound by default.
        indexer: An `Indexer`, which makes it a sparse layer. None by default.
        scale: The factor on the scores; 1 / √(nope_dim + rope_dim) by default.
        bias: Whether the projections down to the latents, and the output's, have biases. False by
            default.
        rescale: Whether each normed latent is multiplied by √(hidden / its size). False by default.
        rope_key_norm: Whether the rotary key gets an RMSNorm. False by default.
        gated: Whether a sigmoid gate comes before the output projection. True scales each head, and
            "channels" each channel. False by default.
        eps: The epsilon of the RMSNorms; 1e-6 by default.
        $cache_scales

    Weights:
        q_down, q_norm: `[hidden, q_rank]` and `[q_rank]`, with a `q_rank`.
        q_proj: `[q_rank or hidden, heads × (nope_dim + rope_dim)]`.
        kv_down: `[hidden, rank + rope_dim]`.
        kv_norm: `[rank]`.
        kv_proj: `[rank, heads × (nope_dim + v_dim)]`: the up-projection.
        rope_key_norm: `[rope_dim]`, if that option is set.
        z_proj: `[hidden, heads]`, if `gated`; or `[hidden, heads × v_dim]`, by channels.
        latent_scale: A scalar, if `cache_scales`.
        out_proj: `[heads × v_dim, hidden]`.
        q_down_bias, kv_down_bias, out_proj_bias: A value for each column of that matrix, if `bias`.
        index_q_proj: `[q_rank or hidden, indexer.heads × indexer.dim]`, with an `indexer`.
        index_k_proj: `[hidden, indexer.dim]`, with an `indexer`.
        index_k_norm, index_k_norm_bias: `[indexer.dim]`, with an `indexer`.
        index_weight_proj: `[hidden, indexer.heads]`, with an `indexer`.

    Cache:
        latent: `[pages, page_size, rank + rope_dim]`: each token's latent and rotary key.
        index: `[pages, page_size, indexer.dim]`: the indexer's keys, with an `indexer`.

    $paper
    """

    heads: int
    rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    q_rank: int | None = None
    rope: Rope | None = None
    window: int | None = None
    indexer: Indexer | None = None
    scale: float | None = None
    bias: bool = False
    rescale: bool = False
    rope_key_norm: bool = False
    gated: bool | Literal["channels"] = False
    eps: float = 1e-6
    cache_scales: bool = False

    head_fields = ("heads",)
    _FP8_ARRAYS = ("latent",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope and self.rope.dim != self.rope_dim:
            raise ValueError(f"MLA.rope.dim must be rope_dim={self.rope_dim}, got {self.rope.dim}")
        if self.indexer and self.window:
            raise ValueError("MLA takes a window or an indexer, not both")

    @documented(LAYERS)
    def step(
        self,
        weights: Arrays,
        x: Float[Array, "tokens hidden"],
        cache: Cache,
        plan: Plan,
        *,
        chunks: MLAChunkPlan | None = None,
        layer: LayerIndex = None,
        backend: Backend = "auto",
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        """$step

        Args:
            $step_arrays
            $chunks
            $layer
            $backend

        Returns:
            $step_result
        """
        if chunks is not None and self.indexer:
            raise ValueError("chunks are for dense and sliding layers, and this one has an indexer")
        weights, x = self._checked_step(weights, x, cache, plan)
        if chunks is None:
            return self.mix_step(weights, x, cache, plan, layer, backend)
        return self._serve(weights, x, cache, plan, layer, backend, chunks)

    @documented(LAYERS)
    def verify(
        self,
        weights: Arrays,
        x: Float[Array, "tokens hidden"],
        cache: Cache,
        plan: Plan,
        *,
        chunks: MLAChunkPlan | None = None,
        mixed: bool = True,
        layer: LayerIndex = None,
        backend: Backend = "auto",
    ) -> tuple[Float[Array, "tokens hidden"], Cache, Any]:
        """$verify

        Args:
            $step_arrays
            $chunks
            $mixed
            $layer
            $backend

        Returns:
            $verify_result
        """
        return *self.step(weights, x, cache, plan, chunks=chunks, layer=layer, backend=backend), {}

    def parameters(self) -> Parameters:
        q_inputs = self.q_rank or self.hidden
        parameters = {
            **linear("q_proj", q_inputs, self.heads * (self.nope_dim + self.rope_dim)),
            **linear("kv_down", self.hidden, self.rank + self.rope_dim, self.bias),
            **gains(kv_norm=self.rank),
            **linear("kv_proj", self.rank, self.heads * (self.nope_dim + self.v_dim)),
            **linear("out_proj", self.heads * self.v_dim, self.hidden, self.bias),
        }
        if self.q_rank:
            parameters |= linear("q_down", self.hidden, self.q_rank, self.bias)
            parameters |= gains(q_norm=self.q_rank)
        if self.rope_key_norm:
            parameters |= gains(rope_key_norm=self.rope_dim)
        if self.gated:
            gates = self.v_dim if self.gated == "channels" else 1
            parameters |= linear("z_proj", self.hidden, self.heads * gates)
        if self.cache_scales:
            parameters |= scales("latent_scale")
        if self.indexer:
            parameters |= indexing.parameters(self.indexer, self.hidden, q_inputs)
        return parameters

    def cache_shapes(self) -> CacheShapes:
        shapes: CacheShapes = {"latent": ("pages", "page_size", self.rank + self.rope_dim)}
        if self.indexer:
            shapes["index"] = ("pages", "page_size", self.indexer.dim)
        return shapes

    def mix_dense(
        self, weights: Arrays, x: Array, segment_ids: Array | None, backend: Backend
    ) -> Array:
        q, latent, rope_key, index = self._project(weights, x, dense_positions(x, segment_ids))
        expanded = split_heads(project(weights, "kv_proj", latent), self.heads)
        k, v = jnp.split(expanded, [self.nope_dim], axis=-1)
        k = jnp.concatenate([k, jnp.repeat(rope_key[:, :, None], self.heads, axis=2)], axis=-1)
        scale = self.scale or q.shape[-1] ** -0.5
        if self.indexer and index:
            bias = functools.partial(indexing.dense_bias, self.indexer.top_k)
            y = biased_attention(q, k, v, bias, *index, segment_ids=segment_ids, scale=scale)
        else:
            y = attention(
                q, k, v, segment_ids=segment_ids, window=self.window, scale=scale, backend=backend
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
        return self._serve(weights, x, cache, plan, layer, backend, None)

    def _serve(
        self,
        weights: Arrays,
        x: Array,
        cache: Cache,
        plan: Plan,
        layer: LayerIndex,
        backend: Backend,
        chunks: MLAChunkPlan | None,
    ) -> tuple[Array, Cache]:
        q, latent, rope_key, index = self._project(weights, x, plan.positions)
        write = functools.partial(write_latent_cache, plan=plan, layer=layer, backend=backend)
        cache_scale = self._cache_scale(weights, cache, "latent")
        written = {"latent": write(latent, rope_key, cache["latent"], cache_scale=cache_scale)}
        arrays = q, split_heads(weights["kv_proj"].astype(x.dtype), self.heads), written["latent"]
        options: dict[str, Any] = {"rope_dim": self.rope_dim, "scale": self.scale}
        options |= {"cache_scale": cache_scale, "layer": layer, "backend": backend}
        if self.indexer and index:
            queries, keys = index
            keys = written["index"] = write(keys, None, cache["index"])
            context = (plan.capacity.pages_per_request or 0) * (plan.capacity.page_size or 0)
            top_k = min(self.indexer.top_k, context)
            chosen = sparse_mla_indices(
                *queries, keys, plan, top_k=top_k, layer=layer, backend=backend
            )
            rows = sparse_mla_rows(chosen, plan, written["latent"], backend=backend)
            y = sparse_mla(*arrays, *rows, **options)
        else:
            y = mla_prefill(*arrays, plan, chunks, window=self.window, **options)
        return self._output(weights, x, y), written

    def _project(self, weights: Arrays, x: Array, positions: Array) -> _Projected:
        def normed(latent: Array, name: str) -> Array:
            factor = math.sqrt(self.hidden / latent.shape[-1]) if self.rescale else 1
            return rms_norm(latent, factor * weights[name], self.eps)

        q_latent = normed(project(weights, "q_down", x), "q_norm") if self.q_rank else x
        q = split_heads(project(weights, "q_proj", q_latent), self.heads)
        latent, rope_key = jnp.split(project(weights, "kv_down", x), [self.rank], axis=-1)
        if self.rope_key_norm:
            rope_key = rms_norm(rope_key, weights["rope_key_norm"], self.eps)
        indexed = None
        if self.indexer:
            indexed = indexing.operands(self.indexer, weights, x, q_latent, positions)
        return _Projected(
            rotate(self.rope, q, positions, start=self.nope_dim),
            normed(latent, "kv_norm"),
            rotate(self.rope, rope_key[..., None, :], positions)[..., 0, :],
            indexed,
        )

    def _output(self, weights: Arrays, x: Array, y: Array) -> Array:
        if self.gated:
            y *= split_heads(jax.nn.sigmoid(project(weights, "z_proj", x)), self.heads)
        return self.project_out(weights, merge_heads(y))
