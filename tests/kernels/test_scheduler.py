"""Attention's schedule, for as many workers as an H100 has SMs."""

import dataclasses
import functools
import heapq

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.attention.schedule import ITEMS, Cut, Item
from pallas_kernels.attention.scheduler import make_schedule
from pallas_kernels.batch.schedule import Lanes
from recurrent_jax.plans.plan import batch_of
from tests.support import BF16

WORKERS, ROWS, BLOCK, HEADS, KV_HEADS, MOST_ITEMS = 132, 128, 128, 32, 8, 6000
PAGING = {"pages": 2000, "page_size": 1 << 17, "pages_per_request": 1}
CAPACITY = rj.Capacity(tokens=4096, requests=600, **PAGING)
RAGGED = np.random.default_rng(0).integers(1, 9000, 530).tolist()


@jax.jit
def scheduled(plan):
    batch = dataclasses.replace(batch_of(plan), page_size=PAGING["page_size"])
    q, k = (jax.ShapeDtypeStruct((4096, heads, 128), BF16) for heads in (HEADS, KV_HEADS))
    inputs = AttentionInputs(q, k, k)
    call = AttentionCall.of(inputs, Mask.of(causal=True, window=None), scale=1.0)
    cut = Cut(call, ROWS, call.group, BLOCK, WORKERS, section=4)
    partials = cut.partials(inputs, batch)
    schedule = make_schedule(cut, batch, partials)
    locate = functools.partial(cut.locate, schedule, batch, lanes=Lanes.of_tile(32))
    items = jax.vmap(locate)(np.arange(MOST_ITEMS, dtype=np.int32))
    return items, schedule.counts[ITEMS], len(partials.total) // HEADS


@pytest.mark.parametrize(
    ("lengths", "keys"),
    [
        ([4], [32768]),
        ([1] * 3, [131072, 50000, 9000]),
        ([2] * 17, [8192] * 17),
        ([1] * 64, [512] * 63 + [32768]),
        ([1] * 70, RAGGED[:70]),
        ([1, 0] * 265, RAGGED),
        ([96], [65536]),
        ([1] * 20 + [512, 0, 3], [*RAGGED[:20], 8192, 70, 131072]),
        ([2048, 2048], [2048, 131072]),
    ],
    ids=lambda x: f"{len(x)}:{max(x)}",
)
def test_items_cover_each_tile_once_and_keep_the_workers_busy(lengths, keys):
    computed, table = np.subtract(keys, lengths), np.arange(len(keys))[:, None]
    plan = rj.plan_batch(lengths, computed=computed, page_table=table, capacity=CAPACITY)
    items, count, room = jax.device_get(scheduled(plan))
    items = [items._make(map(int, item)) for item in np.transpose(items)[:count]]

    group, pieces = HEADS // KV_HEADS, {item.request: item.pieces for item in items}
    assert sorted(item[:4] for item in items) == [
        (request, head, row, piece)
        for request, length in enumerate(lengths)
        for head in range(KV_HEADS)
        for row in range(0, length * group, ROWS)
        for piece in range(pieces[request])
    ]
    starts = np.cumsum([0, *lengths])
    places = {(x.request, x.piece): starts[x.request] + x.shift for x in items if x.pieces > 1}
    used = sorted(at + i for (request, _), at in places.items() for i in range(lengths[request]))
    assert used == list(range(len(used)))
    assert len(used) <= room

    ends = [0] * WORKERS  # Each item goes to the worker that is free first.
    for item in items:
        seen = min(computed[item.request] + (item.first_row + ROWS) // group, keys[item.request])
        blocks = -(-seen // BLOCK)
        each = -(-blocks // item.pieces)
        heapq.heapreplace(ends, ends[0] + np.clip(blocks - item.piece * each, 1, each))
    assert max(ends) <= 1.15 * np.mean(ends)


def test_pieces_share_out_a_tiles_keys_and_empty_ones_stay_at_their_end():
    item = Item(0, 0, 0, piece=np.arange(6), pieces=6, shift=0)
    first, end = item.key_range(origin=16, high=300, size=BLOCK)
    assert first.tolist() == [16, 144, 272, 300, 300, 300]
    assert end.tolist() == [144, 272, 300, 300, 300, 300]
