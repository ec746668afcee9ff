"""One token of the delta rule, for the kernels of `pallas_kernels.stepwise`."""

from jax import Array

from pallas_kernels.common.maths import LOG2_E, exp2
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.recurrence.step import Token
from pallas_kernels.triton_lib.tiles import load_f32


def load_token(inputs: DeltaInputs, row: Array, real: Array, tile: Tile, rule: Rule) -> Token:
    head, rows, columns = tile
    q, k = (
        load_f32(x, row, inputs.key_head(head), columns, where=real) for x in (inputs.q, inputs.k)
    )
    v = load_f32(inputs.v, row, head, rows, where=real)
    beta = rule.strength(load_f32(inputs.beta, row, head, where=real))
    g = rule.log_decay(*inputs.load_gate(row, head, columns, where=real))
    decay = exp2(LOG2_E * g)
    return Token(rule.scale * rule.unit(q), rule.unit(k), decay, value=beta * v, erase=beta)
