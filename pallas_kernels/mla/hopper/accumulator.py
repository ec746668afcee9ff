"""An accumulator: the warpgroup that holds some columns of a tile's output.

For each block j of keys, with the weights Pⱼ and the factor from the scorer, and with the latents
Cⱼ cut to the accumulator's own columns:

    O ← shrinkⱼ·O + Pⱼ·Cⱼ

With an fp8 cache, it widens a later block while each product runs.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.schedule import Partials
from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.hopper.handover import read_column
from pallas_kernels.mla.hopper.smem import ItemNotes, LatentSmem
from pallas_kernels.mla.hopper.tiling import ACCUMULATORS, QUERY_SLOTS, LatentTiling
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.boxes import widen_fp8
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    any_above,
    broadcast_column,
    filled,
    optimization_barrier,
    row_numbers,
)
from pallas_kernels.mosaic_lib.gmem import store_gmem_float_rows, store_gmem_rows
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.sync import proxy_fence
from pallas_kernels.mosaic_lib.wgmma import wgmma, wgmma_wait

_MOST_SLICE_WIDTH = 128  # ptxas allows no wider wgmma in a program of four warpgroups.

_Output = tuple[Array, ...]  # The accumulator's columns, in slices that each take one wgmma.


def accumulate(
    tiling: LatentTiling,
    program: Array,
    number: Array,
    smem: LatentSmem,
    batch: Batch,
    out: Ref,
    partials: Partials | None,
    **_: Ref,
) -> None:
    """Sums and stores accumulator `number`'s columns of each of the worker's items."""
    worker, member = divide(program, tiling.cluster)
    own = _Accumulator(tiling, smem, member, warp.uniform(number))

    def run(item: Array, first: Array, end: Array) -> None:
        own.pass_queries(first, end)
        zeros = optimization_barrier(*own.zeros())
        output = lax.fori_loop(first, end, functools.partial(own.add_block, end), zeros)

        slot = smem.item_ring.slot(item)
        output = _scaled(output, read_column(smem.item_ring.buffers.at[slot]))
        notes = smem.read_notes(slot, ItemNotes)
        if partials is None:
            own.store(out, notes.targets(), output)
        else:
            stores = (functools.partial(own.store, ref) for ref in (partials.out, out))
            lax.cond(notes.is_piece > 0, *stores, notes.targets(), output)

    def zero_padding(tile: Array) -> None:
        row = used_rows + tile * ROWS + row_numbers()
        own.store(out, jnp.where(row < len(out), row, -1), own.zeros())

    if smem.exchange:
        smem.exchange.initialise(is_leader=False)
    used_rows = batch.tokens * tiling.call.heads
    # The last workers are the likeliest to have no item.
    tiles = cdiv(len(out) - used_rows, ROWS)
    for_each(tiling.workers - 1 - worker, tiling.workers, tiles, zero_padding)
    smem.for_each_item(run)


@dataclasses.dataclass(frozen=True, eq=False)
class _Accumulator:
    """The steps of accumulator `number`, in program `member` of a cluster."""

    tiling: LatentTiling
    smem: LatentSmem
    member: Array
    number: Array

    @property
    def lead(self) -> int:
        """How many blocks ahead of its own product an accumulator widens.

        One more would deadlock: a gathered block is published only after the next has a slot.
        """
        return self.tiling.stages - 2 if self.tiling.widens else QUERY_SLOTS

    def zeros(self) -> _Output:
        width = self.tiling.accumulator_width
        return (filled(0, min(width, _MOST_SLICE_WIDTH)),) * pl.cdiv(width, _MOST_SLICE_WIDTH)

    def pass_queries(self, first: Array, end: Array) -> None:
        """Frees the slots of an item's queries after the scorer, and widens its first blocks."""
        ring = self.smem.ring

        def step(number: Array, _: None) -> None:
            @pl.when(number >= first - QUERY_SLOTS)
            def free() -> None:
                slot = ring.slot(number)
                if self.tiling.widens:  # Whoever waits on an mbarrier must follow all its phases.
                    ring.wait(slot)
                self.smem.handover.wait(slot)
                ring.release(slot)

            self._widen(number + self.lead, end)

        lax.fori_loop(first - self.lead, first, step, None)

    def add_block(self, end: Array, block: Array, output: _Output) -> _Output:
        """Adds one of the blocks that come before `end`, and frees its slot."""
        smem, slot = self.smem, self.smem.ring.slot(block)
        smem.handover.wait(slot)
        weights, shrink = smem.handover.read(slot)
        shrinks = any_above(broadcast_column(-shrink, 8), filled(-1))
        output = lax.cond(shrinks, _scaled, lambda same, _: same, output, shrink)

        def add(i: int, total: Array) -> Array:
            strips = total.shape[1] // STRIP
            own = pl.ds((self.number * len(output) + i) * strips, strips)
            return wgmma(total, [(weights, smem.slots.at[slot, own])])

        output = tuple(add(*pair) for pair in enumerate(optimization_barrier(*output)))
        self._widen(block + self.lead, end)
        output = wgmma_wait(0, *output)
        smem.ring.release(slot)
        return output

    def store(self, ref: Ref, rows: Array, output: _Output) -> None:
        """Stores to the output, or to the float32 partial results."""
        store = store_gmem_float_rows if ref.dtype == jnp.float32 else store_gmem_rows
        first = (self.member * ACCUMULATORS + self.number) * self.tiling.accumulator_width
        for i, tile in enumerate(output):
            store(ref, rows, tile.astype(ref.dtype), first + i * tile.shape[1])

    def _widen(self, block: Array, end: Array) -> None:
        """Widens half of an fp8 block's latents. Accumulator 1 takes its rotary keys too."""
        smem, rope = self.smem, self.tiling.strips - 1
        share = max(rope // ACCUMULATORS, 2)  # Strips are widened in pairs.

        def run() -> None:
            slot, first = smem.ring.slot(block), self.number * share
            smem.ring.wait(slot)
            pl.when(first < rope)(lambda: widen_fp8(smem.slots.at[slot, pl.ds(first, share)]))
            pl.when(self.number == 1)(lambda: widen_fp8(smem.slots.at[slot, pl.ds(rope, 1)]))
            proxy_fence()
            plgpu.barrier_arrive(smem.widened.at[slot])

        if self.tiling.widens:
            pl.when(block < end)(run)


def _scaled(output: _Output, factor: Array) -> _Output:
    return tuple(tile * broadcast_column(factor, tile.shape[1]) for tile in output)
