"""Pairs of calls whose times should stay in step, and the cost of planning."""

from typing import NamedTuple

import jax
import numpy as np

import recurrent_jax as rj
from benchmarks.calls import Call
from benchmarks.timing import wall_microseconds
from benchmarks.workloads import Builder


class Pair(NamedTuple):
    base: Call
    grown: Call
    backend: str = "auto"
    padded: bool = False  # `grown` has the same work, and only more output rows to zero.


def pairs(make: Builder) -> dict[str, Pair]:
    decodes, prefills = [1] * 32, [1024] * 4
    steps = {
        "conv_decode": lambda **more: make.conv(decodes, **more),
        "ssd_prefill": lambda **more: make.ssd(prefills, **more),
        "ssd_decode": lambda **more: make.ssd(decodes, **more),
        "paged_attention, prefill": lambda **more: make.paged(prefills, 2048, **more),
        "paged_attention, decode": lambda **more: make.paged(decodes, 2048, **more),
        "write_kv_cache": lambda **more: make.cache_write(prefills, 2048, **more),
    }
    by_length = {
        "ssd_prefill": lambda tokens: make.ssd([tokens]),
        "packed_attention, window 512": lambda tokens: make.packed([tokens], 32, 8, 128, 512),
    }
    return {
        **{f"10× pool/{name}": Pair(step(), step(pool=10)) for name, step in steps.items()},
        **{
            f"4× capacity/{name}": Pair(step(), step(spare=4), padded=True)
            for name, step in steps.items()
        },
        **{
            f"10× tokens/{name}, {backend}": Pair(build(4096), build(40960), backend)
            for name, build in by_length.items()
            for backend in ("auto", "xla")
        },
    }


def planning_microseconds() -> float:
    """The wall-clock time to plan 256 requests of 64 pages each, and get the plan to the device."""
    rng = np.random.default_rng(0)
    paging = {"pages": 16384, "page_size": 128, "pages_per_request": 64}
    capacity = rj.Capacity(tokens=16384, requests=256, slots=256, **paging)
    lengths, computed = rng.integers(1, 64, 256), rng.integers(0, 8000, 256)
    slots, table = rng.permutation(256), rng.permutation(16384).reshape(256, 64)

    def plan() -> rj.Plan:
        return rj.plan_batch(
            lengths, computed=computed, slots=slots, page_table=table, capacity=capacity
        )

    return wall_microseconds(lambda: jax.block_until_ready(jax.device_put(plan())), repeats=300)
