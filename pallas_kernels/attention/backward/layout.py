"""How the backward kernels cut up their work, and what they share."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.call import Attention, Tiling
from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device
from pallas_kernels.launch import Ref
from pallas_kernels.maths import LOG2_E, dot, exp2, fma
from pallas_kernels.schedule import Tiles, for_each
from pallas_kernels.tiles import cdiv, div, tile_size

V: dict = {}


class Operands(NamedTuple):
    """Each is `[rows, heads, dim]`."""

    q: Ref
    k: Ref
    v: Ref
    d_out: Ref


class Sums(NamedTuple):
    """Each is `[heads, tokens]`, and 0 for a query that sees no key."""

    log2_sum: Ref
    mean: Ref  # Σⱼ Pⱼ·dPⱼ − dLSE


def choose_tilings(call):
    return Tiling(*V.get("q", (128, 64, 8, 3))), Tiling(*V.get("k", (64, 64, 4, 2)))


def products(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """left·rightᵀ, of tiles whose columns come in parts."""
    return functools.reduce(operator.add, (dot(x, y.T) for x, y in zip(left, right, strict=True)))


def weights(
    call: Attention, scores: Array, log2_sum: Array, is_edge: Array, visible: Callable[[], Array]
) -> Array:
    """P. Only a block on an edge of the mask needs to know what is `visible`."""
    if is_edge is False:
        pass
    elif V.get("always") or is_edge is True:
        scores = jnp.where(visible(), scores, -jnp.inf)
    elif is_edge is not None:
        scores = lax.cond(is_edge, lambda x: jnp.where(visible(), x, -jnp.inf), lambda x: x, scores)
    if V.get("fma", 1):
        return exp2(fma(scores, jnp.float32(call.scale * LOG2_E), -log2_sum))
    return exp2(scores * (call.scale * LOG2_E) - log2_sum)


def visit_pairs(
    pairs: Tiles, batch: Batch, lane: Array, body: Callable[[Array, Array], None]
) -> None:
    """`pairs.visit` for tiles of half the size: one from each end of the request.

    Under a causal mask all programs then take equally long, so none is left running alone.
    """
    size = pairs.size // 2

    def run(request: Array, first: Array) -> None:
        start, end = batch.rows(request)
        early = div(first, pairs.size)
        late = cdiv((end - start) * pairs.rows_per_token, size) - 1 - early
        count = 1 + (late > early).astype(jnp.int32)
        for_each(0, 1, count, lambda i: body(request, (early + i * (late - early)) * size))

    pairs.visit(batch, lane, run)


def sweep(add, carry, low, high, inner, size, repeats, edges):
    blocks = cdiv(jnp.maximum(high - low, 0), size)
    if not V.get("loops"):
        return lax.fori_loop(jnp.int32(0), blocks * repeats, add, carry)
    a = jnp.minimum(cdiv(jnp.maximum(inner[0] - low, 0), size), blocks) if edges[0] else jnp.int32(0)
    b = jnp.clip(div(jnp.maximum(inner[1] - low, 0), size), a, blocks) if edges[1] else blocks
    a, b, blocks = a * repeats, b * repeats, blocks * repeats
    carry = lax.fori_loop(a, b, functools.partial(add, edge=False), carry)
    return lax.fori_loop(jnp.int32(0), blocks - (b - a), lambda i, c: add(jnp.where(i < a, i, i + b - a), c, edge=True), carry)
