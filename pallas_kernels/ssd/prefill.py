"""Mamba-2 prefill: one fused kernel scans each request and head, from slot to slot.

A request that holds more than its share of the batch would leave most of the GPU idle, so it is cut
into *segments* that run side by side. A lighter kernel runs first, and only for such requests: it
finds each segment's effect on the state, from which the fused kernel gets each entering state.

Both run `ssd.chunk`, and a program holds some rows of one head's state in its registers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch.schedule import (
    count_tiles,
    count_workers,
    find_request,
    find_tile,
    for_each,
)
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import cdiv, div, divide, tile_size
from pallas_kernels.common.maths import exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.checkpoint import scan_and_store
from pallas_kernels.ssd.chunk import Slice, scan
from pallas_kernels.ssd.inputs import MAX_STATE, SSDInputs, StepRule
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load_f32, store

_SHORTEST_SEGMENT = 512  # In tokens.
_RESIDENT_PROGRAMS = 2  # One SM runs so many at once. Segments aim to fill these places.
_PROGRAMS_PER_SM = 32  # This bounds the size of the grid.


@dataclasses.dataclass(frozen=True)
class PrefillTiling:
    chunk: int  # The tokens in one step of the scan.
    dims: int  # The most rows of the state in one tile.
    warps: int
    stages: int  # The depth of Triton's pipeline of loads.
    columns: int = MAX_STATE  # The most columns in one tile. A wider state is scanned in slices.


class Effects(NamedTuple):
    """What each segment of a cut request does to the state.

    The request's entry 0 holds its initial state. Entry k > 0 is for segment k − 1, which takes S
    to 2^decay·S + state.
    """

    state: Ref  # [entries, heads, dim, state]
    decay: Ref  # [entries, tiles]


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


def prefill(
    inputs: SSDInputs,
    pool: Float[Array, "slots heads dim state"],
    batch: Batch,
    *,
    rule: StepRule,
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "slots heads dim state"]]:
    """Scans each request from its source slot to its target. Returns the outputs and the pool."""
    tiling = choose_tiling(inputs)
    tokens, heads, dim = inputs.x.shape
    state_size = pool.shape[-1]
    height = tile_size(dim, least=16, most=tiling.dims)
    width = tile_size(state_size, least=16, most=tiling.columns)
    blocks, slices = pl.cdiv(dim, height), pl.cdiv(state_size, width)
    tiles = heads * blocks
    run_chunks = functools.partial(scan, step_size=rule, chunk=tiling.chunk)

    # The batch is worth `shares` segments. Each takes two entries, and all of those together must
    # stay smaller than the output.
    shares = min(
        _RESIDENT_PROGRAMS * current_device().sm_count // tiles,
        tokens // _SHORTEST_SEGMENT,
        tokens * inputs.x.dtype.itemsize // (8 * (state_size + 1)),
    )
    cuts = shares > 1 and batch.longest > _SHORTEST_SEGMENT
    most_items = batch.requests + shares if cuts else batch.requests
    workers = count_workers(most_items, tiles, _PROGRAMS_PER_SM)

    def segment_length(batch: Batch) -> Array:
        """Returns the tokens in a segment, which are a whole number of chunks."""
        share = jnp.maximum(cdiv(batch.tokens, shares), _SHORTEST_SEGMENT)
        return cdiv(share, tiling.chunk) * tiling.chunk

    def is_cut(length: Array, segment: Array) -> Array:
        """Returns whether a request is cut. Cutting off under half a segment is not worth it."""
        return (length > segment + div(segment, 2)) & cuts

    def first_entry(start: Array, segment: Array) -> Array:
        """Returns the first entry in `Effects` of the request that starts at this row.

        A cut request of L tokens has ⌈L / segment⌉ ≤ 2·⌊L / segment⌋ entries, so no two overlap.
        """
        return 2 * div(start, segment)

    def state_rows(number: Array) -> tuple[Array, Axis]:
        """Returns the head and the rows of the state in a tile."""
        head, part = divide(number, blocks)
        return head, block(part, height, dim)

    def for_each_slice(wanted: Array, body: Callable[[Axis, Slice | None], None]) -> None:
        """If `wanted`, calls `body` on each slice of the state's columns in turn."""

        def run(i: Array) -> None:
            body(block(i, width, state_size), Slice(is_first=i == 0, is_last=i == slices - 1))

        if slices == 1:
            pl.when(wanted)(lambda: body(block(0, width, state_size), None))
        else:
            for_each(0, 1, jnp.where(wanted, slices, 0), run)

    def summarise(
        program: Array, inputs: SSDInputs, batch: Batch, pool: Ref, effects: Effects
    ) -> None:
        """The first kernel. A program fills one tile of one entry of `Effects`."""
        entry, number = divide(program, tiles)
        segment = segment_length(batch)
        request = find_request(batch, lambda _, start: first_entry(start, segment), entry)
        start, end = batch.rows(request)
        slots = batch.slots(request)
        k = entry - first_entry(start, segment)
        stop = start + k * segment

        def find_effect(columns: Axis, _: Slice | None) -> None:
            head, dims = state_rows(number)
            tile = head, dims, columns
            state = load_f32(pool, slots.source, *tile, where=slots.resumes & (k == 0))
            rows = (jnp.maximum(stop - segment, start), stop)
            state, decay = run_chunks(inputs, None, state, rows, tile)
            store(effects.state, entry, *tile, value=state)
            store(effects.decay, entry, number, value=decay)

        for_each_slice(slots.live & is_cut(end - start, segment) & (stop < end), find_effect)

    def fused(
        program: Array, inputs: SSDInputs, batch: Batch, effects: Effects | None, y: Ref, pool: Ref
    ) -> None:
        """The second kernel. A program takes one tile through its worker's segments."""
        worker, number = divide(program, tiles)
        head, dims = state_rows(number)
        segment = segment_length(batch) if cuts else jnp.int32(tokens)
        items = count_tiles(batch, segment) if cuts else batch.count

        def run(item: Array) -> None:
            item = items - 1 - item  # Schedulers put the long requests last; start with those.
            request, k = find_tile(batch, item, segment) if cuts else (item, jnp.int32(0))
            start, end = batch.rows(request)
            slots = batch.slots(request)
            whole = ~is_cut(end - start, segment)
            # A request that is not cut runs whole in its first item, and its others are empty.
            first = jnp.where(whole & (k > 0), end, start + k * segment)
            stop = jnp.where(whole, end, jnp.minimum(first + segment, end))

            def scan_slice(columns: Axis, place: Slice | None) -> None:
                tile = head, dims, columns
                # A cut request's last segment may overwrite the slot before its first has read it.
                state = load_f32(pool, slots.source, *tile, where=slots.resumes & whole)
                if effects is not None:

                    def apply_effect(entry: Array, state: Array) -> Array:
                        decay = exp2(effects.decay[entry, number])
                        return decay * state + load_f32(effects.state, entry, *tile)

                    base = first_entry(start, segment)
                    limit = jnp.where(whole, base, base + k + 1)
                    state = lax.fori_loop(base, limit, apply_effect, state)

                def advance(state: Array, rows: tuple[Array, Array]) -> Array:
                    state, _log_decay = run_chunks(inputs, y, state, rows, tile, place)
                    return state

                scan_and_store(advance, state, (first, stop), batch, request, pool, tile)

            for_each_slice(slots.live & (first < end), scan_slice)
            blank = batch.blank(request)
            fill_rows(y, first, jnp.where(slots.live, first, stop), head, dims, value=blank)

        for_each(worker, workers, items, run)
        fill_rows(y, batch.tokens, tokens, head, dims, worker=worker, workers=workers)

    effects = None
    if cuts:
        space = Effects(
            state=jax.ShapeDtypeStruct((2 * shares, heads, dim, state_size), jnp.float32),
            decay=jax.ShapeDtypeStruct((2 * shares, tiles), jnp.float32),
        )
        effects = launch(
            summarise,
            name="ssd_summarise",
            inputs={"inputs": inputs._replace(z=None, D=None), "batch": batch, "pool": pool},
            outputs={"effects": space},
            programs=2 * shares * tiles,
            warps=tiling.warps,
            stages=tiling.stages + 1,
        )["effects"]
    results = launch(
        fused,
        name="ssd_prefill",
        inputs={"inputs": inputs, "batch": batch, "effects": effects},
        outputs={"y": jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype), "pool": pool},
        programs=workers * tiles,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return results["y"], results["pool"]
