"""Measures one of our calls: its time, its accuracy, its compile time and its memory."""

import time
from typing import Any

import jax
import jax.numpy as jnp

import recurrent_jax as rj
from benchmarks import timing
from benchmarks.accuracy import distance
from benchmarks.calls import Call

_SLOW_REPEATS = 3


def row(call: Call, reference: jax.stages.Compiled) -> dict[str, Any]:
    began = time.perf_counter()
    compiled = call.compile()
    compile_s = time.perf_counter() - began
    state, arrays = call.draw()
    expected = reference(jax.tree.map(jnp.copy, state), arrays)
    results = compiled(state, arrays)
    memory: Any = compiled.memory_analysis()
    return {
        "backend": rj.backends_of(call.function(), *call.shapes())[0][1],
        "error": float(f"{distance(results, expected):.2g}"),
        "us": _time(compiled, results[0], arrays),
        "compile_s": round(compile_s, 2),
        "temp_bytes": memory.temp_size_in_bytes,
    }


def microseconds(call: Call, backend: str, run: jax.stages.Compiled) -> float:
    return _time(run, *call.draw(), **({"repeats": _SLOW_REPEATS} if backend == "xla" else {}))


def zeroing_microseconds(base: Call, grown: Call) -> float:
    """XLA's time to zero as many bytes as `grown` outputs beyond `base`."""
    less, more = (
        sum(x.size * x.dtype.itemsize for x in jax.eval_shape(call.function(), *call.shapes())[1])
        for call in (base, grown)
    )
    zero = jax.jit(lambda state, _: (state, jnp.zeros((more - less) // 4, jnp.float32)))
    return _time(zero, (), ()) if more > less else 0.0


def _time(run: Any, state: Any, arrays: Any, **options: Any) -> float:
    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(run(state, arrays))

    timer = timing.busy_microseconds if uses_profiler() else timing.wall_microseconds
    return round(timer(step, **options), 1)


def uses_profiler() -> bool:
    return jax.default_backend() == "gpu" and timing.has_profiler()
