"""The Mamba-2 recurrence over one token, one chunk and one device's part, in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.backends import Implementation
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, widened
from pallas_kernels.recurrence.step import Step
from pallas_kernels.ssd.inputs import SSDInputs, StepRule, decay_rate
from recurrent_jax.ops.packed import einsum, keep
from recurrent_jax.ops.recurrence.segments import segment_sums
from recurrent_jax.ops.recurrence.tokenwise import repeat_heads
from recurrent_jax.ops.sequence import MeshAxis


def token(inputs: SSDInputs, state: Array, rule: StepRule) -> tuple[Array, Array, Step]:
    b, c = (repeat_heads(x, len(inputs.A))[..., None, :] for x in (inputs.B, inputs.C))
    delta = rule(inputs.dt, inputs.dt_bias)
    update, decay = delta[..., None] * inputs.x, jnp.exp(decay_rate(inputs.A) * delta)[..., None]
    state = decay[..., None] * state + update[..., None] * b
    return _skip_and_gate(inputs, jnp.sum(state * c, axis=-1)), state, Step(update, inputs.B, decay)


def chunk(inputs: SSDInputs, valid: Array, state: Array, rule: StepRule) -> tuple[Array, Array]:
    """The maths of `pallas_kernels.ssd.chunk`.

    Axes: t and s are tokens, g groups, h the heads of a group, p a head's dim, n the state's.
    """
    size, _, dim = inputs.x.shape
    groups = inputs.B.shape[1]
    x = inputs.x.reshape(size, groups, -1, dim)
    entering = state.reshape(groups, -1, *state.shape[1:])

    def by_head(v: Array) -> Array:
        return v.T.reshape(groups, -1, size)

    delta = keep(valid, rule(inputs.dt, inputs.dt_bias))
    terms = jnp.maximum(decay_rate(inputs.A) * delta, LOG2_DECAY_FLOOR / LOG2_E)
    a, delta = by_head(jnp.cumsum(terms, axis=0)), by_head(delta)
    causal = jnp.tri(size, dtype=jnp.bool_)
    decay = jnp.exp(segment_sums(terms.T[..., None])).reshape(groups, -1, size, size)
    weights = decay * delta[..., None, :]
    scores = einsum("tgn,sgn->gts", inputs.C, inputs.B, like=x)[:, None] * weights
    y = einsum("ghts,sghp->ghtp", jnp.where(causal, scores, 0), x, like=x)
    y += einsum("tgn,ghpn->ghtp", inputs.C, entering, like=x) * jnp.exp(a)[..., None]
    y = _skip_and_gate(inputs, y.transpose(2, 0, 1, 3).reshape(inputs.x.shape))

    weighted = x.transpose(1, 2, 0, 3) * weights[..., -1, :, None]
    leaving = jnp.exp(a[..., -1, None, None]) * entering
    leaving += einsum("ghsp,sgn->ghpn", weighted, inputs.B, like=x)
    return y.astype(x.dtype), leaving.reshape(state.shape)


def across(
    run: Implementation, inputs: SSDInputs, initial: Array, rule: StepRule, axis: MeshAxis
) -> tuple[Array, Array]:
    """The state S that enters this part adds exp(Σ_{s≤t} A·Δₛ)·S Cₜ to token t, before the gate."""
    y, own = run(inputs, jnp.zeros_like(initial))
    decay = jnp.exp(decay_rate(inputs.A) * jnp.cumsum(rule(inputs.dt, inputs.dt_bias), axis=1))
    entering, final = axis.pass_states(initial, own, decay[:, -1, :, None, None], jnp.multiply)
    grouped = entering.reshape(len(y), inputs.C.shape[2], -1, *entering.shape[2:])
    recalled = einsum("btgn,bghpn->btghp", inputs.C, grouped, like=y).reshape(y.shape)
    added = _skip_and_gate(inputs._replace(D=None), decay[..., None] * recalled)
    return (widened(y) + added).astype(y.dtype), final


def _skip_and_gate(inputs: SSDInputs, y: Array) -> Array:
    """(y + D ⊙ x) ⊙ silu(z)."""
    x, skip, gate = widened((inputs.x, inputs.D, inputs.z))
    if skip is not None:
        y += skip.reshape(len(skip), -1) * x
    return y if gate is None else y * jax.nn.silu(gate)
