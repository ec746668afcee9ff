"""Times the public calls beside their peers."""

import argparse
import importlib.metadata
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks import jobs, measure, report, scaling, workers
from benchmarks.peers import fetch, process
from benchmarks.progress import Progress, save
from benchmarks.workloads import shrink


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="run only these workloads, or `planning`")
    parser.add_argument("--update", action="store_true", help="merge those into the saved results")
    parser.add_argument("--output", type=Path, help="save here, and leave the docs alone")
    parser.add_argument("--resume", action="store_true", help="go on with a run that was cut short")
    parser.add_argument(
        "--keep-peers", action="store_true", help="keep the recorded times of PyTorch's peers"
    )
    arguments = parser.parse_args()
    workers.share_the_gpu()

    wanted, device = tuple(arguments.prefixes) or "", jax.devices()[0]
    names = [name for name in (*jobs.calls(), *jobs.pairs()) if name.startswith(wanted)]
    if not names and not "planning".startswith(wanted):
        parser.error(f"no workload starts with {' or '.join(arguments.prefixes)}")
    setting = {
        "device": device.device_kind,
        "versions": _versions(),
        "timer": "GPU busy" if measure.uses_profiler() else "wall clock",
        "shrink": shrink(),
    }
    path = arguments.output or report.RESULTS.with_stem(_short_name(device.device_kind))
    saves = arguments.output or arguments.update or not arguments.prefixes
    if arguments.resume and not saves:
        parser.error("a run of some workloads is kept only with --update or --output")
    try:
        unfinished = path.with_suffix(".partial") if saves else None
        progress = Progress(unfinished, setting, resume=arguments.resume)
    except ValueError as error:
        parser.error(str(error))

    peer_versions = setting["versions"] | fetch.VERSIONS if process.has_peers() else {}
    if arguments.keep_peers:
        recorded = json.loads(report.RESULTS.read_text(encoding="utf-8"))
        if recorded["device"] != device.device_kind:
            parser.error(f"the recorded peers ran on {recorded['device']}, not on this device")
        times = {row["workload"]: _peer_of(row) for row in recorded["rows"]}
        progress.add("peers", ((name, times.get(name, {})) for name in names))
        peer_versions = fetch.VERSIONS | recorded["peer_versions"]
    results = setting | {"peer_versions": peer_versions} | _measure(names, progress)
    print(report.markdown(results))
    if saves:
        save(path, json.dumps(_merged(path, results) if arguments.update else results, indent=1))
        progress.finish()
        print(f"Wrote {path}")
        if path == report.RESULTS:
            report.main()
    errors = {row["workload"]: row["error"] for row in results["rows"]}
    if wrong := [name for name, error in errors.items() if not error <= measure.max_error(name)]:
        sys.exit(f"Too far from the reference: {', '.join(wrong)}")
    if measure.uses_profiler() and (slow := list(scaling.faults(results["scaling"]))):
        sys.exit("\n".join(slow))


def _peer_of(row: dict[str, Any]) -> dict[str, Any]:
    return {key: row[key] for key in ("peer", "peer_us") if key in row}


def _measure(names: list[str], progress: Progress) -> dict[str, Any]:
    calls = [name for name in names if name in jobs.calls()]
    if not progress["planning"]:
        progress.add("planning", scaling.planning_microseconds().items())

    def time_peers() -> None:
        progress.add("peers", process.each(progress.missing("peers", calls)))

    progress.add("ours", workers.each(jobs.ours, progress.missing("ours", names), time_peers))
    if jax.default_backend() == "gpu":
        progress.add("jax peers", workers.each(jobs.jax_peer, progress.missing("jax peers", calls)))

    def fastest_peer(name: str) -> dict[str, Any]:
        peers = (progress[kind].get(name) for kind in ("peers", "jax peers"))
        return min(filter(None, peers), key=lambda peer: peer["peer_us"], default={})

    return {
        **progress["planning"],
        "rows": [progress["ours"][name] | fastest_peer(name) for name in calls],
        "scaling": [progress["ours"][name] for name in names if name not in calls],
    }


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
