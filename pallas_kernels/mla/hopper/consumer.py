"""A consumer: the warpgroup that holds some columns of a tile's queries and of its output.

For each block j of keys, with Q and Cⱼ cut to the consumer's own columns:

    Sⱼ = Σ over the consumers of Q·Cⱼᵀ        Pⱼ = exp(scale·(Sⱼ − maximum))        O += Pⱼ·Cⱼ

Every consumer takes the same softmax. Block j's partial scores travel between the consumers while
those of block j + 1 are multiplied.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.hopper.softmax import Softmax
from pallas_kernels.batch.table import Batch, nan_if
from pallas_kernels.common.indexing import Index, divide
from pallas_kernels.common.maths import LOG2_E
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.hopper.gather import BLOCK_KEYS
from pallas_kernels.mla.hopper.tiling import FAILED, MORE, STATUS, VISIBLE, LatentSmem, LatentTiling
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import (
    broadcast_column,
    column_numbers,
    filled,
    optimization_barrier,
    row_numbers,
)
from pallas_kernels.mosaic_lib.gmem import load_gmem_rows, store_gmem_rows
from pallas_kernels.mosaic_lib.mma import Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.ring import CONSUMERS
from pallas_kernels.mosaic_lib.sync import await_turn, pass_turn, proxy_fence, sync_warpgroup
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait

_SPILLED_COLUMNS = 32  # A consumer has no registers for the last so many columns of its queries.
_ALL_VISIBLE = -1  # The `VISIBLE` note with all 32 bits set.


class _Sums(NamedTuple):
    """A tile's running softmax, and its output before the division by the sum of the weights."""

    output: Array
    softmax: Softmax


class _Block(NamedTuple):
    """A block whose partial scores this consumer has sent to the others."""

    number: Array  # It counts the blocks of all of the worker's tiles.
    status: Array  # Its `STATUS` note.
    partial_scores: Array


def consume(
    tiling: LatentTiling,
    program: Array,
    consumer: Array,
    smem: LatentSmem,
    inputs: Ref,
    batch: Batch,
    out: Ref,
) -> None:
    """Attends and stores this consumer's columns of each of the worker's tiles."""
    call, width = tiling.call, tiling.consumer_width
    worker, member = divide(program, tiling.cluster)
    share = member * CONSUMERS + consumer
    k_scale = jnp.float32(1) if inputs.k_scale is None else inputs.k_scale[0]
    v_scale = jnp.float32(1) if inputs.v_scale is None else inputs.v_scale[0]
    log2_scale = k_scale * (call.scale * LOG2_E)
    smem.exchange.initialise(is_leader=False)
    pl.when(consumer == 1)(lambda: pass_turn(consumer))  # Consumer 0 has the first turn.
    own = _Consumer(tiling, smem, consumer, share, consumer * (width // STRIP), log2_scale)

    def attend_tile(tile: Array, first_block: Array) -> Array:
        q = own.load_queries(inputs.q, batch, tile)

        def step(carry: tuple[_Block, _Sums]) -> tuple[_Block, _Sums]:
            block, sums = carry
            next_scores = own.start_scores(block.number + 1, q)
            sums = own.start_values(block, sums)
            following = own.send_scores(block.number + 1, next_scores, pending=1)
            sums = own.await_values(block, sums)
            (partial_scores,) = optimization_barrier(following.partial_scores)
            return following._replace(partial_scores=partial_scores), sums

        block = own.send_scores(first_block, own.start_scores(first_block, q), pending=0)
        (zeros,) = optimization_barrier(filled(0, width))
        block, sums = lax.while_loop(_has_more, step, (block, _Sums(zeros, Softmax.empty())))
        output, softmax = own.await_values(block, own.start_values(block, sums))

        total = softmax.total + nan_if(block.status == FAILED)
        output *= broadcast_column(v_scale / jnp.where(total == 0, 1, total), width)
        rows = own.rows(tile, call.tokens)  # Padding tokens are stored too, as zeros.
        store_gmem_rows(out, rows, output.astype(call.dtype), share * width)
        return block.number + 1

    tiling.for_each_tile(worker, attend_tile)


def _has_more(carry: tuple[_Block, _Sums]) -> Array:
    block, _ = carry
    return block.status == MORE


@dataclasses.dataclass(frozen=True, eq=False)
class _Consumer:
    """The steps of one consumer.

    Attributes:
        number: Its number in the program, 0 or 1.
        share: Its number in the cluster, which says what columns of the arrays it takes.
        first_strip: Where its columns begin in a slot of the ring.
        log2_scale: The factor that takes a score to its weight's log₂.
    """

    tiling: LatentTiling
    smem: LatentSmem
    number: Array
    share: Array
    first_strip: Array
    log2_scale: Array

    def rows(self, tile: Array, tokens: Index) -> Array:
        """A tile's rows of the queries or the output; −1 past the last head, or past `tokens`."""
        heads = self.tiling.call.heads
        token, first_head = self.tiling.locate(tile)
        head = first_head + row_numbers()
        limit = jnp.where(token < tokens, jnp.int32(heads), 0)
        return jnp.where(head < limit, token * heads + head, -1)

    def load_queries(self, q_gmem: Ref, batch: Batch, tile: Array) -> Array:
        """Returns the columns that stay in registers, and puts the others into `q_smem`."""
        width, rope_width = self.tiling.consumer_width, self.tiling.consumer_rope_width
        held = width - _SPILLED_COLUMNS
        held_first = self.share * width
        spilled_first = self.share * width + held
        rope_first = self.tiling.call.v_dim + self.share * rope_width

        def load(first: Array, columns: int) -> Array:
            return load_gmem_rows(q_gmem, self.rows(tile, batch.tokens), first, columns)

        q = load(held_first, held)
        q_spilled = load(spilled_first, _SPILLED_COLUMNS)
        q_rope = load(rope_first, rope_width)
        strip = self.smem.q_smem.at[self.number].at[0]
        mma.store(strip, Place(), q_spilled)
        mma.store(strip, Place(column=_SPILLED_COLUMNS), q_rope)
        proxy_fence()
        sync_warpgroup()
        return q

    def start_scores(self, block: Array, q: Array) -> Array:
        """Waits for a block's keys, and issues Q·Cᵀ over this consumer's columns in its turn."""
        ring, q_smem = self.smem.kv_ring, self.smem.q_smem.at[self.number]
        width, rope_width = self.tiling.consumer_width, self.tiling.consumer_rope_width
        strips, spilled = width // STRIP, _SPILLED_COLUMNS
        last_strip = self._strips(block, (self.number + 1) * strips - 1, 1)
        rope_strip = self._strips(block, CONSUMERS * strips, 1)
        k_held = Columns(self._latents(block), 0, width - spilled)
        k_spilled = Columns(last_strip, STRIP - spilled, spilled)
        k_rope = Columns(rope_strip, self.share * rope_width, rope_width)
        q_spilled = Columns(q_smem, 0, spilled)
        q_rope = Columns(q_smem, spilled, rope_width)

        ring.wait(ring.slot(block))
        await_turn(self.number)
        scores = wgmma(
            None, [(q, k_held), (q_spilled, k_spilled), (q_rope, k_rope)], transposed=True
        )
        pass_turn(self.number)
        return scores

    def send_scores(self, block: Array, partial_scores: Array, pending: int) -> _Block:
        """Waits for `start_scores`, though not for `pending` later wgmmas, and sends its result."""
        smem = self.smem
        (partial_scores,) = wgmma_wait(pending, partial_scores)
        smem.exchange.send(block, self.number, partial_scores)
        return _Block(block, smem.notes[smem.kv_ring.slot(block), STATUS], partial_scores)

    def start_values(self, block: _Block, sums: _Sums) -> _Sums:
        """Sums a block's partial scores, adds them to the softmax, and issues O += P·C."""
        smem, scale = self.smem, self.log2_scale
        visible = smem.notes[smem.kv_ring.slot(block.number), VISIBLE]
        scores = smem.exchange.receive(block.number, self.number, block.partial_scores)
        scores = lax.cond(visible == _ALL_VISIBLE, lambda x: x, lambda x: _mask(visible, x), scores)

        def rescale(sums: _Sums, scores: Array) -> tuple[_Sums, Array]:
            softmax, scores, shrink = sums.softmax.raise_maximum(scores, scale)
            return _Sums(
                sums.output * broadcast_column(shrink, self.tiling.consumer_width), softmax
            ), scores

        raises = sums.softmax.is_exceeded_by(scores)
        sums, scores = lax.cond(raises, rescale, lambda *same: same, sums, scores)
        softmax, weights = sums.softmax.weigh(scores, scale)
        weights, output = optimization_barrier(weights.astype(self.tiling.call.dtype), sums.output)
        return _Sums(wgmma(output, [(weights, self._latents(block.number))]), softmax)

    def await_values(self, block: _Block, sums: _Sums) -> _Sums:
        """Waits for `start_values`, and frees the block's slot."""
        ring = self.smem.kv_ring
        (output,) = wgmma_wait(0, sums.output)
        ring.release(ring.slot(block.number))
        return sums._replace(output=output)

    def _latents(self, block: Array) -> Ref:
        """This consumer's columns of a block."""
        return self._strips(block, self.first_strip, self.tiling.consumer_width // STRIP)

    def _strips(self, block: Array, first: Index, count: int) -> Ref:
        ring = self.smem.kv_ring
        return ring.buffers.at[ring.slot(block), pl.ds(first, count)]


def _mask(visible: Array, scores: Array) -> Array:
    """Sets the scores of the keys whose bits in `visible` are clear to −∞."""
    column, lane_offset = column_numbers(BLOCK_KEYS)
    bit = (broadcast_column(visible >> lane_offset, BLOCK_KEYS) >> column) & 1
    return jnp.where(bit == 1, scores, -jnp.inf)
