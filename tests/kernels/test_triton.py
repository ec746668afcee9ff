"""The Triton kernels without a GPU: compiled for an H100, and run in Triton's interpreter."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks.offline import H100, assemble
from benchmarks.workloads import Builder
from tests.support import F32, assert_close, normal

pytestmark = [pytest.mark.compiles, pytest.mark.slow]

ORDER = ("states", "dA_cumsum", "seq_idx", "initial_states")


def constants(options):
    return {name: value for name, value in options.items() if name.isupper()}


def test_state_passing_compiles_without_spills():
    import triton
    from triton.backends.compiler import GPUTarget

    from pallas_kernels.ssd.state_passing_triton import kernel, launch_arguments

    _, arrays = Builder().state_passing().shapes()
    operands, options = launch_arguments(*(arrays[name] for name in ORDER), F32)
    types = ["*fp32" if x.dtype == F32 else "*i32" for x in (*operands, options["out_shape"])]
    signature = dict(zip(kernel.arg_names, types, strict=False))
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types))}
    fixed = constants(options)
    source = triton.compiler.ASTSource(
        kernel, signature | dict.fromkeys(fixed, "constexpr"), fixed, aligned
    )
    compiled = triton.compile(
        source, GPUTarget("cuda", 90, 32), {"num_warps": options["num_warps"]}
    )
    assert compiled.metadata.shared <= H100.shared_bytes
    assert assemble(H100, compiled.name, compiled.asm["ptx"], None).spill_bytes == 0


def test_state_passing_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # Triton reads it on import, hence a new process.
    subprocess.run([sys.executable, "-m", __name__], check=True)


class Pointer:
    """All that the interpreter needs of a tensor."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def data_ptr(self):
        return self.array.ctypes.data


def interpret_state_passing():
    from triton.runtime.interpreter import GridExecutor

    from pallas_kernels.ssd.state_passing_triton import kernel, launch_arguments

    # These two would copy torch tensors to the host and back.
    GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    rng = np.random.default_rng(0)
    states, sums = normal(rng, 6, 2, 1100), -np.abs(normal(rng, 2, 6, 4))
    owners = np.array([1, 1, 0, 7, 1, -1], np.int32)
    for initial in (normal(rng, 2, 2, 1100), None):
        operands, options = launch_arguments(states, sums, owners, initial, F32)
        out = np.full_like(states, np.nan)
        kernel[options["grid"]](*map(Pointer, (*operands, out)), **constants(options))
        assert_close(
            out, jax.jit(rj.ssd_state_passing)(states, sums, owners, initial_states=initial)
        )


if __name__ == "__main__":
    interpret_state_passing()
