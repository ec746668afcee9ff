"""A stage is one head of a block of 64 tokens. Each consumer takes 64 of its keys' channels.

Shared memory holds only one stage. Its parts come in three rings, each released as soon as it is
spent, so the next stage's arrive while this one's are at work.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch.schedule import bisect_request, count_tiles, first_tile
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.mma import BLOCKS
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring

DIM = CONSUMERS * STRIP  # Of keys and of values.

# `BackwardSmem.columns`: β; a scalar gate's Γ; and from each consumer, a diagonal and two sums.
BETA, SUMS, DIAGONAL, ALONG_Q, ALONG_K = 0, 1, 2, 4, 6
# `BackwardSmem.chunks`, for each chunk of 16 tokens: its decay, 1, and what it adds to the others.
DECAY, ONES, TO_EARLIER, TO_LATER = range(0, 4 * STRIP, STRIP)
# `BackwardSmem.channels`: a gate's sigmoid is 1 / (1 + 2^(slope·gate + offset)).
OFFSETS, SLOPE = range(2)


class BackwardSmem(NamedTuple):
    first: Ring  # q, k, a gate by channel, `channels` and β.
    second: Ring  # S, dV and Γ.
    third: Ring  # D, E and dO.
    cotangents: Ref  # dO and dV. The two matrices of `pairs` then take dO's place.
    operands: Ref  # The decayed q̂ and k̂, and the inversely decayed β·k̂.
    columns: Ref
    chunks: Ref
    channels: Ref
    both: Ref  # Where the consumers meet.

    @classmethod
    def of(cls, per_channel: bool) -> "BackwardSmem":
        def tiles(count: int, rows: int = ROWS) -> Any:
            return operand(count, (rows,), DIM, jnp.bfloat16)

        raw = 2 + per_channel
        return cls(
            Ring.of(tiles(raw), 1, raw * CONSUMERS),
            Ring.of(tiles(1, DIM), 1, 2 * CONSUMERS),
            Ring.of((tiles(1, DIM), tiles(1)), 1, 3 * CONSUMERS),
            tiles(2),
            tiles(3),
            plgpu.SMEM((ALONG_K + CONSUMERS, ROWS), jnp.float32),
            plgpu.SMEM((CONSUMERS, BLOCKS, TO_LATER + STRIP), jnp.float32),
            plgpu.SMEM((2, DIM), jnp.float32),
            plgpu.Barrier(num_arrivals=CONSUMERS),
        )

    @property
    def pairs(self) -> Ref:
        """The cotangents of the scores ⟨q̂ₜ, βₛ·k̂ₛ⟩ and ⟨k̂ₜ, βₛ·k̂ₛ⟩ for s < t, a strip each."""
        return self.cotangents.at[0]

    def sync_consumers(self) -> None:
        plgpu.barrier_arrive(self.both)
        plgpu.barrier_wait(self.both)


class Unit(NamedTuple):
    """The stages of a block whose heads share a key head."""

    item: Array
    row: Array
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
        unit = Unit(item, row, jnp.minimum(end - row, ROWS), key_head)
        lax.cond(row < end, lambda: body(unit, done), lambda: None)
        return done + jnp.where(row < end, jnp.int32(1), 0)

    count = cdiv(jnp.maximum(count_tiles(batch, ROWS) * key_heads - program, 0), programs)
    return jnp.asarray(lax.fori_loop(jnp.int32(0), count, run, jnp.int32(0)))
