# ruff: noqa: E402
import os
from importlib.util import find_spec
from pathlib import Path

# Test processes share one GPU, so each gives memory back as soon as it is free.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import pytest

# Reading pytest's warning filters has imported JAX already, which then misses the variable.
jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))

from benchmarks import offline
from pallas_kernels import compat
from pallas_kernels.device import current_device
from tests.support import ON_GPU


def pytest_addoption(parser):
    parser.addoption(
        "--require-compiler", action="store_true", help="fail, not skip, without the CUDA compiler"
    )
    parser.addoption(
        "--require-extras", action="store_true", help="fail, not skip, without transformers or Flax"
    )


def no_mosaic():
    other_gpu = current_device().capability not in (None, 90)
    return "needs a Hopper GPU" if other_gpu else compat.mosaic_failure()


@pytest.hookimpl(trylast=True)  # Tests that `-m` leaves out need no compiler.
def pytest_collection_modifyitems(config, items):
    extras = {"transformers": ("transformers", "torch"), "flax": ("flax",)}
    for item in items:
        for marker, modules in extras.items():
            absent = item.get_closest_marker(marker) and not all(map(find_spec, modules))
            if absent and not config.getoption("--require-extras"):
                item.add_marker(pytest.mark.skip(reason="needs the `test-all` extra"))
        if not ON_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("mosaic") and (reason := no_mosaic()):
            item.add_marker(pytest.mark.skip(reason=reason))
        reason = item.get_closest_marker("compiles") and offline.obstacle()
        if reason := reason or (item.get_closest_marker("triton") and compat.triton_failure()):
            if config.getoption("--require-compiler"):
                raise pytest.UsageError(reason)
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def as_if_triton(monkeypatch):
    """Tracing for a GPU needs no Triton, so tests of it also run where none is installed."""
    monkeypatch.setattr(compat, "triton_failure", lambda: None)


@pytest.fixture(autouse=True)
def _room_for_compiled_programs():
    """A cached CPU program keeps hundreds of memory maps. XLA crashes at Linux's 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


# `make test` still runs the reference on the recorded cases and the dense suites.
@pytest.fixture(params=[pytest.param("reference", marks=pytest.mark.slow), "xla", "pallas"])
def backend(request):
    return request.param
