"""How a consumer takes its rows of a tile's queries out of their slot."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.hopper.bias import load_features
from pallas_kernels.attention.hopper.smem import AttentionSmem
from pallas_kernels.attention.hopper.tiling import HopperTiling
from pallas_kernels.common.maths import reciprocal
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import ROWS, broadcast_column, row_numbers
from pallas_kernels.mosaic_lib.sync import proxy_fence, sync_warpgroup
from pallas_kernels.mosaic_lib.wgmma import Columns

_EXPONENT_BITS = 0x7F800000
_FLOAT16_TOP = 2.0**14  # A row's largest element is scaled to less than twice this.
_TINY = 2.0**-64


class Queries(NamedTuple):
    """A consumer's rows of a tile, in registers."""

    held: list[Array]  # A tile for each of `HopperTiling.held_strips`.
    features: Array | None
    unit: Array | None  # If they went from bfloat16 to float16: what each row was divided by.

    def strips(
        self, tiling: HopperTiling, smem: AttentionSmem, consumer: Array
    ) -> list[Array | Columns]:
        """Every strip as a left operand of wgmma, in registers or in `spilled_q`."""
        widths = enumerate(tiling.key_widths[len(self.held) :])
        spilled = [Columns(smem.spilled_q.at[consumer, i : i + 1], 0, n) for i, n in widths]
        return [*self.held, *spilled]


def await_queries(smem: AttentionSmem, tile: Array) -> None:
    smem.q.landing.wait(tile)
    if smem.features is not None:
        smem.q.ring.wait(0)


def load_queries(
    tiling: HopperTiling, smem: AttentionSmem, consumer: Array, tile: Array
) -> Queries:
    """Waits for a tile's queries, moves them to where wgmma reads them, and frees their slot."""
    ring, widths, first_row = smem.q.ring, tiling.key_widths, consumer * ROWS
    filled_rows = tiling.tile_tokens * tiling.heads

    def load(strip: int) -> Array:
        q = mma.load(ring.buffers.at[0, strip], mma.Place(row=first_row), widths[strip])
        if filled_rows == tiling.rows:
            return q
        # What TMA has not filled might be huge, and send the whole warp down the slow path.
        return jnp.where(
            broadcast_column(first_row + row_numbers(), q.shape[1]) < filled_rows, q, 0
        )

    await_queries(smem, tile)
    unit = None
    if tiling.dtype != tiling.call.dtype:
        unit = float16_unit(map(load, range(len(widths))))

    def operand(strip: int) -> Array:
        return in_units(load(strip), unit)

    for i, strip in enumerate(range(tiling.held_strips, len(widths))):
        mma.store(smem.spilled_q.at[consumer, i], mma.Place(), operand(strip))
    held = [operand(strip) for strip in range(tiling.held_strips)]
    features = None if smem.features is None else load_features(smem.features.at[consumer])
    q: Queries = lax.optimization_barrier(Queries(held, features, unit))
    proxy_fence()
    ring.release(0)
    if smem.spilled_q is not None:
        sync_warpgroup()
    return q


def float16_unit(strips: Iterable[Array]) -> Array:
    """The power of two that brings each row to the top of float16's range, where it is exact."""
    largest = (jnp.max(jnp.abs(q.astype(jnp.float32)), axis=1) for q in strips)
    bits = lax.bitcast_convert_type(functools.reduce(jnp.maximum, largest), jnp.int32)
    power = lax.bitcast_convert_type(bits & _EXPONENT_BITS, jnp.float32)
    return jnp.where(power > _TINY, power, _TINY) / _FLOAT16_TOP


def in_units(q: Array, unit: Array | None) -> Array:
    """Divides a strip by its `float16_unit`, into float16. Without one, it stays as it is."""
    if unit is None:
        return q
    factor = broadcast_column(reciprocal(unit), q.shape[1])
    return (q.astype(jnp.float32) * factor).astype(jnp.float16)
