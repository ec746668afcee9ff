import chex
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import recurrent_jax as rj
from tests import oracles
from tests.ssd import operands
from tests.support import BACKENDS, BF16, F32, assert_close, jitted, normal, row_slices

HALF = np.full((1, 3, 1), np.log(0.5), F32)
ONE_TWO_THREE, INITIAL = np.arange(1, 4, dtype=F32), np.array([10, 20], F32)


@pytest.fixture(params=[*BACKENDS, pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


class ExampleTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(backend=BACKENDS)
    def test_ids_restart_the_state(self, backend):
        states, initial = ONE_TWO_THREE[:, None, None], INITIAL[:, None, None]
        call = self.variant(
            lambda ids: rj.ssd_state_passing(
                states, HALF, ids, initial_state=initial, backend=backend
            )
        )
        for ids, expected in (
            ([0, 0, 1], [6, 5, 13]),
            ([1, 1, 0], [11, 7.5, 8]),
            ([0, 1, 0], [6, 12, 8]),
            ([0, -1, -1], [6, 0, 0]),
        ):
            chex.assert_trees_all_close(call(np.array(ids)).ravel(), np.array(expected, F32))


def test_traced_ids_past_the_initial_states_give_nan(backend):
    call = jitted(rj.ssd_state_passing, backend=backend)
    ids = np.array([1, 2, 2**31 - 1], np.int32)
    out = call(ONE_TWO_THREE[:, None, None], HALF, ids, initial_state=INITIAL[:, None, None])
    np.testing.assert_allclose(out.ravel(), [11, np.nan, np.nan], rtol=1e-6)


def test_rounding_the_output_does_not_feed_back(backend):
    states, sums = np.ones((1000, 1, 3), BF16), np.zeros((1, 1000, 2), F32)
    out = rj.ssd_state_passing(states, sums, [0] * 1000, backend=backend)
    assert out.dtype == BF16
    assert out[-1].tolist() == [[1000] * 3]


@pytest.mark.parametrize("out_dtype", [F32, BF16])
def test_planned_chunks_give_the_final_states(backend, out_dtype):
    rng = np.random.default_rng(0)
    lengths, heads, dim, state = [13, 0, 10, 30], 4, 37, 40
    tokens, params = operands(rng, sum(lengths), dim=dim, state=state)
    tokens["dt"] = np.abs(tokens["dt"])
    initial = normal(rng, 4, heads, dim, state)
    capacity = rj.Capacity(tokens=64, requests=4)
    plan = rj.plan_chunks(lengths, computed=[5, 0, 0, 3], chunk_size=8, capacity=capacity)

    def scan(rows, state):
        return oracles.ssd(**{n: x[rows] for n, x in tokens.items()}, A=params["A"], state=state)[1]

    chunks = len(plan.seq_idx)
    states = np.full((chunks, heads, dim * state), np.nan, F32)
    sums = np.full((heads, chunks, 8), np.nan, F32)
    for c in np.flatnonzero(plan.seq_idx >= 0):
        rows = slice(*plan.cu_chunk_seqlens[c : c + 2])
        states[c] = scan(rows, np.zeros_like(initial[0])).reshape(heads, -1)
        sums[:, c, -1] = params["A"] * tokens["dt"][rows].sum(0)

    out = jitted(rj.ssd_state_passing, out_dtype=out_dtype, backend=backend)(
        states, sums, plan.seq_idx, initial_state=initial.reshape(4, heads, -1)
    )

    chex.assert_type(out, out_dtype)
    assert not jnp.any(out[plan.seq_idx < 0])
    for i, rows in enumerate(row_slices(lengths)):
        if lengths[i]:
            expected = scan(rows, initial[i]).reshape(heads, -1)
            assert_close(out[plan.last_chunk_indices[i]], expected, out_dtype)
