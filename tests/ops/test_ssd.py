import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized

import recurrent_jax as rj
from tests import oracles
from tests.ssd import check, operands
from tests.support import (
    BACKENDS,
    BF16,
    CHECKPOINTED,
    DECODES,
    F16,
    F32,
    MIXED,
    Requests,
    assert_close,
    cases,
    jitted,
    normal,
)


@pytest.mark.slow
class DenseTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(backend=BACKENDS, time=(1, 77))
    def test_matches_formula(self, backend, time):
        rng = np.random.default_rng(0)
        tokens, params = operands(rng, 2, time)
        state, params["dt_softplus"] = normal(rng, 2, 4, 16, 16), True

        y, final = self.variant(
            lambda tokens, state: rj.ssd(**tokens, **params, initial_state=state, backend=backend)
        )(tokens, state)

        for i in range(2):
            expected = oracles.ssd(**{n: x[i] for n, x in tokens.items()}, **params, state=state[i])
            assert_close(y[i], expected[0])
            assert_close(final[i], expected[1])


POOL_OPS = pytest.mark.parametrize(
    ("op", "requests"), [(rj.ssd_prefill, MIXED), (rj.ssd_decode, DECODES)]
)


@pytest.mark.covering("op", "heads", backend=["pallas"])
@pytest.mark.covering("heads", backend=["xla"])
@pytest.mark.covering("op", "backend")
@POOL_OPS
@pytest.mark.parametrize(
    ("heads", "dim", "groups", "state", "dtype", "pool_dtype"),
    [
        pytest.param(4, 64, 2, 128, BF16, F32, marks=pytest.mark.slow),
        (3, 80, 1, 24, F32, F32),
        pytest.param(2, 5, 2, 3, F16, F16, marks=pytest.mark.slow),
        pytest.param(2, 64, 1, 256, BF16, BF16, marks=pytest.mark.slow),
        pytest.param(2, 128, 1, 200, F32, F32, marks=pytest.mark.slow),
        pytest.param(2, 32, 1, 512, BF16, F32, marks=pytest.mark.slow),
        pytest.param(2, 96, 2, 64, F16, F32, marks=pytest.mark.slow),
    ],
)
def test_pool_ops(backend, op, requests, heads, dim, groups, state, dtype, pool_dtype):
    rng = np.random.default_rng(1)
    sizes = {"heads": heads, "dim": dim, "groups": groups, "state": state, "dtype": dtype}
    tokens, params = operands(rng, sum(requests.lengths), **sizes)
    pool = normal(rng, 10, heads, dim, state, dtype=pool_dtype)
    check(op, backend, requests, tokens, params, pool, dt_softplus=True)


@pytest.mark.covering("form", "backend")
@pytest.mark.covering("form", "op", backend=["pallas"])
@POOL_OPS
@pytest.mark.parametrize("form", cases(["bare", "limits and D per channel"], fast=["bare"]))
def test_options(backend, op, requests, form):
    rng = np.random.default_rng(2)
    tokens, params = operands(rng, sum(requests.lengths))
    del tokens["z"]
    if form == "bare":  # Half of dt is negative, and is clipped to 0.
        params, options = {"A": params["A"]}, {}
    else:
        params["D"], options = normal(rng, 4, 16), {"dt_softplus": True, "dt_limit": (0.05, 0.3)}
    check(op, backend, requests, tokens, params, normal(rng, 10, 4, 16, 16), **options)


def test_checkpoints(backend):
    rng = np.random.default_rng(5)
    tokens, params = operands(rng, sum(CHECKPOINTED.lengths))
    check(
        rj.ssd_prefill,
        backend,
        CHECKPOINTED,
        tokens,
        params,
        normal(rng, 10, 4, 16, 16),
        dt_softplus=True,
    )


def test_float16_inputs_may_have_a_large_product(backend):
    x, b = np.full((1, 4, 1, 1), 1000, F16), np.tile(np.array([1, 0], F16), (1, 4, 1, 1))
    _, state = rj.ssd(x, x[..., 0] / 10, -np.ones(1, F32), b / 128, b, backend=backend)
    assert state.ravel().tolist() == [781.25, 0]


@pytest.mark.parametrize(
    ("lengths", "checkpoints"),
    [
        ((2500, 0, 0), ()),
        ((3, 1700, 90), ((1, 1280 - 16, 0),)),
        ((1100, 1, 1300), ()),
        ((2500, 0, 0), ((0, 640, 1),)),
    ],
)
def test_long_requests_are_cut_into_pieces(lengths, checkpoints):
    rng = np.random.default_rng(3)
    capacity = rj.Capacity(tokens=2600, requests=4, slots=5, checkpoints=bool(checkpoints))
    requests = Requests(lengths, (7, 7, 0), (2, 4, 3), (2, 0, 3), capacity, checkpoints)
    state = 72 if checkpoints else 16  # The wider is scanned in two slices.
    tokens, params = operands(rng, sum(lengths), heads=2, groups=1, state=state)
    pool = normal(rng, 5, 2, 16, state)
    arguments = {n: np.resize(x, (2600, *x.shape[1:])) for n, x in tokens.items()} | params
    traced = jax.jit(jitted(rj.ssd_prefill, backend="pallas")).trace(
        **arguments, pool=pool, plan=requests.plan()
    )
    assert "ssd_summarise" in str(traced.jaxpr)
    check(rj.ssd_prefill, "pallas", requests, tokens, params, pool, dt_softplus=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_dense_gradients_match_the_reference(backend):
    rng = np.random.default_rng(4)
    tokens, params = operands(rng, 1, 70)
    arrays = tokens | params | {"initial_state": normal(rng, 1, 4, 16, 16)}

    def gradients(backend):
        def loss(arrays):
            y, state = rj.ssd(**arrays, dt_softplus=True, backend=backend)
            return (y**2).sum() + state.sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss))(arrays))

    for got, expected in zip(gradients(backend), gradients("reference"), strict=True):
        assert_close(got[None], expected[None])
