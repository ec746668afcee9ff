"""The products around absorbed attention. Each reads its half of the up-projection in place."""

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
    """[q_nope·W_UKᵀ | q_rope] for each head."""
    return _per_head(q, up, nope_dim, into_latents=True)


def project(
    latents: Float[Array, "tokens heads rank"], up: Float[Array, "rank heads up_dim"], nope_dim: int
) -> Float[Array, "tokens heads v_dim"]:
    """latents·W_UV for each head."""
    return _per_head(latents, up, nope_dim, into_latents=False)


def _per_head(x: Array, up: Array, nope_dim: int, *, into_latents: bool) -> Array:
    (tokens, heads, x_dim), rank = x.shape, len(up)
    depth, width = (nope_dim, rank) if into_latents else (rank, up.shape[-1] - nope_dim)
    passed = x_dim - depth  # The rotary columns.
    most = (64, 64, 32) if up.dtype == jnp.float32 else (64, 128 if into_latents else 64, 64)
    height, breadth, step = map(tile_size, (tokens, width, depth), (16,) * 3, most)
    down, across = pl.cdiv(tokens, height), pl.cdiv(width, breadth)

    def kernel(program: Array, x: Ref, up: Ref, out: Ref) -> None:
        head, rest = divide(program, down * across)
        tile, number = divide(rest, across)
        rows, columns = block(tile, height, tokens), block(number, breadth, width)

        def add(i: Array, total: Array) -> Array:
            inner = block(i, step, depth)
            if into_latents:
                weight = load(up, columns, head, inner).T
            else:
                weight = load(up, inner, head, Axis(nope_dim + columns.index, columns.valid))
            return total + dot(widen(load(x, rows, head, inner), up.dtype), weight)

        zeros = jnp.zeros((height, breadth), jnp.float32)
        total = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(depth, step)), add, zeros)
        store(out, rows, head, columns, value=total)
        if passed:

            @pl.when(number == 0)
            def _() -> None:
                rotary = load(x, rows, head, span(depth, tile_size(passed), x_dim))
                target = span(width, tile_size(passed), width + passed)
                store(out, rows, head, target, value=widen(rotary, up.dtype))

    results = launch(
        kernel,
        name="mla_absorb" if into_latents else "mla_project",
        inputs={"x": x, "up": up},
        outputs={"out": jax.ShapeDtypeStruct((tokens, heads, width + passed), up.dtype)},
        programs=heads * down * across,
        warps=4,
        stages=3 if into_latents else 5,
    )
    return jnp.asarray(results["out"])
