"""Lists the kernels whose PTX has changed since the GPU tests last passed. It needs no GPU.

A kernel that compiles to the same PTX behaves the same. `make test-gpu` records the fingerprints
once its tests have passed. They cover the benchmark's workloads and a few of the sweeps' cases, on
an H100, on every kernel backend, under the versions in `constraints.txt`.
"""

import argparse
import collections
import hashlib
import json
import multiprocessing
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import offline, report, sweeps
from benchmarks.calls import Call
from benchmarks.progress import save_rows
from benchmarks.workloads import Builder, workloads

RECORD = report.RESULTS.with_name("fingerprints.json")

Fingerprints = dict[str, list[str]]  # By a kernel's name, the hash of each of its variants.

_SWEPT = "ssd/fp16, 4x2k", "gdn/negative eigenvalues, 4x2k", "attention/fp16, 4x2k"
_MOSAIC = "_mosaic_gpu_kernel"
_NO_CODE = re.compile(
    r"//[^\n]*|^\s*\.(?:loc|file|version)\b[^\n]*|^\$L__(?:tmp|func_)\w+:|\.section\s+\.debug.*"
    r"|^\s*\.reg\s+\S+\s+%\w+<\d+>;",
    re.MULTILINE | re.DOTALL,
)
_NUMBERED = re.compile(r"(%[a-z]+|\$L__BB\d+_)(\d+)\b")


def calls() -> dict[str, Call]:
    """The workloads, and the sweeps' cases for code that none of those reaches."""
    return workloads(Builder()) | {name: sweeps.cases()[name] for name in _SWEPT}


def fingerprint(entry: offline.Entry) -> str:
    """A hash that ignores comments, line numbers, spacing, and how registers are numbered."""
    numbers: dict[str, int] = {}
    code = _NUMBERED.sub(
        lambda found: f"{found[1]}{numbers.setdefault(found[0], len(numbers))}",
        _NO_CODE.sub("", entry.ptx),
    )
    described = repr(("".join(code.split()), entry.shared_bytes, entry.programs))
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def differences(recorded: Fingerprints, found: Fingerprints, *, complete: bool) -> Iterator[str]:
    """Describes each changed kernel. Variants that are gone count only if `found` is complete."""
    for name in sorted(found.keys() | recorded.keys()):
        now, before = set(found.get(name, ())), set(recorded.get(name, ()))
        if now - before:
            yield f"{name}: {len(now - before)} of its {len(now)} variants are new"
        elif complete and before - now:
            yield f"{name}: {len(before - now)} of its {len(before)} variants are gone"


def of_workload(name: str) -> set[tuple[str, str]]:
    """The name and the fingerprint of each of our kernels that a workload can launch."""
    call, found = calls()[name], set()
    for backend in ("auto", "pallas", "triton"):
        try:
            _, entries = offline.ptx_for(offline.H100, call.function(backend), *call.shapes())
        except NotImplementedError:
            if backend == "triton":  # Few ops have one.
                continue
            raise
        ours = (x for x in entries if x.programs or x.name.endswith(_MOSAIC))
        found |= {(x.name.removesuffix(_MOSAIC), fingerprint(x)) for x in ours}
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fingerprints", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("prefixes", nargs="*", default=[], help="compile only these workloads")
    choice.add_argument("--record", action="store_true", help="replace the recorded fingerprints")
    parser.add_argument("--file", type=Path, default=RECORD, help="where they are recorded")
    arguments = parser.parse_args(argv)
    if reason := offline.obstacle():
        parser.error(reason)
    prefixes = tuple(arguments.prefixes)
    if not (names := [name for name in calls() if name.startswith(prefixes or "")]):
        parser.error(f"no workload starts with {' or '.join(prefixes)}")

    found: Fingerprints = collections.defaultdict(list)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for kernel, digest in sorted(set().union(*pool.map(of_workload, names))):
            found[kernel].append(digest)
    if arguments.record:
        save_rows(arguments.file, found)
        return
    recorded = json.loads(arguments.file.read_text(encoding="utf-8"))
    if changed := list(differences(recorded, found, complete=not prefixes)):
        sys.exit("\n".join(changed))
    print(f"All {sum(map(len, found.values()))} variants of {len(found)} kernels are unchanged.")


if __name__ == "__main__":
    main()
