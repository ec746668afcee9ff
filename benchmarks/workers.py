"""Compiles in many processes, which take turns on the GPU."""

import contextlib
import functools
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
    """`job(name)` for every name. `first` has the GPU while the workers start and compile.

    Each result is printed as it comes, so a later failure does not lose it.
    """
    pool, turn = _pool()
    with turn:
        results = pool.map(job, names)
        first()
    for name, result in zip(tqdm(names), results, strict=True):
        tqdm.write(f"{name}: {result}")
        yield result


@functools.cache
def _pool() -> tuple[ProcessPoolExecutor, Any]:
    context = multiprocessing.get_context("spawn")
    count = min(os.cpu_count() or 1, _MOST_WORKERS) if jax.default_backend() == "gpu" else 1
    turn = context.Lock()
    return ProcessPoolExecutor(count, context, _join, (turn,)), turn


def _join(turn: Any) -> None:
    global _turn
    _turn = turn
    jax.devices()
    if timing.has_profiler():  # Its first use takes seconds.
        timing.busy_microseconds(lambda: None, 1)
