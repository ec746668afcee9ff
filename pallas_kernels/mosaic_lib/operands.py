"""The layout in shared memory of the matrices that TMA writes and wgmma reads."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

STRIP = 64
SWIZZLE = (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]


def operand(slots: int, rows: tuple[int, ...], width: int, dtype: DTypeLike) -> Any:
    """Shared memory for 16-bit matrices that the tensor cores read, each `[strips, *rows, 64]`.

    Mosaic's own tiling would copy only from rows that are multiples of 8.
    """
    return plgpu.SMEM((slots, width // STRIP, *rows, STRIP), dtype, transforms=SWIZZLE)
