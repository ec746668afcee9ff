"""Runs the peers in a process of their own, since they replace modules and autotune."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from benchmarks import measure
from benchmarks.peers import fetch


def has_peers() -> bool:
    return fetch.fetched() and measure.uses_profiler()


def each(names: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each name that has a peer, with that peer and its time."""
    if not names:
        return
    if not has_peers():
        print("No peers here (see docs/performance.md), so only our own calls are timed.")
        return
    command = [sys.executable, "-m", "benchmarks.peers", *names]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = (line for line in process.stdout or () if line.startswith("{"))
        for row in map(json.loads, tqdm(lines, "peers, which autotune first")):
            tqdm.write(str(row))
            yield row["workload"], row
    if process.returncode:
        sys.exit("The peers failed; their error is above.")
