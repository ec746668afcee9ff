"""Mamba-2 prefill: one fused kernel scans each request and head, from slot to slot.

A long request is cut into pieces (`recurrence.split`), whose effects a lighter kernel finds first.
Both run `ssd.chunk`, and a program holds some rows of one head's state in its registers.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.checkpoint import scan_and_store
from pallas_kernels.recurrence.split.join import Effects, Split, join
from pallas_kernels.recurrence.split.pieces import (
    FORWARDS,
    Pieces,
    count_spans,
    cut,
    find_span,
    most_spans,
)
from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.ssd.chunk import Slice, scan
from pallas_kernels.ssd.inputs import MAX_STATE, SSDInputs, StepRule
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, fill_rows, store

_RESIDENT_PROGRAMS = 2  # One SM runs so many at once.
_PROGRAMS_PER_SM = 32  # This bounds the size of the grid.


@dataclasses.dataclass(frozen=True)
class PrefillTiling:
    chunk: int  # The tokens in one step of the scan.
    dims: int  # The most rows of the state in one tile.
    warps: int
    stages: int  # The depth of Triton's pipeline of loads.
    columns: int = MAX_STATE  # The most columns in one tile. A wider state is scanned in slices.


def choose_tiling(inputs: SSDInputs) -> PrefillTiling:
    """The state tile lives in registers, so a wider state takes fewer tokens or rows."""
    width = tile_size(inputs.B.shape[-1])
    if inputs.x.dtype == jnp.float32:  # Split in three, the operands leave no room to prefetch.
        size = 64 if current_device().is_roomy else 32
        return PrefillTiling(chunk=size, dims=size, warps=4, stages=1, columns=64)
    if width <= 128:
        return PrefillTiling(chunk=64, dims=64, warps=4, stages=2)
    if width == 256:
        return PrefillTiling(chunk=32, dims=64, warps=4, stages=2)
    return PrefillTiling(chunk=16, dims=32, warps=4, stages=2)


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """Cuts the states into tiles of `height` rows, and those into slices of `width` columns."""

    heads: int
    dim: int
    state_size: int
    height: int
    width: int

    @classmethod
    def of(cls, pool: Array, tiling: PrefillTiling) -> "_Tiles":
        _, heads, dim, size = pool.shape
        height, width = tile_size(dim, 16, tiling.dims), tile_size(size, 16, tiling.columns)
        return cls(heads, dim, size, height, width)

    @property
    def count(self) -> int:
        return self.heads * -(-self.dim // self.height)

    def whole(self, number: Array) -> Tile:
        """Returns a tile's head, its rows, and the columns of its first slice."""
        head, part = divide(number, self.count // self.heads)
        return head, block(part, self.height, self.dim), block(0, self.width, self.state_size)

    def for_each_slice(
        self, number: Array, wanted: Array, body: Callable[[Tile, Slice | None], None]
    ) -> None:
        """If `wanted`, calls `body` on each slice of a tile in turn."""
        head, dims, _ = tile = self.whole(number)
        slices = pl.cdiv(self.state_size, self.width)

        def run(i: Array) -> None:
            place = Slice(is_first=i == 0, is_last=i == slices - 1)
            body((head, dims, block(i, self.width, self.state_size)), place)

        if slices == 1:
            pl.when(wanted)(lambda: body(tile, None))
        else:
            for_each(0, 1, jnp.where(wanted, slices, 0), run)


def prefill(
    inputs: SSDInputs,
    pool: Float[Array, "slots heads dim state"],
    batch: Batch,
    *,
    rule: StepRule,
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "slots heads dim state"]]:
    """Scans each request from its source slot to its target. Returns the outputs and the pool."""
    tiling = choose_tiling(inputs)
    tiles = _Tiles.of(pool, tiling)
    run_chunks = functools.partial(scan, step_size=rule, chunk=tiling.chunk)
    lanes = _RESIDENT_PROGRAMS * current_device().sm_count / tiles.count
    split = split_requests(inputs, pool, batch, rule, lanes=lanes, effort=0.5)
    workers = count_workers(most_spans(batch, split.pieces), tiles.count, _PROGRAMS_PER_SM)

    def kernel(
        program: Array, inputs: SSDInputs, batch: Batch, split: Split, y: Ref, pool: Ref
    ) -> None:
        """A program takes one tile through its worker's spans."""
        worker, number = divide(program, tiles.count)
        head, dims, _ = tiles.whole(number)
        spans = count_spans(batch, split.pieces)

        def run(item: Array) -> None:
            request, start, end, _ = own = find_span(batch, split.pieces, spans, item)
            live = batch.slots(request).live

            def scan_slice(tile: Tile, place: Slice | None) -> None:
                def advance(state: Array, rows: tuple[Array, Array]) -> Array:
                    return run_chunks(inputs, y, state, rows, tile, place)[0]

                state = split.load_state(batch, own, pool, tile)
                scan_and_store(advance, state, (start, end), batch, request, pool, tile)

            tiles.for_each_slice(number, live & (start < end), scan_slice)
            fill_rows(y, start, jnp.where(live, start, end), head, dims, value=batch.blank(request))

        for_each(worker, workers, spans, run)
        fill_rows(y, batch.tokens, len(y), head, dims, worker=worker, workers=workers)

    results = launch(
        kernel,
        name="ssd_prefill",
        inputs={"inputs": inputs, "batch": batch, "split": split},
        outputs={"y": jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype), "pool": pool},
        programs=workers * tiles.count,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return results["y"], results["pool"]


def split_requests(
    inputs: SSDInputs, pool: Array, batch: Batch, rule: StepRule, *, lanes: float, effort: float
) -> Split:
    """Cuts the long requests for a scan of so many `lanes`, and finds the pieces' states."""
    floats = pool.shape[2] * pool.shape[3] + 1
    pieces = cut(batch, inputs.x, lanes=lanes, effort=effort, effect_floats=floats)
    if pieces is None:
        return Split()
    tiling = choose_tiling(inputs)
    tiles = _Tiles.of(pool, tiling)
    run_chunks = functools.partial(scan, step_size=rule, chunk=tiling.chunk)

    def kernel(
        program: Array, inputs: SSDInputs, batch: Batch, pieces: Pieces, effects: Effects
    ) -> None:
        """A program finds one tile of one piece's effect."""
        piece, number = divide(program, tiles.count)
        _, start, end, _ = pieces.summarised(batch, piece, FORWARDS)

        def summarise(tile: Tile, _: Slice | None) -> None:
            zeros = jnp.zeros((tiles.height, tiles.width), jnp.float32)
            state, decay = run_chunks(inputs, None, zeros, (start, end), tile)
            store(effects.states, piece, *tile, value=state)
            store(effects.transitions, piece, tile[0], value=decay)  # A head's tiles agree on it.

        tiles.for_each_slice(number, start < end, summarise)

    results = launch(
        kernel,
        name="ssd_summarise",
        inputs={"inputs": inputs._replace(z=None, D=None), "batch": batch, "pieces": pieces},
        outputs={"effects": Effects.of(pieces, pool, is_scalar=True)},
        programs=pieces.most * tiles.count,
        warps=tiling.warps,
        stages=tiling.stages + 1,
    )
    return join(results["effects"], pool, batch, pieces)
