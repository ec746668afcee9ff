"""The scorer: the warpgroup that holds a tile's queries, and takes the softmax of its blocks.

    Sⱼ = Q·[Cⱼ | Rⱼ]ᵀ        Pⱼ = exp(scale·(Sⱼ − maximum))

It hands Pⱼ₋₁ over only once it has issued Sⱼ. The accumulators' products then queue behind that
one, and keep the tensor cores busy during the softmax.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import logits
from pallas_kernels.attention.hopper.queries import float16_unit, in_units
from pallas_kernels.attention.hopper.softmax import Softmax, log2_gain
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.attention.schedule import Partials
from pallas_kernels.batch.table import nan_if
from pallas_kernels.common.indexing import div, divide
from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mla.hopper.handover import write_column
from pallas_kernels.mla.hopper.smem import BlockNotes, ItemNotes, LatentSmem
from pallas_kernels.mla.hopper.tiling import BLOCK_KEYS, QUERY_SLOTS, LatentTiling
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import (
    broadcast_column,
    column_numbers,
    filled,
    row_numbers,
)
from pallas_kernels.mosaic_lib.gmem import store_gmem_column
from pallas_kernels.mosaic_lib.mma import Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.ptx import thread
from pallas_kernels.mosaic_lib.smem import zero_outside
from pallas_kernels.mosaic_lib.sync import proxy_fence, sync_warpgroup
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait


def score(
    tiling: LatentTiling,
    program: Array,
    _: Array,
    smem: LatentSmem,
    inputs: AttentionInputs,
    partials: Partials | None,
    **unused: Ref,
) -> None:
    """Weighs every block of the worker's items, and finds what normalises their outputs."""
    _, member = divide(program, tiling.cluster)
    scale = logits.log2_scale(tiling.call, inputs.k_scale)
    weight_gain = log2_gain(tiling.call.hopper_dtype)

    def run(item: Array, first: Array, end: Array) -> None:
        own = _Scorer(tiling, smem, member, item)
        q, unit = own.load_queries(first - QUERY_SLOTS)

        def weigh_block(block: Array, softmax: Softmax) -> Softmax:
            scores = own.scores(block, q, unit)
            softmax, scores, shrink = lax.cond(
                softmax.is_exceeded_by(scores),
                lambda scores: softmax.raise_maximum(scores, scale),
                lambda scores: (softmax, scores, filled(1)),
                scores,
            )
            softmax, weights = softmax.weigh(scores, scale, weight_gain)
            smem.handover.write(smem.ring.slot(block), weights, shrink)
            return softmax

        softmax = lax.fori_loop(first, end, weigh_block, Softmax.empty())

        item_slot = smem.item_ring.slot(item)
        notes = smem.read_notes(item_slot, ItemNotes)
        total = softmax.total + nan_if(notes.failed != 0)
        v_scale = 1 if inputs.v_scale is None else inputs.v_scale[0]
        gain = v_scale / jnp.where(total == 0, 1, total)  # A row that sees no key gives 0.
        write_column(smem.item_ring.buffers.at[item_slot], gain)
        smem.handover.publish(smem.ring.slot(end - 1))
        if partials is not None:

            @pl.when((notes.is_piece > 0) & (member == 0))
            def _() -> None:
                store_gmem_column(partials.maximum, notes.targets(), softmax.maximum)
                store_gmem_column(partials.total, notes.targets(), total * 2.0**-weight_gain)

    if smem.exchange:
        smem.exchange.initialise(is_leader=True)
    smem.for_each_item(run)


@dataclasses.dataclass(frozen=True, eq=False)
class _Scorer:
    """The steps of one item, in program `member` of a cluster."""

    tiling: LatentTiling
    smem: LatentSmem
    member: Array
    item: Array

    def load_queries(self, first: Array) -> tuple[list[Array], Array | None]:
        """Takes the queries from the ring. Returns the held strips, and puts the rest in `q_smem`.

        If they go from bfloat16 to float16, it also returns what each row was divided by.
        The second of their slots is left for the first block's `scores` to hand over.
        """
        smem, ring, held = self.smem, self.smem.ring, self.tiling.held_strips
        upper, lower = ring.slot(first), ring.slot(first + 1)
        call = self.tiling.call
        slots = smem.slots_of(call.dtype)

        def load(strip: int) -> Array:
            if not compiling_mosaic():
                return jnp.concatenate([slots[upper, strip], slots[lower, strip]])
            half = thread() >> 6  # Two warps find their rows in each slot.
            source = slots.at[jnp.where(half == 0, upper, lower), strip]
            return mma.load(source, Place(row=-BLOCK_KEYS * half), STRIP)

        ring.wait(upper)
        ring.wait(lower)
        unit = None
        if call.dtype != call.hopper_dtype:
            unit = float16_unit(map(load, range(self.tiling.strips)))
        for strip in range(held, self.tiling.strips):
            mma.store(smem.q_smem.at[strip - held, 0], Place(), in_units(load(strip), unit))
        q = [in_units(load(strip), unit) for strip in range(held)]
        proxy_fence()
        sync_warpgroup()
        smem.handover.publish(upper)
        return q, unit

    def scores(self, block: Array, q: list[Array], unit: Array | None) -> Array:
        """Returns a block's masked scores, and meanwhile hands over the slot before."""
        tiling, smem, ring = self.tiling, self.smem, self.smem.ring
        slot = ring.slot(block)
        rope_width = STRIP // tiling.cluster  # A cluster's programs each multiply half.

        def pair(strip: int) -> tuple[Array | Columns, Columns]:
            is_rope = strip == tiling.strips - 1
            columns = (self.member * rope_width, rope_width) if is_rope else (0, STRIP)
            keys = Columns(smem.slots.at[slot, pl.ds(strip, 1)], *columns)
            if strip < len(q):
                return q[strip], keys
            return Columns(smem.q_smem.at[strip - len(q)], *columns), keys

        ring.wait(slot)
        if tiling.widens:
            plgpu.barrier_wait(smem.widened.at[slot])
        is_edge = smem.read_notes(slot, BlockNotes).is_edge > 0
        scores = wgmma(None, [pair(strip) for strip in range(tiling.strips)], transposed=True)
        smem.handover.publish(ring.slot(block - 1))
        (scores,) = wgmma_wait(0, scores)
        if unit is not None:
            scores *= broadcast_column(unit, BLOCK_KEYS)
        if smem.exchange:
            key_blocks = block - QUERY_SLOTS * (self.item + 1)  # Those before this one.
            scores = smem.exchange.total(key_blocks, scores)
        return jnp.asarray(lax.cond(is_edge, lambda x: self._hide(slot, x), lambda x: x, scores))

    def _hide(self, slot: Array, scores: Array) -> Array:
        """Sets the scores of hidden keys to −∞, and zeroes the keys that the tile must not read."""
        tiling, smem = self.tiling, self.smem
        notes = smem.read_notes(slot, BlockNotes)
        if tiling.copy_rows:  # TMA has copied whole runs, and a zero weight would not hide a NaN.
            latents = smem.slots.at[slot, pl.ds(0, tiling.strips - 1)]
            zero_outside((latents, notes.low, notes.high))

        visible = filled(0, dtype=jnp.int32) + notes.visible
        if tiling.mixes_tokens:
            head = smem.read_notes(smem.item_ring.slot(self.item), ItemNotes).head
            position = notes.position + div(head + row_numbers(), tiling.call.heads)
            low, high = tiling.call.mask.visible_range(position, position, BLOCK_KEYS)
            visible &= _bits_from(low) & ~_bits_from(high)
        column, lane_offset = column_numbers(BLOCK_KEYS)
        bit = (broadcast_column(visible >> lane_offset, BLOCK_KEYS) >> column) & 1
        return jnp.where(bit == 1, scores, -jnp.inf)


def _bits_from(first: Array) -> Array:
    """The int32 whose bits from `first` on are set."""
    return jnp.where(first < 32, -1 << jnp.clip(first, 0, 31), 0)
