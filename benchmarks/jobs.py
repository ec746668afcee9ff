"""What the benchmark's workers do, given a name."""

import functools
from typing import Any

from benchmarks import measure, scaling
from benchmarks.calls import Call
from benchmarks.peers import in_jax
from benchmarks.workloads import Builder, shrink, workloads


@functools.cache
def calls() -> dict[str, Call]:
    return workloads(Builder(shrink()))


@functools.cache
def pairs() -> dict[str, scaling.Pair]:
    return scaling.pairs(Builder(shrink()))


def ours(name: str) -> dict[str, Any]:
    """A workload's row, or a pair's."""
    if name in calls():
        return {"workload": name, **measure.row(calls()[name])}
    pair = pairs()[name]
    backend = pair.grown_backend or pair.backend
    base = measure.microseconds(pair.base, pair.backend)
    grown = measure.microseconds(pair.grown, backend)
    row = {"name": name, "base_us": base, "grown_us": grown}
    if pair.limit:
        row["limit"] = pair.limit
    if pair.padded:
        row["zeroing_us"] = measure.zeroing_microseconds(pair.base, pair.grown)
    return row


def jax_peer(name: str) -> dict[str, Any]:
    """The fastest of a workload's peers that run in JAX, if it has any."""
    twins = in_jax.twins(name, calls()[name])
    times = [(measure.microseconds(twin, "auto"), peer) for peer, twin in twins.items()]
    return {"peer": min(times)[1], "peer_us": min(times)[0]} if times else {}
