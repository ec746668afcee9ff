import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks.offline import A100, H100, Target, tracing_for
from pallas_kernels import compat
from recurrent_jax.ops import dispatch
from tests.ops.test_bad_input import FP8_CACHES, VALID, ones

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture
def cpu(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def chosen(op, **change):
    ((_, backend),) = rj.backends_of(lambda: op(**VALID[op] | change))
    return backend


@pytest.mark.parametrize("op", VALID)
def test_auto_takes_a_kernel_on_nvidia_and_xla_elsewhere(op):
    assert chosen(op) == "xla"
    with tracing_for(H100):
        assert chosen(op) == "pallas"


def test_backends_of_looks_inside_jit_and_scan():
    def layers(x):
        def layer(x, _):
            x, _ = rj.causal_conv(x, ones(8, 4), backend="pallas")
            return rj.gated_rms_norm(x, x, ones(8), backend="reference"), None

        return jax.lax.scan(layer, x, length=2)

    found = rj.backends_of(jax.jit(layers), jax.ShapeDtypeStruct((1, 6, 8), np.float32))
    assert found == [("causal_conv", "pallas"), ("gated_rms_norm", "reference")]


@pytest.mark.parametrize(
    ("target", "op", "change", "reason"),
    [
        (H100, rj.causal_conv, {"weight": ones(8, 40)}, "40 taps"),
        (H100, rj.ssd, {"B": ones(1, 6, 2, 600), "C": ones(1, 6, 2, 600)}, "state size is 600"),
        (H100, rj.attention, {"v": ones(1, 6, 2, 1024)}, "head size is 1024"),
        (A100, rj.paged_attention, FP8_CACHES | {"k_scale": 1, "v_scale": 1}, "fp8 needs an Ada"),
        (Target("NVIDIA T4", 7, 5, 40, 65536), rj.gated_rms_norm, {}, "Ampere GPU or newer"),
    ],
)
def test_an_unsupported_call_raises_if_named_and_else_warns_once(target, op, change, reason):
    with tracing_for(target):
        with pytest.raises(NotImplementedError, match=reason):
            chosen(op, **change, backend="pallas")
        with pytest.warns(rj.FallbackWarning, match=reason) as caught:
            assert chosen(op, **change) == "xla"
        assert caught.pop(rj.FallbackWarning).filename == __file__
        with warnings.catch_warnings(action="error"):
            assert chosen(op, **change) == "xla"


def test_triton_needs_a_gpu():
    with pytest.raises(NotImplementedError, match="needs an NVIDIA GPU"):
        chosen(rj.ssd_state_passing, backend="triton")
    with pytest.raises(NotImplementedError, match="it has only 'reference', 'xla', 'pallas'"):
        chosen(rj.attention, backend="triton")


def test_the_library_outlives_pallas_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setattr(compat, "import_failure", compat.import_failure.__wrapped__)
    with tracing_for(H100), pytest.warns(rj.FallbackWarning, match="cannot be imported"):
        assert chosen(rj.ssd_prefill) == "xla"
    y = rj.gated_rms_norm(ones(13), ones(13), ones(13), backend="pallas")
    np.testing.assert_allclose(y, 1, rtol=1e-4)


def test_importing_needs_no_device_triton_or_torch():
    script = """
import sys, recurrent_jax
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert not {"torch", "triton", "jax_triton", "jax.experimental.pallas.triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_arrays_committed_to_a_device_run_there():
    for platform in ("cpu", "gpu"):
        x = jax.device_put(ones(4, 8), jax.devices(platform)[0])
        with jax.default_device(None):
            y = rj.gated_rms_norm(x, x, x[0])
        assert y.devices() == x.devices()
        np.testing.assert_allclose(y, 1, rtol=1e-4)
