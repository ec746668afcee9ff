"""The Triton attention kernel, after FlashAttention-2 (arXiv:2307.08691).

A program takes a tile of queries through the keys that it sees, with the online softmax of
`softmax`. Where requests can have long histories, it takes an item of a `schedule` instead: a tile
and a piece of its keys.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import AttentionCall, KeyBlock, Outputs, QueryTile, Tiling
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.attention.merge import merge
from pallas_kernels.attention.results import write_padding, write_partials, write_rows
from pallas_kernels.attention.schedule import ITEMS, Cut, Partials, Schedule
from pallas_kernels.attention.scheduler import make_schedule
from pallas_kernels.attention.softmax import attend
from pallas_kernels.batch.schedule import Lanes, Tiles, for_each
from pallas_kernels.batch.selection import Selection
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import divide
from pallas_kernels.triton_lib.launch import launch

_SPARE_WAVES = 2  # Each is a wave of programs, which is launched even if nothing is split.


def online(
    call: AttentionCall, tiling: Tiling, inputs: AttentionInputs, batch: Batch, outputs: Outputs
) -> Outputs:
    """Writes the batch's rows; see `forward.Kernel`."""
    allocates = isinstance(outputs.out, jax.ShapeDtypeStruct)
    tokens = min(call.tokens, batch.requests * batch.longest)
    if not allocates:  # It is a chunk of a larger batch, with a row of keys for each query.
        tokens = min(tokens, len(inputs.k))
    tiles = Tiles.of(batch, tokens, tiling.rows, call.group)
    programs = tiles.workers * call.kv_heads
    most_tiles = pl.cdiv(tokens * call.group, tiling.rows) + batch.requests
    has_program_each = tiles.per_request > 0 or most_tiles <= tiles.workers
    workers = tiling.resident * current_device().sm_count
    cut = Cut(call, tiling.rows, call.group, tiling.keys, workers, spare_waves=_SPARE_WAVES)

    # A selection's requests are alike, so enough of them fill the GPU as they are.
    is_full = isinstance(batch, Selection) and 2 * programs > current_device().sm_count
    schedule = partials = None
    if cut.may_split(inputs, batch) and not is_full:
        partials = cut.partials(inputs, batch)
        schedule = make_schedule(cut, batch, partials)
        most_items = programs * cut.most_blocks(inputs, batch)
        programs = min(programs + _SPARE_WAVES * workers, most_items)

    def kernel(
        program: Array,
        inputs: AttentionInputs,
        batch: Batch,
        schedule: Schedule | None,
        outputs: Outputs,
        partials: Partials,
    ) -> None:
        def whole_tiles() -> None:
            # Neighbouring programs take neighbouring tiles of one head, and share its keys in L2.
            kv_head, worker = divide(program, tiles.workers)

            def run(request: Array, first: Array) -> None:
                queries = QueryTile.locate(call, batch, request, kv_head, first, tiling.rows)
                low, high = call.mask.visible_range(queries.oldest, queries.newest, queries.keys)
                softmax = attend(call, tiling, inputs, batch, queries, low, high)
                write_rows(call, inputs, outputs, *queries.places, softmax)

            # Later tiles see more keys, so they start first.
            tiles.visit(batch, worker, run, backwards=True)

        def run_item(number: Array) -> None:
            assert schedule is not None
            item = cut.locate(schedule, batch, number, Lanes.of_tile(len(schedule.first_item)))
            queries = QueryTile.locate(
                call, batch, item.request, item.head_tile, item.first_row, tiling.rows
            )
            low, high = call.mask.visible_range(queries.oldest, queries.newest, queries.keys)
            first, end = item.key_range(KeyBlock.origin(batch, low, cut.keys), high, cut.keys)
            softmax = attend(call, tiling, inputs, batch, queries, jnp.maximum(low, first), end)
            token, head, valid = queries.places
            write_rows(call, inputs, outputs, token, head, valid & (item.pieces == 1), softmax)
            is_partial = valid & (item.pieces > 1)
            write_partials(call, partials, token + item.shift, head, is_partial, softmax)

        if schedule is None:
            whole_tiles()
        else:
            most = programs if has_program_each else None
            for_each(program, programs, schedule.counts[ITEMS], run_item, most)
        if allocates:
            write_padding(call, outputs, batch, program, programs)

    results = launch(
        kernel,
        name="attention_online",
        inputs={"inputs": inputs, "batch": batch, "schedule": schedule},
        outputs={"outputs": outputs, "partials": partials},
        programs=programs,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    outputs = Outputs(*results["outputs"])
    if schedule is None:
        return outputs
    return merge(cut, inputs, batch, schedule, results["partials"], outputs)
