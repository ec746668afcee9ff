import dataclasses
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks.builders.mla import DEEPSEEK
from benchmarks.offline import A100, H100, Target, tracing_for, triton_kernels
from benchmarks.workloads import Builder
from pallas_kernels.common import versions
from pallas_kernels.common.device import current_device
from recurrent_jax.ops import fallback
from tests.valid import FP8_CACHES, VALID, ones

TRITON_FAILURE = versions.triton_failure.__wrapped__  # Neither cached nor patched.

pytestmark = pytest.mark.usefixtures("cpu", "as_if_triton")


@pytest.fixture
def cpu(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.setattr(fallback, "_broken", set())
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
        with pytest.warns(rj.FallbackWarning, match=f'{reason}.*pass backend="xla"') as caught:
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
    long, small_pages = make.paged([1] * 4, 9000), make.paged([400], 400, page_size=4)
    with tracing_for(H100):
        assert [chosen_for(x) for x in (prefill, long)] == ["mosaic", "mosaic"]
        assert [chosen_for(x) for x in (decode, small_pages)] == ["pallas", "pallas"]
        with pytest.raises(NotImplementedError, match="pages of a multiple of 8 tokens, got 4"):
            chosen_for(small_pages, "mosaic")
    with tracing_for(A100):
        assert chosen_for(prefill) == "pallas"
        with pytest.raises(NotImplementedError, match="needs a Hopper GPU"):
            chosen_for(prefill, "mosaic")


@pytest.mark.mosaic
def test_auto_takes_mosaic_for_all_but_the_smallest_latent_decodes():
    make = Builder()
    calls = make.mla_decode(8), make.mla_decode(64), make.mla_decode(1, 1, 20000, DEEPSEEK)
    with tracing_for(H100):
        assert [chosen_for(x) for x in calls] == ["pallas", "mosaic", "mosaic"]


@pytest.mark.mosaic
def test_auto_takes_mosaic_for_recurrent_prefills():
    make = Builder()
    calls = make.ssd([99]), make.delta([99]), make.ssd([37]), make.delta([99], "softplus")
    with tracing_for(H100):
        assert [chosen_for(x) for x in calls] == ["mosaic", "mosaic", "pallas", "mosaic"]
        assert chosen_for(make.delta([16384], heads=4)) == "mosaic"


@pytest.mark.mosaic
def test_mosaics_interpreter_refuses_to_deadlock_on_too_few_threads(monkeypatch):
    monkeypatch.setattr(versions.os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(jax, "local_device_count", lambda _: 1)
    with pytest.raises(NotImplementedError, match="XLA has 2; set JAX_NUM_CPU_DEVICES=4"):
        chosen_for(Builder().delta([99]), "mosaic")


@pytest.fixture
def no_triton(as_if_triton, monkeypatch):
    for module in ("jax_triton", "triton"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(versions, "triton_failure", TRITON_FAILURE)
    jax.clear_caches()  # A call on concrete arrays remembers its backend.
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("no_triton")
def test_a_gpu_without_jax_triton_is_told_once_what_to_install():
    install = "jax-triton cannot be imported.*`cuda` extra"
    with tracing_for(H100):
        with pytest.warns(rj.FallbackWarning, match=install) as caught:
            assert {chosen(op) for op in VALID} == {"xla"}
        assert [w.category for w in caught].count(rj.FallbackWarning) == 1
        for backend in ("pallas", "mosaic"):
            with pytest.raises(NotImplementedError, match=install):
                chosen(rj.attention, backend=backend)


@pytest.mark.usefixtures("no_triton")
def test_the_interpreter_needs_no_triton():
    y = rj.gated_rms_norm(ones(13), ones(13), ones(13), backend="pallas")
    np.testing.assert_allclose(y, 1, rtol=1e-4)


def break_tracing(monkeypatch):
    monkeypatch.delattr("jax.experimental.pallas.mosaic_gpu.kernel")


def break_lowering(monkeypatch):
    """A newer JAX, in which the kernels trace and something in them no longer lowers."""
    monkeypatch.setattr(versions, "is_untested_jax", lambda: True)
    monkeypatch.setattr(
        "jax.experimental.pallas.mosaic_gpu.set_max_registers",
        lambda *_, **__: jax.debug.callback(lambda: None),
    )


@pytest.mark.mosaic
@pytest.mark.parametrize(("length", "damage"), [(301, break_tracing), (302, break_lowering)])
def test_auto_takes_pallas_and_warns_once_if_jax_breaks_mosaic(monkeypatch, length, damage):
    damage(monkeypatch)
    calls = Builder(shrink=4).paged([length], 777), Builder(shrink=4).ssd([length])
    with tracing_for(H100):
        with pytest.warns(rj.FallbackWarning, match=r"'mosaic' kernel.*install JAX 0\.") as caught:
            assert [chosen_for(call) for call in calls] == ["pallas", "pallas"]
        assert [w.category for w in caught].count(rj.FallbackWarning) == 1
        with pytest.raises((AttributeError, NotImplementedError), match=r"kernel|does not build"):
            chosen_for(calls[0], "mosaic")


@pytest.mark.mosaic
def test_a_mosaic_kernel_that_breaks_only_under_grad_gives_way_to_pallas(monkeypatch):
    q = jax.ShapeDtypeStruct((2, 304, 8, 128), "bfloat16")
    loss = jax.jit(lambda q: rj.attention(q, q, q).astype("float32").sum())
    with tracing_for(H100):
        loss.trace(q)
        break_tracing(monkeypatch)
        with pytest.warns(rj.FallbackWarning, match="'mosaic' kernel of attention"):
            program = jax.make_jaxpr(jax.grad(loss))(q)
    assert "attention_online" in [kernel.name for kernel in triton_kernels(program)]


@pytest.mark.mosaic
def test_a_broken_mosaic_gradient_kernel_gives_way_to_pallas(monkeypatch):
    monkeypatch.delattr("pallas_kernels.delta.hopper.backward.kernel.PASSES")
    make = Builder(shrink=4)
    call = make.backward(make.delta([303] * 2, "scalar"))
    with tracing_for(H100), pytest.warns(rj.FallbackWarning, match="delta_rule's gradient"):
        program = jax.make_jaxpr(call.function())(*call.shapes())
    assert "delta_scalar_gradients" in [kernel.name for kernel in triton_kernels(program)]


def test_a_repeated_eager_call_checks_and_chooses_nothing_again(monkeypatch):
    x = ones(1, 3, 1, 2)
    first = rj.attention(x, x, x, window=2, causal=True)
    with pytest.raises(TypeError, match="causal must be True or False"):
        rj.attention(x, x, x, window=2, causal=1)
    monkeypatch.delattr("recurrent_jax.ops.attention.api.Shapes")
    np.testing.assert_array_equal(rj.attention(x, x, x, window=2, causal=True), first)


@pytest.mark.parametrize(
    ("kind", "capability", "shared_kib"),
    [
        ("NVIDIA A100-SXM4-80GB", 80, 163),
        ("NVIDIA A10G", 86, 99),
        ("NVIDIA RTX A1000", 86, 99),
        ("NVIDIA GeForce RTX 3090 Ti", 86, 99),
        ("NVIDIA L40S", 89, 99),
        ("NVIDIA GeForce RTX 4090", 89, 99),
        ("NVIDIA RTX 5000 Ada Generation", 89, 99),
        ("NVIDIA H20", 90, 227),
        ("NVIDIA H800 PCIe", 90, 227),
        ("NVIDIA GH200 480GB", 90, 227),
        ("NVIDIA B200", 100, 227),
        ("NVIDIA GeForce RTX 5090", 120, 99),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120, 99),
    ],
)
def test_a_gpu_is_looked_up_by_its_name(kind, capability, shared_kib):
    with tracing_for(dataclasses.replace(H100, kind=kind)):
        device = current_device()
    assert (device.capability, device.shared_bytes) == (capability, 1024 * shared_kib)


def test_an_unknown_gpu_is_refused_and_another_makers_takes_xla():
    unknown, other = (
        dataclasses.replace(H100, kind=x) for x in ("NVIDIA Z9", "AMD Instinct MI300X")
    )
    with tracing_for(unknown), pytest.raises(ValueError, match="of 'NVIDIA Z9' is not known"):
        chosen(rj.gated_rms_norm)
    with tracing_for(other):
        assert chosen(rj.gated_rms_norm) == "xla"


def test_importing_needs_no_device_triton_or_torch():
    script = """
import sys, recurrent_jax
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert not {"torch", "triton", "jax_triton"} & set(sys.modules)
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
