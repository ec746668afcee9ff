"""Compiles in many processes, which take turns on the GPU."""

import contextlib
import fcntl
import functools
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import IO, Any

import jax
from tqdm import tqdm

from benchmarks import timing

_MOST_WORKERS = 16

_lock_path: str | None = None  # Set in a worker.


@contextlib.contextmanager
def gpu_turn() -> Iterator[None]:
    """A context in which no other worker uses the GPU."""
    if _lock_path is None:
        yield
        return
    _start_the_profiler(_lock_path)
    with _locked(_lock_path, fcntl.LOCK_EX):
        yield


def share_the_gpu() -> None:
    """Call it before JAX starts. Memory then goes back to the driver as soon as it is free."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")


def each(
    job: Callable[[str], Any], names: Sequence[str], first: Callable[[], None] = lambda: None
) -> Iterator[tuple[str, Any]]:
    """Each name and its `job(name)`, as they finish. Jobs that fail raise after all the others.

    `first` has the GPU while the workers start and compile.
    """
    pool, lock = _pool()
    futures, failed = {}, []
    try:
        with _locked(lock.name, fcntl.LOCK_EX):
            futures = {pool.submit(job, name): name for name in names}
            first()
        for future in tqdm(as_completed(futures), total=len(futures)):
            name = futures[future]
            if error := future.exception():
                failed.append(name)
                tqdm.write(f"{name}: {''.join(traceback.format_exception(error))}")
            else:
                tqdm.write(f"{name}: {future.result()}")
                yield name, future.result()
    finally:
        for future in futures:
            future.cancel()
    if failed:
        raise RuntimeError(f"These failed, with the errors above: {'; '.join(failed)}")


@contextlib.contextmanager
def _locked(path: str, mode: int) -> Iterator[None]:
    """A file's lock, which the system frees if its holder dies."""
    with open(path, "rb") as file:
        fcntl.flock(file, mode)
        yield


@functools.cache
def _start_the_profiler(lock_path: str) -> None:
    """Its first use takes seconds. Workers do that side by side, but not while one is timed."""
    if timing.has_profiler():
        with _locked(lock_path, fcntl.LOCK_SH):
            timing.busy_microseconds(lambda: None, 1)


@functools.cache
def _pool() -> tuple[ProcessPoolExecutor, IO[bytes]]:
    context = multiprocessing.get_context("spawn")
    count = min(os.cpu_count() or 1, _MOST_WORKERS) if jax.default_backend() == "gpu" else 1
    lock = tempfile.NamedTemporaryFile()  # noqa: SIM115 - It lasts as long as the pool.
    return ProcessPoolExecutor(count, context, _join, (lock.name,)), lock


def _join(lock_path: str) -> None:
    global _lock_path
    _lock_path = lock_path
