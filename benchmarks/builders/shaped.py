"""The call of paged or latent attention that a `Shape` describes."""

from typing import Any

import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj
from benchmarks.builders.base import Base, scattered
from benchmarks.calls import Call, Random
from benchmarks.shapes import LATENT_SCALE, RANK, Shape


class Shaped(Base):
    def shaped(self, shape: Shape) -> Call:
        plan = self._plan_of(shape)
        (heads, kv_heads, dim), capacity = shape.model, plan.capacity
        q = capacity.tokens, self._heads(heads), dim
        pages = capacity.pages or 0, shape.page_size
        dtype = jnp.float8_e4m3fn if shape.fp8 else jnp.bfloat16
        options: dict[str, Any] = {"window": shape.window and self._less(shape.window)}
        if shape.is_latent:
            arrays = {"q": Random(q, spread=1 / 2), "cache": Random((*pages, dim), dtype)}
            options |= {"rank": RANK, "scale": LATENT_SCALE}
            options |= {"cache_scale": 1.0} if shape.fp8 else {}
            return Call(rj.latent_attention, {**arrays, "plan": plan}, options=options)
        cache = Random((*pages, self._heads(kv_heads), dim), dtype)
        arrays = {"q": Random(q), "k_cache": cache, "v_cache": cache}
        options |= {"k_scale": 1.0, "v_scale": 1.0} if shape.fp8 else {}
        return Call(rj.paged_attention, {**arrays, "plan": plan}, options=options)

    def shrunk(self, shape: Shape) -> Shape:
        """The shape with this builder's lengths."""
        lengths, keys = ([self._less(n) for n in x] for x in (shape.lengths, shape.keys))
        return shape._replace(lengths=lengths, keys=keys, table_keys=self._less(shape.table_keys))

    def _plan_of(self, shape: Shape) -> rj.Plan:
        shape = self.shrunk(shape)
        capacity = self._capacity(
            shape.lengths,
            tokens_per_request=max(shape.lengths) if shape.bounded else None,
            pages=sum(shape.pages) + 1,
            page_size=shape.page_size,
            pages_per_request=shape.table_width,
        )
        computed = np.subtract(shape.keys, shape.lengths)
        return rj.plan_batch(
            shape.lengths, computed=computed, page_table=page_table(shape), capacity=capacity
        )


def page_table(shape: Shape) -> np.ndarray:
    """Each request's pages, in random order, and then holes."""
    used = np.arange(shape.table_width) < np.array(shape.pages)[:, None]
    table = np.full(used.shape, -1, np.int32)
    table[used] = scattered(sum(shape.pages), sum(shape.pages) + 1)
    return table
