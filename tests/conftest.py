# ruff: noqa: E402
import gc
import math
import os
from importlib.util import find_spec
from pathlib import Path

# Importing and tracing make many objects that stay, and the collector would visit them repeatedly.
gc.set_threshold(300_000)

# Test processes share one GPU, so each gives memory back as soon as it is free.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle threads spin on other workers' cores.

# Compiling is most of a test's time. On a CPU, XLA's older code generator, with LLVM's optimiser
# off, takes a sixth as long. On a GPU, products go to cuBLAS untuned. `FULL_XLA=1` compiles as a
# user's process does.
FULL_XLA = os.environ.get("FULL_XLA") == "1"
if not FULL_XLA:
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true "
        "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
        f"--xla_cpu_parallel_codegen_split_count=1 {os.environ.get('XLA_FLAGS', '')}"
    )

import jax
import pytest

# Reading pytest's warning filters has imported JAX already, which then misses the variable.
jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))

from benchmarks import offline
from pallas_kernels.common import versions
from pallas_kernels.common.device import current_device
from tests.support import ON_GPU

pytest_plugins = ["tests.thinning"]

CPU_SETTINGS = {
    "jax_disable_most_optimizations": not FULL_XLA,
    "jax_compilation_cache_dir": str(Path(__file__).parents[1] / ".jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0.05,
    "jax_include_full_tracebacks_in_locations": False,
}
if not ON_GPU:
    for name, value in CPU_SETTINGS.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)  # For the processes that tests start.


def pytest_addoption(parser):
    parser.addoption(
        "--require-compiler", action="store_true", help="fail, not skip, without the CUDA compiler"
    )
    parser.addoption(
        "--require-extras", action="store_true", help="fail, not skip, without transformers or Flax"
    )


def no_mosaic():
    other_gpu = current_device().capability not in (None, 90)
    return "needs a Hopper GPU" if other_gpu else versions.mosaic_failure()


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
        if reason := reason or (item.get_closest_marker("triton") and versions.triton_failure()):
            if config.getoption("--require-compiler"):
                raise pytest.UsageError(reason)
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def as_if_triton(monkeypatch):
    """Tracing for a GPU needs no Triton, so tests of it also run where none is installed."""
    monkeypatch.setattr(versions, "triton_failure", lambda: None)


@pytest.fixture(autouse=True)
def _no_cache_of_gpu_programs(request):
    """Their kernels are read from the compiler's dump, which a cached program does not write."""
    name = "jax_persistent_cache_min_compile_time_secs"
    if not ON_GPU:
        compiles = request.node.get_closest_marker("compiles")
        jax.config.update(name, math.inf if compiles else CPU_SETTINGS[name])


@pytest.fixture(autouse=True)
def _room_for_compiled_programs():
    """A cached CPU program keeps hundreds of memory maps. XLA crashes at Linux's 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


# `make test` still runs the reference on the recorded cases.
@pytest.fixture(params=[pytest.param("reference", marks=pytest.mark.slow), "xla", "pallas"])
def backend(request):
    return request.param
