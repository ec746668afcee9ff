"""The producer, one warp that fetches each tile's operands by TMA; and the widener of fp8."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.hopper.smem import (
    AttentionSmem,
    FetchNotes,
    KeyNotes,
    TileNotes,
    ValueNotes,
)
from pallas_kernels.attention.hopper.tiling import HopperTiling
from pallas_kernels.attention.inputs import key_rows
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import Index, div, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.boxes import Boxes, widen_fp8
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.sync import proxy_fence

_NOTICE_BLOCKS = 4  # It asks for the next tile when it has so many blocks left to fetch.


class Sent(NamedTuple):
    """How much the producer has sent into the rings."""

    tiles: Array
    blocks: Array  # Each is one slot of keys and one of values.
    biases: Array  # Each is one consumer's stored logits for one block.


@dataclasses.dataclass(frozen=True, eq=False)
class Producer:
    """The steps of the producer."""

    tiling: HopperTiling
    smem: AttentionSmem
    inputs: Ref  # `AttentionInputs`, of refs in gmem.
    batch: Batch

    def run(self) -> None:
        """Fetches every tile that the dispatcher announces."""

        def step(carry: tuple[Sent, Array]) -> tuple[Sent, Array]:
            sent = self.send_tile(carry[0])
            return sent, self.smem.await_tile(sent.tiles).blocks

        sent = self.start()
        start = sent, self.smem.await_tile(sent.tiles).blocks
        self.finish(lax.while_loop(lambda carry: carry[1] > 0, step, start)[0])

    def start(self) -> Sent:
        ring = self.smem.bias_ring
        if ring and self.tiling.call.features:  # The projection table is fetched once, and stays.
            ring.copy(0, self.inputs.rel_proj, ring.buffers)
            ring.publish(0)
        return Sent(*[jnp.int32(0)] * 3)

    def finish(self, sent: Sent) -> None:
        smem = self.smem
        smem.release_tile(sent.tiles)
        smem.q.ring.drain(sent.tiles)
        smem.k.ring.drain(sent.blocks)
        smem.v.ring.drain(sent.blocks)
        if smem.bias_ring:
            smem.bias_ring.drain(sent.biases)

    def send_tile(self, sent: Sent) -> Sent:
        """Sends the queries and every block of the next tile, whose notes have arrived."""
        tiling, smem, call = self.tiling, self.smem, self.tiling.call
        tile_slot = smem.tile_ring.slot(sent.tiles)
        tile = smem.read_notes(tile_slot, TileNotes)
        self._send_queries(tile, sent.tiles)
        boxes = tiling.keys // tiling.copy_keys
        blocks_per_look_up = warp.LANES // boxes
        kv_head = div(tile.head, call.group)

        def send_block(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, biases = carry
            gives_notice = i == jnp.maximum(tile.blocks - _NOTICE_BLOCKS, 0)
            pl.when(gives_notice)(lambda: plgpu.barrier_arrive(smem.wants_tile))
            notes = smem.read_notes(tile_slot, FetchNotes)
            first = notes.first + i * tiling.keys
            _, turn = divide(i, blocks_per_look_up)
            rows = lax.cond(turn == 0, lambda: self._look_up(notes, first), lambda: rows)
            holes = warp.ballot(rows < 0) >> turn * boxes & (1 << boxes) - 1
            # A hole reads past the cache's end, which gives zeros and costs no traffic.
            readable = jnp.where(rows < 0, len(self.inputs.k), rows)

            def first_row(box: Index) -> Array:
                return warp.shuffle(readable, turn * boxes + box)

            keys = Boxes(self.inputs.k, first_row, boxes, tiling.copy_keys, kv_head)
            slot = smem.k.ring.reserve(sent.blocks + i)
            size = self._copy_keys(slot, keys)
            is_edge = (first < notes.inner_low) | (first + tiling.keys > notes.inner_high)
            position = notes.oldest - first
            smem.write_notes(slot, KeyNotes(is_edge, holes, position, notes.keys - first))
            smem.k.landing.publish(slot, size)

            if call.extent and not call.features:
                has_bias = tiling.has_bias(position)
                pl.when(has_bias)(functools.partial(self._send_logits, tile, position, biases))
                biases += jnp.where(has_bias, jnp.int32(tiling.consumers), jnp.int32(0))

            slot = smem.v.ring.reserve(sent.blocks + i)
            smem.write_notes(slot, ValueNotes(notes.request_low - first, notes.keys - first))
            smem.v.landing.publish(slot, self._copy_values(slot, keys))
            return rows, biases

        _, biases = lax.fori_loop(
            jnp.int32(0), tile.blocks, send_block, (warp.lane_id(), sent.biases)
        )
        smem.release_tile(sent.tiles)
        return Sent(sent.tiles + 1, sent.blocks + tile.blocks, biases)

    def _send_queries(self, tile: TileNotes, number: Array) -> None:
        tiling, (ring, landing) = self.tiling, self.smem.q
        ring.reserve(number)
        queries = Boxes(
            self.inputs.q, lambda _: tile.token, 1, tiling.tile_tokens, tile.head, tiling.heads
        )
        landing.publish(0, landing.copy(0, queries, ring.buffers.at[0]))
        if (features := self.smem.features) is not None:
            for consumer in range(tiling.consumers):
                ring.copy(0, self.inputs.rel.at[self._rows(tile, consumer)], features.at[consumer])
            ring.publish(0)

    def _rows(self, tile: TileNotes, consumer: int) -> tuple[pl.Slice, pl.Slice]:
        """The tokens and the heads of a consumer's rows, in a call with a bias."""
        tokens = self.tiling.consumer_tokens
        return pl.ds(tile.token + consumer * tokens, tokens), pl.ds(tile.head, self.tiling.heads)

    def _look_up(self, notes: FetchNotes, first: Array) -> Array:
        """The first row of a box for each lane, from position `first` on; −1 in a hole."""
        position = first + warp.lane_id() * self.tiling.copy_keys
        row, present = key_rows(warp.readable(self.batch), notes.request, position)
        row = row if present is None else jnp.where(present, row, -1)
        return jnp.where(position < notes.high, row, len(self.inputs.k))

    def _copy_keys(self, slot: Array, keys: Boxes) -> int:
        ring, landing = self.smem.k
        if self.inputs.shared_k is None:
            return landing.copy(slot, keys, ring.buffers.at[slot])
        shared = keys._replace(source=self.inputs.shared_k, first_head=0)
        strips = self.tiling.call.own_dim // STRIP
        size = landing.copy(slot, keys, ring.buffers.at[slot, :strips])
        return size + landing.copy(slot, shared, ring.buffers.at[slot, strips:])

    def _copy_values(self, slot: Array, keys: Boxes) -> int:
        ring, landing = self.smem.v
        source = self.inputs.k if self.inputs.v is None else self.inputs.v
        values = keys._replace(source=source, first_column=self.tiling.call.v_first)
        return landing.copy(slot, values, ring.buffers.at[slot])

    def _send_logits(self, tile: TileNotes, position: Array, biases_sent: Array) -> None:
        """Sends each consumer its stored logits for the block at this `KeyNotes.position`."""
        tiling, ring = self.tiling, self.smem.bias_ring
        assert ring is not None
        for consumer in range(tiling.consumers):
            distances = pl.ds(tiling.first_distance(position, consumer), tiling.bias_shape[-1])
            source = self.inputs.rel.at[(*self._rows(tile, consumer), distances)]
            ring.reserve(biases_sent + consumer)
            ring.copy(consumer, source, ring.buffers.at[consumer])
            ring.publish(consumer)


def widen(smem: AttentionSmem) -> None:
    """Converts each block of an fp8 cache as it lands, and hands it to the consumers."""

    def widen_block(block: Array, _: None) -> None:
        for ring, landing in (smem.k, smem.v):
            slot = ring.slot(block)
            landing.wait(block)
            widen_fp8(ring.buffers.at[slot])
            proxy_fence()
            ring.publish(slot)

    def widen_tile(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tile, first, blocks = carry
        smem.release_tile(tile)
        lax.fori_loop(first, first + blocks, widen_block, None)
        return tile + 1, first + blocks, smem.await_tile(tile + 1).blocks

    zero = jnp.int32(0)
    start = zero, zero, smem.await_tile(zero).blocks
    tiles, _, _ = lax.while_loop(lambda carry: carry[2] > 0, widen_tile, start)
    smem.release_tile(tiles)
