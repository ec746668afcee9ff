"""Measures one of our calls: its time, its accuracy, its compile time and its memory."""

import time
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import accuracy, floors, timing
from benchmarks.calls import Call
from benchmarks.workers import gpu_turn

_SLOW_REPEATS = 3


def max_error(name: str) -> float:
    """How far the workload or the sweep's case of this name may be from its reference."""
    return 1e-4 if name.startswith("float32/") else 2e-2


def row(call: Call) -> dict[str, Any]:
    reference = call.prepare("reference")
    began = time.perf_counter()
    compiled = call.compile()
    compile_s = time.perf_counter() - began
    memory: Any = compiled.memory_analysis()
    return {
        "backend": call.backend(),
        "error": error(call, compiled, reference),
        "us": microseconds(call, "auto", compiled),
        "floor_us": floors.microseconds(call),
        "compile_s": round(compile_s, 2),
        "temp_bytes": memory.temp_size_in_bytes,
    }


def error(call: Call, run: jax.stages.Compiled, standard: jax.stages.Compiled) -> float:
    accuracy.prepare(run.out_info, standard.out_info)
    with gpu_turn():
        (state, arrays), twin = call.draw(), call.draw_state()
        found = accuracy.distance(run(state, arrays), standard(twin, arrays))
    return float(f"{found:.2g}")


def microseconds(call: Call, backend: str, run: jax.stages.Compiled | None = None) -> float:
    run, options = (
        run or call.prepare(backend),
        {"repeats": _SLOW_REPEATS} if backend == "xla" else {},
    )
    with gpu_turn():
        return time_of(run, *call.draw(), **options)


def zeroing_microseconds(base: Call, grown: Call) -> float:
    """XLA's time to zero as many bytes as `grown` outputs beyond `base`."""
    less, more = (
        sum(x.size * x.dtype.itemsize for x in jax.eval_shape(call.function(), *call.shapes())[1])
        for call in (base, grown)
    )
    zero = jax.jit(lambda state, _: (state, jnp.zeros((more - less) // 4, jnp.float32)))
    with gpu_turn():
        return time_of(zero, (), ()) if more > less else 0.0


def time_of(run: Any, state: Any, arrays: Any, **options: Any) -> float:
    """The microseconds that a compiled call takes. The caller holds the GPU's turn."""

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(run(state, arrays))

    timer = timing.busy_microseconds if uses_profiler() else timing.wall_microseconds
    return round(timer(step, **options), 1)


def uses_profiler() -> bool:
    return jax.default_backend() == "gpu" and timing.has_profiler()
