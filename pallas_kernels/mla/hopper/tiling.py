"""The tiles of the Hopper latent kernel, and the shared memory that joins its roles."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.absorbed import PROGRAM_RANK
from pallas_kernels.mla.hopper.exchange import Exchange
from pallas_kernels.mla.hopper.gather import BLOCK_KEYS
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring

_STAGES = 4

# The producer writes two notes with each block of keys.
VISIBLE = 0  # A bit for each key, which is set if the tile sees it.
STATUS = 1  # One of the following three.
MORE = 0  # Another block of the same tile follows.
LAST = 1  # The tile ends with this block.
FAILED = 2  # The tile ends with this block, and gets NaN; see `Batch.failed`.


@dataclasses.dataclass(frozen=True)
class LatentTiling:
    """How a call's tiles, each 64 heads of one token, are shared among programs.

    Attributes:
        cluster: The programs, 1 or 2, that split the columns of a tile. Together they are a worker.
        tiles: The number of tiles, those of padding tokens included.
        workers: The number of clusters. Neighbours take a token's tiles at the same time, and so
            share its keys in L2.
    """

    call: AttentionCall
    cluster: int
    tiles: int
    workers: int

    @classmethod
    def of(cls, call: AttentionCall) -> "LatentTiling":
        device = current_device()
        cluster = 2 if call.v_dim > PROGRAM_RANK and device.is_nvidia else 1
        tiles = call.tokens * pl.cdiv(call.heads, ROWS)
        workers = min(tiles, device.sm_count // cluster)
        return cls(call=call, cluster=cluster, tiles=tiles, workers=workers)

    @property
    def program_width(self) -> int:
        """The columns of the latent that one program holds."""
        return self.call.v_dim // self.cluster

    @property
    def consumer_width(self) -> int:
        """The columns of the latent that one consumer holds."""
        return self.program_width // CONSUMERS

    @property
    def consumer_rope_width(self) -> int:
        """The rotary columns that one consumer multiplies, out of one strip."""
        return STRIP // (CONSUMERS * self.cluster)

    def locate(self, tile: Array) -> tuple[Array, Array]:
        """Returns a tile's token and its first head."""
        token, head_tile = divide(tile, self.tiles // self.call.tokens)
        return token, head_tile * ROWS

    def for_each_tile(self, worker: Array, body: Callable[[Array, Array], Array]) -> Array:
        """Runs `blocks = body(tile, blocks)` on a worker's tiles, counting its blocks from 0."""

        def step(i: Array, blocks: Array) -> Array:
            return body(worker + i * self.workers, blocks)

        count = cdiv(self.tiles - worker, self.workers)
        blocks: Array = lax.fori_loop(jnp.int32(0), count, step, jnp.int32(0))
        return blocks


class LatentSmem(NamedTuple):
    """A program's shared memory."""

    kv_ring: Ring  # A slot holds the program's strips of a block's latents, then the rotary strip.
    q_smem: Ref  # Each consumer's strip: latent columns that its registers lack, then rotary ones.
    exchange: Exchange
    notes: Ref  # [slot, VISIBLE or STATUS]

    @classmethod
    def of(cls, tiling: LatentTiling) -> "LatentSmem":
        """Describes the memory, for the launch to allocate."""
        dtype = tiling.call.dtype
        kv_smem = operand(_STAGES, (BLOCK_KEYS,), tiling.program_width + STRIP, dtype)
        return cls(
            kv_ring=Ring.of(kv_smem, size=_STAGES, copies=0),  # `Gather` does not use TMA.
            q_smem=operand(CONSUMERS, (ROWS,), STRIP, dtype),
            exchange=Exchange.of(tiling.cluster, BLOCK_KEYS),
            notes=plgpu.SMEM((_STAGES, 2), jnp.int32),
        )
