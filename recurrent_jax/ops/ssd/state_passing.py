"""State passing: the sequential stage of the staged SSD form."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from pallas_kernels.common.maths import widened
from pallas_kernels.ssd.backends import STATE_PASSING
from recurrent_jax.ops.checks import Shapes, float_dtype
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.packed import keep
from recurrent_jax.ops.ssd.docstrings import SSD
from recurrent_jax.ops.varying import vary
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import Ints, device_vector, first_where, integer_array, is_traced


@documented(SSD)
def ssd_state_passing(
    states: Float[Array, "chunks heads size"],
    dA_cumsum: Float[Array, "heads chunks chunk_size"],
    seq_idx: Int[Array, " chunks"] | Ints,
    *,
    initial_state: Float[Array, "sequences heads size"] | None = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Float[Array, "chunks heads size"]:
    """Carries a state from chunk to chunk: s ← exp(dA_cumsum[h, c, −1])·s + states[c].

    This is the sequential stage of vLLM's staged Mamba-2, for callers who build the other stages
    themselves; `ssd_prefill` does not need it. It is differentiable.

    $dtypes

    Args:
        states: `[chunks, heads, size]`: each chunk's own contribution, with a head's dim and state
            flattened into `size`.
        dA_cumsum: `[heads, chunks, chunk_size]`: the running sums of A·Δ in each chunk. Only the
            last column is read, so a short chunk repeats its last sum.
        seq_idx: Integers `[chunks]`: each chunk's sequence, as `plan_chunks` gives it. Wherever it
            changes, s restarts from that sequence's initial state. A negative entry is padding, and
            gives zeros.
        initial_state: `[sequences, heads, size]`. Zeros by default. A `seq_idx` past its end is
            refused, or gives NaN if it is traced.
        out_dtype: The result's dtype; that of `states` by default. s itself is carried in float32.
        $backend

    Returns:
        `[chunks, heads, size]`: the state after each chunk.

    $paper
    """
    shapes = Shapes()
    states = shapes.array("states", states, "chunks heads size")
    sums = shapes.array("dA_cumsum", dA_cumsum, "heads chunks chunk_size")
    initial = shapes.optional("initial_state", initial_state, "sequences heads size")
    if not is_traced(seq_idx):
        known = integer_array("seq_idx", seq_idx, 1)
        sequences = 2**31 if initial is None else len(initial)
        if (i := first_where(known >= sequences)) is not None:
            raise ValueError(f"seq_idx[{i}] is {known[i]}, but there are {sequences} sequences")
    owners = device_vector("seq_idx", seq_idx, len(states), "the chunks of states")
    dtype = states.dtype if out_dtype is None else float_dtype("out_dtype", out_dtype)
    out: Array = _OP(backend, states, sums, owners, initial, out_dtype=dtype)
    return out


def _formula(
    states: Array, sums: Array, owners: Array, initial: Array | None, *, out_dtype: DTypeLike
) -> Array:
    zeros = jnp.zeros(states.shape[1:], jnp.float32)

    def advance(carry: Any, chunk: tuple[Array, Array, Array]) -> tuple[Any, Array]:
        state, previous = carry
        new, log_decay, owner = chunk
        start = zeros if initial is None else jnp.take(initial, owner, axis=0, mode="fill")
        state = jnp.where(owner != previous, widened(start), state)
        state = jnp.exp(widened(log_decay))[:, None] * state + new
        return (state, owner), keep(owner >= 0, state).astype(out_dtype)

    blank = vary((zeros, jnp.int32(-1)), like=states)
    return lax.scan(advance, blank, (states, sums[..., -1].T, owners))[1]


_OP = Op("ssd_state_passing", _formula, _formula, STATE_PASSING, derivative=_formula)
