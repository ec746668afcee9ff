"""Any recurrence a token at a time, in float32: `reference`, and short steps on `xla`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.batch.table import Batch, owners
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import widened
from pallas_kernels.recurrence.step import Operands, Step
from recurrent_jax.ops.packed import (
    blank_output,
    keep,
    over_requests,
    put,
    read_states,
    take,
    write_states,
)

# (one token's operands, state, rule) → (output, state, step). Leading axes are separate requests.
TokenFormula: TypeAlias = Callable[[Any, Array, Any], tuple[Array, Array, Step]]


def dense(
    formula: TokenFormula,
    inputs: Operands,
    state: Array,
    starts: Array | None,
    valid: Array | None = None,
    *,
    rule: Any,
) -> tuple[Array, Array]:
    """Scans a dense batch. The state stays as it is at the times that are not `valid`."""

    def advance(state: Array, t: Array) -> tuple[Array, Array]:
        entering = state if starts is None else keep(~starts[:, t], state)
        y, leaving, _ = formula(widened(inputs.map_tokens(lambda x: x[:, t])), entering, rule)
        state = leaving if valid is None else jnp.where(valid[t], leaving, state)
        return state, y.astype(inputs.values.dtype)

    final, y = lax.scan(advance, widened(state), iota(inputs.values.shape[1]))
    return y.swapaxes(0, 1), final.astype(state.dtype)


def packed(
    formula: TokenFormula, inputs: Operands, pool: Array, batch: Batch, *, rule: Any
) -> tuple[Array, Array]:
    def advance(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        state, pool = carry
        request = owners(batch, row)
        (start, end), slots = batch.rows(request), batch.slots(request)
        state = jnp.where(row == start, widened(read_states(pool, slots)), state)
        token = inputs.map_tokens(lambda x: take(x, row, slots.live))
        y, state, _ = formula(widened(token), state, rule)
        if batch.checkpoints:
            checkpoint = batch.checkpoint(request)
            pool = put(pool, checkpoint.slot, checkpoint.saves & (row + 1 == checkpoint.row), state)
        pool = put(pool, slots.target, slots.live & (row + 1 == end), state)
        return (state, pool), jnp.where(slots.live, y, keep(row < end, slots.blank)).astype(
            inputs.values.dtype
        )

    blank = widened(jnp.zeros_like(pool[0]))
    (_, pool), y = lax.scan(advance, (blank, pool), iota(len(inputs.values)))
    return y, pool


def decode(
    formula: TokenFormula, inputs: Operands, pool: Array, batch: Batch, *, rule: Any
) -> tuple[Array, Array]:
    def serve(requests: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        y, pool = carry
        y, states, _ = _side_by_side(formula, inputs, y, pool, batch, requests, rule, steps=1)
        return y, write_states(pool, batch.slots(requests), states)

    return over_requests(batch, serve, (blank_output(batch, inputs.values), pool))


def verify(
    formula: TokenFormula, inputs: Operands, pool: Array, batch: Batch, *, rule: Any
) -> tuple[Array, Step]:
    window = batch.speculative_tokens

    def serve(requests: Array, carry: tuple[Array, Step]) -> tuple[Array, Step]:
        y, _, steps = _side_by_side(formula, inputs, carry[0], pool, batch, requests, rule, window)
        pairs = zip(carry[1], steps, strict=True)
        return y, Step(*(x.at[requests].set(new.swapaxes(0, 1), mode="drop") for x, new in pairs))

    (_, heads, rows, columns), (key_heads, decay_size) = pool.shape, inputs.record_sizes
    sizes = (heads, rows), (key_heads, columns), (heads, decay_size)
    blank = Step(*(jnp.zeros((batch.requests, window, *size), jnp.float32) for size in sizes))
    return over_requests(batch, serve, (blank_output(batch, inputs.values), blank))


def _side_by_side(
    formula: TokenFormula,
    inputs: Operands,
    y: Array,
    pool: Array,
    batch: Batch,
    requests: Array,
    rule: Any,
    steps: int,
) -> tuple[Array, Array, Step]:
    (start, end), slots = batch.rows(requests), batch.slots(requests)

    def advance(carry: tuple[Array, Array], t: Array) -> tuple[tuple[Array, Array], Step]:
        y, states = carry
        rows, real = start + t, slots.live & (start + t < end)
        token = widened(inputs.map_tokens(lambda x: take(x, rows, real)))
        output, states, step = formula(token, states, rule)
        return (put(y, rows, real, output), states), Step(*(keep(real, x) for x in step))

    carry = y, widened(read_states(pool, slots))
    (y, states), records = lax.scan(advance, carry, iota(steps))
    return y, states, records


def repeat_heads(x: Array, heads: int) -> Array:
    """Repeats each group of `[..., groups, size]` for its heads, to give `[..., heads, size]`."""
    members = heads // x.shape[-2]
    if members.bit_count() == 1 or x.shape[-2] == 1:
        return jnp.repeat(x, members, axis=-2)
    # On a GPU, XLA may pad `repeat`'s new axis to a power of two, and then merge in the padding.
    return x[..., np.arange(heads) // members, :]
