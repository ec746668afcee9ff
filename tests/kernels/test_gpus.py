"""Every workload takes kernels on each kind of GPU, and each of those compiles.

It needs Triton and no CUDA plugin, so it also runs on a JAX that has none yet.
"""

import zlib
from unittest import mock

import jax
import pytest

import recurrent_jax as rj
from benchmarks import offline
from benchmarks.offline import A100, B200, H100, L4, RTX_5090
from pallas_kernels.common import versions
from pallas_kernels.triton_lib import compiler
from tests.kernels.programs import EVERY_WORKLOAD, ON_MOSAIC, SPARE, WORKLOADS

pytestmark = [pytest.mark.triton, pytest.mark.gpus, pytest.mark.slow]

_TENSOR_MEMORY_COLUMNS = 512  # Blackwell's. A kernel that takes more hangs.
_ASSEMBLED = set()


def depth(target, name, kernel, every_case):
    """How far a kernel is compiled: "cubin", "allocation" or not at all.

    On every GPU, each kernel's first variant becomes a cubin, and with `--every-case` all do. The
    other variants go as far as their memory's allocation, on the GPUs that have the least room.
    Those of the H100 are all compiled by `test_compile.py`.
    """
    if every_case or (target, kernel.name) not in _ASSEMBLED:
        _ASSEMBLED.add((target, kernel.name))
        return "cubin"
    is_repeat = name not in WORKLOADS or name.endswith(SPARE["pallas"])
    return "allocation" if target in (L4, B200) and not is_repeat else None


@pytest.mark.parametrize("name", EVERY_WORKLOAD)
@pytest.mark.parametrize("target", [H100, A100, L4, B200, RTX_5090], ids=lambda x: x.architecture)
def test_a_workload_takes_kernels_that_compile(target, name, monkeypatch, pytestconfig):
    """A fall to `xla`, or from `mosaic`, warns, which fails the test."""
    monkeypatch.setattr(versions, "is_untested_jax", lambda: True)  # Tracing then lowers Mosaic.
    call = EVERY_WORKLOAD[name]
    with offline.tracing_for(target):
        if "fp8" in name and target is A100:
            with pytest.raises(NotImplementedError, match="fp8 needs an Ada GPU"):
                jax.eval_shape(call.function("pallas"), *call.shapes())
            return
        chosen = {backend for _, backend in rj.backends_of(call.function(), *call.shapes())}
        kernels = offline.triton_kernels(jax.make_jaxpr(call.function())(*call.shapes()))

    assert chosen <= {"pallas", "mosaic"}
    assert kernels or chosen == {"mosaic"}
    if target is H100 and name in ON_MOSAIC and not versions.mosaic_failure():
        assert chosen == {"mosaic"}
    for kernel in kernels:
        stage = depth(target, name, kernel, pytestconfig.getoption("--every-case"))
        if stage == "allocation":
            allocation = offline.allocate(kernel)
            assert allocation.shared_bytes <= target.shared_bytes
            assert allocation.tensor_columns <= _TENSOR_MEMORY_COLUMNS
        elif stage == "cubin":
            compiled = offline.cubin(kernel)
            assert compiled.asm["cubin"]
            assert f".target {target.architecture}" in compiled.asm["ptx"]
            assert compiled.metadata.shared <= target.shared_bytes
            assert compiled.metadata.tmem_size <= _TENSOR_MEMORY_COLUMNS


def test_a_call_lowers_through_jax_triton(monkeypatch):
    """The CUDA plugin only packs the descriptor, and a mock stands in for it."""
    plugin = mock.MagicMock()
    plugin.TritonKernelCall.return_value.to_proto.return_value = b"packed"
    monkeypatch.setattr("jax_triton.triton_lib.triton_kernel_call_lib", plugin)
    monkeypatch.setattr(compiler, "describe", compiler._compile)  # Nothing reaches the cache.
    packed = mock.Mock(wraps=compiler.custom_call)
    monkeypatch.setattr(compiler, "custom_call", packed)
    call = EVERY_WORKLOAD["gated_rms_norm/16k"]
    with offline.tracing_for(H100):
        traced = jax.jit(call.function()).trace(*call.shapes())
        assert "@triton_kernel_call" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ".entry gated_rms_norm" in str(plugin.TritonKernel.call_args)
    assert zlib.decompress(packed.call_args.args[0]) == b"packed"
