"""The public ops of sparse MLA, in which each token attends its own choice of cache rows."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.attention import flash
from pallas_kernels.attention.problem import Mask
from pallas_kernels.mla.selection import Selection, locate, select_rows
from pallas_kernels.tiles import iota
from recurrent_jax.ops.attention.api import RAGGED
from recurrent_jax.ops.attention.cache import Scale
from recurrent_jax.ops.binding import Layer, Stacks
from recurrent_jax.ops.checks import Shapes, flag, positive
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.mla import forms
from recurrent_jax.ops.mla.operands import (
    CACHE_DTYPES,
    HOPPER_ABSORBED,
    HOPPER_LATENT,
    TRAIN,
    latent_form,
    obstacle,
    projected_form,
)
from recurrent_jax.plans.metadata import (
    MAX_POSITION,
    Ints,
    Table,
    device_table,
    device_vector,
    integer,
)

_EVERY_KEY = Mask(None, None)


def sparse_mla_rows(
    indices: Table,
    owners: Ints,
    page_table: Table,
    *,
    page_size: int,
    page_stride: int | None = None,
    compact: bool = True,
    backend: Backend = "auto",
) -> tuple[Int[Array, "tokens k"], Int[Array, " tokens"]]:
    """Turns positions in a request into rows of the cache: page × page_stride + offset.

    An entry is invalid if it is negative or past the page table, or if its page is a hole.

    Args:
        indices: `[tokens, k]`: the positions that each token attends.
        owners: Each token's row of `page_table`, such as `plan.owners`; negative for padding.
        page_table: `[requests, width]`, such as `plan.page_table`.
        page_stride: The rows from one page to the next, if more than `page_size`.
        compact: Whether the valid entries move to the front, in order.

    Returns:
        The rows, with −1 for invalid entries; and how many of each token's to read: the valid ones
        if `compact`, and otherwise k.
    """
    positions, table = device_table("indices", indices), device_table("page_table", page_table)
    requests = device_vector("owners", owners, len(positions), "the rows of indices")
    size = integer("page_size", page_size, 1, MAX_POSITION)
    stride = size if page_stride is None else integer("page_stride", page_stride, size, 2**31 - 1)
    options = {"page_size": size, "page_stride": stride, "compact": flag("compact", compact)}
    rows, counts = _ROWS(backend, positions, requests, table, **options)
    return rows, counts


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
    """`latent_attention` of each token over its own rows, for prefill and decode alike.

    There is no causal mask. A row counts as often as it is listed, and a token with none gives 0.

    Args:
        cache: `[pages, page_stride, row]`, or with `layer` a stack of those; or `[rows, row]`.
        rows: `[tokens, k]`, from `sparse_mla_rows`. Entries outside the cache are skipped.
        counts: How many of each token's first entries to read; all by default.
    """
    shapes = Shapes()
    flat, stacks = _cache_rows(shapes, cache, layer)
    inputs = latent_form(shapes, q, flat, rank, cache_scale)
    batch = _selection(shapes, stacks, flat, rows, counts)
    options = {"mask": _EVERY_KEY, "scale": positive("scale", scale), "with_lse": False}
    return jnp.asarray(_LATENT(backend, inputs, batch, **options)[0])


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
    """`sparse_latent_attention`, between the two halves of the up-projection as in `mla_decode`."""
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
    table, tokens = device_table("rows", rows), shapes["tokens"]
    if len(table) != tokens:
        raise ValueError(f"rows must have shape [tokens={tokens}, k], as q does; got {table.shape}")
    given = None if counts is None else device_vector("counts", counts, tokens, "the rows of q")
    return Selection.of(table, given, stacks.index(), stacks.layers, len(cache) // stacks.layers)


def _convert(
    indices: Array, owners: Array, table: Array, *, page_size: int, page_stride: int, compact: bool
) -> tuple[Array, Array]:
    rows, valid = locate(indices, owners[:, None], table, page_size, page_stride)
    tokens, k = indices.shape
    if not compact:
        return rows, jnp.full(tokens, k, jnp.int32)
    seen = jnp.cumsum(valid, axis=1, dtype=jnp.int32)
    place = iota(tokens)[:, None], jnp.where(valid, seen - 1, k)
    return jnp.full_like(rows, -1).at[place].set(rows, mode="drop"), seen[:, -1]


_ROWS = Op(
    "sparse_mla_rows",
    {"reference": _convert, "xla": _convert, "pallas": select_rows},
    derivative=TRAIN,
)
_LATENT = Op(
    "sparse_latent_attention", RAGGED, derivative=TRAIN, limits=flash.obstacle, hopper=HOPPER_LATENT
)
_ABSORBED = Op(
    "sparse_mla",
    forms.backends(forms.absorbed),
    derivative=TRAIN,
    limits=obstacle,
    hopper=HOPPER_ABSORBED,
)
