"""Calls of attention, and of Inkling's layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

import recurrent_jax as rj
from benchmarks.builders.base import Base, scattered
from benchmarks.calls import Call, Random

PAGE_SIZE = 128
# The heads, KV heads, window and extent of Inkling's layers.
INKLING = {
    "global": (64, 8, None, 1024),
    "local": (64, 16, 512, 512),
    "small global": (32, 8, None, 1024),
    "small local": (32, 8, 512, 512),
}


class Attention(Base):
    def packed(
        self,
        lengths: Sequence[int],
        heads: int,
        kv_heads: int,
        dim: int,
        window: int | None,
        v_dim: int = 128,
    ) -> Call:
        lengths = [self._less(n) for n in lengths]
        tokens, heads, kv_heads = sum(lengths), self._heads(heads), self._heads(kv_heads)
        arrays = {
            "q": Random((tokens, heads, dim)),
            "k": Random((tokens, kv_heads, dim)),
            "v": Random((tokens, kv_heads, v_dim)),
            "plan": rj.plan_batch(lengths, capacity=self._capacity(lengths)),
        }
        return Call(rj.packed_attention, arrays, options={"window": window and self._less(window)})

    def paged(
        self,
        lengths: Sequence[int],
        context: int,
        *,
        heads: int = 64,
        kv_heads: int = 8,
        fp8: bool = False,
        page_size: int = PAGE_SIZE,
        **room: Any,
    ) -> Call:
        """Every request has `context` keys, its new tokens included."""
        lengths, context = [self._less(n) for n in lengths], self._less(context)
        plan = self._paged_plan(lengths, [context] * len(lengths), page_size, **room)
        dtype = jnp.float8_e4m3fn if fp8 else jnp.bfloat16
        cache = Random((plan.capacity.pages or 0, page_size, self._heads(kv_heads), 128), dtype)
        q = Random((plan.capacity.tokens, self._heads(heads), 128))
        arrays = {"q": q, "k_cache": cache, "v_cache": cache, "plan": plan}
        scales = {"k_scale": 1.0, "v_scale": 1.0} if fp8 else {}
        return Call(rj.paged_attention, arrays, options=scales)

    def cache_write(self, lengths: Sequence[int], context: int, **more: Any) -> Call:
        reader = self.paged(lengths, context, **more)
        caches = {name: reader.arrays[name] for name in ("k_cache", "v_cache")}
        plan = reader.arrays["plan"]
        new = Random((plan.capacity.tokens, *caches["k_cache"].shape[2:]))
        return Call(rj.write_kv_cache, {"k": new, "v": new, "plan": plan}, caches, reader.options)

    def relative(
        self,
        lengths: Sequence[int],
        context: int,
        kind: str = "global",
        logits: bool = True,
        **more: Any,
    ) -> Call:
        heads, kv_heads, window, extent = INKLING[kind]
        plain = self.paged(lengths, context, heads=heads, kv_heads=kv_heads, **more)
        rows, extent = plain.arrays["q"].shape[:2], self._less(extent)
        factors: Any = Random((*rows, 16)), Random((16, extent), spread=1 / 4)
        bias = {"rel": Random((*rows, extent)) if logits else rj.RelativeFeatures(*factors)}
        options = {"window": window and self._less(window)}
        return Call(rj.relative_attention, plain.arrays | bias, options=options)

    def qkvr(
        self,
        lengths: Sequence[int],
        context: int,
        kind: str = "global",
        logits: bool = True,
        **room: Any,
    ) -> Call:
        """The conv cache has pages of 4 tokens, and rows of K and V alone."""
        lengths, context = [self._less(n) for n in lengths], self._less(context)
        heads, kv_heads, _, extent = INKLING[kind]
        heads, kv_heads, width = self._heads(heads), self._heads(kv_heads), -(-context // 4)
        conv_pages = len(lengths) * width * room.get("pool", 1) + 1
        plan = self._paged_plan(
            lengths,
            [context] * len(lengths),
            PAGE_SIZE,
            conv_table=scattered(len(lengths) * width, conv_pages).reshape(-1, width),
            conv_pages=conv_pages,
            conv_page_size=4,
            conv_pages_per_request=width,
            conv_width=4,
            **room,
        )
        tokens, taps, gain = plan.capacity.tokens, Random((kv_heads * 128, 4)), Random((128,))
        arrays = {
            "qkvr": Random((tokens, (heads + 2 * kv_heads) * 128 + heads * 16)),
            "k_weight": taps,
            "v_weight": taps,
            "q_norm": gain,
            "k_norm": gain,
            "rel_proj": Random((16, self._less(extent)), spread=1 / 4),
            "log_scaling": Random((tokens,), jnp.float32, mean=1.1, spread=0.02),
            "plan": plan,
        }
        cache = Random((plan.capacity.pages or 0, PAGE_SIZE, kv_heads, 128))
        caches = {"conv_cache": Random((conv_pages, kv_heads, 4, 256))}
        caches |= {"k_cache": cache, "v_cache": cache}
        return Call(rj.qkvr_prep, arrays, caches, {"heads": heads, "logits": logits})

    def inkling(self, lengths: Sequence[int], context: int, kind: str, logits: bool) -> Call:
        """Preparation, and then attention."""
        call, window = self.qkvr(lengths, context, kind, logits), INKLING[kind][2]
        options = call.options | {"window": window and self._less(window)}
        return dataclasses.replace(call, op=_inkling_layer, options=options)


def _inkling_layer(window: int | None, **arguments: Any) -> tuple[Array, ...]:
    q, rel, *caches = rj.qkvr_prep(**arguments)
    out = rj.relative_attention(
        q,
        rel,
        caches[1],
        caches[2],
        arguments["plan"],
        window=window,
        backend=arguments["backend"],
    )
    return out, *caches
