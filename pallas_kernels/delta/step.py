"""One token of the delta rule, for the kernels of `pallas_kernels.stepwise`."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta.inputs import Inputs, Rule
from pallas_kernels.maths import LOG2_E, exp2
from pallas_kernels.state_grid import Tile
from pallas_kernels.stepwise import Advance, Step
from pallas_kernels.tiles import load_f32


def load_token(inputs: Inputs, row: Array, real: Array, tile: Tile, rule: Rule) -> Advance:
    head, rows, columns = tile
    q, k = (
        load_f32(x, row, inputs.key_head(head), columns, where=real) for x in (inputs.q, inputs.k)
    )
    v = load_f32(inputs.v, row, head, rows, where=real)
    beta = load_f32(inputs.beta, row, head, where=real)
    gate = inputs.load_gate(row, head, columns, where=real)

    def advance(state: Array) -> tuple[Array, Array, Step]:
        key, decay = rule.unit(k), jnp.atleast_1d(exp2(LOG2_E * rule.log_decay(*gate)))
        state *= decay
        update = rule.strength(beta) * (v - jnp.sum(state * key, axis=1))
        state += update[:, None] * key
        return rule.scale * jnp.sum(state * rule.unit(q), axis=1), state, Step(update, key, decay)

    return advance
