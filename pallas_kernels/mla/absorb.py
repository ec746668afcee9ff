"""The two products around absorbed attention, each a matrix product for every head.

The up-projection is [W_UK | W_UV], and each product reads its half in place. The grid is (head,
tile of tokens, block of output columns).

In a mixed batch they take a group of its tokens. `rows` lists their packed rows and then −1, and a
tile that has none does no work.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.common.fp8 import widen
from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.maths import dot
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, span, store


def absorb(
    q: Float[Array, "tokens heads nope_dim+rope_dim"],
    up: Float[Array, "rank heads up_dim"],
    nope_dim: int,
    rows: Int[Array, " group"] | None = None,
) -> Float[Array, "group heads rank+rope_dim"]:
    """Returns [q_nope·W_UKᵀ | q_rope] for each head, of all the tokens or of those in `rows`."""
    return _per_head(q, up, nope_dim, rows, None, into_latents=True)


def project(
    latents: Float[Array, "group heads rank"],
    up: Float[Array, "rank heads up_dim"],
    nope_dim: int,
    rows: Int[Array, " group"] | None = None,
    out: Float[Array, "tokens heads v_dim"] | None = None,
) -> Float[Array, "tokens heads v_dim"]:
    """Returns latents·W_UV for each head; or writes it to those `rows` of `out`, in place."""
    return _per_head(latents, up, nope_dim, rows, out, into_latents=False)


def _per_head(
    x: Array, up: Array, nope_dim: int, rows: Array | None, out: Array | None, *, into_latents: bool
) -> Array:
    """Multiplies the first `depth` columns of x into `width` columns, and appends the others."""
    tokens, (heads, x_dim) = len(x if rows is None else rows), x.shape[1:]
    if into_latents:
        depth, width = nope_dim, len(up)
    else:
        depth, width = len(up), up.shape[-1] - nope_dim
    rope_dim = x_dim - depth
    is_float32 = up.dtype == jnp.float32
    tile_rows = tile_size(tokens, 16, 64)
    tile_columns = tile_size(width, 16, 128 if into_latents and not is_float32 else 64)
    tile_depth = tile_size(depth, 16, 32 if is_float32 else 64)
    row_tiles, column_tiles = pl.cdiv(tokens, tile_rows), pl.cdiv(width, tile_columns)

    def kernel(program: Array, x: Ref, up: Ref, rows: Ref, out: Ref) -> None:
        head, tile = divide(program, row_tiles * column_tiles)
        row_tile, column_tile = divide(tile, column_tiles)
        own = block(row_tile, tile_rows, tokens)
        if rows is None:
            multiply(x, up, out, head, column_tile, own, own)
            return
        packed = load(rows, own, other=-1)
        own, listed = Axis(own.index, packed >= 0), Axis(packed, packed >= 0)
        ends = (listed, own) if into_latents else (own, listed)
        pl.when(rows[row_tile * tile_rows] >= 0)(
            lambda: multiply(x, up, out, head, column_tile, *ends)
        )

    def multiply(
        x: Ref, up: Ref, out: Ref, head: Array, column_tile: Array, source: Axis, target: Axis
    ) -> None:
        columns = block(column_tile, tile_columns, width)

        def add(i: Array, total: Array) -> Array:
            inner = block(i, tile_depth, depth)
            if into_latents:
                weight = load(up, columns, head, inner).T
            else:
                weight = load(up, inner, head, Axis(nope_dim + columns.index, columns.valid))
            return total + dot(widen(load(x, source, head, inner), up.dtype), weight)

        zeros = jnp.zeros((tile_rows, tile_columns), jnp.float32)
        total = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(depth, tile_depth)), add, zeros)
        store(out, target, head, columns, value=total)
        if rope_dim:

            @pl.when(column_tile == 0)
            def _() -> None:
                rotary = load(x, source, head, span(depth, tile_size(rope_dim), x_dim))
                appended = span(width, tile_size(rope_dim), width + rope_dim)
                store(out, target, head, appended, value=widen(rotary, up.dtype))

    allocated = jax.ShapeDtypeStruct((tokens, heads, width + rope_dim), up.dtype)
    results = launch(
        kernel,
        name="mla_absorb" if into_latents else "mla_project",
        inputs={"x": x, "up": up, "rows": rows},
        outputs={"out": allocated if out is None else out},
        programs=heads * row_tiles * column_tiles,
        warps=4,
        stages=3 if into_latents else 5,
    )
    return jnp.asarray(results["out"])
