"""A jitted step with random arguments: its compilation, its time, and its CUDA graphs."""

import dataclasses
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import measure, timing
from benchmarks.calls import Random, _generator


@dataclasses.dataclass
class Program:
    """`function(caches, arrays, plan)` gives `(caches, outputs)`. The first two are shapes."""

    function: Callable[..., tuple[Any, Any]]
    caches: Any
    arrays: Any
    plan: Any
    compiled: Any = None
    launches: dict[str, Any] | None = None

    def compile(self, options: dict[str, Any]) -> None:
        jitted = jax.jit(self.function, donate_argnums=0)
        lowered = jitted.lower(self.caches, self.arrays, self.plan)
        if jax.default_backend() == "gpu":
            self.compiled, self.launches = compile_for_gpu(lowered, options)
        else:  # Tiny shapes, which only check the benchmark.
            self.compiled = lowered.compile(options | {"xla_backend_optimization_level": 0})

    def start(self) -> "Running":
        return Running(self, *draw((self.caches, self.arrays)))


class Running:
    """Each call waits for one step, and keeps the caches for the next."""

    def __init__(self, program: Program, caches: Any, arrays: Any) -> None:
        self._compiled, self._caches, self._arrays = program.compiled, caches, arrays
        self._plan = jax.device_put(program.plan)

    def __call__(self, plan: Any = None) -> Any:
        results = self._compiled(self._caches, self._arrays, plan or self._plan)
        self._caches, outputs = results
        return jax.block_until_ready(outputs)

    def busy_microseconds(self, repeats: int) -> float:
        timer = timing.busy_microseconds if measure.uses_profiler() else timing.wall_microseconds
        return round(timer(self, repeats), 1)


def compile_all(programs: Sequence[Program], options: dict[str, Any]) -> None:
    """Compiles the programs, and the generators of their arguments, side by side."""
    shapes = jax.tree.leaves([(program.caches, program.arrays) for program in programs])
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(program.compile, options) for program in programs]
        list(pool.map(_generator, set(map(_random, shapes))))
        for job in jobs:
            job.result()


def draw(shapes: Any) -> Any:
    leaves, tree = jax.tree.flatten(shapes)
    return jax.tree.unflatten(tree, (_random(leaf)(seed) for seed, leaf in enumerate(leaves)))


def _random(shape: Any) -> Random:
    """Matrices and activations are small, and gains and rates, which are float32, are near 1."""
    if shape.dtype == jnp.float32:
        return Random(shape.shape, shape.dtype, mean=0.5, spread=0.1)
    return Random(shape.shape, shape.dtype, spread=0.02)


def compile_for_gpu(lowered: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any] | None]:
    """The program, and its `launches` if this XLA lists them."""
    with tempfile.TemporaryDirectory() as dump:
        compiled = lowered.compile(options | {"xla_dump_to": dump})
        # The first file is written only if XLA made a graph. Autotuning dumps smaller modules.
        for name in ("thunk_sequence_after_thunk_passes", "thunk_sequence"):
            if texts := [path.read_text() for path in Path(dump).glob(f"*.{name}.txt")]:
                return compiled, launches(max(texts, key=len))
    return compiled, None


def launches(thunks: str) -> dict[str, Any]:
    """From XLA's list of what a program launches: its CUDA graphs, and what runs outside them."""
    outside, graphs, graph_depth = [], 0, None
    for indent, kind in re.findall(r"^([ \t]*)(?:\d+: )?k([A-Z]\w+)", thunks, re.MULTILINE):
        if graph_depth is not None and len(indent) > graph_depth:
            continue
        graph_depth = len(indent) if kind == "CommandBuffer" else None
        if graph_depth is None:
            outside.append(kind)
        else:
            graphs += 1
    counts = {kind: outside.count(kind) for kind in sorted(set(outside))}
    return {"one_cuda_graph": graphs == 1 and not outside, "graphs": graphs, "outside": counts}
