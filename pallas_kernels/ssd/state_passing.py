"""State passing between chunks: s ← exp(dA_cumsum[h, c, −1])·s + states[c], on Pallas."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, load, load_f32, store

_TILE_ELEMENTS = 2048

_Chunk: TypeAlias = tuple[Array, Array, Array]  # Its own state, its log decay and its owner.


def state_passing(
    states: Float[Array, "chunks heads size"],
    dA_cumsum: Float[Array, "heads chunks chunk_size"],
    seq_idx: Int[Array, " chunks"],
    initial_state: Float[Array, "sequences heads size"] | None,
    *,
    out_dtype: DTypeLike,
) -> Float[Array, "chunks heads size"]:
    chunks, heads, size = states.shape
    last = dA_cumsum.shape[-1] - 1
    width = tile_size(size, most=_TILE_ELEMENTS)
    blocks = pl.cdiv(size, width)

    def kernel(program: Array, states: Ref, sums: Ref, owners: Ref, initial: Ref, out: Ref) -> None:
        head, number = divide(program, blocks)
        columns = block(number, width, size)

        def fetch(chunk: Array) -> _Chunk:
            new = load_f32(states, chunk, head, columns, where=chunk < chunks)
            chunk = jnp.minimum(chunk, chunks - 1)
            return new, load_f32(sums, head, chunk, last), owners[chunk]

        def advance(
            chunk: Array, carry: tuple[Array, Array, _Chunk]
        ) -> tuple[Array, Array, _Chunk]:
            state, previous, (new, log_decay, owner) = carry
            following = fetch(chunk + 1)  # Before the store, which no load may overtake.
            opens = owner != previous
            start = jnp.zeros_like(state)
            if initial is not None:
                known = opens & (owner >= 0) & (owner < initial.shape[0])
                start = load(initial, owner, head, columns, where=known, other=jnp.nan)
                start = start.astype(jnp.float32)
            state = jnp.exp(log_decay) * jnp.where(opens, start, state) + new
            store(out, chunk, head, columns, value=jnp.where(owner >= 0, state, 0))
            return state, owner, following

        carry = (jnp.zeros(width, jnp.float32), jnp.int32(-1), fetch(jnp.int32(0)))
        lax.fori_loop(jnp.int32(0), jnp.int32(chunks), advance, carry)

    results = launch(
        kernel,
        name="ssd_state_passing",
        inputs={"states": states, "sums": dA_cumsum, "owners": seq_idx, "initial": initial_state},
        outputs={"out": jax.ShapeDtypeStruct(states.shape, out_dtype)},
        programs=heads * blocks,
        warps=4,
    )
    return jnp.asarray(results["out"])
