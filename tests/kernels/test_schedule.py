import jax
import numpy as np
import pytest

import recurrent_jax as rj
from pallas_kernels.batch.schedule import count_tiles, find_tile
from recurrent_jax.plans.plan import batch_of


@pytest.mark.parametrize(
    ("requests", "size", "rows_per_token"), [(1, 8, 1), (7, 16, 3), (700, 4, 1)]
)
def test_items_cover_every_tile_once(requests, size, rows_per_token):
    rng = np.random.default_rng(requests)
    lengths = rng.integers(0, 3, requests) * rng.integers(0, 20, requests) + (requests == 1)
    capacity = rj.Capacity(tokens=lengths.sum() + 5, requests=requests + 3)
    batch = batch_of(rj.plan_batch(lengths, capacity=capacity))

    items = np.arange(count_tiles(batch, size, rows_per_token), dtype=np.int32)
    found = jax.jit(jax.vmap(lambda item: find_tile(batch, item, size, rows_per_token)))(items)

    tiles = -(-lengths * rows_per_token // size)
    real = [(r, t) for r, t in np.transpose(found).tolist() if t < tiles[r]]
    assert real == [(r, t) for r, count in enumerate(tiles) for t in range(count)]
    assert len(items) <= len(real) + requests
