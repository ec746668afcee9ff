import jax
import pytest


@pytest.fixture
def on_cpu():
    """Ops choose their backends for the default device, and the meshes are of CPUs."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
