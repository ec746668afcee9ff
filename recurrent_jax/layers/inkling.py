"""Inkling's attention, local and global."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from recurrent_jax.layers.attention import GroupedHeads
from recurrent_jax.layers.base import Cache, CacheShapes, LayerIndex
from recurrent_jax.layers.biased import biased_attention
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
from recurrent_jax.plans.metadata import integer
from recurrent_jax.plans.plan import Plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inkling(GroupedHeads):
    """`qkvr_prep` and `relative_attention`. Its plans need a `conv_table`.

    Attributes:
        heads, kv_heads, dim: The heads of queries, those of keys and values, and their size.
        extent: How many distances have a bias. A local layer's is its window.
        window: Counts the query's own token. A global layer has none.
        features: The relative features of each head.
        taps: The width of the convolutions of keys and values.
        log_floor, log_alpha: The `floor` and `alpha` of `log_scaling_factors`. No floor means no
            scaling.
        eps: That of the norms of queries and keys.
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
        """The columns of Q, K, V and R."""
        shared = self.kv_heads * self.dim
        return self.heads * self.dim, shared, shared, self.heads * self.features

    def _fused_widths(self) -> dict[str, tuple[int, ...]]:
        return {"qkvr_proj": self._widths()}

    def _parameters(self) -> Parameters:
        conv = Parameter("filter", (self.kv_heads * self.dim, self.taps))
        # A shard's has another rank, so columns that `Shards.place` has not sorted are refused.
        shard = () if self.heads_axis is None else (1,)
        return {
            "qkvr_proj": Parameter("matrix", (self.hidden, *shard, sum(self._widths()))),
            **{"k_conv": conv, "v_conv": conv},
            **gains(q_norm=self.dim, k_norm=self.dim),
            **linear("rel_proj", self.features, self.extent),
            **linear("out_proj", self.heads * self.dim, self.hidden),
        }

    def _cache_shapes(self) -> CacheShapes:
        conv = ("conv_pages", self.kv_heads, "conv_page_size", 2 * self.dim)
        return super()._cache_shapes() | {"conv": conv}

    def _project(self, weights: Arrays, x: Array) -> Array:
        return project({"qkvr": weights["qkvr_proj"].reshape(self.hidden, -1)}, "qkvr", x)

    def _scaling(self, positions: Array) -> Array | None:
        if self.log_floor is None:
            return None
        return log_scaling_factors(positions, alpha=self.log_alpha, floor=self.log_floor)

    def _dense(self, weights: Arrays, x: Array, backend: Backend) -> Array:
        inner, shared, *_ = self._widths()
        columns = [inner, inner + shared, inner + 2 * shared]
        q, k, v, r = jnp.split(self._project(weights, x), columns, axis=-1)
        k, v = (
            split_heads(u + causal_conv(u, weights[name], backend=backend)[0], self.kv_heads)
            for u, name in ((k, "k_conv"), (v, "v_conv"))
        )
        k = rms_norm(k, weights["k_norm"], self.eps)
        q = rms_norm(split_heads(q, self.heads), weights["q_norm"], self.eps)
        r = split_heads(r, self.heads)
        if (tau := self._scaling(dense_positions(x))) is not None:
            q, r = ((u.astype(tau.dtype) * tau[..., None, None]).astype(x.dtype) for u in (q, r))

        def bias(r: Array, _: None, distance: Array) -> Array:
            logits = einsum("qhf,fe->hqe", r, weights["rel_proj"].astype(r.dtype), like=r)
            index = jnp.clip(distance, 0, self.extent - 1)[None]
            return jnp.where(distance[None] == index, jnp.take_along_axis(logits, index, -1), 0)

        y = biased_attention(q, k, v, bias, r, scale=1 / self.dim, window=self.window)
        return self._project_out(weights, merge_heads(y))

    def _step(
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
        return self._project_out(weights, merge_heads(y)), {"k": k, "v": v, "conv": conv}
