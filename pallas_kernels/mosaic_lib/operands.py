"""The layout in smem of the matrices that TMA writes and wgmma reads.

An *operand* is a 16-bit matrix that is stored as `[strips, rows, 64]`. A *strip* is 64 of its
columns, so that a row takes 128 bytes. Those are swizzled against bank conflicts: piece p of row r,
which is 16 bytes, lies at position p XOR (r % 8) of the row.
"""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

STRIP = 64  # The columns in a strip.
ROW_BYTES = 2 * STRIP  # A row of a strip has so many.
SWIZZLE = (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]


def operand(slots: int, rows: tuple[int, ...], width: int, dtype: DTypeLike) -> Any:
    """Declares smem for one operand in each slot of a ring: `[slots, strips, *rows, 64]`.

    The strips are an explicit axis because, with Mosaic's own tiling, a copy could start only at a
    row that is a multiple of 8.
    """
    return plgpu.SMEM((slots, width // STRIP, *rows, STRIP), dtype, transforms=SWIZZLE)
