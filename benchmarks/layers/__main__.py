"""Times a hybrid stack on `auto` and `xla`, and each layer beside its kernels and projections."""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import recurrent_jax as rj
from benchmarks import measure, timing
from benchmarks.layers import parts, workloads
from benchmarks.layers.programs import Program, Running, compile_all
from benchmarks.layers.workloads import Workloads

_SECTIONS = "stack", "layers"
# The batch, the backend, and whether the layers are scanned. The slowest to compile come first.
_STACKS: tuple[tuple[str, rj.Backend, bool], ...] = (
    ("decode", "xla", False),
    ("prefill", "xla", True),
    ("prefill", "auto", False),
    ("prefill", "auto", True),
    ("hit", "auto", False),
    ("decode", "auto", False),
    ("decode", "auto", True),
)
_LAYER_REPEATS, _DECODE_REPEATS, _PLANNING_REPEATS = 9, 20, 200


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--only", choices=_SECTIONS, help="run one section")
    parser.add_argument("--tiny", action="store_true", help="use shapes that suit a CPU")
    parser.add_argument(
        "--autotune",
        action="store_true",
        help="let XLA tune matrix products, as it does by default, in place of cuBLAS's",
    )
    arguments = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The timer uses torch.
    if not arguments.tiny and jax.default_backend() != "gpu":
        parser.error("the real shapes need a GPU; pass --tiny")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)

    began, work = time.perf_counter(), workloads.tiny() if arguments.tiny else workloads.real()
    stacks, layers = {}, {}
    if arguments.only != "layers":
        stacks = {
            key: workloads.stack_program(work, work.batches[key[0]], *key[1:]) for key in _STACKS
        }
    if arguments.only != "stack":
        for name, batch in itertools.product(work.layers, ("prefill", "decode")):
            whole = workloads.layer_program(work.layers[name], work.batches[batch])
            layers[name, batch] = whole, parts.alone(whole)
    programs = [*stacks.values(), *itertools.chain(*layers.values())]
    compile_all(programs, {} if arguments.autotune else {"xla_gpu_enable_triton_gemm": False})

    results: dict[str, Any] = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "tiny": arguments.tiny,
        "autotune": arguments.autotune,
        "layer_timer": "GPU busy" if measure.uses_profiler() else "wall clock",
        "compile_s": round(time.perf_counter() - began, 1),
    }
    for name, row in itertools.chain(_stack_rows(work, stacks), _layer_rows(layers)):
        print(name, row, flush=True)
        results |= {name: row, "total_s": round(time.perf_counter() - began, 1)}
        arguments.output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def _stack_rows(work: Workloads, programs: dict[Any, Program]) -> Iterator[tuple[str, Any]]:
    """Times are wall clock, as a server sees them."""
    times = {}
    for key, program in programs.items():
        (kind, backend, scan), run = key, program.start()
        batch = work.batches[kind]
        if not np.isfinite(np.asarray(run(), np.float32)).all():
            sys.exit(f"The stack's output is not finite in {key}")
        repeats = _DECODE_REPEATS if kind == "decode" and backend == "auto" else 3
        times[key] = us = timing.wall_microseconds(run, repeats)
        row = {
            "ms": round(us / 1e3, 3),
            "tokens_per_s": round(batch.requests * batch.new / us * 1e6),
        }
        name = f"stack/{kind}, {backend}, {'scanned' if scan else 'unrolled'}"
        yield name, row | {"launches": program.launches}
        if key == ("decode", "auto", False):
            yield "planning", _planning(batch.arguments(), run, us)
        del run  # Two stacks need not fit at once.
    if times:
        ratios = {
            "prefill, auto over xla": (("prefill", "xla", True), ("prefill", "auto", True)),
            "decode, auto over xla": (("decode", "xla", False), ("decode", "auto", False)),
            "prefix hit over miss": (("prefill", "auto", False), ("hit", "auto", False)),
        }
        yield "speed-ups", {name: round(times[a] / times[b], 2) for name, (a, b) in ratios.items()}


def _planning(arguments: dict[str, Any], run: Running, step_us: float) -> dict[str, float]:
    """`step_us` is that of a step whose plan is on the device already."""
    plan_us = timing.wall_microseconds(lambda: rj.plan_batch(**arguments), _PLANNING_REPEATS)
    both_us = timing.wall_microseconds(lambda: run(rj.plan_batch(**arguments)), _DECODE_REPEATS)
    return {
        "step_us": round(step_us, 1),
        "plan_us": round(plan_us, 1),
        "share": round(plan_us / step_us, 4),
        "step_with_new_plan_us": round(both_us, 1),
    }


def _layer_rows(programs: dict[Any, tuple[Program, Program]]) -> Iterator[tuple[str, Any]]:
    for (name, batch), pair in programs.items():
        whole, alone = (program.start().busy_microseconds(_LAYER_REPEATS) for program in pair)
        row = {"us": whole, "parts_us": alone, "ratio": round(whole / alone, 3)}
        yield f"layer/{name}, {batch}", row


if __name__ == "__main__":
    main()
