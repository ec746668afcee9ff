"""Attention for requests of many queries: a program takes a tile of queries through its keys."""

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.attention.core import (
    Attention,
    Outputs,
    Queries,
    Tiling,
    attend,
    write,
    write_padding,
)
from pallas_kernels.attention.problem import Inputs
from pallas_kernels.batch import Batch
from pallas_kernels.launch import launch
from pallas_kernels.schedule import count_tiles, find_tile, for_each, tile_lanes
from pallas_kernels.tiles import divide


def prefill(
    call: Attention, tiling: Tiling, inputs: Inputs, batch: Batch, outputs: Outputs, shortest: int
) -> Outputs:
    """Writes the rows of requests with at least `shortest` queries, and the padding rows."""
    lanes = tile_lanes(pl.cdiv(call.tokens * call.group, tiling.rows), batch.requests)

    def kernel(program: Array, inputs: Inputs, batch: Batch, outputs: Outputs) -> None:
        # Neighbouring programs take neighbouring tiles of one head, and share its keys in L2.
        kv_head, lane = divide(program, lanes)
        items = count_tiles(batch, tiling.rows, call.group)

        def run(item: Array) -> None:
            # Later tiles see more keys, so they start first.
            request, tile = find_tile(batch, items - 1 - item, tiling.rows, call.group)
            start, end = batch.rows(request)
            first = tile * tiling.rows

            @pl.when((end - start >= shortest) & (first < (end - start) * call.group))
            def _() -> None:
                queries = Queries.locate(call, batch, request, kv_head, first, tiling.rows)
                low, high = call.mask.reach(queries.oldest, queries.newest, queries.keys)
                result = attend(call, tiling, inputs, batch, queries, low, high)
                write(call, outputs, queries.token, queries.head, queries.valid, result)

        for_each(lane, lanes, items, run)
        write_padding(call, outputs, batch, program, lanes * call.kv_heads)

    results = launch(
        kernel,
        name="attention_prefill",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"outputs": outputs},
        programs=lanes * call.kv_heads,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return Outputs(*results["outputs"])
