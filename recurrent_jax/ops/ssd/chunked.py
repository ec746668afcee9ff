"""The Mamba-2 recurrence a chunk at a time, in `jax.numpy`: the `xla` backend.

The maths is that of `pallas_kernels.ssd.chunk`. One chunk is alive at a time, so time and memory
are linear in the tokens.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import Batch
from pallas_kernels.maths import LOG2_E
from pallas_kernels.ssd.inputs import LOG2_DECAY_FLOOR, Inputs, StepSize
from pallas_kernels.tiles import cdiv, iota
from recurrent_jax.ops import packed
from recurrent_jax.ops.packed import einsum, float32, keep, put, take
from recurrent_jax.ops.ssd.reference import skip_and_gate, step

_CHUNK = 64


def dense(inputs: Inputs, state: Array, *, step_size: StepSize) -> tuple[Array, Array]:
    time = inputs.x.shape[1]
    size = min(_CHUNK, time)
    valid = packed.split_time(jnp.ones(time, jnp.bool_), size)

    def sequence(tokens: tuple[Array | None, ...], state: Array) -> tuple[Array, Array]:
        @jax.checkpoint
        def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
            x, dt, b, c, z, valid = chunk
            y, state = _chunk(inputs._replace(x=x, dt=dt, B=b, C=c, z=z), valid, state, step_size)
            return state, y

        chunks = jax.tree.map(lambda x: packed.split_time(x, size), tokens)
        final, y = lax.scan(advance, float32(state), (*chunks, valid))
        return y.reshape(-1, *y.shape[2:])[:time], final.astype(state.dtype)

    return jax.vmap(sequence)((inputs.x, inputs.dt, inputs.B, inputs.C, inputs.z), state)


def prefill(
    inputs: Inputs, pool: Array, batch: Batch, *, step_size: StepSize
) -> tuple[Array, Array]:
    size = min(_CHUNK, batch.longest)

    def serve(request: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        y, pool = carry
        (start, end), slots = batch.rows(request), batch.slots(request)

        def advance(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            y, state = carry
            rows = start + i * size + iota(size)
            valid = rows < end
            chunk = inputs.map_tokens(lambda x: take(x, rows, valid))
            output, state = _chunk(chunk, valid, state, step_size)
            return put(y, rows, valid, output), state

        chunks = jnp.where(slots.live, cdiv(end - start, size), 0)
        y, state = packed.repeat(chunks, advance, (y, float32(packed.read_states(pool, slots))))
        return y, packed.write_states(pool, slots, state)

    return packed.repeat(batch.count, serve, (jnp.zeros_like(inputs.x), pool))


def decode(
    inputs: Inputs, pool: Array, batch: Batch, *, step_size: StepSize
) -> tuple[Array, Array]:
    requests = packed.every_request(batch)
    (rows, _), slots = batch.rows(requests), batch.slots(requests)
    tokens = inputs.map_tokens(lambda x: take(x, rows, slots.live))
    y, states = step(tokens, float32(packed.read_states(pool, slots)), step_size)
    y = put(jnp.zeros_like(inputs.x), rows, slots.live, y)
    return y, packed.write_states(pool, slots, states)


def _chunk(inputs: Inputs, valid: Array, state: Array, step_size: StepSize) -> tuple[Array, Array]:
    """Axes: t and s are tokens, g groups, h the heads of a group, p a head's dim, n the state's."""
    size, _, dim = inputs.x.shape
    groups = inputs.B.shape[1]
    x = inputs.x.reshape(size, groups, -1, dim)
    entering = state.reshape(groups, -1, *state.shape[1:])

    def by_head(v: Array) -> Array:
        return v.T.reshape(groups, -1, size)

    delta = keep(valid, step_size(inputs.dt, inputs.dt_bias))
    terms = jnp.maximum(float32(inputs.A) * delta, LOG2_DECAY_FLOOR / LOG2_E)
    a, delta = by_head(jnp.cumsum(terms, axis=0)), by_head(delta)
    causal = jnp.tri(size, dtype=jnp.bool_)
    decay = jnp.exp(jnp.where(causal, a[..., :, None] - a[..., None, :], -jnp.inf))
    weights = decay * delta[..., None, :]
    scores = einsum("tgn,sgn->gts", inputs.C, inputs.B, like=x)[:, None] * weights
    y = einsum("ghts,sghp->ghtp", jnp.where(causal, scores, 0), x, like=x)
    y += einsum("tgn,ghpn->ghtp", inputs.C, entering, like=x) * jnp.exp(a)[..., None]
    y = skip_and_gate(inputs, y.transpose(2, 0, 1, 3).reshape(inputs.x.shape))

    weighted = x.transpose(1, 2, 0, 3) * weights[..., -1, :, None]
    leaving = jnp.exp(a[..., -1, None, None]) * entering
    leaving += einsum("ghsp,sgn->ghpn", weighted, inputs.B, like=x)
    return y.astype(x.dtype), leaving.reshape(state.shape)
