"""How the producer fills a slot of the ring with 32 rows of the queries or of the cache.

One warp does that by TMA where rows come in runs. Otherwise the whole warpgroup gathers them.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.tracing import Ref, compiling_mosaic
from pallas_kernels.mla.hopper import gather
from pallas_kernels.mla.hopper.smem import LatentSmem
from pallas_kernels.mla.hopper.tiling import BLOCK_KEYS, LatentTiling
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.operands import ROW_BYTES, STRIP
from pallas_kernels.mosaic_lib.sync import proxy_fence

_GATHERS = 2  # So many slots are gathered at a time.


@dataclasses.dataclass(frozen=True, eq=False)
class Fetcher:
    """Fills the slots of a program that has the latent's columns from `first_column` on.

    Each lane names one row of a slot, and a negative row gives zeros.
    """

    tiling: LatentTiling
    smem: LatentSmem
    first_column: Array

    def reserve(self, number: Array) -> Array:
        """Does what `Ring.reserve` does, after publishing an earlier slot that was gathered."""
        if not self.tiling.copy_rows:
            self._finish_gather(number - _GATHERS, pending=_GATHERS - 1)
        return self.smem.ring.reserve(number)

    def fill(self, slot: Array, source: Ref, row: Array) -> None:
        """Starts to fill a slot, whose notes must have been written. It is published in time."""
        tiling, itemsize = self.tiling, source.dtype.itemsize
        copies = 0
        if not compiling_mosaic() and (itemsize == 1 or not tiling.copy_rows):
            self._interpret(slot, source, row)
        elif tiling.copy_rows:
            copies = self._copy(slot, source, row)
        else:
            target = self.smem.slots.at[slot]
            gather.start(source, row, self.first_column, tiling.parts(itemsize), target)
        if tiling.copy_rows:  # The mbarrier counts on the copies of 16-bit rows, and fp8 has fewer.
            for _ in range(1 + tiling.copies - copies):
                self.smem.ring.publish(slot)

    def prefetch(self, source: Ref, row: Array, is_wanted: Array) -> None:
        """Asks L2 for whole runs of rows, just before `fill` reads them strip by strip.

        DRAM delivers them 2% faster in that order. It would be waste where a program does not need
        whole rows, or where another one may have fetched them.
        """
        tiling, size = self.tiling, self.tiling.copy_rows
        if size and compiling_mosaic() and source.shape[1] == tiling.strips * STRIP:
            for first in range(0, BLOCK_KEYS, size):
                start = warp.shuffle(row, first)
                run = source.at[pl.ds(start, size)]
                pl.when(is_wanted & (start >= 0))(functools.partial(warp.prefetch, run))

    def flush(self, sent: Array) -> None:
        """Publishes the last of `sent` slots, if they are still being gathered."""
        if not self.tiling.copy_rows:
            lax.fori_loop(sent - _GATHERS, sent, lambda n, _: self._finish_gather(n, 0), None)

    def _copy(self, slot: Array, source: Ref, row: Array) -> int:
        """Starts a TMA copy for each part of each run of rows, and returns their number."""
        smem, size, itemsize = self.smem, self.tiling.copy_rows, source.dtype.itemsize
        slots = smem.slots_of(source.dtype)
        parts, runs = self.tiling.parts(itemsize), range(0, BLOCK_KEYS, size)
        origins = [self.first_column] * (len(parts) - 1) + [jnp.int32(0)]
        for first in runs:
            # A copy from past the array's end gives zeros, and costs no traffic.
            rows = pl.ds(warp.shuffle(jnp.where(row < 0, len(source), row), first), size)
            for origin, part in zip(origins, parts, strict=True):
                box = source.at[rows, pl.ds(origin + part.column, ROW_BYTES // itemsize)]
                smem.ring.copy(slot, box, slots.at[slot, part.strip, pl.ds(first, size)])
        return len(runs) * len(parts)

    def _finish_gather(self, number: Array, pending: int) -> None:
        """Publishes a gathered slot once it has landed. So many later ones may stay in flight."""

        @pl.when(number >= 0)
        def _() -> None:
            gather.wait(pending)
            proxy_fence()
            self.smem.ring.publish(self.smem.ring.slot(number))

    def _interpret(self, slot: Array, source: Ref, row: Array) -> None:
        """Fills a slot in the interpreter, which has no cp.async, and widens fp8 at once."""
        tiling, smem = self.tiling, self.smem
        slots = smem.slots if source.dtype.itemsize == 1 else smem.slots_of(source.dtype)
        found = jnp.where(row[:, None] >= 0, source[...][row].astype(slots.dtype), 0)
        latent = self.first_column + jnp.arange(tiling.program_width)
        columns = jnp.concatenate([latent, tiling.call.v_dim + jnp.arange(STRIP)])
        slots[slot] = found[:, columns].reshape(BLOCK_KEYS, -1, STRIP).swapaxes(0, 1)
