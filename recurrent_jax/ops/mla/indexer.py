"""The public op that chooses the keys of sparse MLA, and its `reference` and `xla` backends."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.batch.table import COMPUTED, Batch, owners
from pallas_kernels.common.indexing import cdiv, iota
from pallas_kernels.common.intrinsics import relu
from pallas_kernels.mla.indexer.backends import INDEXER
from pallas_kernels.mla.indexer.inputs import IndexerInputs, ranked
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.mla.docstrings import MLA
from recurrent_jax.ops.mla.operands import CACHE_DTYPES, TRAIN
from recurrent_jax.ops.packed import (
    every_request,
    narrow_einsum,
    over_requests,
    put,
    repeat,
)
from recurrent_jax.ops.varying import vary
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import MAX_POSITION, integer
from recurrent_jax.plans.plan import Plan

_QUERIES, _KEYS = 64, 256  # The queries of a tile on `xla`, and the least keys of a step.


@documented(MLA)
def sparse_mla_indices(
    q: Float[Array, "tokens heads dim"],
    weights: Float[Array, "tokens heads"],
    cache: Float[Array, "*layers pages page_size row"],
    plan: Plan,
    *,
    top_k: int,
    page_stride: int | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Int[Array, "tokens top_k"]:
    """Runs the indexer of sparse MLA: each token chooses the best of the keys that it sees.

    A token gives key j the score Σₕ weightsₕ·relu(qₕ·kⱼ), summed in float32, and sees the positions
    up to its own. The earliest of equal scores win, and NaN counts as +∞. The time follows the
    requests' lengths, and neither it nor the memory depends on the page table's width.

    Args:
        q: `[tokens, heads, dim]`, in bfloat16, float16 or float32: the indexer's queries.
        weights: `[tokens, heads]`, in any of those dtypes: each head's share of a score.
        cache: `[pages, page_size, row]` with `row ≥ dim`: the keys, which all heads share. It must
            already hold the new tokens, from `write_latent_cache`. Keys are rounded to the dtype of
            `q`. A `float8_e4m3fn` cache needs no scale here, since that changes no ranking. Holes
            in the page table are not chosen.
        $pages_plan
        top_k: How many keys a token keeps.
        $page_stride
        $layer
        $backend

    Returns:
        int32 `[tokens, top_k]`, for `sparse_mla_rows`: the chosen positions in increasing order,
        and then −1. Padding rows, and a request that has overflowed, choose none.

    Example:
        The scores are the keys themselves, and the last token keeps the best two.

        >>> capacity = rj.Capacity(tokens=3, requests=1, pages=1, page_size=4, pages_per_request=1)
        >>> plan = rj.plan_batch([3], page_table=[[0]], capacity=capacity)
        >>> keys = jnp.array([[5.0], [1.0], [7.0]])
        >>> cache = rj.write_latent_cache(keys, None, jnp.zeros((1, 4, 1)), plan)
        >>> q, weights = jnp.ones((3, 1, 1)), jnp.ones((3, 1))
        >>> rj.sparse_mla_indices(q, weights, cache, plan, top_k=2).tolist()
        [[0, -1], [0, 1], [0, 2]]

    $sparse_paper
    """
    binding = Binding(plan, layer)
    if plan.capacity.window:
        raise ValueError(
            "plan.capacity.window must not be set, since sparse attention may choose any position"
        )
    shapes = binding.shapes
    q = shapes.array("q", q, "tokens heads dim")
    weights = shapes.array("weights", weights, "tokens heads")
    rows = binding.cache("cache", cache, "row", CACHE_DTYPES, page_stride)
    if shapes["row"] < shapes["dim"]:
        raise ValueError(f"cache has rows of {shapes['row']} columns, but q has {shapes['dim']}")
    top_k = integer("top_k", top_k, 1, MAX_POSITION)
    return jnp.asarray(
        _CHOOSE(backend, IndexerInputs(q, weights, rows), binding.batch, top_k=top_k)
    )


def index_scores(q: Array, weights: Array, keys: Array, visible: Array) -> Array:
    """Returns the scores `[queries, keys]` as they are ranked, with −∞ for the hidden keys."""
    products = narrow_einsum("qhd,kd->qhk", q, keys.astype(q.dtype))
    terms = weights.astype(jnp.float32)[..., None] * relu(products)
    return ranked(jnp.sum(terms, axis=1), visible)


def _paged_scores(
    inputs: IndexerInputs, batch: Batch, request: Array, rows: Array, key: Array
) -> Array:
    """Scores some positions of a request, for some of its packed rows."""
    q, weights = (jnp.take(x, rows, axis=0, mode="clip") for x in (inputs.q, inputs.weights))
    source, visible = _visible(batch, request, rows, key)
    keys = jnp.take(inputs.cache, source, axis=0, mode="clip")[:, : q.shape[-1]]
    return index_scores(q, weights, keys, visible)


def _visible(batch: Batch, request: Array, rows: Array, key: Array) -> tuple[Array, Array]:
    """Returns the cache rows of some positions, and which of those each packed row sees."""
    start, end = batch.rows(request)
    source, present = batch.cache_rows(request, key)
    own = jnp.where(rows < end, batch.field(COMPUTED, request) + rows - start, -1)
    return source, present & (key <= own[:, None])


def _in_order(positions: Array, chosen: Array) -> Array:
    ordered = jnp.sort(jnp.where(chosen, positions, MAX_POSITION), axis=-1, stable=False)
    return jnp.where(ordered < MAX_POSITION, ordered, -1).astype(jnp.int32)


def _reference(inputs: IndexerInputs, batch: Batch, *, top_k: int) -> Array:
    """Ranks the whole width of the page table, token by token."""
    key = iota(max(batch.most_cached, top_k))

    def choose(token: Array) -> Array:
        request = jnp.minimum(owners(batch, token), batch.requests - 1)
        best, positions = lax.top_k(_paged_scores(inputs, batch, request, token[None], key), top_k)
        return _in_order(positions, best > -jnp.inf)[0]

    return jnp.asarray(lax.map(choose, iota(len(inputs.q))))


def _tiled(inputs: IndexerInputs, batch: Batch, *, top_k: int) -> Array:
    """Keeps a running top k. Decodes run side by side, and prefills a tile at a time."""
    block, context = max(top_k, _KEYS), batch.most_cached

    def choose(request: Array, first: Array, size: int, active: Array) -> tuple[Array, ...]:
        rows, (start, end) = first + iota(size), batch.rows(request)
        keys = batch.field(COMPUTED, request) + jnp.minimum(first + size, end) - start
        keys = jnp.minimum(keys, context)

        def fold(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            key = i * block + iota(block)
            scores = _paged_scores(inputs, batch, request, rows, key)
            new = scores, jnp.broadcast_to(key, scores.shape)
            scores, positions = (jnp.concatenate(x, axis=1) for x in zip(best, new, strict=True))
            scores, places = lax.top_k(scores, top_k)  # Of equal scores, it takes the first.
            return scores, jnp.take_along_axis(positions, places, axis=1)

        # Tokens that keep all that they see need no scores.
        is_scored = active & (keys > top_k)
        kept = ~is_scored & _visible(batch, request, rows, iota(top_k))[1]
        best = jnp.where(kept, jnp.float32(0), -jnp.inf), jnp.broadcast_to(iota(top_k), kept.shape)
        steps = jnp.where(is_scored, cdiv(keys, block), 0)
        scores, positions = repeat(steps, fold, vary(best, like=inputs))
        return rows, (rows < end) & active, _in_order(positions, scores > -jnp.inf)

    def decodes(some: Array, out: Array) -> Array:
        first, last = batch.rows(some)
        return put(out, *jax.vmap(choose, (0, 0, None, 0))(some, first, 1, last - first == 1))

    def prefills(item: Array, out: Array) -> Array:
        request = jnp.searchsorted(passed, item, side="right", method="scan_unrolled")
        first = start[request] + (item - passed[request] + tiles[request]) * size
        return put(out, *choose(request, first, size, jnp.bool_(True)))

    size, (start, end) = min(_QUERIES, batch.longest), batch.rows(every_request(batch))
    tiles = jnp.where(end - start > 1, cdiv(end - start, size), 0)
    passed = jnp.cumsum(tiles, dtype=jnp.int32)
    blank = jnp.full((len(inputs.q), top_k), -1, jnp.int32)
    out = over_requests(batch, decodes, vary(blank, like=inputs))
    return repeat(passed[-1], prefills, out) if size > 1 else out


_CHOOSE = Op("sparse_mla_indices", _reference, _tiled, INDEXER, derivative=TRAIN)
