import collections
import dataclasses
import json
import re

import jax
import pytest
from jax.interpreters import partial_eval

import recurrent_jax as rj
from benchmarks import offline
from benchmarks.layers import parts, programs, workloads
from benchmarks.layers.__main__ import main

THUNKS = """\
000: kCustomKernel [source | next=001 (1)] a
001: kWhile [prev=000 (1) | sink]
  body:
    002: kCommandBuffer [source | next=005 (3)]
        003: kCustomKernel [source | next=004 (1)] b
        004: kCustomKernel [prev=003 (1) | sink] c
    005: kCopy [prev=002 (3) | sink]
"""


def test_launches_outside_a_graph_are_counted():
    outside = {"Copy": 1, "CustomKernel": 1, "While": 1}
    assert programs.launches(THUNKS) == {"one_cuda_graph": False, "graphs": 1, "outside": outside}
    assert programs.launches("\n".join(THUNKS.splitlines()[3:6]))["one_cuda_graph"]


def test_a_layers_parts_are_its_ops_and_projections_and_nothing_else():
    work = workloads.tiny()
    alone = parts.alone(workloads.layer_program(work.layers["GQA"], work.batches["decode"]))
    jaxpr = jax.make_jaxpr(alone.function)(alone.caches, alone.arrays, alone.plan).jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    names = collections.Counter(eqn.params.get("name", eqn.primitive.name) for eqn in live.eqns)
    del names["reshape"]
    ops = {
        f"recurrent_jax.{op}.{backend}": 1
        for op, backend in rj.backends_of(alone.function, alone.caches, alone.arrays, alone.plan)
    }
    assert len(ops) == 2
    assert names == {"dot_general": 4, **ops}


@pytest.mark.slow
def test_the_tiny_benchmark_reports_every_figure(tmp_path):
    main(["--tiny", "--output", str(tmp_path / "layers.json")])
    results = json.loads((tmp_path / "layers.json").read_text())
    stacks = [row for name, row in results.items() if name.startswith("stack/")]
    assert len(stacks) == 7
    assert min(row["tokens_per_s"] for row in stacks) > 0
    assert len(results["speed-ups"]) == 3
    assert min(results["planning"].values()) > 0
    assert min(results[f"layer/GQA, {batch}"]["ratio"] for batch in ("prefill", "decode")) > 0


@pytest.mark.slow
@pytest.mark.compiles
def test_a_decode_step_compiles_to_one_cuda_graph_that_copies_no_weight_or_pool():
    work = workloads.real()
    work = dataclasses.replace(work, pattern=work.pattern[-2:], repeats=1)
    program = workloads.stack_program(work, work.batches["decode"], "auto", scan=False)
    arguments = program.caches, program.arrays, program.plan
    sharding = jax.sharding.SingleDeviceSharding(offline.devices(offline.H100)[0])
    specs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    with offline.tracing_for(offline.H100):
        lowered = jax.jit(program.function, donate_argnums=0).lower(*specs)
    # That is XLA's default. Without it, cuBLAS's workspace would count as temporary memory.
    compiled, launches = programs.compile_for_gpu(lowered, {"xla_gpu_enable_triton_gemm": True})
    assert launches["one_cuda_graph"]
    assert compiled.memory_analysis().temp_size_in_bytes < 2**25  # One projection's weights.
    assert not re.search(r"bf16\[4096,\d+\]\S* concatenate\(", compiled.as_text())
