"""One token of the Mamba-2 recurrence, for the decode and verify kernels of `recurrence`."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.maths import silu
from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.recurrence.step import Token
from pallas_kernels.ssd.inputs import Head, SSDInputs, StepRule
from pallas_kernels.triton_lib.tiles import load_f32


def load_token(inputs: SSDInputs, row: Array, real: Array, tile: Tile, rule: StepRule) -> Token:
    """Loads the token at `row`, if it is `real`. C is its query, B its key, and Δ·x its value."""
    head, dims, columns = tile
    params = Head.load(inputs, head, dims)
    x = load_f32(inputs.x, row, head, dims, where=real)
    b, c = (load_f32(m, row, params.group, columns, where=real) for m in (inputs.B, inputs.C))
    delta = rule(load_f32(inputs.dt, row, head, where=real), params.dt_bias)
    return Token(
        query=c,
        key=b,
        decay=jnp.exp(params.A * delta),
        value=delta * x,
        skip=None if params.D is None else params.D * x,
        gate=None if inputs.z is None else silu(load_f32(inputs.z, row, head, dims, where=real)),
    )
