"""Barriers and fences between warps, warpgroups and the asynchronous proxy (TMA and wgmma)."""

from typing import Any

from jax import Array
from jax.experimental.mosaic import gpu as mgpu

from pallas_kernels.common.tracing import compiling_mosaic
from pallas_kernels.mosaic_lib.ptx import SCALAR, inline, ptx

_FIRST_FREE_BARRIER = 8  # Mosaic uses the named barriers below this one.


def proxy_fence() -> None:
    """Orders a thread's loads and stores in smem before later TMA copies and wgmmas."""
    if compiling_mosaic():
        _run("fence.proxy.async.shared::cta;")


def await_turn(consumer: Array) -> None:
    """Waits until the other of two consumers has called `pass_turn`.

    They take turns to start their wgmmas, so that one uses the tensor cores while the other does
    its other arithmetic. This is the ping-pong schedule of FlashAttention-3 (arXiv:2407.08608).
    """
    _barrier("bar.sync", consumer)


def pass_turn(consumer: Array) -> None:
    """Lets the other consumer past its `await_turn`, and does not wait."""
    _barrier("bar.arrive", 1 - consumer)


def sync_warpgroup() -> None:
    """Waits for the other warps of the warpgroup, and for what they stored."""
    if compiling_mosaic():
        inline(mgpu.utils.warpgroup_barrier, [])()


def end_basic_block(count: Array) -> None:
    """Keeps ptxas from moving a later wgmma's wait above the arithmetic that should hide it.

    It is a loop that never repeats, since `count` is not negative. ptxas cannot know that.
    """
    if compiling_mosaic():
        _run(".reg .pred p; again: setp.lt.s32 p, $0, 0; @p nanosleep.u32 1; @p bra again;", count)


def _barrier(instruction: str, consumer: Array) -> None:
    """Waits or arrives on a consumer's named barrier, which counts both consumers' 256 threads."""
    if compiling_mosaic():
        _run(f"{instruction} $0, 256;", _FIRST_FREE_BARRIER + consumer)


def _run(code: str, *scalars: Array) -> None:
    def emit(*values: Any) -> None:
        ptx(code, *(value.registers.item() for value in values))

    inline(emit, [SCALAR] * len(scalars))(*scalars)
