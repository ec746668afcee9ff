"""Times the public calls beside their peers, or beside the `xla` backend where there is none."""

import argparse
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from benchmarks import jobs, measure, report, scaling, workers
from benchmarks.peers import fetch
from benchmarks.workloads import shrink

_MAX_ERROR = 2e-2


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="run only these workloads, or `planning`")
    parser.add_argument("--update", action="store_true", help="merge those into the saved results")
    parser.add_argument("--output", type=Path, help="save here, and leave the docs alone")
    arguments = parser.parse_args()
    workers.share_the_gpu()

    wanted, device = tuple(arguments.prefixes) or "", jax.devices()[0]
    names = [name for name in (*jobs.calls(), *jobs.pairs()) if name.startswith(wanted)]
    if not names and not "planning".startswith(wanted):
        parser.error(f"no workload starts with {' or '.join(arguments.prefixes)}")
    results: dict[str, Any] = {
        "device": device.device_kind,
        "versions": _versions(),
        "timer": "GPU busy" if measure.uses_profiler() else "wall clock",
        "shrink": shrink(),
        **scaling.planning_microseconds(),
    }
    peers: dict[str, dict[str, Any]] = {}

    def time_peers() -> None:
        peers.update(_time_peers([name for name in names if name in jobs.calls()]))

    measured = list(workers.each(jobs.ours, names, first=time_peers))
    results["rows"] = rows = [row for row in measured if "workload" in row]
    results["scaling"] = [row for row in measured if "workload" not in row]
    results["versions"] |= fetch.VERSIONS if peers else {}
    peerless = [row["workload"] for row in rows if row["workload"] not in peers]
    peers |= dict(zip(peerless, workers.each(jobs.stand_in, peerless), strict=True))
    for row in rows:
        row |= peers[row["workload"]]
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
    if not names:
        return {}
    if not (fetch.fetched() and measure.uses_profiler()):
        print("No peers here (see docs/performance.md), so the xla backend stands in for them.")
        return {}
    command = [sys.executable, "-m", "benchmarks.peers", *names]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = (line for line in process.stdout or () if line.startswith("{"))
        rows = [json.loads(line) for line in tqdm(lines, "peers, which autotune first")]
    print(*rows, sep="\n")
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
