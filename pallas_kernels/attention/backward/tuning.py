"""The tiles of the backward kernels: the fastest that were measured, among those that fit."""

from typing import NamedTuple

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.common.device import current_device
from pallas_kernels.common.maths import float32_bytes

_ACCUMULATOR = 128  # Registers of a thread that the gradients may take.
_NARROW = 256  # Up to so many columns, dK and dV fit in the registers together.


class BackwardTiling(NamedTuple):
    """A program holds a tile of queries or keys, and takes it through blocks of the others."""

    held: int
    block: int
    warps: int
    stages: int


class BackwardTilings(NamedTuple):
    queries: BackwardTiling
    keys: dict[str, BackwardTiling]  # By what each gives: "kv", or else "k" and "v".


_LARGE = BackwardTiling(128, 64, 8, 3), BackwardTiling(128, 64, 8, 2)
# Two of these share an SM, so one's exponentials overlap the other's products.
_PAIRED = BackwardTiling(64, 32, 4, 3), BackwardTiling(64, 32, 4, 2)
_SMALL = BackwardTiling(32, 32, 4, 2), BackwardTiling(16, 16, 4, 2), BackwardTiling(16, 16, 4, 1)
_FLOAT32 = BackwardTiling(64, 32, 4, 1), BackwardTiling(64, 16, 4, 1), BackwardTiling(16, 16, 4, 1)


def choose_tilings(call: AttentionCall) -> BackwardTilings | None:
    """None if no tiles fit."""
    qk_width, width = call.qk_width, call.qk_width + call.v_width

    def choose(gradient_width: int, *best: BackwardTiling) -> BackwardTiling | None:
        def fits(s: BackwardTiling) -> bool:
            # Weights pass through shared memory unless each warp has its own rows.
            weights = 2 * s.held * s.block if s.held < 16 * s.warps else 0
            elements = (s.held + s.stages * s.block) * width + weights
            itemsize = float32_bytes(s.held) if call.itemsize == 4 else call.itemsize
            shared = elements * itemsize + s.stages * s.block * 8  # Two sums for each query.
            in_registers = s.held * gradient_width <= _ACCUMULATOR * 32 * s.warps
            return in_registers and shared <= current_device().shared_bytes

        return next(filter(fits, _FLOAT32 if call.itemsize == 4 else (*best, *_SMALL)), None)

    queries = choose(qk_width, *_LARGE, *_PAIRED)
    if width <= _NARROW:
        keys = {"kv": choose(width, *_PAIRED)}
    else:
        keys = {"k": choose(qk_width, *_LARGE, *_PAIRED), "v": choose(call.v_width, *_PAIRED)}
    found = {wanted: tiling for wanted, tiling in keys.items() if tiling}
    return BackwardTilings(queries, found) if queries and found == keys else None
