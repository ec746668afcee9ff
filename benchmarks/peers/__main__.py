"""Times the peers of the named workloads, and prints a line of JSON for each that has one."""

import json
import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.peers import standalone
from benchmarks.peers.calls import PEERS, SECOND_PEERS, fill_the_cache
from benchmarks.timing import busy_microseconds

# Each of these takes up to a minute to compile, on one core.
_SLOW = "ssd_prefill", "gdn_prefill", "backward/kda", "backward/gdn"


def main(names: list[str]) -> None:
    # What an autotuner chooses while others share the GPU must not be kept.
    os.environ.update(TRITON_CACHE_AUTOTUNING="0", FLA_CACHE_RESULTS="0")
    names = [name for name in names if name in PEERS]
    slow = [name for name in names if name.startswith(_SLOW)]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=standalone.install) as pool:
        list(pool.map(fill_the_cache, slow))
    standalone.install()
    failed = []
    for name in names:
        try:
            time, peer = min(_times(name))
        except Exception:  # The other peers still run.
            traceback.print_exc()
            failed.append(name)
        else:
            print(json.dumps({"workload": name, "peer": peer, "peer_us": time}), flush=True)
    if failed:
        sys.exit(f"These peers failed: {'; '.join(failed)}")


def _times(name: str) -> Iterator[tuple[float, str]]:
    for peer, build in (peers[name] for peers in (PEERS, SECOND_PEERS) if name in peers):
        with torch.no_grad():
            time = busy_microseconds(build(), on_torch_stream=True)
        yield round(time, 1), peer


if __name__ == "__main__":
    main(sys.argv[1:])
