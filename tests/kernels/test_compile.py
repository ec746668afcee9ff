"""Every kernel, compiled for NVIDIA GPUs without one."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks import shapes
from benchmarks.builders.mla import DEEPSEEK, DOTS3, Model
from benchmarks.builders.training import trained
from benchmarks.calls import Call, Random, retyped
from benchmarks.offline import H100, L4, allocate, assemble, ptx_for, tracing_for, triton_kernels
from benchmarks.workloads import Builder
from pallas_kernels.common.versions import equations
from tests import model
from tests.kernels.programs import ON_MOSAIC, SPARE, WORKLOADS, allowed_copy, largest_copy, size
from tests.support import BF16, F16, F32, FP8

pytestmark = [pytest.mark.compiles, pytest.mark.slow]


# Bytes that one thread may spill at the benchmark's shapes. Some of the fastest tiles do.
SPILL_LIMITS = {
    "conv_prefill": 0,
    "conv_decode": 0,
    "conv_gradients": 0,
    "ssd_summarise": 0,
    "ssd_prefill": 32,
    "ssd_decode": 0,
    "ssd_state_passing": 0,
    "ssd_activate": 0,
    "ssd_verify": 32,
    "ssd_steps": 0,
    "ssd_boundaries": 0,
    "ssd_within_gradients": 32,
    "ssd_across_gradients": 64,
    "ssd_step_gradients": 0,
    "separate_decodes": 0,
    "cut_requests": 0,
    "join_pieces": 0,
    "delta_prepare": 16,
    "delta_summarise": 256,
    "delta_scan": 32,
    "delta_replay": 32,
    "delta_reverse": 32,
    "delta_channel_gradients": 512,
    "delta_scalar_gradients": 512,
    "delta_key_gradient": 0,
    "delta_decode": 0,
    "delta_activate": 0,
    "delta_verify": 32,
    "conv_verify": 0,
    "commit_states": 0,
    "commit_windows": 0,
    "checkpoint_export": 0,
    "gated_rms_norm": 0,
    "gated_rms_norm_gradients": 0,
    "attention_online": 128,
    "attention_schedule": 0,
    "attention_merge": 0,
    "attention_weights": 0,
    "attention_values": 0,
    "attention_padding": 0,
    "attention_normalisers": 0,
    "attention_query_gradients": 16,
    "attention_key_gradients": 128,
    "attention_value_gradients": 0,
    "cache_write": 0,
    "mla_absorb": 0,
    "mla_project": 16,
    "mla_expand": 0,
    "mla_gather": 0,
    "indexer_scores": 32,  # Between tiles.
    "indexer_merge": 0,
    "sparse_rows": 0,
    "qkvr_prep": 0,
    "hopper_attention_mosaic_gpu_kernel": 32,  # In the dispatcher, between tiles.
    **{f"hopper_attention_d{x}_mosaic_gpu_kernel": 0 for x in ("q", "kv", "k", "v")},
    "hopper_ssd_mosaic_gpu_kernel": 0,
    "hopper_ssd_gradients_mosaic_gpu_kernel": 0,
    "hopper_delta_mosaic_gpu_kernel": 0,
    **{f"hopper_delta_{x}_mosaic_gpu_kernel": 0 for x in ("summary", "replay", "reverse")},
    "hopper_delta_gradients_mosaic_gpu_kernel": 256,
    "hopper_latent_mosaic_gpu_kernel": 32,  # Between tiles.
}
# A split product holds three parts of its operand, and a second accumulator.
FLOAT32_SPILL_LIMITS = {
    "attention_online": 512,
    "ssd_summarise": 0,
    "ssd_prefill": 640,
    "cut_requests": 0,
    "join_pieces": 128,
    "delta_prepare": 512,
    "delta_summarise": 384,
    "delta_scan": 576,
}
# Outputs or states of 256 columns or more, and the widener of fp8, leave too few registers.
CRAMPED = (
    *("d256-8x2k", "d256-2x8k", "backward/swa513-8x2k"),
    *("b128x1-4k-h128", "fp8-b4x2048-8k", "state256", "dim128"),
)
CRAMPED_SPILL_LIMITS = {
    "attention_online": 256,
    "attention_query_gradients": 256,
    "attention_key_gradients": 192,
    "attention_value_gradients": 16,
    "ssd_prefill": 384,
    "join_pieces": 256,
    "hopper_attention_mosaic_gpu_kernel": 96,
    "hopper_attention_dq_mosaic_gpu_kernel": 16,
    "hopper_ssd_mosaic_gpu_kernel": 64,
}
XLA_KERNELS = ("loop_", "input_", "wrapped_", "fusion", "copy")


def our_kernels(entries):
    """Their registers and spills. XLA's many kernels are not judged, and so are not assembled."""
    ours = (entry for entry in entries if not entry.name.startswith(XLA_KERNELS))
    return [assemble(H100, entry.name, entry.ptx, entry.shared_bytes) for entry in ours]


def workspace_bytes(call):
    """The workspace's latents, keys and values; and an allowance for the decodes."""
    default = rj.plan_mla_chunks([], capacity=call.arrays["plan"].capacity, window=513)
    return call.arrays.get("chunks", default).workspace * 2 * (1088 + 64 * 320) + 100 * 2**20


def on(backend, name):
    is_spare = name in ON_MOSAIC and name.endswith(SPARE[backend])
    return pytest.param(name, backend, marks=[pytest.mark.spare] * is_spare)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *(on("pallas", name) for name in WORKLOADS),
        *(on("mosaic", name) for name in ON_MOSAIC),
    ],
)
def test_workload_is_lean_on_an_h100(name, backend):
    call = WORKLOADS[name]
    state, arrays = call.shapes()
    compiled, entries = ptx_for(H100, call.function(backend), state, arrays, donate=(0,))

    assert entries
    assert ("mosaic_gpu" in compiled.as_text()) == (backend == "mosaic")
    limits = FLOAT32_SPILL_LIMITS if name.startswith("float32") else SPILL_LIMITS
    limits = limits | CRAMPED_SPILL_LIMITS if name.endswith(CRAMPED) else limits
    for kernel in our_kernels(entries):
        assert kernel.spill_bytes <= limits[kernel.name], kernel
        # Any shared memory would cost these most of their L1 cache.
        assert not (kernel.name in ("ssd_decode", "delta_decode") and kernel.shared_bytes)
        if "mosaic" in kernel.name:
            assert not kernel.serialised, kernel
            assert not kernel.injected_waits, kernel
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == size(state)
    if name.startswith("backward"):  # The initial states are both advanced and kept.
        assert largest_copy(compiled) <= 8 * 128 * 64 * 128
    else:
        assert largest_copy(compiled) <= allowed_copy(name)
    if name.startswith(("kda_prefill", "gdn_prefill", "float32/gdn")) and backend == "pallas":
        limit = size(arrays)  # The prepared chunks.
    elif name.startswith("mla_prefill"):
        limit = workspace_bytes(call)
    elif name.endswith("projected"):
        limit = 2**24 + 128 * 64 * (1088 + 1024) * 2  # The absorbed queries, and their outputs.
    elif name.startswith("backward/ssd"):
        states = 2 * 8 * (2048 // 64 + 1) * 128 * 64 * 128 * 2  # Two for each chunk, in bfloat16.
        limit = states + size(arrays) // 4  # And some floats for each token and head.
    elif name.startswith(("backward/kda", "backward/gdn")):
        limit = 3 * size(arrays)  # Likewise for each block, and the prepared chunks.
    elif name.startswith("qkvr"):
        limit = 2**20 - 1
    elif name.startswith("write_latent"):
        limit = size(arrays)
    elif name in shapes.SHAPES:
        limit = 2**26 - 1  # The partial results of split keys.
    elif name.startswith("sparse_mla_indices"):
        limit = 2**26  # The workers' buffers, whatever the batch.
    elif name.startswith("sparse_mla/"):
        limit = 2**22  # A twentieth of the rows that 32 tokens read.
    else:  # Decode steps have a fixed allowance, and ops that only write need nothing.
        outputs = jax.eval_shape(call.function("xla"), state, arrays)[1]
        limit = 2**25 - 1 if "decode" in name or "verify" in name else size(outputs) or 1024
    assert memory.temp_size_in_bytes <= limit


def test_mla_prefills_memory_is_that_of_its_workspace():
    call = Builder().mla_prefill([1000, 1] * 50, 20000, workspace=2048)
    compiled, _ = ptx_for(H100, call.function("pallas"), *call.shapes())
    assert compiled.memory_analysis().temp_size_in_bytes <= workspace_bytes(call)


def test_a_copied_pool_is_seen():
    call = WORKLOADS["ssd_decode/b8"]
    compiled, _ = ptx_for(H100, call.function("pallas"), *call.shapes())
    assert largest_copy(compiled) == math.prod(call.state["pool"].shape)


@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("tokens_per_request", [1, None])
def test_no_stack_is_copied_in_loops_over_steps_and_layers(backend, tokens_per_request):
    plan = model.plan([1], [1], [0], model.capacity(8, 4, tokens_per_request))
    state = jax.eval_shape(lambda: model.blank_state(2000))
    tokens = model.tokens(np.random.default_rng(0), 8)

    def run(state, tokens, plan):
        def step(carry, _):
            state, plan = carry

            def layer(state, index):
                y, state = model.step(tokens, state, plan, index, backend=backend)
                return state, y.sum()

            state, sums = jax.lax.scan(layer, state, jnp.arange(2000))
            return (state, plan.advance()), sums.sum()

        (state, _), sums = jax.lax.scan(step, (state, plan), length=3)
        return state, sums

    compiled, _ = ptx_for(H100, run, state, tokens, plan, donate=(0,))
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == size(state)
    assert memory.temp_size_in_bytes < min(map(size, state.values()))


def ssd_call(length, dim, state, dtype):
    plan = Builder().ssd([length] * 2).arrays["plan"]
    rows, groups = Random((2 * length, 6, dim), dtype), Random((2 * length, 2, state), dtype)
    arrays = {"x": rows, "z": rows, "dt": Random((2 * length, 6), dtype), "B": groups, "C": groups}
    arrays |= {"A": Random((6,), F32), "D": Random((6, dim), F32), "plan": plan}
    op = rj.ssd_decode if length == 1 else rj.ssd_prefill
    return Call(op, arrays, {"pool": Random((3, 6, dim, state), dtype)}, {"dt_softplus": True})


def paged_call(heads, qk_dim, v_dim, dtype, cache_dtype, page_size=16, pages=64):
    paging = {"pages": pages, "page_size": page_size, "pages_per_request": 40}
    plan = rj.plan_batch([], page_table=[], capacity=rj.Capacity(tokens=999, requests=5, **paging))
    arrays = {"q": Random((999, heads, qk_dim), dtype), "plan": plan}
    arrays["k_cache"] = Random((pages, page_size, 2, qk_dim), cache_dtype)
    arrays["v_cache"] = Random((pages, page_size, 2, v_dim), cache_dtype)
    scales = {"k_scale": 2, "v_scale": 2} if cache_dtype == FP8 else {}
    return Call(rj.paged_attention, arrays, options={"window": 99, "return_lse": True} | scales)


def conv_call(length, channels, taps, dtype):
    call = Builder().conv([length] * 2)
    arrays = {"x": Random((2 * length, channels), dtype), "weight": Random((channels, taps), F32)}
    pool = Random((3, taps + 2, channels), BF16)
    return dataclasses.replace(
        call, arrays=arrays | {"plan": call.arrays["plan"]}, state={"pool": pool}
    )


def delta_call(lengths, gate, key_dim, dtype, window=None):
    call = Builder().delta(lengths, gate, window=window, checkpoints=max(lengths) > 16)

    def resized(name, x):
        if name == "plan":
            return x
        shape = (*x.shape[:-1], key_dim) if x.shape[-1] == 128 and name != "v" else x.shape
        return Random(shape, dtype)

    arrays, state = (
        {name: resized(name, x) for name, x in d.items()} for d in (call.arrays, call.state)
    )
    return dataclasses.replace(call, arrays=arrays, state=state)


def commit_call(window):
    return Builder().commit(3, window)


def mla_call(model, dtype, fp8=False, shards=1):
    return retyped(Builder(shards=shards).mla_prefill([300, 1], 9000, model=model, fp8=fp8), dtype)


def latent_call(requests, queries, model):
    return Builder().mla_decode(requests, queries, 9000, model, page_size=16)


def indexer_call(dtype, top_k):
    call = retyped(Builder().indexer([300, 1], 9000, page_size=16), dtype)
    return dataclasses.replace(call, options={"top_k": top_k})


def features_call(heads, features):
    """With one head for each KV head, a tile spans the most tokens."""
    call = Builder().paged([1, 300], 999, heads=heads, kv_heads=heads)
    rel = rj.RelativeFeatures(Random((301, heads, features)), Random((features, 512)))
    return Call(rj.relative_attention, call.arrays | {"rel": rel})


def inkling_call(lengths, kind, logits, dtype):
    return retyped(Builder().inkling(lengths, 999, kind, logits), dtype)


def norm_call(size, dtype):
    rows = Random((5, size), dtype)
    return Call(rj.gated_rms_norm, {"x": rows, "gate": rows, "weight": Random((size,), F32)})


def training_call(build, *sizes):
    return Builder().backward(build(*sizes))


def packed_call(qk_dim, dtype):
    return retyped(Builder().packed([300] * 2, 6, 2, qk_dim, 99), dtype)


def options_call(dtype):
    call = Builder().backward(packed_call(128, dtype))
    arrays, options = call.arrays | {"sinks": Random((6,), F32)}, call.options | {"soft_cap": 30}
    return dataclasses.replace(call, arrays=arrays, options=options)


SHAPES = [
    *[(ssd_call, length, *sizes) for length in (1, 3000) for sizes in [
        (64, 128, BF16), (80, 256, F16), (64, 512, BF16),
        (128, 128, F32), (64, 512, F32), (1, 1, F32),
    ]],
    *[(paged_call, *sizes) for sizes in [
        (8, 128, 128, BF16, BF16), (2, 256, 128, BF16, BF16), (256, 192, 128, F16, F16),
        (6, 256, 256, BF16, BF16), (2, 512, 512, BF16, BF16), (8, 96, 80, BF16, FP8),
        (4, 128, 128, F32, F32), (4, 512, 512, F32, F32), (2, 3, 1, F16, F32),
        (8, 128, 128, BF16, FP8, 128, 98304),
    ]],
    *[(conv_call, length, *sizes) for length in (1, 99) for sizes in [(1, 2, F32), (999, 7, F16)]],
    (delta_call, [999], "bounded", 128, BF16),
    (delta_call, [99] * 9, "bounded", 256, BF16),
    (delta_call, [99] * 9, "softplus", 80, F16),
    (delta_call, [999], "scalar", 256, F16),
    (delta_call, [99] * 9, "scalar", 128, BF16),
    (delta_call, [99], "softplus", 128, F32),
    (delta_call, [1], "scalar", 1, F32),
    (delta_call, [3], "bounded", 80, F16, 8),
    (commit_call, 8),
    (mla_call, DOTS3._replace(window=None), BF16, True),
    (mla_call, DEEPSEEK, BF16, True),
    (features_call, 8, 32),
    (mla_call, DEEPSEEK, F16, False, 8),
    (mla_call, Model(3, 80, 200, 99, 24, 40), F32),
    (indexer_call, F32, 100),
    (latent_call, 200, 2, DOTS3),
    (latent_call, 1, 1, DOTS3),
    (inkling_call, [1, 300], "local", False, F16),
    (inkling_call, [1, 300], "global", False, BF16),
    (inkling_call, [1, 30], "global", True, F32),
    (norm_call, 1, F32),
    (lambda: trained(norm_call(32768, BF16)),),
    (training_call, conv_call, 99, 999, 7, F16),
    (training_call, packed_call, 192, BF16),
    (training_call, packed_call, 80, F32),
    (training_call, ssd_call, 300, 80, 256, F16),
    (training_call, delta_call, [16] * 9, "softplus", 256, F16),
    (training_call, delta_call, [16] * 9, "scalar", 256, BF16),
    (options_call, BF16),
]  # fmt: skip


@pytest.mark.covering("shape", target=[L4])  # It has the least shared memory.
@pytest.mark.covering("target", shape=[shape for shape in SHAPES if 512 in shape])
@pytest.mark.parametrize("target", [H100, L4], ids=lambda target: target.architecture)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda s: f"{s[0].__name__}{SHAPES.index(s)}")
def test_other_shapes_fit(target, shape):
    call = shape[0](*shape[1:])
    with tracing_for(target):
        program = jax.make_jaxpr(call.function("pallas"))(*call.shapes())
    kernels = [allocate(kernel) for kernel in triton_kernels(program)]
    assert kernels
    assert all(kernel.shared_bytes <= target.shared_bytes for kernel in kernels)
    assert not any(re.search(r"mma\S*tf32", kernel.code) for kernel in kernels)
    for x in equations(program):  # Nor does XLA multiply in TF32.
        if x.primitive.name == "dot_general" and F32 in (v.aval.dtype for v in x.invars):
            assert x.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2


@pytest.mark.parametrize(
    "shape",
    [
        (paged_call, 6, 192, 128, F16, F16, 8),
        (paged_call, 64, 256, 256, BF16, FP8),
        (features_call, 8, 16),
        (lambda: Builder().mla_decode(64, fp8=True),),
        (delta_call, [99] * 9, "scalar", 64, BF16),
        (inkling_call, [1, 300], "global", False, BF16),
    ],
    ids=lambda shape: shape[0].__name__,
)
def test_other_shapes_fit_hopper(shape):
    call = shape[0](*shape[1:])
    _, entries = ptx_for(H100, call.function(), *call.shapes(), donate=(0,))
    kernels = our_kernels(entry for entry in entries if "mosaic" in entry.name)
    assert kernels
    assert not any(kernel.serialised for kernel in kernels)


@pytest.mark.parametrize("options", [{}, {"window": 99, "soft_cap": 30}], ids=["no mask", "window"])
def test_hoppers_attention_gradients_lower_with_no_causal_mask(options):
    """The interpreter has no layouts, and a bound that no mask moves is the same in all rows."""
    call = packed_call(96, BF16)
    call = Builder().backward(dataclasses.replace(call, options=options | {"causal": False}))
    with tracing_for(H100):
        program = jax.jit(call.function()).trace(*call.shapes()).lower(lowering_platforms=("cuda",))
    assert "hopper_attention_dkv" in program.as_text()


def test_xla_fuses_no_merge_of_three_heads():
    """Its Triton emitter would pad the three to four, and give most heads the wrong keys."""
    call = Builder().delta([2048] * 4, "scalar", heads=48)
    compiled, _ = ptx_for(H100, call.function("xla"), *call.shapes())
    assert not re.search(r"f32\[(\d+,)*16,3,", compiled.as_text())


def test_a_scan_does_not_redirect_a_hopper_kernels_outputs():
    """XLA would fuse the stacking into the call, whose aliased outputs then stay unwritten."""

    def run(stack):
        return jax.lax.map(lambda q: rj.attention(q, q, q, backend="mosaic"), stack)

    compiled, _ = ptx_for(H100, run, jax.ShapeDtypeStruct((2, 2, 256, 4, 128), BF16))
    (owner,) = (part for part in compiled.as_text().split("\n\n") if 'target="mosaic_gpu' in part)
    assert " dynamic-update-slice(" not in owner


def test_a_scan_does_not_redirect_a_triton_kernels_outputs():
    """XLA may fuse a loop's slices into a custom call, and would then forget its aliases."""
    call = Builder(shrink=4).ssd([1] * 4)
    state, arrays = call.shapes()
    pools = jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), state)

    def run(pools, arrays):
        return jax.lax.map(lambda pool: call.function("pallas")(pool, arrays), pools)

    compiled, _ = ptx_for(H100, run, pools, arrays, donate=(0,))
    (owner,) = (part for part in compiled.as_text().split("\n\n") if 'target="triton' in part)
    assert " dynamic-update-slice(" not in owner


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_a_commit_copies_no_stack(backend):
    call = Builder(shrink=8).commit(2, 4, pool=200)
    state, arrays = call.shapes()
    stacked = {name: arrays[name] for name in ("records", "conv_window")}
    state, stacked = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), (state, stacked)
    )
    compiled, _ = ptx_for(H100, call.function(backend), state, arrays | stacked, donate=(0,))
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == size(state)
    assert memory.temp_size_in_bytes < size(state["conv_pool"])


@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("op", ["ssd", "attention"])
def test_ten_times_the_tokens_take_at_most_eleven_times_the_memory(backend, op):
    def memory(tokens):
        call = (
            Builder().ssd([tokens]) if op == "ssd" else Builder().packed([tokens], 32, 8, 128, 512)
        )
        compiled, _ = ptx_for(H100, call.function(backend), *call.shapes(), donate=(0,))
        used = compiled.memory_analysis()
        return used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes

    assert memory(40960) <= 11 * memory(4096)
