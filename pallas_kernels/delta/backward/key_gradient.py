"""The gradient of q or k, from each value head's share of the gradient d of its unit vector.

    dx = (d − x̂·⟨x̂, d⟩) / √(Σx² + ε)

That takes whole rows, for which the kernels that find the shares have no registers to spare. A
program takes a tile of tokens of one key head.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.inputs import Rule
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load_f32, store

_TILE_ELEMENTS = 2048  # Memory bandwidth is the limit, so many small programs share an SM.


def key_gradient(
    raw: Float[Array, "tokens key_heads key_dim"],
    shares: Float[Array, "tokens heads key_dim"],
    batch: Batch,
    rule: Rule,
) -> Float[Array, "tokens key_heads key_dim"]:
    """Returns the gradient of `raw`, q or k. Padding rows get zeros, whatever they hold."""
    tokens, key_heads, key_dim = raw.shape
    heads_per_key = shares.shape[1] // key_heads
    width = tile_size(key_dim)
    height = _TILE_ELEMENTS // width

    def kernel(program: Array, raw: Ref, shares: Ref, batch: Batch, out: Ref) -> None:
        number, key_head = divide(program, key_heads)
        rows, columns = block(number, height, tokens), block(0, width, key_dim)
        used = Axis(rows.index, rows.index < batch.tokens)

        def add(member: Array, total: Array) -> Array:
            return total + load_f32(shares, used, key_head * heads_per_key + member, columns)

        x = load_f32(raw, used, key_head, columns)
        d = lax.fori_loop(jnp.int32(0), jnp.int32(heads_per_key), add, jnp.zeros_like(x))
        if rule.normalize:
            norm = rule.inverse_norm(jnp.sum(x * x, axis=1))[:, None]
            unit = x * norm
            d = norm * (d - unit * jnp.sum(unit * d, axis=1)[:, None])
        store(out, rows, key_head, columns, value=d)

    results = launch(
        kernel,
        name="delta_key_gradient",
        inputs={"raw": raw, "shares": shares, "batch": batch},
        outputs={"out": jax.ShapeDtypeStruct(raw.shape, raw.dtype)},
        programs=pl.cdiv(tokens, height) * key_heads,
        warps=4,
    )
    return jnp.asarray(results["out"])
