"""Any recurrence a chunk at a time, in `jax.numpy`: the `xla` backend.

One chunk is alive at a time, so time and memory are linear in the tokens.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import Batch
from pallas_kernels.stepwise import Operands
from pallas_kernels.tiles import cdiv, iota
from recurrent_jax.ops.packed import float32, put, read_states, repeat, take, write_states

# (one chunk's operands, which of its rows exist, state, rule) → (output, state).
ChunkFormula: TypeAlias = Callable[[Any, Array, Array, Any], tuple[Array, Array]]


def dense(
    formula: ChunkFormula, inputs: Operands, state: Array, *, rule: Any
) -> tuple[Array, Array]:
    time = inputs.values.shape[1]
    size = min(_chunk_size(inputs), time)
    padded = inputs.map_tokens(
        lambda x: jnp.pad(x, [(0, 0), (0, -time % size)] + [(0, 0)] * (x.ndim - 2))
    )
    chunks = padded.map_tokens(lambda x: x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1))
    # Only the operands with token axes are scanned and mapped; the parameters are shared.
    leaves, tree = jax.tree.flatten(chunks)
    scanned = [new is not old for new, old in zip(leaves, jax.tree.leaves(inputs), strict=True)]
    axes = jax.tree.unflatten(tree, [0 if flag else None for flag in scanned])

    @jax.checkpoint
    def advance(state: Array, chunk: tuple[list[Array | None], Array]) -> tuple[Array, Array]:
        pieces, valid = chunk
        own = [leaf if piece is None else piece for leaf, piece in zip(leaves, pieces, strict=True)]
        each = jax.vmap(lambda x, state: formula(x, valid, state, rule), in_axes=(axes, 0))
        y, state = each(jax.tree.unflatten(tree, own), state)
        return state, y

    valid = (iota(time + -time % size) < time).reshape(-1, size)
    pieces = [leaf if flag else None for leaf, flag in zip(leaves, scanned, strict=True)]
    final, y = lax.scan(advance, float32(state), (pieces, valid))
    y = y.swapaxes(0, 1).reshape(len(state), -1, *y.shape[3:])
    return y[:, :time], final.astype(state.dtype)


def prefill(
    formula: ChunkFormula, inputs: Operands, pool: Array, batch: Batch, *, rule: Any
) -> tuple[Array, Array]:
    size = min(_chunk_size(inputs), batch.longest)

    def scan(y: Array, state: Array, first: Array, end: Array) -> tuple[Array, Array]:
        def advance(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            y, state = carry
            rows = first + i * size + iota(size)
            valid = rows < end
            output, state = formula(
                inputs.map_tokens(lambda x: take(x, rows, valid)), valid, state, rule
            )
            return put(y, rows, valid, output), state

        return repeat(cdiv(end - first, size), advance, (y, state))

    def serve(request: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        y, pool = carry
        (start, end), slots = batch.rows(request), batch.slots(request)
        state = float32(read_states(pool, slots))
        if batch.checkpoints:
            checkpoint = batch.checkpoint(request)
            pause = jnp.where(checkpoint.saves, checkpoint.row, start)
            y, state = scan(y, state, start, pause)
            pool, start = put(pool, checkpoint.slot, checkpoint.saves, state), pause
        y, state = scan(y, state, start, jnp.where(slots.live, end, start))
        return y, write_states(pool, slots, state)

    return repeat(batch.count, serve, (jnp.zeros_like(inputs.values), pool))


def _chunk_size(inputs: Operands) -> int:
    """A decay for each channel makes a chunk's work cubic, not square."""
    return 64 if inputs.step_sizes[1] == 1 else 16
