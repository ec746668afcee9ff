"""One step of the Mamba-2 recurrence for each request, in place in the pool."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.batch import Batch
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import silu
from pallas_kernels.schedule import fill_rows
from pallas_kernels.ssd.inputs import Head, Inputs, StepSize
from pallas_kernels.state_grid import StateGrid
from pallas_kernels.tiles import finish_reads, load_f32, store


def decode(
    inputs: Inputs,
    pool: Float[Array, "slots heads dim state"],
    batch: Batch,
    *,
    step_size: StepSize,
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "slots heads dim state"]]:
    tokens, heads, dim = inputs.x.shape
    state_size = pool.shape[-1]
    grid = StateGrid.of(batch, heads, dim, state_size)

    def kernel(program: Array, inputs: Inputs, batch: Batch, y: Ref, pool: Ref) -> None:
        lane, head, dims, columns = grid.locate(program)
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

        grid.for_each_request(lane, batch, run)
        fill_rows(y, batch.tokens, tokens, head, dims, lane=lane, lanes=grid.lanes)

    results = launch(
        kernel,
        name="ssd_decode",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"y": jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype), "pool": pool},
        programs=grid.programs,
        warps=4,
    )
    return results["y"], results["pool"]
