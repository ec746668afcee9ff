"""Times paged and latent attention beside FlashAttention-3, over many shapes, to find cliffs."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks import progress, report, workers
from benchmarks.cliffs import job
from benchmarks.cliffs.cases import CASES
from benchmarks.cliffs.limits import faults
from benchmarks.peers import process


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="run only these cases, and keep the others")
    parser.add_argument("--output", type=Path, default=report.CLIFF_RESULTS, help="the JSON file")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--only-peer", action="store_true", help="time only FlashAttention-3")
    peers.add_argument("--keep-peers", action="store_true", help="take its recorded times")
    arguments = parser.parse_args(argv)
    workers.share_the_gpu()
    path, wanted = arguments.output, tuple(arguments.prefixes) or ""
    if not (names := [name for name in CASES if name.startswith(wanted)]):
        parser.error(f"no case starts with {' or '.join(arguments.prefixes)}")
    if not arguments.keep_peers and not process.has_peers():
        parser.error("there are no peers here (see docs/performance.md); pass --keep-peers")
    if path == report.CLIFF_RESULTS and "H100" not in jax.devices()[0].device_kind:
        parser.error("the recorded sweep is an H100's; give --output")
    rows = _load(path)

    def record(name: str, found: dict[str, Any]) -> None:
        rows[name] = rows.get(name, {}) | found
        progress.save_rows(path, {name: rows[name] for name in CASES if name in rows})

    def time_peer() -> None:
        timed = _load(report.CLIFF_RESULTS).items() if arguments.keep_peers else process.each(names)
        for name, row in timed:
            if name in names and "peer_us" in row:
                record(name, {"peer_us": row["peer_us"]})

    if arguments.only_peer:
        time_peer()
    else:
        for name, row in workers.each(job.ours, names, time_peer):
            record(name, row)
    if path == report.CLIFF_RESULTS:
        report.main()
    if not arguments.only_peer and (found := list(faults({name: rows[name] for name in names}))):
        sys.exit("\n".join(found))


def _load(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}


if __name__ == "__main__":
    main()
