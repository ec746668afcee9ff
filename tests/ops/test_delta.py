import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized

import recurrent_jax as rj
from tests import oracles
from tests.delta import GATES, check, operands
from tests.support import (
    BACKENDS,
    BF16,
    CHECKPOINTED,
    DECODES,
    F16,
    F32,
    MIXED,
    assert_close,
    cases,
    distance,
    jitted,
    normal,
)

slow = pytest.mark.slow


@slow
class DenseTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(backend=BACKENDS, gate=("kda", "gdn"))
    def test_matches_formula(self, backend, gate):
        rng = np.random.default_rng(0)
        tokens, params = operands(rng, gate, 2, 77)
        state = normal(rng, 2, 4, 16, 32)

        o, final = self.variant(
            lambda tokens, state: rj.delta_rule(
                **tokens, **params, initial_state=state, backend=backend
            )
        )(tokens, state)

        for i in range(2):
            own = {name: x[i] for name, x in tokens.items()}
            expected = oracles.delta_rule(**own, **params, state=state[i])
            assert_close(o[i], expected[0])
            assert_close(final[i], expected[1])


@pytest.mark.covering("op", "heads", backend=["pallas"])
@pytest.mark.covering("op", "gate", backend=["pallas"])
@pytest.mark.covering("heads", backend=["xla"])
@pytest.mark.covering("gate", "backend")
@pytest.mark.covering("op", "backend")
@pytest.mark.parametrize(
    ("op", "requests"),
    [
        (rj.delta_rule_prefill, CHECKPOINTED),
        (rj.delta_rule_decode, DECODES),
    ],
    ids=["prefill", "decode"],
)
@pytest.mark.parametrize("gate", cases(GATES, fast=["bounded"]))
@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim", "dtype", "pool_dtype"),
    [
        (1, 2, 128, 128, BF16, F32),
        pytest.param(2, 6, 80, 24, F32, F32, marks=slow),
        pytest.param(2, 2, 96, 192, F16, F32, marks=slow),
        pytest.param(1, 3, 256, 5, BF16, BF16, marks=slow),
    ],
)
def test_pool_ops(
    backend, op, requests, gate, key_heads, heads, key_dim, value_dim, dtype, pool_dtype
):
    rng = np.random.default_rng(1)
    sizes = {"key_heads": key_heads, "heads": heads, "key_dim": key_dim, "value_dim": value_dim}
    tokens, params = operands(rng, gate, sum(requests.lengths), **sizes, dtype=dtype)
    pool = normal(rng, 10, heads, value_dim, key_dim, dtype=pool_dtype)
    check(op, backend, requests, tokens, params, pool, **GATES[gate])


@pytest.mark.covering("form", "backend")
@pytest.mark.covering("form", "op", backend=["pallas"])
@pytest.mark.parametrize(
    ("op", "requests"), [(rj.delta_rule_prefill, MIXED), (rj.delta_rule_decode, DECODES)]
)
@pytest.mark.parametrize("form", ["activated", "negative eigenvalues"])
@pytest.mark.slow
def test_options(backend, op, requests, form):
    rng = np.random.default_rng(2)
    tokens, _ = operands(rng, "kda" if form == "activated" else "gdn", sum(requests.lengths))
    options = {"negative_eigenvalues": True, "scale": 3.0}
    if form == "activated":
        tokens |= {"k": tokens["k"] / 8, "gate": -np.abs(tokens["gate"]) / 9}
        tokens["beta"] = oracles.sigmoid(tokens["beta"])
        options = {"normalize_qk": False, "activate_gate": False, "activate_beta": False}
    check(op, backend, requests, tokens, {}, normal(rng, 10, 4, 16, 32), **options)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("raw_gate", [-30, 30])
@pytest.mark.slow
def test_large_values_and_extreme_gates(backend, gate, raw_gate):
    tokens, _ = operands(np.random.default_rng(3), gate, 1, 70, dtype=BF16)
    tokens["gate"][:] = raw_gate
    for name, factor in (("v", 2.0**50), ("k", 2.0**-9), ("q", 2.0**20)):
        tokens[name] = (tokens[name] * factor).astype(BF16)
    o, state = jitted(rj.delta_rule, backend=backend, **GATES[gate])(**tokens)
    own = {name: x[0] for name, x in tokens.items()}
    expected = oracles.delta_rule(**own, state=np.zeros((4, 16, 32)), **GATES[gate])
    assert_close(o[0], expected[0], BF16)
    assert_close(state[0], expected[1], BF16)


def test_near_reflections_of_one_key_stay_accurate_in_float32(backend):
    """The manual's way round the 16-bit kernel's limit."""
    rng = np.random.default_rng(5)
    k, v = np.tile(normal(rng, 1, 1, 32), (256, 1, 1)), normal(rng, 256, 1, 16)
    arrays = [x.astype(F32) for x in (k, k, v, np.full((256, 1), -12), np.full((256, 1), 6))]
    o, _ = rj.delta_rule(*(x[None] for x in arrays), negative_eigenvalues=True, backend=backend)
    expected, _ = oracles.delta_rule(*arrays, np.zeros((1, 16, 32)), negative_eigenvalues=True)
    assert distance(o[0], expected) < 1e-3  # float32 rounding adds up too.


@slow
@pytest.mark.covering
@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("gate", ["bounded", "gdn"])
def test_dense_gradients_match_the_reference(backend, gate):
    rng = np.random.default_rng(4)
    tokens, params = operands(rng, gate, 1, 70)
    arrays = tokens | params | {"initial_state": normal(rng, 1, 4, 16, 32)}

    def gradients(backend):
        def loss(arrays):
            o, state = rj.delta_rule(**arrays, **GATES[gate], backend=backend)
            return (o**2).sum() + state.sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss))(arrays))

    for got, expected in zip(gradients(backend), gradients("reference"), strict=True):
        assert_close(got[None], expected[None])
