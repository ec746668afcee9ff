"""The producer: one warp that claims tiles, and fetches their queries, keys and values by TMA."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.hopper.smem import AttentionSmem, KeyNotes, TileNotes, ValueNotes
from pallas_kernels.attention.hopper.tiling import HopperTiling
from pallas_kernels.attention.inputs import AttentionInputs, failed, key_count, key_rows
from pallas_kernels.batch.schedule import bisect_request, count_tiles, first_tile
from pallas_kernels.batch.table import START, Batch
from pallas_kernels.common.indexing import cdiv, div, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.gmem import claim
from pallas_kernels.mosaic_lib.ring import CONSUMERS


class _Progress(NamedTuple):
    """The producer's current item, and how much it has sent into the rings so far."""

    item: Array
    tiles: Array
    blocks: Array  # Each is one slot of keys and one of values.
    biases: Array  # Each is one consumer's stored logits for one block.


class _Copy(NamedTuple):
    """The rows that one TMA copy reads from the keys or values, and those it fills in a block."""

    source: pl.Slice
    target: pl.Slice


def produce(
    tiling: HopperTiling,
    smem: AttentionSmem,
    inputs: AttentionInputs,
    batch: Batch,
    counter: Ref,
    program: Array,
    programs: int,
    shortest: int,
) -> None:
    """Sends the consumers every tile that this program claims, and then tells them to stop.

    Items are ordered by section of heads, and within it from the last tokens to the first: later
    tiles see more keys, so they should start first.
    """
    call, size = tiling.call, tiling.tile_tokens
    skipped = first_tile(0, batch.field(START, 0), size)
    token_tiles = count_tiles(batch, size) - skipped
    items = token_tiles * (call.heads // tiling.heads)

    def first_tile_of(request: Array, start: Array) -> Array:
        return first_tile(request, start, size)

    def run(progress: _Progress) -> _Progress:
        next_item = claim(counter, progress.item, programs)
        rest, member = divide(progress.item, tiling.section_tiles)
        section, from_end = divide(rest, token_tiles)
        token_tile = skipped + token_tiles - 1 - from_end
        request = bisect_request(batch, first_tile_of, token_tile)
        start, end = batch.rows(request)
        token = start + (token_tile - first_tile_of(request, start)) * size
        head = (section * tiling.section_tiles + member) * tiling.heads

        def send() -> _Progress:
            tile = _Tile(tiling, smem, inputs, batch, request, token, head)
            blocks, biases = tile.send(progress)
            return _Progress(next_item, progress.tiles + 1, blocks, biases)

        wanted = (token < end) & (end - start >= shortest)
        return _Progress(*lax.cond(wanted, send, lambda: progress._replace(item=next_item)))

    zero = jnp.int32(0)
    if smem.bias_ring and call.features:  # The projection table is fetched once, and stays.
        smem.bias_ring.copy(0, inputs.rel_proj, smem.bias_ring.buffers)
        smem.bias_ring.publish(0)
    start = _Progress(item=program, tiles=zero, blocks=zero, biases=zero)
    sent = lax.while_loop(lambda progress: progress.item < items, run, start)

    stop = TileNotes(blocks=zero, token=zero, end=zero, head=zero, failed=zero)
    _announce(smem, sent.tiles, stop)
    announced = sent.tiles + 1
    query_halves = CONSUMERS * sent.tiles
    smem.tile_ring.drain(announced)
    smem.q_ring.drain(query_halves)
    smem.k_ring.drain(sent.blocks)
    smem.v_ring.drain(sent.blocks)
    if smem.bias_ring:
        smem.bias_ring.drain(sent.biases)


def _announce(smem: AttentionSmem, number: Array, notes: TileNotes) -> None:
    """Tells the consumers what this program's tile `number` is."""
    slot = smem.tile_ring.reserve(number)
    smem.write_notes(slot, notes)
    smem.tile_ring.publish(slot)


@dataclasses.dataclass(frozen=True, eq=False)
class _Tile:
    """The tile that begins at a token row and a head, and the copies that feed it."""

    tiling: HopperTiling
    smem: AttentionSmem
    inputs: Ref  # `AttentionInputs`, of refs in gmem.
    batch: Batch
    request: Array
    token: Array
    head: Array

    def send(self, sent: _Progress) -> tuple[Array, Array]:
        """Sends the notes, the queries and every block. Returns the new `blocks` and `biases`."""
        tiling, smem, batch, request = self.tiling, self.smem, self.batch, self.request
        call, size = tiling.call, tiling.keys
        start, end = batch.rows(request)
        keys = key_count(batch, request)
        oldest = keys - (end - self.token)  # The positions of the first and last queries.
        newest = jnp.minimum(oldest + tiling.tile_tokens, keys) - 1
        low, high = call.mask.visible_range(
            oldest, newest, keys
        )  # Some query of the tile sees these.
        inner_low, inner_high = call.mask.visible_range(
            newest, oldest, keys
        )  # All of them see these.
        request_low, _ = call.mask.visible_range(keys - (end - start), keys - 1, keys)
        origin = div(low, tiling.copy_keys) * tiling.copy_keys if tiling.paged else low
        blocks = jnp.maximum(cdiv(jnp.maximum(high - origin, 0), size), 1)
        kv_head = div(self.head, call.group)

        notes = TileNotes(blocks, self.token, end, self.head, failed(batch, request))
        _announce(smem, sent.tiles, notes)
        self._send_queries(sent.tiles)

        def send_block(i: Array, biases: Array) -> Array:
            first = origin + i * size
            copies, holes = self._look_up(first, high)

            slot = smem.k_ring.reserve(sent.blocks + i)
            self._copy_keys(slot, copies, kv_head)
            is_edge = (first < inner_low) | (first + size > inner_high)
            smem.write_notes(slot, KeyNotes(is_edge, holes, oldest - first, keys - first))
            smem.k_ring.publish(slot)

            if call.extent and not call.features:
                has_bias = tiling.has_bias(oldest - first)
                pl.when(has_bias)(functools.partial(self._send_logits, oldest, first, biases))
                biases += jnp.where(has_bias, jnp.int32(CONSUMERS), jnp.int32(0))

            slot = smem.v_ring.reserve(sent.blocks + i)
            self._copy_values(slot, copies, kv_head)
            smem.write_notes(slot, ValueNotes(low=request_low - first, high=keys - first))
            smem.v_ring.publish(slot)
            return biases

        blocks_after = sent.blocks + blocks
        return blocks_after, lax.fori_loop(jnp.int32(0), blocks, send_block, sent.biases)

    def _rows(self, consumer: int) -> tuple[pl.Slice, pl.Slice]:
        """The tokens and the heads of a consumer's half of the tile."""
        tokens = self.tiling.consumer_tokens
        return pl.ds(self.token + consumer * tokens, tokens), pl.ds(self.head, self.tiling.heads)

    def _send_queries(self, tiles_sent: Array) -> None:
        ring, inputs = self.smem.q_ring, self.inputs
        features_smem = ring.buffers.features
        for consumer in range(CONSUMERS):
            ring.reserve(CONSUMERS * tiles_sent + consumer)
            for part, q_smem in zip(self.tiling.key_parts, ring.buffers.parts, strict=True):
                rows = self._rows(consumer)
                ring.copy_strips(consumer, inputs.q, rows, part.first, q_smem.at[consumer])
            if features_smem is not None:
                ring.copy(consumer, inputs.rel.at[self._rows(consumer)], features_smem.at[consumer])
            ring.publish(consumer)

    def _look_up(self, first: Array, high: Array) -> tuple[list[_Copy], Array]:
        """Returns the copies that make up the block from position `first`, and `KeyNotes.holes`."""
        size = self.tiling.copy_keys
        copies, holes = [], jnp.int32(0)
        for i in range(self.tiling.keys // size):
            row, present = key_rows(self.batch, self.request, first + i * size)
            if present is not None:
                # Unwanted copies read past the cache's end, which gives zeros and costs no traffic.
                wanted = first + i * size < high
                row = jnp.where(present & wanted, row, len(self.inputs.k))
                holes |= jnp.where(present | ~wanted, jnp.int32(0), jnp.int32(1 << i))
            copies.append(_Copy(source=pl.ds(row, size), target=pl.ds(i * size, size)))
        return copies, holes

    def _copy_keys(self, slot: Array, copies: list[_Copy], kv_head: Array) -> None:
        ring = self.smem.k_ring
        sources: list[tuple[Ref, Array | int]] = [(self.inputs.k, kv_head)]
        if len(self.tiling.key_parts) > 1:
            sources.append((self.inputs.shared_k, 0))
        for (k_gmem, head), k_smem in zip(sources, ring.buffers, strict=True):
            for source, target in copies:
                ring.copy_strips(slot, k_gmem, (source, head), 0, k_smem.at[slot, :, target])

    def _copy_values(self, slot: Array, copies: list[_Copy], kv_head: Array) -> None:
        ring, column = self.smem.v_ring, self.tiling.call.v_first
        v_gmem = self.inputs.k if self.inputs.v is None else self.inputs.v
        for source, target in copies:
            v_smem = ring.buffers.at[slot, :, target]
            ring.copy_strips(slot, v_gmem, (source, kv_head), column, v_smem)

    def _send_logits(self, oldest: Array, first: Array, biases_sent: Array) -> None:
        """Sends each consumer its stored logits for the block from position `first`."""
        ring, width = self.smem.bias_ring, self.tiling.bias_shape[-1]
        assert ring is not None
        for consumer in range(CONSUMERS):
            distances = pl.ds(self.tiling.first_distance(oldest - first, consumer), width)
            source = self.inputs.rel.at[(*self._rows(consumer), distances)]
            ring.reserve(biases_sent + consumer)
            ring.copy(consumer, source, ring.buffers.at[consumer])
            ring.publish(consumer)
