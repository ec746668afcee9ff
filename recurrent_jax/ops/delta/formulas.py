"""The delta rule over one token, one chunk and one device's part, in `jax.numpy`."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.backends import Implementation
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, widened
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.precision import may_reflect
from pallas_kernels.recurrence.step import Step
from recurrent_jax.ops.packed import einsum, keep
from recurrent_jax.ops.recurrence.segments import segment_sums
from recurrent_jax.ops.recurrence.tokenwise import repeat_heads
from recurrent_jax.ops.sequence import MeshAxis


def token(inputs: DeltaInputs, state: Array, rule: Rule) -> tuple[Array, Array, Step]:
    q, k, g, beta = _activate(inputs, rule)
    state *= jnp.exp(g)[..., None, :]
    update = beta[..., None] * (inputs.v - jnp.sum(state * k[..., None, :], axis=-1))
    state += update[..., None] * k[..., None, :]
    output = rule.scale * jnp.sum(state * q[..., None, :], axis=-1)
    return output, state, Step(update, rule.unit(inputs.k), jnp.exp(g))


def chunk(inputs: DeltaInputs, valid: Array, state: Array, rule: Rule) -> tuple[Array, Array]:
    """The maths of `pallas_kernels.delta`, with each difference of Γ taken before its exponential.

    Axes: h is heads, t and s tokens, c key channels, and v value channels.
    """
    # A reflection would add up the errors of TF32 products; see `pallas_kernels.delta.precision`.
    like = widened(inputs.v) if may_reflect(rule) else inputs.v
    q, k, g, beta = _activate(widened(inputs), rule)
    g = jnp.maximum(keep(valid, g), LOG2_DECAY_FLOOR / LOG2_E)
    q, k, v, g, beta = (x.swapaxes(0, 1) for x in (q, k, widened(like), g, keep(valid, beta)))
    sums, decay = jnp.cumsum(g, axis=1), jnp.exp(segment_sums(g))

    def with_keys(x: Array) -> Array:
        if inputs.per_channel:
            return jnp.sum(x[:, :, None] * k[:, None] * decay, axis=-1)
        return einsum("htc,hsc->hts", x, k, like=like) * decay[..., 0]

    def recall(x: Array) -> Array:
        return einsum("htc,hvc->htv", x * jnp.exp(sums), state, like=like)

    update = lax.linalg.triangular_solve(
        beta[..., None] * with_keys(k),
        beta[..., None] * (v - recall(k)),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    output = rule.scale * (recall(q) + einsum("hts,hsv->htv", with_keys(q), update, like=like))
    state = state * jnp.exp(sums[:, -1:]) + einsum(
        "hsv,hsc->hvc", update, k * decay[:, -1], like=like
    )
    return output.swapaxes(0, 1).astype(inputs.v.dtype), state


def across(
    run: Implementation, inputs: DeltaInputs, initial: Array, rule: Rule, axis: MeshAxis
) -> tuple[Array, Array]:
    """The state gains rows that start as the identity and get values of zero.

    They end as the part's transition, and their outputs are what each token reads of the state
    that enters it.
    """
    *leading, rows, columns = initial.shape
    identity = jnp.eye(rows + columns, columns, -rows, jnp.float32)
    padded = jnp.pad(inputs.v, [(0, 0)] * 3 + [(0, columns)])
    o, state = run(
        inputs._replace(v=padded), jnp.broadcast_to(identity, (*leading, *identity.shape))
    )
    (o, reads), (own, transition) = jnp.split(o, [rows], -1), jnp.split(state, [rows], -2)
    entering, final = axis.pass_states(
        initial, own, transition, partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    )
    added = einsum("bthc,bhvc->bthv", reads, entering, like=o)
    return (widened(o) + added).astype(o.dtype), final


def _activate(inputs: DeltaInputs, rule: Rule) -> tuple[Array, Array, Array, Array]:
    """q̂, k̂, g and β for each value head. A scalar g gets a last axis of 1."""
    q, k = (repeat_heads(rule.unit(x), inputs.v.shape[-2]) for x in (inputs.q, inputs.k))
    gate, a_log, bias = inputs.gate, inputs.A_log, inputs.dt_bias
    if not inputs.per_channel:
        return q, k, rule.log_decay(gate, a_log, bias)[..., None], rule.strength(inputs.beta)
    g = rule.log_decay(gate, None if a_log is None else a_log[:, None], bias)
    return q, k, g, rule.strength(inputs.beta)
