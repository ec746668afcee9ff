"""Any recurrence a chunk at a time, in `jax.numpy`: the `xla` backend.

One chunk is alive at a time, so time and memory are linear in the tokens. Gradients recompute it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, iota
from pallas_kernels.common.maths import widened
from pallas_kernels.recurrence.step import Operands
from recurrent_jax.ops.packed import (
    RequestTiles,
    blank_output,
    every_request,
    has_tokens,
    keep,
    put,
    read_states,
    repeat,
    scan_some,
    split_time,
    take,
    write_states,
)
from recurrent_jax.ops.recurrence import tokenwise

# (one chunk's operands, which of its rows exist, state, rule) → (output, state).
ChunkFormula: TypeAlias = Callable[[Any, Array, Array, Any], tuple[Array, Array]]


def dense(
    formula: ChunkFormula,
    token: tokenwise.TokenFormula,
    inputs: Operands,
    state: Array,
    starts: Array | None,
    *,
    rule: Any,
) -> tuple[Array, Array]:
    """Scans a dense batch. A chunk inside which any document starts runs a token at a time.

    Masking the chunk's products would not do, since 0 × NaN would pass from one to the next.
    """
    time = inputs.values.shape[1]
    size = min(_chunk_size(inputs), time)
    split = jax.vmap(lambda x: split_time(x, size), out_axes=1)
    valid = (iota(time + -time % size) < time).reshape(-1, size)
    axes = jax.tree.map(lambda scanned: 0 if scanned else None, has_tokens(inputs))

    @jax.checkpoint
    def advance(state: Array, chunk: Operands, more: tuple[Array, Any]) -> tuple[Array, Array]:
        valid, starts = more
        whole = jax.vmap(lambda x, state: formula(x, valid, state, rule), in_axes=(axes, 0))
        if starts is None:
            y, state = whole(chunk, state)
        else:
            singly = functools.partial(
                tokenwise.dense, token, starts=starts, valid=valid, rule=rule
            )
            y, state = lax.cond(
                starts[:, 1:].any(), singly, whole, chunk, keep(~starts[:, 0], state)
            )
        return state, y

    more = valid, None if starts is None else split(starts)
    final, y = _scan(advance, widened(state), inputs.map_tokens(split), more)
    y = y.swapaxes(0, 1).reshape(len(state), -1, *y.shape[3:])
    return y[:, :time], final.astype(state.dtype)


def documents(
    formula: ChunkFormula, inputs: Operands, states: Array, batch: Batch, *, rule: Any
) -> tuple[Array, Array]:
    """Computes `prefill` with a state for each request, in a form that reverse mode can take.

    The states are gathered and picked outside the loop. Inside it, the derivative of each look-up
    would cost as much as all the states.
    """
    tiling = RequestTiles.of(batch, len(inputs.values), min(_chunk_size(inputs), batch.longest))
    starts = tiling.valid[:, 0] & (tiling.rows[:, 0] == batch.rows(tiling.request)[0])
    pick = jax.checkpoint(take)  # Otherwise its mask, as large as the states, is saved.
    initial = widened(pick(states, tiling.request, starts))

    def advance(state: Array, chunk: Operands, more: tuple[Array, ...]) -> tuple[Array, Any]:
        valid, starts, initial = more
        state = lax.select(starts | ~valid[0], initial, state)
        y, state = jax.checkpoint(formula, static_argnums=3)(chunk, valid, state, rule)
        return state, (y, state.astype(states.dtype))

    chunks = inputs.map_tokens(tiling.split)
    _, (y, leaving) = _scan(advance, initial[0], chunks, (tiling.valid, starts, initial))
    start, end = batch.rows(every_request(batch))
    last = tiling.places[end - 1] // tiling.rows.shape[1]
    return tiling.join(y), pick(leaving, last, end > start) + keep(end == start, states)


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
        state = widened(read_states(pool, slots))
        if batch.checkpoints:
            checkpoint = batch.checkpoint(request)
            pause = jnp.where(checkpoint.saves, checkpoint.row, start)
            y, state = scan(y, state, start, pause)
            pool, start = put(pool, checkpoint.slot, checkpoint.saves, state), pause
        y, state = scan(y, state, start, jnp.where(slots.live, end, start))
        return y, write_states(pool, slots, state)

    return repeat(batch.count, serve, (blank_output(batch, inputs.values), pool))


def _scan(advance: Callable[..., Any], state: Array, chunks: Any, more: Any) -> tuple[Array, Any]:
    """Scans the operands that have token axes, and `more`."""
    scanned = has_tokens(chunks), jax.tree.map(lambda _: True, more)
    return scan_some(lambda state, own: advance(state, *own), state, (chunks, more), scanned)


def _chunk_size(inputs: Operands) -> int:
    """Takes shorter chunks with a decay for each channel, whose work is cubic and not square."""
    return 64 if inputs.record_sizes[1] == 1 else 16
