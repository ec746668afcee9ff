"""Sparse attention's keys: from positions to cache rows, and those rows as a batch."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Int

from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, store

_ENTRIES = 2048


def locate(
    positions: Array, owner: Array, page_table: Ref, page_size: int, page_stride: int
) -> tuple[Array, Array]:
    """The cache rows of a request's positions, and which are valid; in a kernel or outside."""
    requests, width = page_table.shape
    column, offset = divide(jnp.maximum(positions, 0), page_size)
    page = page_table[jnp.clip(owner, 0, requests - 1), jnp.minimum(column, width - 1)]
    valid = (positions >= 0) & (column < width) & (owner >= 0) & (owner < requests)
    valid &= (page >= 0) & (page <= (2**31 - page_size) // page_stride)
    return jnp.where(valid, page * page_stride + offset, jnp.int32(-1)), valid


def select_rows(
    indices: Int[Array, "tokens k"],
    owners: Int[Array, " tokens"],
    page_table: Int[Array, "requests width"],
    *,
    page_size: int,
    page_stride: int,
    compact: bool,
) -> tuple[Int[Array, "tokens k"], Int[Array, " tokens"]]:
    """A program for each token. Valid entries fill its row from the front, and −1 from the back."""
    tokens, k = indices.shape
    size = tile_size(k, most=_ENTRIES)

    def kernel(token: Array, indices: Ref, owners: Ref, pages: Ref, rows: Ref, counts: Ref) -> None:
        def convert(i: Array, count: Array) -> Array:
            entries = block(i, size, k)
            positions = load(indices, token, entries, other=-1)
            found, valid = locate(positions, owners[token], pages, page_size, page_stride)
            seen = count + jnp.cumsum(valid.astype(jnp.int32), dtype=jnp.int32)
            place = jnp.where(valid, seen - 1, k - 1 - (entries.index - seen))
            store(rows, token, Axis(place, entries.valid) if compact else entries, value=found)
            return jnp.max(seen)

        count = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(k, size)), convert, jnp.int32(0))
        count = count if compact else jnp.int32(k)
        store(counts, token, value=jnp.where(owners[token] < len(pages), count, -1))

    results = launch(
        kernel,
        name="sparse_rows",
        inputs={"indices": indices, "owners": owners, "pages": page_table},
        outputs={
            "rows": jax.ShapeDtypeStruct((tokens, k), jnp.int32),
            "counts": jax.ShapeDtypeStruct((tokens,), jnp.int32),
        },
        programs=tokens,
        warps=8,
    )
    return results["rows"], results["counts"]
