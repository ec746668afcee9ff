"""The warp that claims tiles, and fetches their queries, keys and values."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.hopper.tiling import (
    AttentionSmem,
    HopperTiling,
    KeyNotes,
    TileNotes,
    ValueNotes,
)
from pallas_kernels.attention.inputs import AttentionInputs, failed, key_count, key_rows
from pallas_kernels.batch.schedule import bisect_request, count_tiles, first_tile
from pallas_kernels.batch.table import START, Batch
from pallas_kernels.common.indexing import cdiv, div, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.gmem import claim
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring


class _Progress(NamedTuple):
    item: Array
    tiles: Array
    blocks: Array
    biases: Array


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
    """Items go by sections of heads; then by tiles, the last and so the longest first."""
    call, size = tiling.call, CONSUMERS * tiling.tokens
    skipped = first_tile(0, batch.field(START, 0), size)
    count = count_tiles(batch, size) - skipped
    items = count * (call.heads // tiling.heads)

    def first_item(request: Array, start: Array) -> Array:
        return first_tile(request, start, size)

    def run(progress: _Progress) -> _Progress:
        following = claim(counter, progress.item, programs)
        rest, member = divide(progress.item, tiling.section)
        section, place = divide(rest, count)
        item = skipped + count - 1 - place
        request = bisect_request(batch, first_item, item)
        start, end = batch.rows(request)
        token = start + (item - first_item(request, start)) * size
        head = (section * tiling.section + member) * tiling.heads

        def fetch() -> _Progress:
            sent = _fetch(tiling, smem, inputs, batch, progress, request, token, head)
            return _Progress(following, progress.tiles + 1, *sent)

        wanted = (token < end) & (end - start >= shortest)
        return _Progress(*lax.cond(wanted, fetch, lambda: progress._replace(item=following)))

    zero = jnp.int32(0)
    if smem.bias and call.features:
        smem.bias.copy(0, inputs.rel_proj, smem.bias.buffers)
        smem.bias.publish(0)
    done = lax.while_loop(lambda p: p.item < items, run, _Progress(program, zero, zero, zero))
    _announce(smem, done.tiles, TileNotes(*[zero] * len(TileNotes._fields)))
    sent = (done.tiles + 1, CONSUMERS * done.tiles, done.blocks, done.blocks, done.biases)
    for ring, number in zip(smem, sent, strict=False):
        if ring is not None:
            ring.drain(number)


def _announce(smem: AttentionSmem, number: Array, tile: TileNotes) -> None:
    slot = smem.tiles.reserve(number)
    smem.write(slot, tile)
    smem.tiles.publish(slot)


def _fetch(
    tiling: HopperTiling,
    smem: AttentionSmem,
    inputs: Ref,
    batch: Batch,
    progress: _Progress,
    request: Array,
    token: Array,
    head: Array,
) -> tuple[Array, Array]:
    """Sends one tile, and returns the progress in blocks and in biases."""
    call, size, run = tiling.call, tiling.keys, tiling.run
    (start, end), keys = batch.rows(request), key_count(batch, request)
    oldest = keys - (end - token)
    newest = jnp.minimum(oldest + CONSUMERS * tiling.tokens, keys) - 1
    low, high = call.mask.reach(oldest, newest, keys)
    inner_low, inner_high = call.mask.reach(newest, oldest, keys)
    readable, _ = call.mask.reach(keys - (end - start), keys - 1, keys)
    origin = low if batch.page_size == 0 else div(low, run) * run
    blocks = jnp.maximum(cdiv(jnp.maximum(high - origin, 0), size), 1)
    kv_head = div(head, call.group)
    _announce(smem, progress.tiles, TileNotes(blocks, token, end, head, failed(batch, request)))

    def rows_of(consumer: int) -> tuple[pl.Slice, pl.Slice]:
        return pl.ds(token + consumer * tiling.tokens, tiling.tokens), pl.ds(head, tiling.heads)

    for consumer in range(CONSUMERS):
        smem.q.reserve(CONSUMERS * progress.tiles + consumer)
        parts, features = smem.q.buffers
        for (column, _), part in zip(tiling.parts, parts, strict=True):
            smem.q.copy_strips(consumer, inputs.q, rows_of(consumer), column, part.at[consumer])
        if features is not None:
            smem.q.copy(consumer, inputs.rel.at[rows_of(consumer)], features.at[consumer])
        smem.q.publish(consumer)

    def send_logits(ring: Ring, first: Array, sent: Array) -> None:
        for consumer in range(CONSUMERS):
            nearest = tiling.nearest(oldest - first, consumer)
            source = inputs.rel.at[(*rows_of(consumer), pl.ds(nearest, tiling.bias_shape[-1]))]
            ring.reserve(sent + consumer)
            ring.copy(consumer, source, ring.buffers.at[consumer])
            ring.publish(consumer)

    def send(i: Array, biases: Array) -> Array:
        first, holes, runs = origin + i * size, jnp.int32(0), []
        for page in range(size // run):
            row, present = key_rows(batch, request, first + page * run)
            if present is not None:  # Rows past the cache's end cost no traffic, and are zeros.
                wanted = first + page * run < high
                row = jnp.where(present & wanted, row, len(inputs.k))
                holes |= jnp.where(present | ~wanted, jnp.int32(0), jnp.int32(1 << page))
            runs.append((pl.ds(row, run), pl.ds(page * run, run)))

        slot, parts = smem.k.reserve(progress.blocks + i), smem.k.buffers
        for array, own, part in zip((inputs.k, inputs.shared_k), (kv_head, 0), parts, strict=False):
            for source, target in runs:
                smem.k.copy_strips(slot, array, (source, own), 0, part.at[slot, :, target])
        is_edge = (first < inner_low) | (first + size > inner_high)
        smem.write(slot, KeyNotes(is_edge, holes, oldest - first, keys - first))
        smem.k.publish(slot)

        if smem.bias and not call.features:
            is_near = tiling.is_near(oldest - first)
            pl.when(is_near)(functools.partial(send_logits, smem.bias, first, biases))
            biases += jnp.where(is_near, jnp.int32(CONSUMERS), jnp.int32(0))

        slot, buffer = smem.v.reserve(progress.blocks + i), smem.v.buffers
        values = inputs.k if inputs.v is None else inputs.v
        for source, target in runs:
            rows = (source, kv_head)
            smem.v.copy_strips(slot, values, rows, call.v_first, buffer.at[slot, :, target])
        smem.write(slot, ValueNotes(readable - first, keys - first))
        smem.v.publish(slot)
        return biases

    return progress.blocks + blocks, lax.fori_loop(jnp.int32(0), blocks, send, progress.biases)
