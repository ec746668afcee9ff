"""A Triton kernel, with all that compiling it depends on."""

import dataclasses
import functools
import hashlib
import linecache
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pallas_kernels.common.device import Device
from pallas_kernels.triton_lib import cache

_Compiled = TypeVar("_Compiled")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel and its launch options. Every parameter is a pointer, except the `constants`.

    Attributes:
        code: Generated source that defines `name`, or a function under `triton.jit`.
        origin: The file and line of the function that it was written as.
        dtypes: What its pointers point to.
        stages: How deeply Triton may pipeline a loop's loads.
    """

    name: str
    code: Any = dataclasses.field(repr=False)
    origin: str
    dtypes: tuple[np.dtype, ...] = dataclasses.field(repr=False)
    constants: tuple[tuple[str, Any], ...]
    programs: int
    warps: int
    stages: int
    device: Device

    @property
    def digest(self) -> str:
        """A hash that differs between kernels that compile differently, and not by process."""
        code = self.code if isinstance(self.code, str) else self.code.cache_key
        sizes = self.programs, self.warps, self.stages, self.device.capability
        described = repr((code, [x.name for x in self.dtypes], self.constants, sizes))
        return hashlib.sha256(described.encode()).hexdigest()[:32]

    def function(self) -> Any:
        """Returns the kernel under `triton.jit`. Generated source is also saved, for reading."""
        return _load(self.name, self.code) if isinstance(self.code, str) else self.code

    def fit(
        self, compile_: Callable[["Kernel"], _Compiled], shared_bytes: Callable[[_Compiled], int]
    ) -> _Compiled:
        """Compiles the kernel with the most stages, up to its own, that fit in shared memory.

        Raises:
            NotImplementedError: If a single stage does not fit. Triton itself does not check.
        """
        for stages in range(self.stages, 0, -1):
            compiled = compile_(dataclasses.replace(self, stages=stages))
            if (needed := shared_bytes(compiled)) <= self.device.shared_bytes:
                return compiled
        raise NotImplementedError(
            f"kernel {self.name}, at {self.origin}, needs {needed} bytes of shared memory, and "
            f'{self.device.kind} has {self.device.shared_bytes}; pass backend="xla" for this call'
        )


def origin_of(function: Any) -> str:
    """Returns the file, with its folder, and the first line of a function."""
    code = function.__code__
    return f"{Path(*Path(code.co_filename).parts[-2:])}:{code.co_firstlineno}"


@functools.lru_cache(maxsize=256)
def _load(name: str, source: str) -> Any:
    """Defines the kernel from its source. It runs the source as given, never the copy on disk."""
    file = f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    cache.save(file, source.encode())
    path = str(cache.folder() / file)
    # Triton reads a function's source through `inspect`, which looks here first.
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    scope: dict[str, Any] = {"__name__": name}
    exec(compile(source, path, "exec"), scope)
    return scope[name]
