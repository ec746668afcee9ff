"""The tiles of the backward kernels: the fastest that were measured, among those that fit."""

from typing import NamedTuple

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.common.device import current_device
from pallas_kernels.common.maths import float32_bytes

_ACCUMULATOR_REGISTERS = 128  # The gradients may take so many registers of each thread.
_JOINT_COLUMNS = 256  # Up to so many columns, dK and dV fit in the registers together.


class BackwardTiling(NamedTuple):
    """A program holds a tile of queries or keys, and takes it through blocks of the others."""

    held: int  # The rows of the tile.
    block: int  # The rows of a block.
    warps: int
    stages: int


class BackwardTilings(NamedTuple):
    """The tiling of each launch. `keys` goes by what each gives: "kv", or else "k" and "v"."""

    queries: BackwardTiling
    keys: dict[str, BackwardTiling]


_LARGE = (
    BackwardTiling(held=128, block=64, warps=8, stages=3),
    BackwardTiling(held=128, block=64, warps=8, stages=2),
)
# Two of these share an SM, so one's exponentials overlap the other's products.
_PAIRED = (
    BackwardTiling(held=64, block=32, warps=4, stages=3),
    BackwardTiling(held=64, block=32, warps=4, stages=2),
)
_SMALL = (
    BackwardTiling(held=32, block=32, warps=4, stages=2),
    BackwardTiling(held=16, block=16, warps=4, stages=2),
    BackwardTiling(held=16, block=16, warps=4, stages=1),
)
_FLOAT32 = (
    BackwardTiling(held=64, block=32, warps=4, stages=1),
    BackwardTiling(held=64, block=16, warps=4, stages=1),
    BackwardTiling(held=16, block=16, warps=4, stages=1),
)


def choose_tilings(call: AttentionCall, *, are_small: bool = False) -> BackwardTilings | None:
    """Chooses the tiles of every launch, or returns None if one has none that fit.

    Tiles that `are_small` are quicker to compile, and slower.
    """
    large, paired = ((), _PAIRED[1:]) if are_small else (_LARGE, _PAIRED)
    joint_width = call.qk_width + call.v_width
    queries = _first_fitting(call, call.qk_width, large + paired)
    if joint_width <= _JOINT_COLUMNS:
        keys = {"kv": _first_fitting(call, joint_width, paired)}
    else:
        keys = {
            "k": _first_fitting(call, call.qk_width, large + paired),
            "v": _first_fitting(call, call.v_width, paired),
        }
    found = {wanted: tiling for wanted, tiling in keys.items() if tiling is not None}
    if queries is None or len(found) < len(keys):
        return None
    return BackwardTilings(queries=queries, keys=found)


def _first_fitting(
    call: AttentionCall, gradient_width: int, fastest: tuple[BackwardTiling, ...]
) -> BackwardTiling | None:
    """Tries the `fastest` 16-bit tilings and then smaller ones. float32 has a list of its own."""

    def fits(tiling: BackwardTiling) -> bool:
        in_registers = tiling.held * gradient_width <= _ACCUMULATOR_REGISTERS * 32 * tiling.warps
        return in_registers and _shared_bytes(call, tiling) <= current_device().shared_bytes

    return next(filter(fits, _FLOAT32 if call.itemsize == 4 else fastest + _SMALL), None)


def _shared_bytes(call: AttentionCall, tiling: BackwardTiling) -> int:
    staged_rows = tiling.stages * tiling.block
    elements = (tiling.held + staged_rows) * (call.qk_width + call.v_width)
    if tiling.held < 16 * tiling.warps:  # Warps share rows, so P and dS pass through smem.
        elements += 2 * tiling.held * tiling.block
    itemsize = float32_bytes(tiling.held) if call.itemsize == 4 else call.itemsize
    return elements * itemsize + staged_rows * 8  # Each query also has two float32 sums.
