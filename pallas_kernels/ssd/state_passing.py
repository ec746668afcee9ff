"""State passing, the step of Mamba-2 (arXiv:2405.21060) that carries states from chunk to chunk.

For each head h and chunk c in turn:

    s ← exp(dA_cumsum[h, c, −1])·s + states[c]

A chunk's *owner* is its sequence, `seq_idx[c]`. Where that changes, s restarts from the owner's
initial state. A program takes some elements of one head through all the chunks.
"""

from typing import NamedTuple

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

_TILE_ELEMENTS = 2048  # The most elements of a state in one program.


class _Chunk(NamedTuple):
    added: Array  # What the chunk's own tokens add to the state.
    log_decay: Array
    owner: Array


def state_passing(
    states: Float[Array, "chunks heads size"],
    dA_cumsum: Float[Array, "heads chunks chunk_size"],
    seq_idx: Int[Array, " chunks"],
    initial_state: Float[Array, "sequences heads size"] | None,
    *,
    out_dtype: DTypeLike,
) -> Float[Array, "chunks heads size"]:
    """Returns the state after each chunk.

    A chunk with a negative owner gives zeros, and one whose owner is past `initial_state` gives
    NaN.
    """
    chunks, heads, size = states.shape
    last = dA_cumsum.shape[-1] - 1
    width = tile_size(size, most=_TILE_ELEMENTS)
    blocks = pl.cdiv(size, width)

    def kernel(program: Array, states: Ref, sums: Ref, owners: Ref, initial: Ref, out: Ref) -> None:
        head, number = divide(program, blocks)
        columns = block(number, width, size)

        def fetch(chunk: Array) -> _Chunk:
            added = load_f32(states, chunk, head, columns, where=chunk < chunks)
            chunk = jnp.minimum(chunk, chunks - 1)
            return _Chunk(added, log_decay=load_f32(sums, head, chunk, last), owner=owners[chunk])

        def advance(
            chunk: Array, carry: tuple[Array, Array, _Chunk]
        ) -> tuple[Array, Array, _Chunk]:
            state, previous, (added, log_decay, owner) = carry
            following = fetch(chunk + 1)  # It comes before the store, which no load may overtake.
            opens = owner != previous
            start = jnp.zeros_like(state)
            if initial is not None:
                known = opens & (owner >= 0) & (owner < initial.shape[0])
                start = load(initial, owner, head, columns, where=known, other=jnp.nan)
                start = start.astype(jnp.float32)
            state = jnp.exp(log_decay) * jnp.where(opens, start, state) + added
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
