"""Turns the positions that sparse attention has chosen into cache rows, a program to a token."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Int

from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, store

_TILE_ENTRIES = 2048


def locate(
    positions: Array, owner: Array, page_table: Ref, page_size: int, page_stride: int
) -> tuple[Array, Array]:
    """Returns the cache rows of a request's positions, or −1, and which are valid.

    It runs in a kernel or outside.
    """
    requests, width = page_table.shape
    column, offset = divide(jnp.maximum(positions, 0), page_size)
    page = page_table[jnp.clip(owner, 0, requests - 1), jnp.minimum(column, width - 1)]
    valid = (positions >= 0) & (column < width) & (owner >= 0) & (owner < requests)
    valid &= (page >= 0) & (page <= (2**31 - page_size) // page_stride)  # Rows must fit in int32.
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
    """Returns each token's cache rows, with −1 for an invalid entry, and how many to read.

    If `compact`, the valid entries fill a token's row from the front and the others from the back,
    and the count is that of the valid ones. Otherwise entries keep their places, and the count is
    k. A token whose owner lies past the end of the page table gets a count of −1.
    """
    tokens, k = indices.shape
    size = tile_size(k, most=_TILE_ENTRIES)

    def kernel(token: Array, indices: Ref, owners: Ref, pages: Ref, rows: Ref, counts: Ref) -> None:
        def convert(i: Array, count: Array) -> Array:
            entries = block(i, size, k)
            positions = load(indices, token, entries, other=-1)
            found, valid = locate(positions, owners[token], pages, page_size, page_stride)
            valid_so_far = count + jnp.cumsum(valid.astype(jnp.int32), dtype=jnp.int32)
            place = jnp.where(valid, valid_so_far - 1, k - 1 - (entries.index - valid_so_far))
            store(rows, token, Axis(place, entries.valid) if compact else entries, value=found)
            return jnp.max(valid_so_far)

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
