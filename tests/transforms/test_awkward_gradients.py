"""Gradients under strong decays, and under JAX's strict promotion rules."""

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from tests.layers.stepping import quick_jit
from tests.support import BF16, F32, normal, only
from tests.transforms.cases import CASES, PACKED, assert_trees_close, loss_of

pytestmark = pytest.mark.transforms

TIME = 70  # A whole chunk, and one that ends in padding.


def check_decays(run, *decays):
    """`run(backend, *decays)` gives the output and the final state."""
    got, expected = (
        quick_jit(jax.grad(loss_of(lambda x, b=backend: run(b, *x))))(decays)
        for backend in ("xla", "reference")
    )
    assert all(x.any() for x in expected)
    assert_trees_close(got, expected)


@pytest.mark.parametrize("channels", [(), (8,)], ids=["gdn", "kda"])
@pytest.mark.parametrize("open_gates", [False, True], ids=["closed", "closed and open"])
def test_a_strong_decay_keeps_the_gates_small_gradient(channels, open_gates):
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, 3, 1, TIME, 2, 8)
    gate, beta = 16 + normal(rng, 1, TIME, 2, *channels) / 4, normal(rng, 1, TIME, 2)
    if open_gates:  # They decay by nothing, and their gradient is small through the softplus.
        gate[:, 1::2] *= -1
    check_decays(lambda b, gate: rj.delta_rule(q, k, v, gate, beta, backend=b), gate)


def test_a_strong_decay_keeps_the_small_gradient_of_ssds_rates():
    rng = np.random.default_rng(0)
    x, B, C = normal(rng, 3, 1, TIME, 2, 8)
    dt = 1 + normal(rng, 1, TIME, 2) / 20
    check_decays(lambda b, A: rj.ssd(x, dt, A, B, C, backend=b), np.array([-12, -14], F32))


# These are differentiated through another formula than the one that runs.
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *only(pytest.mark.slow, *((name, "xla") for name in PACKED)),
        *((name, "pallas") for name in ("conv", "packed conv", "norm")),
    ],
)
def test_strict_promotion_rules_change_no_gradient(name, backend):
    case = CASES[name]()
    narrow = case.arrays | {key: x.astype(BF16) for key, x in case.tokens.items()}
    gradient = jax.grad(loss_of(lambda x: [y.astype(F32) for y in case.on(backend)(x)]))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = jax.jit(gradient).lower(narrow).as_text()
    assert strict == jax.jit(gradient).lower(narrow).as_text()
