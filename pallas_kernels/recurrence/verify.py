"""RecoverSSM's verify, for any recurrence: a few tokens' outputs from one read of the state.

The state S₀ is never advanced. A first kernel, in `probes`, finds all that does not depend on it,
once for each head. The kernel here can then give each thread many columns of S₀, which leaves few
sums to take across threads. Its program is one warp, which takes some rows of one head through each
of its worker's requests, by the formulas of `drafts`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import Index, divide, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.drafts import FOLDED_ROWS, Drafts, Share
from pallas_kernels.recurrence.probes import UNROLLED_TOKENS, StateProbes, by_token, find_probes
from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.recurrence.step import LoadToken, Operands, Step, Token
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, store

# The elements of S₀ that a program works on at a time. A loop holds only one token's probes, which
# leaves registers for more rows.
_UNROLLED_ELEMENTS, _LOOPED_ELEMENTS = 1024, 2048
_SLICES = 4  # A tile's columns are cut into so many slices.
_BUSY_PROGRAMS_PER_SM = 16  # So many keep an SM busy.
_MOST_PROGRAMS_PER_SM = 128  # This bounds the size of the grid.


class _Tiling(NamedTuple):
    slice_columns: int
    tile_rows: int
    program_rows: int

    @classmethod
    def of(cls, batch: Batch, heads: int, height: int, width: int) -> "_Tiling":
        """Gives a program from 2 to 16 tiles, and few if more would leave SMs idle."""
        elements, slice_columns = _UNROLLED_ELEMENTS, tile_size(width, least=_SLICES) // _SLICES
        if batch.speculative_tokens > UNROLLED_TOKENS:  # The updates then make one more slice.
            elements = _LOOPED_ELEMENTS
            slice_columns = tile_size(batch.speculative_tokens, least=slice_columns)
        most_rows = max(FOLDED_ROWS, elements // tile_size(width, least=slice_columns))
        tile_rows = tile_size(height, least=FOLDED_ROWS, most=most_rows)
        busy_programs = _BUSY_PROGRAMS_PER_SM * current_device().sm_count
        tiles = tile_size(
            batch.requests * heads * height // (tile_rows * busy_programs), least=2, most=16
        )
        return cls(
            slice_columns=slice_columns,
            tile_rows=tile_rows,
            program_rows=tile_size(height, least=tile_rows, most=tile_rows * tiles),
        )


def verify(
    load_token: LoadToken,
    inputs: Operands,
    pool: Float[Array, "slots heads rows columns"],
    batch: Batch,
    *,
    rule: Any,
) -> tuple[Float[Array, "tokens heads rows"], Step]:
    """Returns the speculative requests' outputs, and each token's record. Unused records are zeros.

    `rule` holds the family's static options. It is passed on to `load_token`, its `family` names
    the kernels, and its `erases` says whether an update depends on the state.
    """
    values, window = inputs.values, batch.speculative_tokens
    _, heads, height, width = pool.shape
    slice_columns, tile_rows, program_rows = _Tiling.of(batch, heads, height, width)
    blocks = pl.cdiv(height, program_rows)
    workers = count_workers(batch.requests, heads * blocks, _MOST_PROGRAMS_PER_SM)

    def kernel(
        program: Array,
        inputs: Operands,
        batch: Batch,
        pool: Ref,
        probes: StateProbes,
        y: Ref,
        updates: Ref,
    ) -> None:
        worker, rest = divide(program, heads * blocks)
        head, number = divide(rest, blocks)
        all_rows = block(number, program_rows, height)
        first = number * program_rows
        stop = jnp.minimum((number + 1) * program_rows, height)

        slices = [block(i, slice_columns, width) for i in range(pl.cdiv(width, slice_columns))]
        share = Share.of(head, (first, stop), tile_rows, slices)

        def run(request: Array) -> None:
            start, end = batch.rows(request)
            slots = batch.slots(request)

            def token(t: Index, tile: Tile) -> Token:
                return load_token(inputs, start + t, start + t < end, tile, rule)

            def save(t: Index, rows: Axis, output: Array, update: Array) -> None:
                store(y, start + t, head, rows, value=output, where=start + t < end)
                store(updates, request, t, head, rows, value=jnp.where(start + t < end, update, 0))

            drafts = Drafts(share, request, slots, pool, probes, token, save)
            (drafts.run_unrolled if window <= UNROLLED_TOKENS else drafts.run_looped)()

            @pl.when(~slots.live)
            def _() -> None:
                fill_rows(y, start, end, head, all_rows, value=batch.blank(request))
                for t in range(window):
                    store(updates, request, t, head, all_rows, value=0)

        for_each(worker, workers, batch.requests, run, most=batch.requests)
        fill_rows(y, batch.tokens, len(values), head, all_rows, worker=worker, workers=workers)

    probes, keys, decays = find_probes(load_token, inputs, batch, rule, heads, width)
    results = launch(
        kernel,
        name=f"{rule.family}_verify",
        inputs={"inputs": inputs, "batch": batch, "pool": pool, "probes": probes},
        outputs={
            "y": jax.ShapeDtypeStruct(values.shape, values.dtype),
            "updates": by_token(batch, heads, height),
        },
        programs=workers * heads * blocks,
        warps=1,
    )
    return results["y"], Step(update=results["updates"], key=keys, decay=decays)
