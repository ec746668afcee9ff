"""The warp that claims tiles, and fetches their queries, keys and values."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.problem import Inputs, failed, key_count, key_rows
from pallas_kernels.batch import START, Batch
from pallas_kernels.hopper.attention.layout import KeyNotes, Layout, Shared, Tile, ValueNotes
from pallas_kernels.hopper.instructions import claim
from pallas_kernels.hopper.launch import CONSUMERS, Ring
from pallas_kernels.launch import Ref
from pallas_kernels.schedule import bisect_request, count_tiles, first_tile
from pallas_kernels.tiles import cdiv, div, divide


class _Progress(NamedTuple):
    item: Array
    tiles: Array
    blocks: Array
    biases: Array


def produce(
    layout: Layout,
    shared: Shared,
    inputs: Inputs,
    batch: Batch,
    counter: Ref,
    program: Array,
    programs: int,
    shortest: int,
) -> None:
    """Items go by sections of heads; then by tiles, the last and so the longest first."""
    call, size = layout.call, CONSUMERS * layout.tokens
    skipped = first_tile(0, batch.field(START, 0), size)
    count = count_tiles(batch, size) - skipped
    items = count * (call.heads // layout.heads)

    def first_item(request: Array, start: Array) -> Array:
        return first_tile(request, start, size)

    def run(progress: _Progress) -> _Progress:
        following = claim(counter, progress.item, programs)
        rest, member = divide(progress.item, layout.section)
        section, place = divide(rest, count)
        item = skipped + count - 1 - place
        request = bisect_request(batch, first_item, item)
        start, end = batch.rows(request)
        token = start + (item - first_item(request, start)) * size
        head = (section * layout.section + member) * layout.heads

        def fetch() -> _Progress:
            sent = _fetch(layout, shared, inputs, batch, progress, request, token, head)
            return _Progress(following, progress.tiles + 1, *sent)

        wanted = (token < end) & (end - start >= shortest)
        return _Progress(*lax.cond(wanted, fetch, lambda: progress._replace(item=following)))

    zero = jnp.int32(0)
    if shared.bias and call.features:
        shared.bias.copy(0, inputs.rel_proj, shared.bias.buffers)
        shared.bias.publish(0)
    done = lax.while_loop(lambda p: p.item < items, run, _Progress(program, zero, zero, zero))
    _announce(shared, done.tiles, Tile(*[zero] * len(Tile._fields)))
    sent = (done.tiles + 1, CONSUMERS * done.tiles, done.blocks, done.blocks, done.biases)
    for ring, number in zip(shared, sent, strict=False):
        if ring is not None:
            ring.drain(number)


def _announce(shared: Shared, number: Array, tile: Tile) -> None:
    slot = shared.tiles.reserve(number)
    shared.write(slot, tile)
    shared.tiles.publish(slot)


def _fetch(
    layout: Layout,
    shared: Shared,
    inputs: Ref,
    batch: Batch,
    progress: _Progress,
    request: Array,
    token: Array,
    head: Array,
) -> tuple[Array, Array]:
    """Sends one tile, and returns the progress in blocks and in biases."""
    call, size, run = layout.call, layout.keys, layout.run
    (start, end), keys = batch.rows(request), key_count(batch, request)
    oldest = keys - (end - token)
    newest = jnp.minimum(oldest + CONSUMERS * layout.tokens, keys) - 1
    low, high = call.mask.reach(oldest, newest, keys)
    inner_low, inner_high = call.mask.reach(newest, oldest, keys)
    readable, _ = call.mask.reach(keys - (end - start), keys - 1, keys)
    origin = low if batch.page_size == 0 else div(low, run) * run
    blocks = jnp.maximum(cdiv(jnp.maximum(high - origin, 0), size), 1)
    kv_head = div(head, call.group)
    _announce(shared, progress.tiles, Tile(blocks, token, end, head, failed(batch, request)))

    def rows_of(consumer: int) -> tuple[pl.Slice, pl.Slice]:
        return pl.ds(token + consumer * layout.tokens, layout.tokens), pl.ds(head, layout.heads)

    for consumer in range(CONSUMERS):
        shared.q.reserve(CONSUMERS * progress.tiles + consumer)
        parts, features = shared.q.buffers
        for (column, _), part in zip(layout.parts, parts, strict=True):
            shared.q.copy_strips(consumer, inputs.q, rows_of(consumer), column, part.at[consumer])
        if features is not None:
            shared.q.copy(consumer, inputs.rel.at[rows_of(consumer)], features.at[consumer])
        shared.q.publish(consumer)

    def send_logits(ring: Ring, first: Array, sent: Array) -> None:
        for consumer in range(CONSUMERS):
            nearest = layout.nearest(oldest - first, consumer)
            source = inputs.rel.at[(*rows_of(consumer), pl.ds(nearest, layout.bias_shape[-1]))]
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

        slot, parts = shared.k.reserve(progress.blocks + i), shared.k.buffers
        for array, own, part in zip((inputs.k, inputs.shared_k), (kv_head, 0), parts, strict=False):
            for source, target in runs:
                shared.k.copy_strips(slot, array, (source, own), 0, part.at[slot, :, target])
        is_edge = (first < inner_low) | (first + size > inner_high)
        shared.write(slot, KeyNotes(is_edge, holes, oldest - first, keys - first))
        shared.k.publish(slot)

        if shared.bias and not call.features:
            is_near = layout.is_near(oldest - first)
            pl.when(is_near)(functools.partial(send_logits, shared.bias, first, biases))
            biases += jnp.where(is_near, jnp.int32(CONSUMERS), jnp.int32(0))

        slot, buffer = shared.v.reserve(progress.blocks + i), shared.v.buffers
        values = inputs.k if inputs.v is None else inputs.v
        for source, target in runs:
            rows = (source, kv_head)
            shared.v.copy_strips(slot, values, rows, call.v_first, buffer.at[slot, :, target])
        shared.write(slot, ValueNotes(readable - first, keys - first))
        shared.v.publish(slot)
        return biases

    return progress.blocks + blocks, lax.fori_loop(jnp.int32(0), blocks, send, progress.biases)
