"""Times the public calls beside their peers, or beside the `xla` backend where there is none."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm
from tqdm.contrib.concurrent import thread_map

from benchmarks import measure, report, scaling
from benchmarks.peers import fetch
from benchmarks.workloads import Builder, workloads

_MAX_ERROR = 2e-2
_SHRINK_OFF_GPU = 16


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="run only these workloads, or `planning`")
    parser.add_argument("--update", action="store_true", help="merge those into the saved results")
    parser.add_argument("--output", type=Path, help="save here, and leave the docs alone")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers share the GPU.

    device = jax.devices()[0]
    make = Builder(shrink=1 if device.platform == "gpu" else _SHRINK_OFF_GPU)
    wanted = tuple(arguments.prefixes) or ""
    calls = {name: call for name, call in workloads(make).items() if name.startswith(wanted)}
    pairs = {name: pair for name, pair in scaling.pairs(make).items() if name.startswith(wanted)}
    if not calls and not pairs and not "planning".startswith(wanted):
        parser.error(f"no workload starts with {' or '.join(arguments.prefixes)}")

    planning = scaling.planning_microseconds()
    peers = _time_peers(list(calls)) if calls else {}
    jobs = {(name, "reference"): (call, "reference") for name, call in calls.items()}
    jobs |= {(name, "xla"): (call, "xla") for name, call in calls.items() if name not in peers}
    for name, pair in pairs.items():
        jobs |= {
            (name, "base"): (pair.base, pair.backend),
            (name, "grown"): (pair.grown, pair.backend),
        }
    # Only the workloads' own compile times are reported, so all else compiles side by side.
    compiled = thread_map(lambda job: job[0].prepare(job[1]), jobs.values(), desc="compiling")
    programs = dict(zip(jobs, compiled, strict=True))

    def time(name: str, part: str) -> float:
        return measure.microseconds(*jobs[name, part], programs[name, part])

    results: dict[str, Any] = {
        "device": device.device_kind,
        "versions": _versions() | (fetch.VERSIONS if peers else {}),
        "timer": "GPU busy" if measure.uses_profiler() else "wall clock",
        "shrink": make.shrink,
        **planning,
        "rows": [],
        "scaling": [],
    }
    for name, call in tqdm(calls.items(), "ours"):
        row = {"workload": name, **measure.row(call, programs[name, "reference"])}
        row |= peers.get(name) or {"peer": "xla", "peer_us": time(name, "xla")}
        results["rows"].append(row)
        tqdm.write(f"{name}: {row['us']} µs; {row['peer']} {row['peer_us']} µs")
    for name, pair in tqdm(pairs.items(), "scaling"):
        base, grown = time(name, "base"), time(name, "grown")
        results["scaling"].append({"name": name, "base_us": base, "grown_us": grown})
        if pair.padded:
            results["scaling"][-1]["zeroing_us"] = measure.zeroing_microseconds(
                pair.base, pair.grown
            )
    print(report.markdown(results))

    if arguments.output or arguments.update or not arguments.prefixes:
        path = arguments.output or report.RESULTS.with_stem(_short_name(device.device_kind))
        path.parent.mkdir(parents=True, exist_ok=True)
        saved = _merged(path, results) if arguments.update else results
        path.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
        print(f"Wrote {path}")
        if path == report.RESULTS:
            report.main()
    if wrong := [row["workload"] for row in results["rows"] if not row["error"] <= _MAX_ERROR]:
        sys.exit(f"Further than {_MAX_ERROR} from the reference: {', '.join(wrong)}")


def _time_peers(names: list[str]) -> dict[str, dict[str, Any]]:
    """They get their own process, since they replace modules and autotune."""
    if not (fetch.fetched() and measure.uses_profiler()):
        print("No peers here (see docs/performance.md), so the xla backend stands in for them.")
        return {}
    command = [sys.executable, "-m", "benchmarks.peers", *names]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = (line for line in process.stdout or () if line.startswith("{"))
        rows = [json.loads(line) for line in tqdm(lines, "peers, which autotune first")]
    if process.returncode:
        sys.exit("The peers failed; their error is above.")
    return {row["workload"]: row for row in rows}


def _merged(path: Path, results: dict[str, Any]) -> dict[str, Any]:
    """The saved results, with the new ones in place of their namesakes."""
    if not path.exists():
        return results
    saved: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    for key in ("device", "timer", "shrink", "versions"):
        new, old = results[key], saved[key]
        if new != old and not (key == "versions" and new.items() <= old.items()):
            sys.exit(f"Cannot update {path}: its {key} is {old}, and this run's is {new}")
    for key, name in (("rows", "workload"), ("scaling", "name")):
        saved[key] = list({row[name]: row for row in (*saved[key], *results[key])}.values())
    return saved | {key: value for key, value in results.items() if key.startswith("planning")}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("jax", "triton", "jax-triton", "torch"):
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return versions


def _short_name(device_kind: str) -> str:
    """h100 for NVIDIA H100 80GB HBM3."""
    return re.findall(r"[a-z0-9]+", device_kind.lower().removeprefix("nvidia"))[0]


if __name__ == "__main__":
    main()
