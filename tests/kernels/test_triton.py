"""The kernels that are written in Triton, without a GPU: compiled, and run in its interpreter."""

import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks import offline
from pallas_kernels.triton_lib.call import TRITON_CALL
from tests.inkling import Layer, packed
from tests.kernels.programs import WORKLOADS, size
from tests.support import F16, F32, assert_close, normal, pad_rows, same_bits

pytestmark = [pytest.mark.compiles, pytest.mark.slow]

IN_TRITON = [n for n in WORKLOADS if n.startswith(("ssd_state", "checkpoint_export", "qkvr"))]


@pytest.mark.parametrize("name", IN_TRITON)
def test_compiles_without_spills_and_updates_in_place(name):
    state, arrays = WORKLOADS[name].shapes()
    run = WORKLOADS[name].function("triton")
    compiled, kernels = offline.compile_for(offline.H100, run, state, arrays, donate=(0,))
    assert kernels[-1].name.startswith(name.split("/")[0])
    assert kernels[-1].spill_bytes == 0
    assert compiled.memory_analysis().alias_size_in_bytes == size(state)


def test_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # Triton reads it on import, hence a new process.
    subprocess.run([sys.executable, "-m", __name__], check=True)


class Pointer:
    """All that the interpreter needs of a tensor."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def data_ptr(self):
        return self.array.ctypes.data


def run_in_the_interpreter(*operands, kernel, types, updated):
    """Stands in for the launch."""

    def run(*operands):
        operands = [np.array(x) for x in operands]
        allocated = [
            np.full(shape, np.nan, dtype) for shape, dtype in types[: len(types) - updated]
        ]
        pointers = map(Pointer, operands + allocated)
        kernel.code[(kernel.programs,)](*pointers, **dict(kernel.constants))
        return allocated + operands[len(operands) - updated :]

    return jax.pure_callback(run, [jax.ShapeDtypeStruct(*x) for x in types], *operands)


def on_triton_and_xla(op, *arrays, **options):
    """Both results, as leaves. Everything but the options is traced."""
    with (
        mock.patch.object(TRITON_CALL, "bind", run_in_the_interpreter),
        mock.patch("recurrent_jax.ops.dispatch.Op._obstacle", return_value=None),
    ):
        return [
            jax.tree.leaves(jax.jit(lambda *x, b=b: op(*x, **options, backend=b))(*arrays))
            for b in ("triton", "xla")
        ]


def interpret_export():
    rng = np.random.default_rng(0)
    raw, saved = normal(rng, 30, 2100), normal(rng, 4, 1, 1, 2100)
    stacks = normal(rng, 2, 5, 1, 1, 2100), normal(rng, 2, 5, 4, 2100)
    indices = [np.array(x, np.int32) for x in ([0, 9, 20, 25, 30], [7, 2, 3, 0], [4, 2, 0, 1])]
    options = {"state_len": 3, "null_slot": 0, "layer": 1}
    for stale in (False, True):
        options["keep_stale_history"] = stale
        results = on_triton_and_xla(rj.export_checkpoints, saved, raw, *stacks, *indices, **options)
        assert all(map(same_bits, *results))
        assert not any(map(same_bits, results[0], stacks))
        assert np.isnan(results[0][1]).any() != stale


def interpret_state_passing():
    rng = np.random.default_rng(0)
    states, sums = normal(rng, 6, 2, 1100), -np.abs(normal(rng, 2, 6, 4))
    owners = np.array([1, 1, 0, 7, 1, -1], np.int32)
    for initial in (normal(rng, 2, 2, 1100), None):
        (got,), (wanted,) = on_triton_and_xla(
            rj.ssd_state_passing, states, sums, owners, initial_state=initial
        )
        assert_close(got, wanted)


def interpret_qkvr():
    layer, computed, lengths = Layer(dtype=F16, conv_page_size=3), [30, 0, 1], [1, 9, 2]
    x = layer.inputs()
    stacks = (np.stack([cache] * 2) for cache in layer.expected(x, computed)[2])
    qkvr, plan = pad_rows(packed(x, computed, lengths), 13), layer.plan(lengths, computed, 13)
    arrays = qkvr, *layer.weights, *stacks, plan
    options = {"heads": 4, "k_offset": 26, "v_offset": 1, "layer": 1}
    options["log_scaling"] = np.full(13, 1.1, F32)
    for logits in (True, False):
        results = on_triton_and_xla(rj.qkvr_prep, *arrays, **options, logits=logits)
        for got, wanted in zip(*results, strict=True):
            assert (np.isnan(got) == np.isnan(wanted)).all()
            assert_close(got, wanted, F16)


if __name__ == "__main__":
    import triton.language as tl
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    # These two would copy torch tensors to the host and back.
    GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    # Triton 3.9 labels a scalar comparison with its operands' dtype, and splats it as an integer.
    binary_op = InterpreterBuilder.binary_op

    def labelled(*arguments):
        result = binary_op(*arguments)
        return type(result)(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = labelled
    interpret_state_passing()
    interpret_export()
    interpret_qkvr()
