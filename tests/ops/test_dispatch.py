import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks.builders.mla import DEEPSEEK
from benchmarks.offline import A100, H100, Target, tracing_for
from benchmarks.workloads import Builder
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


def chosen_for(call, backend="auto"):
    return rj.backends_of(call.function(backend), *call.shapes())[0][1]


@pytest.mark.mosaic
def test_auto_takes_mosaic_only_where_it_fits_and_is_faster():
    make = Builder(shrink=4)
    prefill, decode = make.paged([400], 400), make.paged([1] * 4, 400)
    fp8 = make.paged([400], 400, fp8=True)
    with tracing_for(H100):
        assert [chosen_for(x) for x in (prefill, decode, fp8)] == ["mosaic", "pallas", "pallas"]
        with pytest.raises(NotImplementedError, match="bfloat16 and float8_e4m3fn"):
            chosen_for(fp8, "mosaic")
    with tracing_for(A100):
        assert chosen_for(prefill) == "pallas"
        with pytest.raises(NotImplementedError, match="needs a Hopper GPU"):
            chosen_for(prefill, "mosaic")


@pytest.mark.mosaic
def test_auto_splits_the_keys_of_few_or_unbounded_latent_decodes():
    make = Builder()
    calls = make.mla_decode(8), make.mla_decode(64, context=20000, model=DEEPSEEK)
    with tracing_for(H100):
        assert [chosen_for(x) for x in calls] == ["pallas", "pallas"]
        assert chosen_for(make.mla_decode(64, context=20000)) == "mosaic"


@pytest.mark.mosaic
def test_auto_takes_mosaic_for_recurrent_prefills():
    make = Builder()
    calls = make.ssd([99]), make.delta([99]), make.ssd([37]), make.delta([99], "softplus")
    with tracing_for(H100):
        assert [chosen_for(x) for x in calls] == ["mosaic", "mosaic", "pallas", "pallas"]
        long = (make.delta([2048] * 4, heads=heads) for heads in (4, 8))
        assert [chosen_for(x) for x in long] == ["pallas", "mosaic"]


@pytest.mark.mosaic
def test_mosaics_interpreter_refuses_to_deadlock_on_too_few_threads(monkeypatch):
    monkeypatch.setattr(compat.os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(jax, "local_device_count", lambda _: 1)
    with pytest.raises(NotImplementedError, match="XLA has 2; set JAX_NUM_CPU_DEVICES=4"):
        chosen_for(Builder().delta([99]), "mosaic")


@pytest.fixture
def no_pallas_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setattr(compat, "import_failure", compat.import_failure.__wrapped__)
    monkeypatch.setattr(jax.experimental.pallas, "triton", None, raising=False)


@pytest.mark.usefixtures("no_pallas_triton")
@pytest.mark.parametrize("op", VALID)
def test_every_op_outlives_pallas_triton(op):
    with tracing_for(H100), warnings.catch_warnings(record=True, action="always") as caught:
        backend = chosen(op)
    assert backend in ("xla", "triton")
    assert (backend == "xla") == any("cannot be imported" in str(w.message) for w in caught)


@pytest.mark.usefixtures("no_pallas_triton")
def test_the_interpreter_outlives_pallas_triton():
    y = rj.gated_rms_norm(ones(13), ones(13), ones(13), backend="pallas")
    np.testing.assert_allclose(y, 1, rtol=1e-4)


@pytest.mark.mosaic
@pytest.mark.usefixtures("no_pallas_triton")
@pytest.mark.parametrize("lengths", [[1, 300], [1, 1]])
def test_attention_keeps_a_kernel_without_pallas_triton(lengths):
    call = Builder(shrink=4).paged(lengths, 777)
    with tracing_for(H100):
        assert chosen_for(call) == "mosaic"
        assert "pallas_call" not in str(jax.make_jaxpr(call.function())(*call.shapes()))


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
