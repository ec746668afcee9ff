"""Attention for requests of many queries: a program takes a tile of queries through its keys."""

import jax
from jax import Array

from pallas_kernels.attention.call import Attention, Outputs, Queries, Tiling
from pallas_kernels.attention.core import attend, write, write_padding
from pallas_kernels.attention.problem import Inputs
from pallas_kernels.batch import Batch
from pallas_kernels.launch import launch
from pallas_kernels.schedule import Tiles
from pallas_kernels.tiles import divide


def prefill(
    call: Attention, tiling: Tiling, inputs: Inputs, batch: Batch, outputs: Outputs, shortest: int
) -> Outputs:
    """Writes the rows of requests with at least `shortest` queries; and in new outputs, padding."""
    fresh = isinstance(outputs.out, jax.ShapeDtypeStruct)
    tokens = min(call.tokens, batch.requests * batch.longest)
    if not fresh:  # One chunk of a larger batch, with a row of keys for each of its queries.
        tokens = min(tokens, len(inputs.k))
    tiles = Tiles.of(batch, tokens, tiling.rows, call.group)
    programs = tiles.lanes * call.kv_heads

    def kernel(program: Array, inputs: Inputs, batch: Batch, outputs: Outputs) -> None:
        # Neighbouring programs take neighbouring tiles of one head, and share its keys in L2.
        kv_head, lane = divide(program, tiles.lanes)

        def run(request: Array, first: Array) -> None:
            queries = Queries.locate(call, batch, request, kv_head, first, tiling.rows)
            low, high = call.mask.reach(queries.oldest, queries.newest, queries.keys)
            result = attend(call, tiling, inputs, batch, queries, low, high)
            write(call, outputs, queries.token, queries.head, queries.valid, result)

        # Later tiles see more keys, so they start first.
        tiles.visit(batch, lane, run, shortest=shortest, backwards=True)
        if fresh:
            write_padding(call, outputs, batch, program, programs)

    results = launch(
        kernel,
        name="attention_prefill",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"outputs": outputs},
        programs=programs,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return Outputs(*results["outputs"])
