"""Attention for requests of many queries, after FlashAttention-2 (arXiv:2307.08691).

The grid is (KV head, worker). A program takes each of its tiles of queries through the keys that
the tile sees, with the online softmax of `softmax`.
"""

import jax
from jax import Array

from pallas_kernels.attention.call import AttentionCall, Outputs, QueryTile, Tiling
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.attention.results import write_padding, write_rows
from pallas_kernels.attention.softmax import attend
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
    """Writes the rows of requests with at least `shortest` queries; see `forward.Prefill`."""
    allocates = isinstance(outputs.out, jax.ShapeDtypeStruct)
    tokens = min(call.tokens, batch.requests * batch.longest)
    if not allocates:  # It is a chunk of a larger batch, with a row of keys for each query.
        tokens = min(tokens, len(inputs.k))
    tiles = Tiles.of(batch, tokens, tiling.rows, call.group)
    programs = tiles.workers * call.kv_heads

    def kernel(program: Array, inputs: AttentionInputs, batch: Batch, outputs: Outputs) -> None:
        # Neighbouring programs take neighbouring tiles of one head, and share its keys in L2.
        kv_head, worker = divide(program, tiles.workers)

        def run(request: Array, first: Array) -> None:
            queries = QueryTile.locate(call, batch, request, kv_head, first, tiling.rows)
            low, high = call.mask.visible_range(queries.oldest, queries.newest, queries.keys)
            softmax = attend(call, tiling, inputs, batch, queries, low, high)
            write_rows(call, outputs, queries.token, queries.head, queries.valid, softmax)

        # Later tiles see more keys, so they start first.
        tiles.visit(batch, worker, run, shortest=shortest, backwards=True)
        if allocates:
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
