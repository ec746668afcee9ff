"""The two products around absorbed attention, each a matrix product for every head.

The up-projection is [W_UK | W_UV], and each product reads its half in place. The grid is (head,
tile of tokens, block of output columns).
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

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
) -> Float[Array, "tokens heads rank+rope_dim"]:
    """Returns [q_nope·W_UKᵀ | q_rope] for each head."""
    return _per_head(q, up, nope_dim, into_latents=True)


def project(
    latents: Float[Array, "tokens heads rank"], up: Float[Array, "rank heads up_dim"], nope_dim: int
) -> Float[Array, "tokens heads v_dim"]:
    """Returns latents·W_UV for each head."""
    return _per_head(latents, up, nope_dim, into_latents=False)


def _per_head(x: Array, up: Array, nope_dim: int, *, into_latents: bool) -> Array:
    """Multiplies the first `depth` columns of x into `width` columns, and appends the others."""
    tokens, heads, x_dim = x.shape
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

    def kernel(program: Array, x: Ref, up: Ref, out: Ref) -> None:
        head, tile = divide(program, row_tiles * column_tiles)
        row_tile, column_tile = divide(tile, column_tiles)
        rows = block(row_tile, tile_rows, tokens)
        columns = block(column_tile, tile_columns, width)

        def add(i: Array, total: Array) -> Array:
            inner = block(i, tile_depth, depth)
            if into_latents:
                weight = load(up, columns, head, inner).T
            else:
                weight = load(up, inner, head, Axis(nope_dim + columns.index, columns.valid))
            return total + dot(widen(load(x, rows, head, inner), up.dtype), weight)

        zeros = jnp.zeros((tile_rows, tile_columns), jnp.float32)
        total = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(depth, tile_depth)), add, zeros)
        store(out, rows, head, columns, value=total)
        if rope_dim:

            @pl.when(column_tile == 0)
            def _() -> None:
                rotary = load(x, rows, head, span(depth, tile_size(rope_dim), x_dim))
                target = span(width, tile_size(rope_dim), width + rope_dim)
                store(out, rows, head, target, value=widen(rotary, up.dtype))

    results = launch(
        kernel,
        name="mla_absorb" if into_latents else "mla_project",
        inputs={"x": x, "up": up},
        outputs={"out": jax.ShapeDtypeStruct((tokens, heads, width + rope_dim), up.dtype)},
        programs=heads * row_tiles * column_tiles,
        warps=4,
        stages=3 if into_latents else 5,
    )
    return jnp.asarray(results["out"])
