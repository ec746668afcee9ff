"""Inkling's attention, local and global."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from recurrent_jax.layers.attention import GroupedHeads
from recurrent_jax.layers.base import Cache, CacheShapes, LayerIndex
from recurrent_jax.layers.biased import biased_attention
from recurrent_jax.layers.docstrings import LAYERS
from recurrent_jax.layers.rope import dense_positions
from recurrent_jax.layers.weights import (
    Arrays,
    Parameter,
    Parameters,
    gains,
    linear,
    merge_heads,
    project,
    rms_norm,
    split_heads,
)
from recurrent_jax.ops.attention.api import relative_attention
from recurrent_jax.ops.conv.api import causal_conv
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.ops.packed import einsum
from recurrent_jax.ops.qkvr.api import log_scaling_factors, qkvr_prep
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import integer
from recurrent_jax.plans.plan import Plan


@documented(LAYERS)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Inkling(GroupedHeads):
    """Inkling's attention, local or global. Its plans need pages and a `conv_table`.

    It convolves keys and values in `qkvr_prep`, and in place of RoPE gives each score a learned
    bias for its distance in `relative_attention`. A local layer has a window, and a global one
    none.

    Attributes:
        $hidden
        $grouped_heads
        extent: How many distances have a bias. A local layer's is its window.
        features: The relative features of each head; 16 by default.
        $taps
        log_floor: The length from which queries and biases are scaled up, by 1 +
            log_alpha·ln(length / log_floor). By default they never are.
        log_alpha: The factor in that formula; 0.1 by default.
        eps: The epsilon of the norms of queries and keys; 1e-6 by default.

    Weights:
        qkvr_proj: `[hidden, (heads + 2 × kv_heads) × dim + heads × features]`: Q, K, V and R.
        k_conv, v_conv: `[kv_heads × dim, taps]`.
        q_norm, k_norm: `[dim]`.
        rel_proj: `[features, extent]`.
        out_proj: `[heads × dim, hidden]`.

    Cache:
        $kv_cache
        conv: `[conv_pages, kv_heads, conv_page_size, 2 × dim]`: the raw keys and values.
    """

    extent: int
    features: int = 16
    taps: int = 4
    log_floor: float | None = None
    log_alpha: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        integer(self._name("taps"), self.taps, 2)

    def _widths(self) -> tuple[int, int, int, int]:
        """Returns the numbers of columns of Q, K, V and R."""
        shared = self.kv_heads * self.dim
        return self.heads * self.dim, shared, shared, self.heads * self.features

    def parameters(self) -> Parameters:
        conv = Parameter("filter", (self.kv_heads * self.dim, self.taps))
        # A shard's projection has one more axis, so that one which did not go through
        # `Shards.place`, and has its columns in the wrong order, is refused.
        widths = self._widths()
        shard = () if self.heads_axis is None else (1,)
        return {
            "qkvr_proj": Parameter("matrix", (self.hidden, *shard, sum(widths)), widths),
            **{"k_conv": conv, "v_conv": conv},
            **gains(q_norm=self.dim, k_norm=self.dim),
            **linear("rel_proj", self.features, self.extent),
            **linear("out_proj", self.heads * self.dim, self.hidden),
        }

    def cache_shapes(self) -> CacheShapes:
        conv = ("conv_pages", self.kv_heads, "conv_page_size", 2 * self.dim)
        return super().cache_shapes() | {"conv": conv}

    def _project(self, weights: Arrays, x: Array) -> Array:
        return project({"qkvr": weights["qkvr_proj"].reshape(self.hidden, -1)}, "qkvr", x)

    def _scaling(self, positions: Array) -> Array | None:
        if self.log_floor is None:
            return None
        return log_scaling_factors(positions, alpha=self.log_alpha, floor=self.log_floor)

    def mix_dense(
        self, weights: Arrays, x: Array, segment_ids: Array | None, backend: Backend
    ) -> Array:
        inner, shared, *_ = self._widths()
        columns = [inner, inner + shared, inner + 2 * shared]
        q, k, v, r = jnp.split(self._project(weights, x), columns, axis=-1)
        k, v = (
            split_heads(
                u + causal_conv(u, weights[name], segment_ids=segment_ids, backend=backend)[0],
                self.kv_heads,
            )
            for u, name in ((k, "k_conv"), (v, "v_conv"))
        )
        k = rms_norm(k, weights["k_norm"], self.eps)
        q = rms_norm(split_heads(q, self.heads), weights["q_norm"], self.eps)
        r = split_heads(r, self.heads)
        if (tau := self._scaling(dense_positions(x, segment_ids))) is not None:
            q, r = ((u.astype(tau.dtype) * tau[..., None, None]).astype(x.dtype) for u in (q, r))

        def bias(r: Array, _: None, distance: Array) -> Array:
            logits = einsum("qhf,fe->hqe", r, weights["rel_proj"].astype(r.dtype), like=r)
            index = jnp.clip(distance, 0, self.extent - 1)[None]
            return jnp.where(distance[None] == index, jnp.take_along_axis(logits, index, -1), 0)

        y = biased_attention(
            q, k, v, bias, r, segment_ids=segment_ids, scale=1 / self.dim, window=self.window
        )
        return self.project_out(weights, merge_heads(y))

    def mix_step(
        self,
        weights: Arrays,
        x: Array,
        cache: Cache,
        plan: Plan,
        layer: LayerIndex,
        backend: Backend,
    ) -> tuple[Array, Cache]:
        q, rel, conv, k, v = qkvr_prep(
            self._project(weights, x),
            weights["k_conv"],
            weights["v_conv"],
            weights["q_norm"],
            weights["k_norm"],
            weights["rel_proj"].astype(x.dtype),
            cache["conv"],
            cache["k"],
            cache["v"],
            plan,
            heads=self.heads,
            logits=False,
            log_scaling=self._scaling(plan.positions),
            eps=self.eps,
            layer=layer,
            backend=backend,
        )
        y = relative_attention(q, rel, k, v, plan, window=self.window, layer=layer, backend=backend)
        return self.project_out(weights, merge_heads(y)), {"k": k, "v": v, "conv": conv}
