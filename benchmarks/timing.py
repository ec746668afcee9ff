"""Times one call, ours or a peer's, in the same way."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

_REPEATS = 15
_SPIN_CYCLES = 4_000_000


@functools.cache
def has_profiler() -> bool:
    """GPU-busy times come from CUPTI, through a CUDA build of torch."""
    try:
        import torch
    except ImportError:
        return False
    return bool(torch.cuda.is_available())


def wall_microseconds(call: Callable[[], Any], repeats: int = _REPEATS) -> float:
    """The median wall-clock time of a call that waits for its result."""
    call()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - began))
    return statistics.median(times)


def busy_microseconds(
    call: Callable[[], Any], repeats: int = _REPEATS, *, on_torch_stream: bool = False
) -> float:
    """The median time for which a call keeps the GPU busy, starting with a flushed L2 cache.

    Every kernel and copy that the call launches counts, and overlaps count once. A call that is
    not on torch's stream must wait for its result.
    """
    import torch

    larger_than_l2 = torch.zeros(2**26, device="cuda", dtype=torch.int32)
    call()
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(repeats):
            larger_than_l2.argmax()
            torch.cuda.synchronize()
            torch.cuda._sleep(_SPIN_CYCLES)  # Marks the start, and lets torch queue a whole call.
            if not on_torch_stream:
                torch.cuda.synchronize()
            call()
            torch.cuda.synchronize()
            larger_than_l2[:1].bitwise_not_()  # Marks the end.
    # `trace.events()` builds a tree first, which takes seconds for the loops of `xla`.
    events = (e for e in trace.profiler.kineto_results.events() if e.device_type().name == "CUDA")
    spans = sorted((e.start_ns(), e.start_ns() + e.duration_ns(), e.name()) for e in events)
    return statistics.median(_busy_times(spans)) / 1e3


def _busy_times(spans: list[tuple[float, float, str]]) -> list[float]:
    """The union of the spans between each start marker and its end marker."""
    totals: list[float] = []
    covered: float | None = None
    for start, end, name in spans:
        if "spin_kernel" in name:
            totals.append(0.0)
            covered = end
        elif "bitwise_not" in name:
            covered = None
        elif covered is not None:
            totals[-1] += max(0.0, end - max(start, covered))
            covered = max(covered, end)
    return totals
