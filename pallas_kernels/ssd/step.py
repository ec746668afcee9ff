"""One token of the Mamba-2 recurrence, for the kernels of `pallas_kernels.stepwise`."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.maths import silu
from pallas_kernels.ssd.inputs import Head, Inputs, StepSize
from pallas_kernels.state_grid import Tile
from pallas_kernels.stepwise import Advance, Step
from pallas_kernels.tiles import load_f32


def load_token(inputs: Inputs, row: Array, real: Array, tile: Tile, rule: StepSize) -> Advance:
    head, dims, columns = tile
    params = Head.load(inputs, head, dims)
    x = load_f32(inputs.x, row, head, dims, where=real)
    b = load_f32(inputs.B, row, params.group, columns, where=real)
    c = load_f32(inputs.C, row, params.group, columns, where=real)
    z = None if inputs.z is None else load_f32(inputs.z, row, head, dims, where=real)
    dt = load_f32(inputs.dt, row, head, where=real)

    def advance(state: Array) -> tuple[Array, Array, Step]:
        delta = rule(dt, params.dt_bias)
        step = Step(delta * x, b, jnp.exp(params.A * delta)[None])
        state = step.replay(state)
        output = jnp.sum(state * c, axis=1)
        if params.D is not None:
            output += params.D * x
        return output if z is None else output * silu(z), state, step

    return advance
