"""How the programs of the Hopper backward kernel share the work: they take its units in turn."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.schedule import bisect_request, count_tiles, first_tile
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.mosaic_lib.fragments import ROWS


class Unit(NamedTuple):
    """One key head of a block of up to 64 tokens. It has a stage for each head that shares it."""

    item: Array  # The block's number in the batch, under which its S and D are saved.
    row: Array  # The block's first token.
    tokens: Array
    key_head: Array


def each_unit(
    batch: Batch, key_heads: int, program: Array, programs: int, body: Callable[[Unit, Array], None]
) -> Array:
    """Calls `body(unit, how many came before)` on this program's share, and returns their count."""

    def first_item(request: Array, start: Array) -> Array:
        return first_tile(request, start, ROWS)

    def run(i: Array, done: Array) -> Array:
        item, key_head = divide(program + i * programs, key_heads)
        request = bisect_request(batch, first_item, item)
        start, end = batch.rows(request)
        row = start + (item - first_item(request, start)) * ROWS
        unit = Unit(item=item, row=row, tokens=jnp.minimum(end - row, ROWS), key_head=key_head)
        lax.cond(row < end, lambda: body(unit, done), lambda: None)
        return done + jnp.where(row < end, jnp.int32(1), 0)

    count = cdiv(jnp.maximum(count_tiles(batch, ROWS) * key_heads - program, 0), programs)
    return jnp.asarray(lax.fori_loop(jnp.int32(0), count, run, jnp.int32(0)))
