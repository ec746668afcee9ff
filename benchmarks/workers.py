"""Compiles in many processes, which take turns on the GPU."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
from tqdm import tqdm

from benchmarks import timing

_MOST_WORKERS = 16

_turn: Any = contextlib.nullcontext()


def gpu_turn() -> Any:
    """A context in which no other worker uses the GPU."""
    return _turn


def share_the_gpu() -> None:
    """Call it before JAX starts. Memory then goes back to the driver as soon as it is free."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")


def each(
    job: Callable[[str], Any], names: Sequence[str], first: Callable[[], None] = lambda: None
) -> Iterator[Any]:
    """`job(name)` for every name. `first` has the GPU while the workers start and compile."""
    if jax.default_backend() != "gpu":
        first()
        yield from map(job, tqdm(names))
        return
    context = multiprocessing.get_context("spawn")
    turn, count = context.Lock(), min(os.cpu_count() or 1, _MOST_WORKERS, len(names) or 1)
    with ProcessPoolExecutor(count, context, _join, (turn,)) as pool:
        with turn:
            results = pool.map(job, names)
            first()
        yield from tqdm(results, total=len(names))


def _join(turn: Any) -> None:
    global _turn  # noqa: PLW0603
    _turn = turn
    jax.devices()
    if timing.has_profiler():  # Its first use takes seconds.
        timing.busy_microseconds(lambda: None, 1)
