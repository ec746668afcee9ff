"""What every case of the sweep must meet."""

from collections.abc import Iterator
from typing import Any

LARGE_US, MAX_RATIO = 30, 1.15
_MAX_ERROR, _MAX_TEMP_BYTES = 2e-2, 64 * 2**20


def faults(rows: dict[str, Any]) -> Iterator[str]:
    """The cases that are wrong, take too much memory, or are large and behind the peer."""
    for name, row in rows.items():
        if not row["error"] <= _MAX_ERROR:
            yield f"{name}: is {row['error']} from the formula"
        if row["temp_bytes"] > _MAX_TEMP_BYTES:
            yield f"{name}: takes {row['temp_bytes'] / 2**20:.1f} MiB of temporary memory"
        if "peer_us" not in row:
            yield f"{name}: has no time for the peer"
        elif row["us"] > max(LARGE_US, MAX_RATIO * row["peer_us"]):
            ratio = row["us"] / row["peer_us"]
            yield f"{name}: takes {row['us']} µs, {ratio:.2f} times the peer's {row['peer_us']}"
