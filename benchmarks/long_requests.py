"""Times the recurrences on equally many tokens, as a few long requests and as many short ones."""

import argparse
import functools
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import recurrent_jax as rj
from benchmarks import measure, progress, report, workers
from benchmarks.builders.recurrent import DELTA_MODELS, MAMBA_MODELS
from benchmarks.calls import Call
from benchmarks.workloads import Builder, shrink

MAX_RATIO = 3.5
_MODELS = "Nemotron-3-Super", "Qwen3.5-35B", "Kimi-K3", "Kimi-Linear"
_SHARDS, _TOKENS = (1, 4, 8), (1, 8, 128)  # The heads are divided by one, and the other is in Ki.
_FEW, _MANY = (1, 3, 8), 64
_SLOW_BIAS, _FAST_BIAS = -12, 4  # Values of `dt_bias`, which hardly forget and do so at once.
_REPEATS = 5
CASES = {
    f"{model}/{tokens}k, 1:{shards} of the heads": (model, shards, 1024 * tokens)
    for model, shards, tokens in itertools.product(_MODELS, _SHARDS, _TOKENS)
}


def _call(model: str, shards: int, lengths: list[int]) -> Call:
    make = Builder(shrink(), shards)
    lengths = [max(length, 2 * shrink()) for length in lengths]  # Or they would shrink to decodes.
    if model in MAMBA_MODELS:
        return make.ssd(lengths, MAMBA_MODELS[model])
    gate, heads = DELTA_MODELS[model]
    return make.delta(lengths, gate, heads)


def _row(name: str) -> dict[str, float]:
    """The times of one request in a capacity of its own, and of each count in that of `_MANY`."""
    model, shards, tokens = CASES[name]
    alone, shared = (_call(model, shards, [tokens // n] * n) for n in (1, _MANY))
    capacity = shared.arrays["plan"].capacity

    def planned(count: int) -> dict[str, Any]:
        lengths, ones = np.diff(np.linspace(0, capacity.tokens, count + 1, dtype=int)), [1] * count
        return {
            "plan": rj.plan_batch(lengths, computed=ones, slots=range(count), capacity=capacity)
        }

    def biased(bias: float) -> dict[str, Any]:
        return {"dt_bias": np.full(alone.arrays["dt_bias"].shape, bias, np.float32)}

    decays = {"alone, slow decay": biased(_SLOW_BIAS), "alone, fast decay": biased(_FAST_BIAS)}
    counts = {str(count): planned(count) for count in (*_FEW, _MANY)}
    return dict(itertools.chain(_times(alone, decays), _times(shared, counts)))


def _times(call: Call, changes: dict[str, dict[str, Any]]) -> list[tuple[str, float]]:
    """Times one compiled call with each of these changes to its arrays."""
    run = call.prepare("auto")
    with workers.gpu_turn():
        _, arrays = call.draw()
        time = functools.partial(measure.time_of, run, repeats=_REPEATS)
        return [
            (key, time(call.draw_state(), arrays | jax.device_put(x))) for key, x in changes.items()
        ]


def faults(rows: dict[str, dict[str, float]]) -> Iterator[str]:
    """The cases in which a few long requests are too much slower than many short ones."""
    for name, row in rows.items():
        if (ratio := report.long_request_ratio(row)) > MAX_RATIO:
            yield f"{name}: a few requests take {ratio:.2f} times as long as {_MANY}: {row}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_requests", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="run only these cases, and keep the others")
    parser.add_argument("--output", type=Path, default=report.LONG_RESULTS, help="the JSON file")
    arguments = parser.parse_args(argv)
    workers.share_the_gpu()
    path, wanted = arguments.output, tuple(arguments.prefixes) or ""
    if not (names := [name for name in CASES if name.startswith(wanted)]):
        parser.error(f"no case starts with {' or '.join(arguments.prefixes)}")
    if path == report.LONG_RESULTS and "H100" not in jax.devices()[0].device_kind:
        parser.error("the recorded sweep is an H100's; give --output")
    rows = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    for name, row in workers.each(_row, names):
        rows[name] = row
        progress.save_rows(path, {name: rows[name] for name in CASES if name in rows})
    if path == report.LONG_RESULTS:
        report.main()
    if measure.uses_profiler() and (found := list(faults({name: rows[name] for name in names}))):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
