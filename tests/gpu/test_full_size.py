"""The benchmark's workloads: right at full size, and the same on every run."""

import jax
import pytest

import recurrent_jax as rj
from benchmarks.accuracy import distance
from benchmarks.lengths import LENGTHS
from benchmarks.workloads import Builder, workloads

pytestmark = pytest.mark.gpu

MAKE = Builder()
WORKLOADS = workloads(MAKE) | {
    "checkpoints/conv": MAKE.conv(LENGTHS["ragged"], checkpoints=True),
    "checkpoints/ssd": MAKE.ssd([16000, 300], checkpoints=True),
    "checkpoints/kda": MAKE.delta([16000], checkpoints=True),
    "checkpoints/kda-softplus": MAKE.delta([16000], "softplus", checkpoints=True),
    "checkpoints/kda-ragged": MAKE.delta(LENGTHS["ragged"], checkpoints=True),
    "checkpoints/gdn": MAKE.delta(LENGTHS["ragged"], "scalar", checkpoints=True),
    "checkpoints/gdn-long": MAKE.delta([16000], "scalar", checkpoints=True),
    "kda_prefill/3x5k": MAKE.delta([5000] * 3),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_matches_the_reference_on_every_run(name):
    call = WORKLOADS[name]
    arguments = call.draw()
    ((_, backend),) = rj.backends_of(call.function(), *arguments)
    assert backend in ("pallas", "triton")
    run = jax.jit(call.function())
    first = run(*arguments)
    assert distance(first, jax.jit(call.function("reference"))(*arguments)) <= 1e-2
    for _ in range(20):
        assert distance(run(*arguments), first) == 0
