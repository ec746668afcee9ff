"""The public ops of sparse MLA, in which each token attends its own choice of cache rows."""

from typing import Any, overload

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.attention.inputs import Mask
from pallas_kernels.batch.selection import Selection
from pallas_kernels.common.indexing import iota
from pallas_kernels.mla.backends import ABSORBED, LATENT, SPARSE_ROWS
from pallas_kernels.mla.sparse_rows import locate
from recurrent_jax.ops.attention.api import RAGGED
from recurrent_jax.ops.attention.cache import Scale
from recurrent_jax.ops.binding import Layer, Stacks
from recurrent_jax.ops.checks import Shapes, check_array, flag, positive
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.mla import forms
from recurrent_jax.ops.mla.docstrings import MLA
from recurrent_jax.ops.mla.operands import (
    CACHE_DTYPES,
    TRAIN,
    latent_form,
    projected_form,
)
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import (
    MAX_POSITION,
    Ints,
    Table,
    device_table,
    device_vector,
    first_where,
    integer,
    integer_array,
    is_traced,
    vector,
)
from recurrent_jax.plans.plan import Plan

_EVERY_KEY = Mask(None, None)


@overload
def sparse_mla_rows(
    indices: Table,
    plan: Plan,
    cache: Float[Array, "*layers pages page_stride row"],
    /,
    *,
    compact: bool = True,
    backend: Backend = "auto",
) -> tuple[Int[Array, "tokens k"], Int[Array, " tokens"]]: ...


@overload
def sparse_mla_rows(
    indices: Table,
    owners: Ints,
    page_table: Table,
    *,
    page_size: int,
    page_stride: int | None = None,
    compact: bool = True,
    backend: Backend = "auto",
) -> tuple[Int[Array, "tokens k"], Int[Array, " tokens"]]: ...


@documented(MLA)
def sparse_mla_rows(
    indices: Table,
    owners: Plan | Ints,
    page_table: Table,
    *,
    page_size: int | None = None,
    page_stride: int | None = None,
    compact: bool = True,
    backend: Backend = "auto",
) -> tuple[Int[Array, "tokens k"], Int[Array, " tokens"]]:
    """Turns positions in a request into rows of the cache: page × page_stride + offset.

    Call it as `sparse_mla_rows(indices, plan, cache)`. An entry is invalid if it is negative, if it
    lies after the token's own position, or if its page is a hole. So the result of a plain `top_k`
    will do.

    In place of the plan and the cache it takes vLLM's arrays. They hold no lengths, so every
    position that has a page is then valid. If they are concrete, an owner past the table is
    refused, and so is a page that the indices reach at two different columns.

    Args:
        indices: Integers `[tokens, k]`: the positions that each token attends.
        owners: The plan, with a `page_table`. Or vLLM's integers `[tokens]`: each token's row of
            `page_table`, negative for padding.
        page_table: After a plan, the cache `[pages, page_stride, row]` or a stack of those, of
            which only the shape is read. Or vLLM's integers `[requests, width]`: each request's
            pages.
        page_size: The tokens in a page, which vLLM's arrays need. None by default, for a plan.
        page_stride: For vLLM's arrays, the cache's rows from one page to the next; `page_size` by
            default.
        compact: Whether the valid entries move to the front, in order. True by default.
        $backend

    Returns:
        The rows as int32 `[tokens, k]`, with −1 for invalid entries; and as int32 `[tokens]`, how
        many of each token's to read: the valid ones if `compact`, and otherwise k. The count is −1
        if the token's request has overflowed.

    Example:
        A request's two tokens are on page 1. The first cannot see position 1.

        >>> capacity = rj.Capacity(tokens=2, requests=1, pages=2, page_size=4, pages_per_request=1)
        >>> plan = rj.plan_batch([2], page_table=[[1]], capacity=capacity)
        >>> rows, counts = rj.sparse_mla_rows([[1, 0], [1, 0]], plan, jnp.zeros((2, 4, 8)))
        >>> rows.tolist(), counts.tolist()
        ([[4, -1], [5, 4]], [1, 2])
    """
    positions, compact = device_table("indices", indices), flag("compact", compact)
    if isinstance(owners, Plan):
        if page_size is not None or page_stride is not None:
            raise ValueError("page_size and page_stride come from the plan and the cache")
        return _planned_rows(positions, owners, page_table, compact, backend)
    table = device_table("page_table", page_table)
    requests = device_vector("owners", owners, len(positions), "the rows of indices")
    size = integer("page_size", page_size, 1, MAX_POSITION)
    stride = size if page_stride is None else integer("page_stride", page_stride, size, 2**31 - 1)
    _check_vllm_arrays(indices, owners, page_table, len(table), size, stride)
    options = {"page_size": size, "page_stride": stride, "compact": compact}
    rows, counts = _ROWS(backend, positions, requests, table, **options)
    return rows, counts


def _check_vllm_arrays(
    indices: Table, owners: Ints, page_table: Table, requests: int, size: int, stride: int
) -> None:
    """Refuses the faults that show in those of the arrays that are not traced."""
    if is_traced(owners):
        return
    owner = vector("owners", owners)
    if (i := first_where(owner >= requests)) is not None:
        raise ValueError(f"owners[{i}] is {owner[i]}, but page_table has {requests} rows")
    if is_traced((indices, page_table)):
        return
    table = integer_array("page_table", page_table, 2).astype(np.int64)
    columns = integer_array("indices", indices, 2).astype(np.int64) // size
    token, entry = np.nonzero((columns >= 0) & (columns < table.shape[1]) & (owner >= 0)[:, None])
    chosen = np.zeros(table.shape, np.bool_)
    chosen[owner[token], columns[token, entry]] = True
    request, column = np.nonzero(chosen & (table >= 0))
    order = table[request, column].argsort(kind="stable")
    request, column = request[order], column[order]
    page = table[request, column]
    if (i := first_where(page > (2**31 - size) // stride)) is not None:
        raise ValueError(
            f"page_table[{request[i]}][{column[i]}] is {page[i]}, whose rows do not fit in int32"
        )
    # Requests that share a prefix hold its pages at the same columns.
    if (i := first_where((page[1:] == page[:-1]) & (column[1:] != column[:-1]))) is not None:
        raise ValueError(
            f"indices reach page {page[i]} as page_table[{request[i]}][{column[i]}] and as "
            f"page_table[{request[i + 1]}][{column[i + 1]}], but a page holds one run of "
            "positions. Make the indices past a request's tokens negative, or pass a plan"
        )


def _planned_rows(
    indices: Array, plan: Plan, cache: Any, compact: bool, backend: Backend
) -> tuple[Array, Array]:
    """Converts the indices by a plan, after dropping those past each token's own position."""
    capacity, table, owners = plan.capacity, plan.page_table, plan.owners
    assert capacity.pages
    assert capacity.page_size
    if capacity.window:
        raise ValueError(
            "plan.capacity.window must not be set, since sparse attention may choose any position"
        )
    if len(indices) != capacity.tokens:
        raise ValueError(
            f"indices must have shape [tokens={capacity.tokens}, k], got {indices.shape}; "
            "tokens comes from plan.capacity.tokens"
        )
    check_array("cache", cache, CACHE_DTYPES)
    pages, stride, _ = cache.shape[-3:] if cache.ndim in (3, 4) else (0, 0, 0)
    if pages < capacity.pages or stride < capacity.page_size:
        raise ValueError(
            "cache must have shape [pages, page_stride, row] or be a stack of those, with at least "
            f"the plan's {capacity.pages} pages of {capacity.page_size}; got {cache.shape}"
        )
    causal = jnp.where(indices <= plan.positions[:, None], indices, -1)
    options = {"page_size": capacity.page_size, "page_stride": stride, "compact": compact}
    rows, counts = _ROWS(backend, causal, owners, table, **options)
    return rows, jnp.where((owners >= 0) & plan.overflowed[owners], -1, counts)


@documented(MLA)
def sparse_latent_attention(
    q: Float[Array, "tokens heads rank+rope_dim"],
    cache: Float[Array, "..."],
    rows: Table,
    counts: Ints | None = None,
    *,
    rank: int,
    scale: float,
    cache_scale: Scale = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Float[Array, "tokens heads rank"]:
    """Runs MLA in the latent space, with each token attending its own choice of cache rows.

    This is the middle step of `sparse_mla`, for callers who apply the up-projection themselves. A
    cache row is a key, and its latent is the value. There is no mask beyond the choice.

    $about

    Args:
        $absorbed
        $selection
        $rank
        $cache_scale
        $layer
        $backend

    Returns:
        `[tokens, heads, rank]`, in the dtype of `q`. It is zero for a token with no rows.

    $sparse_paper
    """
    shapes = Shapes()
    flat, stacks = _cache_rows(shapes, cache, layer)
    inputs = latent_form(shapes, q, flat, rank, cache_scale)
    batch = _selection(shapes, stacks, flat, rows, counts)
    options = {"mask": _EVERY_KEY, "scale": positive("scale", scale), "with_lse": False}
    return jnp.asarray(_LATENT(backend, inputs, batch, **options)[0])


@documented(MLA)
def sparse_mla(
    q: Float[Array, "tokens heads nope_dim+rope_dim"],
    up_projection: Float[Array, "rank heads nope_dim+v_dim"],
    cache: Float[Array, "..."],
    rows: Table,
    counts: Ints | None = None,
    *,
    rope_dim: int,
    scale: float | None = None,
    cache_scale: Scale = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> Float[Array, "tokens heads v_dim"]:
    """Runs MLA with each token attending its own choice of cache rows, in prefill or decode.

    It takes the absorbed form, and has no mask beyond the choice.

    $about

    Args:
        $projected
        $selection
        $rope_dim
        $scale
        $cache_scale
        $layer
        $backend

    Returns:
        $projected_result
        It is zero for a token with no rows.

    $sparse_paper
    """
    shapes = Shapes()
    flat, stacks = _cache_rows(shapes, cache, layer)
    operands, scale = projected_form(shapes, q, up_projection, flat, rope_dim, scale, cache_scale)
    batch = _selection(shapes, stacks, flat, rows, counts)
    return jnp.asarray(_ABSORBED(backend, operands, batch, mask=_EVERY_KEY, scale=scale))


def _cache_rows(shapes: Shapes, cache: Any, layer: Layer) -> tuple[Array, Stacks]:
    stacks = Stacks(shapes, layer)
    flat = getattr(cache, "ndim", 0) == 2 and layer is None
    merged = stacks.merge("cache", cache, "rows row" if flat else "pages stride row", CACHE_DTYPES)
    rows = merged.reshape(-1, shapes["row"])
    integer("the number of rows in cache", len(rows), 1, 2**31 - 1)
    return rows, stacks


def _selection(
    shapes: Shapes, stacks: Stacks, cache: Array, rows: Table, counts: Ints | None
) -> Selection:
    """Checks `rows` and `counts`, and wraps them as the batch that attention's backends read."""
    table, tokens = device_table("rows", rows), shapes["tokens"]
    if len(table) != tokens:
        raise ValueError(f"rows must have shape [tokens={tokens}, k], as q does; got {table.shape}")
    given = None if counts is None else device_vector("counts", counts, tokens, "the rows of q")
    size = len(cache) // stacks.layers
    if not is_traced((rows, counts)):
        known = integer_array("rows", rows, 2)
        outside = known >= size
        if counts is not None:
            outside &= np.arange(known.shape[1]) < vector("counts", counts)[:, None]
        if outside.any():
            i, j = np.argwhere(outside)[0]
            raise ValueError(f"rows[{i}][{j}] is {known[i, j]}, past the {size} rows of cache")
    return Selection.of(table, given, stacks.index(), stacks.layers, size)


def _convert(
    indices: Array, owners: Array, table: Array, *, page_size: int, page_stride: int, compact: bool
) -> tuple[Array, Array]:
    rows, valid = locate(indices, owners[:, None], table, page_size, page_stride)
    tokens, k = indices.shape
    is_known = owners < len(table)
    if not compact:
        return rows, jnp.where(is_known, jnp.int32(k), -1)
    seen = jnp.cumsum(valid, axis=1, dtype=jnp.int32)
    place = iota(tokens)[:, None], jnp.where(valid, seen - 1, k)
    return jnp.full_like(rows, -1).at[place].set(rows, mode="drop"), jnp.where(
        is_known, seen[:, -1], -1
    )


_ROWS = Op("sparse_mla_rows", _convert, _convert, SPARSE_ROWS, derivative=TRAIN)
_LATENT = Op("sparse_latent_attention", *RAGGED, LATENT, derivative=TRAIN)
_ABSORBED = Op("sparse_mla", forms.exact, forms.xla_absorbed, ABSORBED, derivative=TRAIN)
