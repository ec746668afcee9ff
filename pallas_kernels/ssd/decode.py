"""One step of the Mamba-2 recurrence for each request, in place in the pool."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch import Batch
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import silu
from pallas_kernels.schedule import count_lanes, fill_rows, for_each
from pallas_kernels.ssd.inputs import Head, Inputs, StepSize
from pallas_kernels.tiles import block, divide, finish_reads, load_f32, store, tile_size


@dataclasses.dataclass(frozen=True)
class Config:
    elements: int = 4096  # Of the state, in one tile.
    warps: int = 4
    programs_per_core: int = 32


def decode(
    inputs: Inputs,
    pool: Float[Array, "slots heads dim state"],
    batch: Batch,
    *,
    step_size: StepSize,
    config: Config = Config(),
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "slots heads dim state"]]:
    tokens, heads, dim = inputs.x.shape
    state_size = pool.shape[-1]
    width = tile_size(state_size)
    height = tile_size(dim, most=config.elements // width)
    blocks = pl.cdiv(dim, height)
    lanes = count_lanes(batch.requests, heads * blocks, config.programs_per_core)

    def kernel(program: Array, inputs: Inputs, batch: Batch, y: Ref, pool: Ref) -> None:
        lane, rest = divide(program, heads * blocks)
        head, number = divide(rest, blocks)
        dims, columns = block(number, height, dim), block(0, width, state_size)
        params = Head.load(inputs, head, dims)

        def run(request: Array) -> None:
            row, end = batch.rows(request)
            slots = batch.slots(request)
            live = slots.live
            state = load_f32(pool, slots.source, head, dims, columns, where=slots.resumes)
            x = load_f32(inputs.x, row, head, dims, where=live)
            b = load_f32(inputs.B, row, params.group, columns, where=live)
            c = load_f32(inputs.C, row, params.group, columns, where=live)
            delta = step_size(load_f32(inputs.dt, row, head, where=live), params.dt_bias)

            state = jnp.exp(params.A * delta) * state + (delta * x)[:, None] * b
            output = jnp.sum(state * c, axis=1)
            if params.D is not None:
                output += params.D * x
            if inputs.z is not None:
                output *= silu(load_f32(inputs.z, row, head, dims, where=live))
            finish_reads()
            store(pool, slots.target, head, dims, columns, value=state, where=live)
            store(y, row, head, dims, value=jnp.where(live, output, 0), where=end > row)

        for_each(lane, lanes, batch.count, run)
        fill_rows(y, batch.tokens, tokens, head, dims, lane=lane, lanes=lanes)

    results = launch(
        kernel,
        name="ssd_decode",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"y": jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype), "pool": pool},
        programs=lanes * heads * blocks,
        warps=config.warps,
    )
    return results["y"], results["pool"]
