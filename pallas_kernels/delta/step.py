"""One token of the delta rule, for the decode and verify kernels of `recurrence`."""

from jax import Array

from pallas_kernels.common.maths import LOG2_E, exp2
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.recurrence.step import Token
from pallas_kernels.triton_lib.tiles import load_f32


def load_token(inputs: DeltaInputs, row: Array, real: Array, tile: Tile, rule: Rule) -> Token:
    """Loads and activates one row's operands, for a tile of the state. It reads only if `real`."""
    head, rows, columns = tile
    q = load_f32(inputs.q, row, inputs.key_head(head), columns, where=real)
    k = load_f32(inputs.k, row, inputs.key_head(head), columns, where=real)
    v = load_f32(inputs.v, row, head, rows, where=real)
    beta = rule.strength(load_f32(inputs.beta, row, head, where=real))
    g = rule.log_decay(*inputs.load_gate(row, head, columns, where=real))
    decay = exp2(LOG2_E * g)
    return Token(rule.scale * rule.unit(q), rule.unit(k), decay, value=beta * v, erase=beta)
