"""Times the peers of the named workloads, and prints a line of JSON for each that has one."""

import json
import sys

import torch

from benchmarks.peers import standalone
from benchmarks.peers.calls import PEERS
from benchmarks.timing import busy_microseconds


def main(names: list[str]) -> None:
    standalone.install()
    for name in names:
        if name in PEERS:
            peer, build = PEERS[name]
            with torch.no_grad():
                time = busy_microseconds(build(), on_torch_stream=True)
            print(
                json.dumps({"workload": name, "peer": peer, "peer_us": round(time, 1)}), flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1:])
