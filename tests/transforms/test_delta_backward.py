"""The delta rule's backward kernels, against autodiff of the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests.layers.stepping import quick_jit
from tests.ops.test_delta import GATES, operands
from tests.support import BF16, F16, F32, TOLERANCE, distance, normal, pad_rows, same_bits

pytestmark = pytest.mark.transforms

slow = pytest.mark.slow
LENGTHS = (70, 0, 2, 17)
PLAN = rj.plan_batch(LENGTHS, capacity=rj.Capacity(tokens=96, requests=5))


def documents(gate, dtype, key_dim=16, value_dim=16, heads=2, key_heads=1):
    """Packed arrays with NaN in their padding, and the results' cotangents."""
    rng, sizes = np.random.default_rng(0), {"key_dim": key_dim, "value_dim": value_dim}
    tokens, params = operands(
        rng, gate, sum(LENGTHS), heads=heads, key_heads=key_heads, **sizes, dtype=dtype
    )
    state, d_state = normal(rng, 2, 5, heads, value_dim, key_dim)
    d_output = pad_rows(normal(rng, *tokens["v"].shape, dtype=dtype), 96)
    arrays = {name: pad_rows(x, 96) for name, x in tokens.items()} | params
    return arrays | {"initial_state": state}, (d_output, d_state)


def puller(backend, op=rj.packed_delta_rule, **options):
    def pull(arrays, cotangents):
        return jax.vjp(lambda x: op(**x, **options, backend=backend), arrays)[1](cotangents)[0]

    return pull


def check(arrays, cotangents, **options):
    pull = puller("pallas", plan=PLAN, **options)
    assert "delta_reverse" in str(jax.make_jaxpr(pull)(arrays, cotangents))
    got = quick_jit(pull)(arrays, cotangents)
    wide = jax.tree.map(lambda x: np.nan_to_num(x.astype(F32)), (arrays, cotangents))
    expected = quick_jit(puller("reference", plan=PLAN, **options))(*wide)
    errors = {name: distance(got[name][None], expected[name][None]) for name in arrays}
    assert all(np.isfinite(x).all() for x in expected.values())
    assert max(errors.values()) <= TOLERANCE[arrays["v"].dtype], errors
    for name, x in got.items():
        assert x.dtype == arrays[name].dtype
        assert len(x) != 96 or not x[sum(LENGTHS) :].any()
    assert same_bits(got["initial_state"][1::3], cotangents[1][1::3])  # The empty requests.
