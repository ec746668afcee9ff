"""The decode kernel of every recurrence: one token for each request.

    S ← S·diag(decay)
    S ← S + (value − erase·S key)·keyᵀ
    y = (S query + skip) ⊙ gate

The rows of S are independent, so a program reads some of them once, and writes them once.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.maths import fma
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.state_grid import StateGrid
from pallas_kernels.recurrence.step import LoadToken, Operands
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import fill_rows, load_f32, store, store_vector


def decode(
    load_token: LoadToken,
    inputs: Operands,
    pool: Float[Array, "slots heads rows columns"],
    batch: Batch,
    *,
    rule: Any,
    y: Array | None = None,
) -> tuple[Float[Array, "tokens heads rows"], Float[Array, "slots heads rows columns"]]:
    """Advances each request's state in the pool by one token. Returns the outputs and the pool.

    `rule` holds the family's static options. It is passed on to `load_token`, and its `family`
    names the kernel. Given the `y` of a prefill, it writes only its own requests' rows of that.
    """
    values, is_mixed = inputs.values, y is not None
    grid = StateGrid.of(batch, *pool.shape[1:], is_often_idle=is_mixed)

    def kernel(program: Array, inputs: Operands, batch: Batch, y: Ref, pool: Ref) -> None:
        worker, tile = grid.locate(program)
        head, rows, _ = tile

        def run(request: Array) -> None:
            (row, end), slots = batch.rows(request), batch.slots(request)
            state = load_f32(pool, slots.source, *tile, where=slots.resumes)
            token = load_token(inputs, row, slots.live, tile, rule)
            decayed = state * token.decay
            update = token.update(lambda: jnp.sum(decayed * token.key, axis=-1))
            state = fma(update[:, None], token.key, decayed)
            pool.finish_reads()
            store(pool, slots.target, *tile, value=state, where=slots.live)
            output = token.output(jnp.sum(state * token.query, axis=-1))
            output = jnp.where(slots.live, output, slots.blank)
            first = grid.first_row(program)
            store_vector(y, row, head, first=first, value=output, where=end > row)

        grid.for_each_request(worker, batch, run)
        if not is_mixed:
            fill_rows(y, batch.tokens, len(values), head, rows, worker=worker, workers=grid.workers)

    output = y if is_mixed else jax.ShapeDtypeStruct(values.shape, values.dtype)
    results = launch(
        kernel,
        name=f"{rule.family}_decode",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"y": output, "pool": pool},
        programs=grid.programs,
        warps=grid.warps,
    )
    return results["y"], results["pool"]
