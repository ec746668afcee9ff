"""What the sweep's workers do, given a case's name."""

import functools
from typing import Any

import jax

from benchmarks import measure
from benchmarks.calls import UNTUNED
from benchmarks.cliffs import check
from benchmarks.cliffs.cases import CASES
from benchmarks.workers import gpu_turn
from benchmarks.workloads import Builder, shrink


def ours(name: str) -> dict[str, Any]:
    make = Builder(shrink())
    call = make.shaped(CASES[name])
    run = call.prepare("auto")
    judge = jax.jit(functools.partial(check.error, call, make.shrunk(CASES[name])))
    compiled = judge.lower(call.shapes()[1], run.out_info[1][0]).compile(UNTUNED)
    with gpu_turn():
        state, arrays = call.draw()
        error = float(compiled(arrays, run(state, arrays)[1][0]))
        time = measure.time_of(run, state, arrays)
        del arrays  # Before the next worker allocates its own.
    memory: Any = run.memory_analysis()
    return {
        "backend": call.backend(),
        "us": time,
        "error": float(f"{error:.2g}"),
        "temp_bytes": memory.temp_size_in_bytes,
    }
