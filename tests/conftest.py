import os

# Test processes share one GPU, so each gives memory back as soon as it is free.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest

from benchmarks import offline
from tests.support import ON_GPU


def pytest_addoption(parser):
    parser.addoption(
        "--require-compiler", action="store_true", help="fail, not skip, without the CUDA compiler"
    )


def pytest_collection_modifyitems(config, items):
    for item in items:
        if not ON_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("compiles") and (reason := offline.obstacle()):
            if config.getoption("--require-compiler"):
                raise pytest.UsageError(reason)
            item.add_marker(pytest.mark.skip(reason=reason))


# `make test` still runs the reference on the recorded cases and the dense suites.
@pytest.fixture(params=[pytest.param("reference", marks=pytest.mark.slow), "xla", "pallas"])
def backend(request):
    return request.param
