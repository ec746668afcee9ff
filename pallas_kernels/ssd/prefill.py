"""Mamba-2 prefill: one fused kernel scans each request and head, from slot to slot.

A request that holds more than its share of the batch would leave most of the GPU idle, so it is cut
into *segments* that run side by side. A lighter kernel runs first, and only for such requests: it
finds each segment's effect on the state, from which the fused kernel gets each entering state.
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
from pallas_kernels.ssd.inputs import MAX_STATE, SSDInputs, StepSize
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load_f32, store

_SHORTEST_SEGMENT = 512
_RESIDENT = 2  # Programs that one SM runs at once. Segments aim to fill these places.
_PROGRAMS_PER_SM = 32


@dataclasses.dataclass(frozen=True)
class PrefillTiling:
    chunk: int
    dims: int  # Rows of the state in one tile.
    warps: int
    stages: int
    columns: int = MAX_STATE  # Of the state in one tile. A program scans a wider one in slices.


class Effects(NamedTuple):
    """Entry k of a cut request takes S to 2^decay·S + state. Entry 0 holds its initial state."""

    state: Ref  # [entries, heads, dim, state]
    decay: Ref  # [entries, tiles]


def choose_tiling(inputs: SSDInputs) -> PrefillTiling:
    """The state tile lives in registers, so a wider state takes fewer tokens or rows."""
    width = tile_size(inputs.B.shape[-1])
    if inputs.x.dtype == jnp.float32:  # The operands' three parts leave no room to prefetch.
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
    rule: StepSize,
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "slots heads dim state"]]:
    tiling = choose_tiling(inputs)
    tokens, heads, dim = inputs.x.shape
    state_size = pool.shape[-1]
    height, width = tile_size(dim, 16, tiling.dims), tile_size(state_size, 16, tiling.columns)
    blocks, slices = pl.cdiv(dim, height), pl.cdiv(state_size, width)
    tiles = heads * blocks
    run_chunks = functools.partial(scan, step_size=rule, chunk=tiling.chunk)

    # The batch is worth `shares` segments. Each takes two entries, and all of those together must
    # stay smaller than the output.
    shares = min(
        _RESIDENT * current_device().sm_count // tiles,
        tokens // _SHORTEST_SEGMENT,
        tokens * inputs.x.dtype.itemsize // (8 * (state_size + 1)),
    )
    cuts = shares > 1 and batch.longest > _SHORTEST_SEGMENT
    workers = count_workers(batch.requests + cuts * shares, tiles, _PROGRAMS_PER_SM)

    def segment_length(batch: Batch) -> Array:
        share = jnp.maximum(cdiv(batch.tokens, shares), _SHORTEST_SEGMENT)
        return cdiv(share, tiling.chunk) * tiling.chunk

    def is_cut(length: Array, segment: Array) -> Array:
        """Cutting off less than half a segment costs more than it saves."""
        return (length > segment + div(segment, 2)) & cuts

    def first_entry(start: Array, segment: Array) -> Array:
        """A cut request has ⌈L / segment⌉ ≤ 2·⌊L / segment⌋ entries, so these never overlap."""
        return 2 * div(start, segment)

    def state_rows(number: Array) -> tuple[Array, Axis]:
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
        entry, number = divide(program, tiles)
        segment = segment_length(batch)
        request = find_request(batch, lambda _, start: first_entry(start, segment), entry)
        start, end = batch.rows(request)
        slots = batch.slots(request)
        k = entry - first_entry(start, segment)
        stop = start + k * segment

        def find_effect(columns: Axis, _: Slice | None) -> None:
            tile = *state_rows(number), columns
            state = load_f32(pool, slots.source, *tile, where=slots.resumes & (k == 0))
            rows = (jnp.maximum(stop - segment, start), stop)
            state, decay = run_chunks(inputs, None, state, rows, tile)
            store(effects.state, entry, *tile, value=state)
            store(effects.decay, entry, number, value=decay)

        for_each_slice(slots.live & is_cut(end - start, segment) & (stop < end), find_effect)

    def fused(
        program: Array, inputs: SSDInputs, batch: Batch, effects: Effects | None, y: Ref, pool: Ref
    ) -> None:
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
            first = jnp.where(whole & (k > 0), end, start + k * segment)
            stop = jnp.where(whole, end, jnp.minimum(first + segment, end))

            def scan_slice(columns: Axis, place: Slice | None) -> None:
                tile = head, dims, columns
                # A cut request's last segment may overwrite the slot before its first has read it.
                state = load_f32(pool, slots.source, *tile, where=slots.resumes & whole)
                if effects is not None:

                    def follow(entry: Array, state: Array) -> Array:
                        decay = exp2(effects.decay[entry, number])
                        return decay * state + load_f32(effects.state, entry, *tile)

                    base = first_entry(start, segment)
                    state = lax.fori_loop(base, jnp.where(whole, base, base + k + 1), follow, state)

                def advance(state: Array, rows: tuple[Array, Array]) -> Array:
                    return run_chunks(inputs, y, state, rows, tile, place)[0]

                scan_and_store(advance, state, (first, stop), batch, request, pool, tile)

            for_each_slice(slots.live & (first < end), scan_slice)
            blank = batch.blank(request)
            fill_rows(y, first, jnp.where(slots.live, first, stop), head, dims, value=blank)

        for_each(worker, workers, items, run)
        fill_rows(y, batch.tokens, tokens, head, dims, worker=worker, workers=workers)

    effects = None
    if cuts:
        space = Effects(
            jax.ShapeDtypeStruct((2 * shares, heads, dim, state_size), jnp.float32),
            jax.ShapeDtypeStruct((2 * shares, tiles), jnp.float32),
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
