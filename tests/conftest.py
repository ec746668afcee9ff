import os

# Test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest

from tests.support import ON_GPU


def pytest_collection_modifyitems(items):
    for item in items:
        if not ON_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(params=["reference", "xla", "pallas"])
def backend(request):
    return request.param
