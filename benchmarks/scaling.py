"""Pairs of calls whose times should stay in step, and the cost of planning."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import recurrent_jax as rj
from benchmarks.builders.training import mapped, with_documents
from benchmarks.calls import Call, Random
from benchmarks.lengths import LENGTHS
from benchmarks.timing import wall_microseconds
from benchmarks.workloads import Builder, workloads


class Pair(NamedTuple):
    base: Call
    grown: Call
    backend: str = "auto"
    padded: bool = False  # `grown` has the same work, and only more output rows to zero.
    grown_backend: str | None = None  # If it differs.
    limit: float | None = None  # The benchmark fails if `grown` takes over so many times as long.


def pairs(make: Builder) -> dict[str, Pair]:
    decodes, prefills = [1] * 32, [1024] * 4
    steps = {
        "conv_decode": lambda **more: make.conv(decodes, **more),
        "ssd_prefill": lambda **more: make.ssd(prefills, **more),
        "ssd_decode": lambda **more: make.ssd(decodes, **more),
        "delta_rule_prefill": lambda **more: make.delta([512] * 8, **more),
        "delta_rule_decode": lambda **more: make.delta(decodes, **more),
        "recoverssm_commit": lambda **more: make.commit(32, 4, **more),
        "paged_attention, prefill": lambda **more: make.paged(prefills, 2048, **more),
        "paged_attention, decode": lambda **more: make.paged(decodes, 2048, **more),
        "write_kv_cache": lambda **more: make.cache_write(prefills, 2048, **more),
        "mla_prefill": lambda **more: make.mla_prefill(prefills, 1024, **more),
        "latent_attention": lambda **more: make.mla_decode(32, **more),
        "qkvr_prep": lambda **more: make.qkvr(prefills, 2048, logits=False, **more),
    }
    by_length = {
        "ssd_prefill": lambda tokens: make.ssd([tokens]),
        "delta_rule_prefill": lambda tokens: make.delta([tokens]),
        "packed_attention, window 512": lambda tokens: make.packed([tokens], 32, 8, 128, 512),
    }
    prefill_ops: dict[str, Callable[..., Call]] = {
        "conv_prefill": make.conv,
        "ssd_prefill": make.ssd,
        "delta_rule_prefill, KDA": make.delta,
        "delta_rule_prefill, GDN": functools.partial(make.delta, gate="scalar"),
    }
    inkling = {"prefill-4x2k": ([2048] * 4, 2048), "decode-b32": (decodes, 8192)}
    rows = {name.removeprefix("backward/"): call for name, call in workloads(make).items()}
    training = {name: rows[name] for name in ("ssd-8x2k", "gdn-8x2k", "causal-8x2k")}
    steps_of_layers = {name: rows[name] for name in ("gdn-layer", "mamba2-layer")}
    examples = {
        "attention": make.backward(make.packed([512] * 32, 32, 8, 128, None)),
        "ssd": make.backward(make.ssd([512] * 32)),
        "delta_rule": make.backward(make.delta([512] * 32, "scalar")),
    }
    attention = {
        "prefill-4x2k": make.paged([2048] * 4, 2048),
        "decode-b32": make.paged(decodes, 8192),
    }
    return {
        **{
            f"sinks/paged_attention, {name}": Pair(call, _with_sinks(call), limit=1.02)
            for name, call in attention.items()
        },
        **{
            f"soft cap/paged_attention, {name}": Pair(call, _with_soft_cap(call), limit=1.25)
            for name, call in attention.items()
        },
        **{
            f"features for logits/Inkling {kind} layer, {name}": Pair(
                make.inkling(*batch, kind, logits=True), make.inkling(*batch, kind, logits=False)
            )
            for kind in ("global", "local")
            for name, batch in inkling.items()
        },
        **{
            f"xla for auto/{name}, with backward": Pair(call, call, grown_backend="xla")
            for name, call in training.items()
        },
        **{
            f"16 documents a row/{name}": Pair(call, with_documents(call, 16), limit=limit)
            for calls, limit in ((steps_of_layers, 1.15), (training, None))
            for name, call in calls.items()
        },
        **{
            f"vmap for a batch/{name}, 32 rows": Pair(call, mapped(call), limit=1.1)
            for name, call in examples.items()
        },
        **{
            f"prefill for decode/{name}, b256": Pair(build([1] * 256), build([1] * 255 + [64]))
            for name, build in prefill_ops.items()
        },
        **{
            f"64× page table/sparse_mla_indices, {name}": Pair(
                make.indexer(lengths, 8192), make.indexer(lengths, 8192, wider=64), limit=1.1
            )
            for name, lengths in {"prefill": [2048], "decode": [1] * 128}.items()
        },
        **{
            f"indexer for sparse layer/{name}": Pair(
                make.sparse_layer(lengths, 8192), make.indexer(lengths, 8192), limit=0.15
            )
            for name, lengths in {"1x8k": [8192], "2k after 6k": [2048]}.items()
        },
        "64× context/latent_attention": Pair(
            make.mla_decode(16), make.mla_decode(16, context=131072)
        ),
        **{
            f"fp8 cache/latent_attention, b{size}": Pair(
                make.mla_decode(size), make.mla_decode(size, fp8=True)
            )
            for size in (8, 128)
        },
        **{
            f"checkpoints/{name}": Pair(
                build(LENGTHS["8x2k"]), build(LENGTHS["8x2k"], checkpoints=True)
            )
            for name, build in prefill_ops.items()
        },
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


def _with_sinks(call: Call) -> Call:
    sinks = Random(call.arrays["q"].shape[1:2], np.float32)
    return dataclasses.replace(call, arrays=call.arrays | {"sinks": sinks})


def _with_soft_cap(call: Call) -> Call:
    return dataclasses.replace(call, options=call.options | {"soft_cap": 50.0})


def faults(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    """The measured pairs that pass their limits."""
    for row in rows:
        if (ratio := row["grown_us"] / row["base_us"]) > row.get("limit", math.inf):
            yield f"{row['name']}: takes {ratio:.3f} times as long, and may take {row['limit']}"


def planning_microseconds() -> dict[str, float]:
    """The wall-clock time to plan 256 requests of 64 pages each, and get the plan to the device."""
    rng = np.random.default_rng(0)
    paging: dict[str, Any] = {"pages": 16384, "page_size": 128, "pages_per_request": 64}
    capacity = rj.Capacity(tokens=16384, requests=256, slots=256, **paging)
    lengths, computed = rng.integers(1, 64, 256), rng.integers(0, 8000, 256)
    slots, table = rng.permutation(256), rng.permutation(16384).reshape(256, 64).astype(np.int32)

    def plan() -> rj.Plan:
        return rj.plan_batch(
            lengths, computed=computed, slots=slots, page_table=table, capacity=capacity
        )

    send = jax.jit(lambda plan: plan)  # As in serving, the plan travels as an argument.
    times = {
        "planning_us": wall_microseconds(lambda: jax.block_until_ready(send(plan())), 2000),
        "planning_host_us": wall_microseconds(plan, 2000),
        "planning_run_us": wall_microseconds(
            lambda: jax.block_until_ready([send(plan()) for _ in range(100)])
        )
        / 100,
    }
    return {name: round(time, 1) for name, time in times.items()}
