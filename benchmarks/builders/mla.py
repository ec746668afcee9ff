"""Calls of MLA, by default at the shapes of Dots3 NOTE."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj
from benchmarks.builders.base import Base, scattered
from benchmarks.calls import Call, Random

_PAGE_SIZE, _ROW = 64, 1088


class Model(NamedTuple):
    heads: int
    nope_dim: int
    rank: int
    window: int | None
    rope_dim: int = 64
    v_dim: int = 128


DOTS3, DEEPSEEK = Model(64, 192, 1024, 513), Model(128, 128, 512, None)


class MLA(Base):
    def mla_decode(
        self,
        requests: int,
        queries: int = 1,
        context: int = 2048,
        model: Model = DOTS3,
        fp8: bool = False,
        **room: Any,
    ) -> Call:
        """In latent form. Each request is 7 tokens shorter than the last."""
        totals = [max(self._less(context - 7 * i), queries) for i in range(requests)]
        lengths, size = [queries] * requests, room.pop("page_size", _PAGE_SIZE)
        plan = self._paged_plan(lengths, totals, size, tokens_per_request=queries, **room)
        cache, options = self._latent_cache(plan, model, fp8)
        q = Random((plan.capacity.tokens, self._heads(model.heads), cache.shape[-1]), spread=1 / 2)
        options |= {"rank": model.rank, "scale": (model.nope_dim + model.rope_dim) ** -0.5}
        return Call(rj.latent_attention, {"q": q, "cache": cache, "plan": plan}, options=options)

    def mla_absorbed(self, requests: int) -> Call:
        """`mla_decode`, with the two halves of the up-projection around it."""
        call = self.mla_decode(requests)
        options = {"window": call.options["window"], "rope_dim": DOTS3.rope_dim}
        return Call(rj.mla_decode, call.arrays | self._projected(requests, DOTS3), options=options)

    def mla_prefill(
        self,
        lengths: Sequence[int],
        computed: int = 0,
        workspace: int | None = None,
        model: Model = DOTS3,
        fp8: bool = False,
        **room: Any,
    ) -> Call:
        lengths, computed = [self._less(n) for n in lengths], self._less(computed)
        totals, size = [computed + n for n in lengths], room.pop("page_size", _PAGE_SIZE)
        plan = self._paged_plan(lengths, totals, size, **room)
        cache, options = self._latent_cache(plan, model, fp8)
        arrays: dict[str, Any] = {"cache": cache, "plan": plan}
        if workspace:
            arrays["chunks"] = rj.plan_mla_chunks(
                [], window=options["window"], workspace=workspace, capacity=plan.capacity
            )
        arrays |= self._projected(plan.capacity.tokens, model)
        return Call(rj.mla_prefill, arrays, options=options | {"rope_dim": model.rope_dim})

    def latent_write(self, lengths: Sequence[int]) -> Call:
        reader = self.mla_prefill(lengths).arrays
        tokens = reader["plan"].capacity.tokens
        arrays = {"latent": Random((tokens, 1024)), "rope_key": Random((tokens, 64))}
        arrays["plan"] = reader["plan"]
        return Call(rj.write_latent_cache, arrays, {"cache": reader["cache"]})

    def sparse(self, tokens: int, context: int = 8192, requests: int | None = None) -> Call:
        """Each token attends 2048 rows of its request, which by default is its own."""
        context, requests = self._less(context), requests or tokens
        first = np.arange(tokens)[:, None] * requests // tokens * context
        arrays = {
            "q": Random((tokens, self._heads(128), 576)),
            "cache": Random((requests * context, _ROW)),
            "rows": (first + self._picks(tokens, context)).astype(np.int32),
        }
        return Call(rj.sparse_latent_attention, arrays, options={"rank": 512, "scale": 192**-0.5})

    def sparse_rows(self, tokens: int) -> Call:
        context = self._less(8192)
        width = -(-context // _PAGE_SIZE)
        arrays = {
            "indices": self._picks(tokens, context),
            "owners": np.arange(tokens, dtype=np.int32),
            "page_table": scattered(tokens * width, tokens * width + 1)
            .reshape(-1, width)
            .astype(np.int32),
        }
        return Call(rj.sparse_mla_rows, arrays, options={"page_size": _PAGE_SIZE})

    def indexer(self, lengths: Sequence[int], context: int, **room: Any) -> Call:
        """DeepSeek-V3.2's indexer. Each request has `context` keys, its new ones included."""
        lengths = [self._less(n) for n in lengths]
        totals, size = [self._less(context)] * len(lengths), room.pop("page_size", _PAGE_SIZE)
        plan = self._paged_plan(lengths, totals, size, **room)
        rows = plan.capacity.tokens, self._heads(64)
        arrays = {"q": Random((*rows, 128)), "weights": Random(rows), "plan": plan}
        arrays["cache"] = Random((plan.capacity.pages or 0, size, 128))
        return Call(rj.sparse_mla_indices, arrays, options={"top_k": self._less(2048)})

    def sparse_layer(self, lengths: Sequence[int], context: int, **room: Any) -> Call:
        """A step of DeepSeek-V3.2's attention layer, on the batch of `indexer`."""
        plan, rope = self.indexer(lengths, context, **room).arrays["plan"], rj.layers.Rope(dim=64)
        indexer = rj.layers.Indexer(
            heads=self._heads(64), dim=128, top_k=self._less(2048), rope=rope
        )
        sizes = DEEPSEEK._replace(heads=self._heads(DEEPSEEK.heads))._asdict()
        layer = rj.layers.MLA(hidden=7168, q_rank=1536, rope=rope, indexer=indexer, **sizes)

        def step(index: Any, latent: Any, **arguments: Any) -> Any:
            return layer.step(cache={"index": index, "latent": latent}, **arguments)

        def random(x: Any) -> Random:
            is_gain = x.ndim == 1
            return Random(x.shape, x.dtype, mean=is_gain, spread=0.02 if x.ndim < 3 else 1)

        weights = jax.eval_shape(lambda: layer.init_weights(jax.random.key(0), dtype=jnp.bfloat16))
        cache = jax.eval_shape(lambda: layer.init_cache(plan.capacity, dtype=jnp.bfloat16))
        weights, cache = jax.tree.map(random, (weights, cache))
        x = Random((plan.capacity.tokens, layer.hidden))
        return Call(step, {"weights": weights, "x": x, "plan": plan}, cache)

    def _projected(self, tokens: int, model: Model) -> dict[str, Any]:
        heads = self._heads(model.heads)
        up = Random((model.rank, heads, model.nope_dim + model.v_dim), spread=model.rank**-0.5)
        return {"q": Random((tokens, heads, model.nope_dim + model.rope_dim)), "up_projection": up}

    def _picks(self, tokens: int, context: int) -> np.ndarray:
        rng = np.random.default_rng(0)
        picks = [rng.choice(context, self._less(2048), replace=False) for _ in range(tokens)]
        return np.array(picks, np.int32)

    def _latent_cache(
        self, plan: rj.Plan, model: Model, fp8: bool
    ) -> tuple[Random, dict[str, Any]]:
        shape = (
            plan.capacity.pages or 0,
            plan.capacity.page_size or 0,
            model.rank + model.rope_dim,
        )
        options: dict[str, Any] = {"window": model.window and self._less(model.window)}
        if fp8:
            return Random(shape, jnp.float8_e4m3fn), options | {"cache_scale": 1.0}
        return Random(shape), options
