"""The benchmark's workloads: right at full size, and the same on every run."""

import jax
import pytest

import recurrent_jax as rj
from benchmarks.accuracy import distance
from benchmarks.workloads import Builder, workloads
from tests.support import BF16, TOLERANCE

pytestmark = pytest.mark.gpu

WORKLOADS = workloads(Builder())


@pytest.mark.parametrize("name", WORKLOADS)
def test_matches_the_reference_on_every_run(name):
    call = WORKLOADS[name]
    arguments = call.draw()
    ((_, backend),) = rj.backends_of(call.function(), *arguments)
    assert backend in ("pallas", "triton")
    run = jax.jit(call.function())
    first = run(*arguments)
    assert distance(first, jax.jit(call.function("reference"))(*arguments)) <= TOLERANCE[BF16]
    for _ in range(20):
        assert distance(run(*arguments), first) == 0
