"""The Triton kernels without a GPU: compiled for an H100, and run in Triton's interpreter."""

import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks.calls import Call, Random
from benchmarks.lengths import LENGTHS
from benchmarks.offline import H100, assemble
from benchmarks.workloads import Builder
from pallas_kernels.export import Inputs, Layout
from tests.inkling import Layer, packed
from tests.support import F16, F32, assert_close, normal, pad_rows, same_bits

pytestmark = [pytest.mark.compiles, pytest.mark.slow]

ORDER = ("states", "dA_cumsum", "seq_idx", "initial_state")


def constants(options):
    return {name: value for name, value in options.items() if name.isupper()}


def state_passing_launch():
    from pallas_kernels.ssd.state_passing_triton import launch_arguments

    _, arrays = Builder().state_passing().shapes()
    return launch_arguments(*(arrays[name] for name in ORDER), F32)


def export_launch():
    from pallas_kernels.export_triton import launch_arguments

    state, arrays = Builder().export(LENGTHS["ragged"]).shapes()
    flat = [
        jax.ShapeDtypeStruct((len(x), 32 * 128 * 128), F32)
        for x in (arrays["checkpoint"], state["pool"])
    ]
    indices = (arrays[name] for name in ("cu_seqlens", "checkpoint_offsets", "checkpoint_slots"))
    inputs = Inputs(arrays["raw_qkv"], flat[0], *indices, None)
    return launch_arguments(inputs, state["conv_pool"], flat[1], Layout(3, -1, 1, 65))


def qkvr_launch(call=None):
    """The arguments that the public op would give the kernel."""
    from pallas_kernels.qkvr.prepare_triton import launch_arguments

    call, found = call or Builder().qkvr([2048] * 4, 2048), []

    def capture(_, inputs, tokens, caches, *, layout):
        found.append(launch_arguments(inputs, tokens, caches, layout))
        q, rel, *_ = found[0][1]["out_shape"]
        return jnp.empty(q.shape), jnp.empty(rel.shape), caches

    with mock.patch("recurrent_jax.ops.qkvr.api._PREPARE", capture):
        if any(isinstance(x, Random) for x in call.state.values()):
            jax.eval_shape(call.function(), *call.shapes())
        else:
            call.function()(call.state, call.arrays)
    return found[0]


def qkvr_decode_launch():
    return qkvr_launch(Builder().qkvr([1] * 32, 101, logits=False))


@pytest.mark.parametrize(
    "launch", [state_passing_launch, export_launch, qkvr_launch, qkvr_decode_launch]
)
def test_compiles_without_spills(launch):
    import triton
    from triton.backends.compiler import GPUTarget

    operands, options = launch()
    kernel, fixed = options["kernel"], constants(options)
    names = {"float32": "*fp32", "bfloat16": "*bf16", "int32": "*i32"}
    types = [names[x.dtype.name] for x in jax.tree.leaves((operands, options["out_shape"]))]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(fixed), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types))}
    source = triton.compiler.ASTSource(kernel, signature, fixed, aligned)
    compiled = triton.compile(
        source, GPUTarget("cuda", 90, 32), {"num_warps": options["num_warps"]}
    )
    assert compiled.metadata.shared <= H100.shared_bytes
    assert assemble(H100, compiled.name, compiled.asm["ptx"], None).spill_bytes == 0


def test_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # Triton reads it on import, hence a new process.
    subprocess.run([sys.executable, "-m", __name__], check=True)


class Pointer:
    """All that the interpreter needs of a tensor."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def data_ptr(self):
        return self.array.ctypes.data


def interpret_export():
    from pallas_kernels.export_triton import kernel, launch_arguments

    rng = np.random.default_rng(0)
    raw, saved = normal(rng, 30, 2100), normal(rng, 4, 1, 1, 2100)
    stacks = normal(rng, 2, 5, 4, 2100), normal(rng, 2, 5, 1, 1, 2100)
    indices = [np.array(x, np.int32) for x in ([0, 9, 20, 25, 30], [7, 2, 3, 0], [4, 2, 0, 1])]
    export = jax.jit(lambda *x: rj.export_checkpoints(*x, state_len=3, null_slot=0, layer=1))
    expected = export(saved, raw, *stacks[::-1], *indices)
    expected = [np.array(x) for x in expected[::-1]]
    pools = stacks[0].reshape(10, 4, 2100), stacks[1].reshape(10, 2100)
    inputs = Inputs(raw, saved.reshape(4, -1), *indices, np.ones(1, np.int32))
    operands, options = launch_arguments(inputs, *pools, Layout(3, 0, 2, 5))
    kernel[options["grid"]](*map(Pointer, (*operands, *pools)), **constants(options))
    assert all(map(same_bits, stacks, expected))


def interpret_state_passing():
    from pallas_kernels.ssd.state_passing_triton import kernel, launch_arguments

    rng = np.random.default_rng(0)
    states, sums = normal(rng, 6, 2, 1100), -np.abs(normal(rng, 2, 6, 4))
    owners = np.array([1, 1, 0, 7, 1, -1], np.int32)
    for initial in (normal(rng, 2, 2, 1100), None):
        operands, options = launch_arguments(states, sums, owners, initial, F32)
        out = np.full_like(states, np.nan)
        kernel[options["grid"]](*map(Pointer, (*operands, out)), **constants(options))
        assert_close(
            out, jax.jit(rj.ssd_state_passing)(states, sums, owners, initial_state=initial)
        )


def interpret_qkvr():
    layer, computed, lengths = Layer(dtype=F16, conv_page_size=3), [30, 0, 1], [1, 9, 2]
    x = layer.inputs()
    names = ("k_weight", "v_weight", "q_norm", "k_norm", "rel_proj")
    arrays = dict(zip(names, layer.weights, strict=True))
    arrays |= {
        "qkvr": pad_rows(packed(x, computed, lengths), 13),
        "log_scaling": np.full(13, 1.1, F32),
    }
    arrays["plan"] = layer.plan(lengths, computed, 13)
    stacks = (np.stack([cache] * 2) for cache in layer.expected(x, computed)[2])
    state = dict(zip(("conv_cache", "k_cache", "v_cache"), stacks, strict=True))
    for logits in (True, False):
        options = {"heads": 4, "k_offset": 26, "v_offset": 1, "layer": 1, "logits": logits}
        operands, launch = qkvr_launch(Call(rj.qkvr_prep, arrays, state, options))
        operands = [np.array(x) for x in operands]
        results = [np.full(x.shape, np.nan, F16) for x in launch["out_shape"][:2]] + operands[-3:]
        launch["kernel"][launch["grid"]](*map(Pointer, operands + results), **constants(launch))
        q, rel, *caches = rj.qkvr_prep(**arrays, **state, **options)
        for got, wanted in zip(results, (q, rel if logits else rel.features, *caches), strict=True):
            assert (np.isnan(got) == np.isnan(np.reshape(wanted, got.shape))).all()
            assert_close(got, np.reshape(wanted, got.shape), F16)


if __name__ == "__main__":
    from triton.runtime.interpreter import GridExecutor

    # These two would copy torch tensors to the host and back.
    GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    interpret_state_passing()
    interpret_export()
    interpret_qkvr()
