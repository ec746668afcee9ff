"""The state and its cotangent at the edges of every chunk: two scans, in opposite directions.

    S   = exp(a_last)·S₀ + Σₛ exp(a_last − aₛ)·Δₛ·xₛ Bₛᵀ
    dS₀ = exp(a_last)·dS + Σₜ exp(aₜ)·dyₜ Cₜᵀ

Neither needs the other, so they share a launch, and one long request fills twice the SMs. A program
takes one slice of one tile through one request, in one direction.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import first_tile
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, div, divide
from pallas_kernels.common.maths import exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.ssd.backward.tiling import Boundaries, ChunkTiling, StepSizes
from pallas_kernels.ssd.chunk import outer_sum
from pallas_kernels.ssd.inputs import SSDInputs
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import load, load_f32, span, store


def scan(
    tiling: ChunkTiling,
    inputs: SSDInputs,
    dy: Array,
    ends: tuple[Array, Array],
    batch: Batch,
    steps: StepSizes,
) -> tuple[Boundaries, Array]:
    """Returns the states at the chunks' edges, and the cotangent of the initial states.

    `ends` holds each request's initial state, and the cotangent of its final one.
    """
    heads, groups = inputs.x.shape[1], inputs.B.shape[1]
    tiles = heads * tiling.blocks

    def kernel(
        program: Array,
        inputs: SSDInputs,
        dy: Ref,
        ends: tuple[Ref, Ref],
        batch: Batch,
        steps: StepSizes,
        boundaries: Boundaries,
        d_initial: Ref,
    ) -> None:
        item, slice_number = divide(program, tiling.slices)
        item, number = divide(item, tiles)
        request, direction = divide(item, 2)
        request = batch.requests - 1 - request  # Schedulers put the long requests last.
        head, _part, dims = tiling.tile(0, number)
        group = div(head, heads // groups)
        columns = tiling.columns(slice_number)
        start, end = batch.rows(request)
        base = first_tile(request, start, tiling.chunk)
        count = cdiv(end - start, tiling.chunk)
        initial, d_final = ends

        def run(backwards: bool) -> Array:
            """Scans dS backwards or S forwards, and stores it before each chunk's step."""
            if backwards:
                origin, edges, row_ref, key_ref = d_final, boundaries.d_leaving, dy, inputs.C
            else:
                origin, edges, row_ref, key_ref = initial, boundaries.entering, inputs.x, inputs.B

            def locate(i: Array) -> Array:
                """Returns the request's chunk at step i. A step past the end repeats the last."""
                return jnp.maximum(count - 1 - i, 0) if backwards else jnp.minimum(i, count - 1)

            def load_steps(i: Array) -> tuple[Array, Array, Array]:
                """Loads a, Δ and a_last for step i."""
                place = base + jnp.maximum(locate(i), 0), head
                a, delta = (load(ref, *place, tiling.steps) for ref in (steps.a, steps.delta))
                return a, delta, load(steps.a, *place, tiling.chunk - 1)

            def advance(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                state, a, delta, last = carry
                following = load_steps(i + 1)  # Triton pipelines only the loads that feed a dot.
                tokens = span(start + locate(i) * tiling.chunk, tiling.chunk, end)
                store(edges, base + locate(i), head, dims, columns, value=state)
                rows = load(row_ref, tokens, head, dims)
                keys = load(key_ref, tokens, group, columns)
                weight = exp2(a) if backwards else exp2(last - a) * delta
                return exp2(last) * state + outer_sum(rows, weight, keys), *following

            zero = jnp.int32(0)
            state = load_f32(origin, request, head, dims, columns)
            state, *_ = lax.fori_loop(zero, count, advance, (state, *load_steps(zero)))
            return state

        @pl.when(direction == 0)
        def _() -> None:
            store(d_initial, request, head, dims, columns, value=run(backwards=True))

        @pl.when(direction == 1)
        def _() -> None:
            run(backwards=False)

    initial, _ = ends
    states = jax.ShapeDtypeStruct((tiling.chunks, *initial.shape[1:]), inputs.x.dtype)
    results = launch(
        kernel,
        name="ssd_boundaries",
        inputs={"inputs": inputs, "dy": dy, "ends": ends, "batch": batch, "steps": steps},
        outputs={
            "boundaries": Boundaries(entering=states, d_leaving=states),
            "d_initial": jax.ShapeDtypeStruct(initial.shape, initial.dtype),
        },
        programs=2 * batch.requests * tiles * tiling.slices,
        warps=4,
        stages=tiling.stages,
    )
    return results["boundaries"], results["d_initial"]
