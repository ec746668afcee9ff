"""Barriers and fences between warps, warpgroups and the asynchronous proxy."""

from typing import Any

from jax import Array
from jax.experimental.mosaic import gpu as mgpu

from pallas_kernels.common.tracing import compiling_mosaic
from pallas_kernels.mosaic_lib.ptx import SCALAR, inline, ptx

_FIRST_FREE_BARRIER = 8  # Mosaic takes the lower ones.


def proxy_fence() -> None:
    """Orders a thread's loads and stores in shared memory before later copies and products."""
    if compiling_mosaic():
        _run("fence.proxy.async.shared::cta;")


def await_turn(consumer: Array) -> None:
    """Consumers take turns to start products, so that one multiplies while the other is busy."""
    _barrier("bar.sync", consumer)


def pass_turn(consumer: Array) -> None:
    _barrier("bar.arrive", 1 - consumer)


def sync_warpgroup() -> None:
    """Waits for the other warps of the warpgroup, and for what they stored."""
    if compiling_mosaic():
        inline(mgpu.utils.warpgroup_barrier, [])()


def _barrier(instruction: str, consumer: Array) -> None:
    if compiling_mosaic():
        _run(f"{instruction} $0, 256;", _FIRST_FREE_BARRIER + consumer)


def _run(code: str, *scalars: Array) -> None:
    def emit(*values: Any) -> None:
        ptx(code, *(value.registers.item() for value in values))

    inline(emit, [SCALAR] * len(scalars))(*scalars)
