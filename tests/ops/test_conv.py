import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized

import recurrent_jax as rj
from tests import oracles
from tests.support import (
    BACKENDS,
    BF16,
    CHECKPOINTED,
    DECODES,
    F16,
    F32,
    assert_close,
    check_pool_op,
    jitted,
    normal,
)


class DenseTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(backend=BACKENDS, time=(1, 37))
    def test_matches_formula(self, backend, time):
        rng = np.random.default_rng(0)
        x, state = normal(rng, 2, time, 24), normal(rng, 2, 3, 24)
        weight, bias = normal(rng, 24, 4), normal(rng, 24)
        options = {"bias": bias, "activation": "silu"}

        y, final = self.variant(
            lambda x, state: rj.causal_conv(
                x, weight, initial_state=state, backend=backend, **options
            )
        )(x, state)

        for i in range(2):
            expected, history = oracles.conv(x[i], weight, state[i], **options)
            assert_close(y[i], expected)
            chex.assert_trees_all_equal(np.asarray(final[i]), history.astype(F32))


def test_dense_starts_from_zeros(backend):
    weight = np.array([[1, 10, 100, 1000]], F32)
    y, state = rj.causal_conv(np.array([[[4], [5]]], F32), weight, backend=backend)
    assert y.ravel().tolist() == [4000, 5400]
    assert state.ravel().tolist() == [0, 4, 5]


@pytest.mark.covering("channels", backend=["xla", "pallas"])
@pytest.mark.covering("op", "backend")
@pytest.mark.parametrize(
    ("op", "requests"), [(rj.conv_prefill, CHECKPOINTED), (rj.conv_decode, DECODES)]
)
@pytest.mark.parametrize(
    ("channels", "taps", "history", "dtype", "pool_dtype", "activation"),
    [
        pytest.param(300, 4, 3, BF16, BF16, "silu", marks=pytest.mark.slow),
        (7, 2, 4, F32, F32, None),
        pytest.param(64, 7, 6, F16, F32, "silu", marks=pytest.mark.slow),
        pytest.param(80, 5, 10, F32, BF16, None, marks=pytest.mark.slow),
    ],
)
def test_pool_ops(backend, op, requests, channels, taps, history, dtype, pool_dtype, activation):
    rng = np.random.default_rng(1)
    weight = normal(rng, channels, taps, dtype=dtype)
    options = {"bias": normal(rng, channels) if activation else None, "activation": activation}
    call = jitted(op, backend=backend, **options)
    check_pool_op(
        lambda tokens, pool, plan: call(tokens["x"], weight, pool, plan),
        lambda tokens, state: oracles.conv(tokens["x"], weight, state, **options),
        requests,
        {"x": normal(rng, sum(requests.lengths), channels, dtype=dtype)},
        normal(rng, 10, history, channels, dtype=pool_dtype),
        min(dtype, pool_dtype, key=lambda t: t.itemsize),
    )


def test_gradient_of_a_sum_is_the_sum_of_taps(backend):
    weight = np.array([[1, 10, 100, 1000]], F32)
    grad = jax.grad(lambda x: rj.causal_conv(x, weight, backend=backend)[0].sum())
    assert grad(np.ones((1, 5, 1), F32)).ravel().tolist() == [1111, 1111, 1110, 1100, 1000]
