"""Attention for requests of many queries: a program takes a tile of queries through its keys."""

import jax
from jax import Array

from pallas_kernels.attention.call import AttentionCall, Outputs, QueryTile, Tiling
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.attention.softmax import attend, write, write_padding
from pallas_kernels.batch.schedule import Tiles
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide
from pallas_kernels.triton_lib.launch import launch


def prefill(
    call: AttentionCall,
    tiling: Tiling,
    inputs: AttentionInputs,
    batch: Batch,
    outputs: Outputs,
    shortest: int,
) -> Outputs:
    """Writes the rows of requests with at least `shortest` queries; and in new outputs, padding."""
    fresh = isinstance(outputs.out, jax.ShapeDtypeStruct)
    tokens = min(call.tokens, batch.requests * batch.longest)
    if not fresh:  # One chunk of a larger batch, with a row of keys for each of its queries.
        tokens = min(tokens, len(inputs.k))
    tiles = Tiles.of(batch, tokens, tiling.rows, call.group)
    programs = tiles.workers * call.kv_heads

    def kernel(program: Array, inputs: AttentionInputs, batch: Batch, outputs: Outputs) -> None:
        # Neighbouring programs take neighbouring tiles of one head, and share its keys in L2.
        kv_head, worker = divide(program, tiles.workers)

        def run(request: Array, first: Array) -> None:
            queries = QueryTile.locate(call, batch, request, kv_head, first, tiling.rows)
            low, high = call.mask.reach(queries.oldest, queries.newest, queries.keys)
            result = attend(call, tiling, inputs, batch, queries, low, high)
            write(call, outputs, queries.token, queries.head, queries.valid, result)

        # Later tiles see more keys, so they start first.
        tiles.visit(batch, worker, run, shortest=shortest, backwards=True)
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
