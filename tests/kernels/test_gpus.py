"""Every workload takes kernels on each kind of GPU, and each of those compiles.

It needs Triton and no CUDA plugin, so it also runs on a JAX that has none yet.
"""

import jax
import pytest

import recurrent_jax as rj
from benchmarks import offline
from benchmarks.offline import A100, B200, H100, L4, RTX_5090
from pallas_kernels.common import versions
from tests.kernels.programs import ON_MOSAIC, WORKLOADS

pytestmark = [pytest.mark.triton, pytest.mark.gpus, pytest.mark.slow]

_TENSOR_MEMORY_COLUMNS = 512  # Blackwell's. A kernel that takes more hangs.


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("target", [H100, A100, L4, B200, RTX_5090], ids=lambda x: x.architecture)
def test_a_workload_takes_kernels_that_compile(target, name, monkeypatch):
    """A fall to `xla`, or from `mosaic`, warns, which fails the test."""
    monkeypatch.setattr(versions, "is_untested_jax", lambda: True)  # Tracing then lowers Mosaic.
    call = WORKLOADS[name]
    with offline.tracing_for(target):
        if name.endswith("fp8") and target is A100:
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
        compiled = offline.cubin(kernel)
        assert compiled.asm["cubin"]
        assert f".target {target.architecture}" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= target.shared_bytes
        assert compiled.metadata.tmem_size <= _TENSOR_MEMORY_COLUMNS
