"""The delta rule's backward kernels, against autodiff of the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks import accuracy
from benchmarks.workloads import Builder
from tests.delta import GATES, operands
from tests.layers.stepping import quick_jit
from tests.support import BF16, F16, F32, TOLERANCE, distance, normal, only, pad_rows, same_bits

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


def puller(backend, **options):
    def pull(arrays, cotangents):
        def run(arrays):
            return rj.packed_delta_rule(**arrays, **options, backend=backend)

        return jax.vjp(run, arrays)[1](cotangents)[0]

    return pull


def check(arrays, cotangents, backend="pallas", **options):
    pull = puller(backend, plan=PLAN, **options)
    kernel = {"pallas": "delta_key_gradient", "mosaic": "hopper_delta_gradients"}[backend]
    assert kernel in str(jax.make_jaxpr(pull)(arrays, cotangents))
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


@pytest.mark.parametrize(
    ("gate", "dtype", "sizes"),
    [
        ("bounded", BF16, {"key_dim": 80}),
        pytest.param("kda", F16, {"key_dim": 136, "value_dim": 5}, marks=slow),
        pytest.param("gdn", BF16, {"key_dim": 80, "value_dim": 136}, marks=slow),
        pytest.param("gdn", F16, {"heads": 6, "key_heads": 2}, marks=slow),
    ],
)
def test_16_bit_tiles_on_shapes_that_do_not_fill_them(gate, dtype, sizes):
    check(*documents(gate, dtype, **sizes), **GATES[gate])


WIDE = {"key_dim": 128, "value_dim": 128}


@slow
@pytest.mark.mosaic
@pytest.mark.parametrize(
    ("gate", "heads", "key_heads"),
    [
        ("bounded", 1, 1),
        ("kda", 2, 2),
        ("gdn", 4, 1),
        *only(
            pytest.mark.gpu, ("bounded", 40, 40), ("kda", 40, 40), ("gdn", 3, 3), ("gdn", 120, 40)
        ),
    ],
)
def test_the_hopper_kernel(gate, heads, key_heads):
    sizes = WIDE | {"heads": heads, "key_heads": key_heads}
    check(*documents(gate, BF16, **sizes), "mosaic", **GATES[gate])


@slow
@pytest.mark.mosaic
@pytest.mark.parametrize(
    ("gate", "heads", "takes"), [("gdn", 8, True), ("gdn", 9, False), ("bounded", 2, False)]
)
def test_the_hopper_kernel_leaves_long_sums_over_a_shared_key_to_pallas(gate, heads, takes):
    pull = puller("mosaic", plan=PLAN, **GATES[gate])
    program = str(jax.make_jaxpr(pull)(*documents(gate, BF16, **WIDE, heads=heads)))
    assert ("hopper_delta_gradients" in program) == takes
    assert ("delta_key_gradient" in program) != takes


@pytest.mark.gpu
@pytest.mark.mosaic
@pytest.mark.parametrize("gate", ["bounded", "softplus", "scalar"])
def test_the_hopper_kernel_on_fewer_tokens_than_a_block(gate):
    call = Builder().backward(Builder().delta([5] * 2, gate))
    got, expected = (call.compile(backend)(*call.draw()) for backend in ("mosaic", "reference"))
    assert accuracy.distance(got, expected) <= TOLERANCE[BF16]


ON_BOTH = pytest.mark.parametrize(
    ("backend", "sizes"),
    [
        ("pallas", {"key_dim": 16}),
        pytest.param(
            "mosaic", WIDE | {"key_heads": 2}, marks=[pytest.mark.mosaic, pytest.mark.gpu]
        ),
    ],
)


@slow
@ON_BOTH
@pytest.mark.parametrize("size", [1e8, 1e-8])
def test_a_saturated_bounded_gate_takes_any_cotangents(backend, sizes, size):
    arrays, cotangents = documents("bounded", BF16, **sizes)
    is_saturated = np.arange(sizes["key_dim"]) % 2 == 0
    arrays["dt_bias"] = np.where(is_saturated, 30, arrays["dt_bias"]).astype(F32)
    scaled = tuple((size * x).astype(x.dtype) for x in cotangents)
    check(arrays, scaled, backend, lower_bound=-5.0)


@slow
@ON_BOTH
@pytest.mark.parametrize("gate", GATES)
def test_a_fast_decay_keeps_its_small_gradient(backend, sizes, gate):
    """Terms that do not decay are far larger, so it is lost if they are left to cancel."""
    arrays, cotangents = documents(gate, BF16, **sizes)
    del arrays["A_log"], arrays["dt_bias"]
    arrays["gate"] = (arrays["gate"] / 4 + (3 if gate == "bounded" else 12)).astype(BF16)
    check(arrays, cotangents, backend, **GATES[gate])


@slow
@pytest.mark.parametrize("gate", ["kda", "gdn"])
def test_activated_operands_with_no_write_and_no_memory(gate):
    """β = 0 still has a gradient, and g = −∞ must not give NaN."""
    arrays, cotangents = documents(gate, F32, key_dim=40, value_dim=40)
    del arrays["A_log"], arrays["dt_bias"]
    arrays |= {"k": arrays["k"] / 8, "gate": -abs(arrays["gate"]) / 4}
    arrays["beta"] = np.clip(arrays["beta"], 0, 1)
    arrays["gate"][40] = -np.inf
    check(arrays, cotangents, normalize_qk=False, activate_gate=False, activate_beta=False)


@pytest.mark.gpu
@pytest.mark.mosaic
def test_the_hopper_kernel_takes_an_activated_gate_of_any_decay():
    arrays, cotangents = documents("kda", BF16, **WIDE, key_heads=2)
    del arrays["A_log"], arrays["dt_bias"]
    arrays["gate"] = -np.exp(3 * arrays["gate"].astype(F32) - 2).astype(BF16)
    arrays["gate"][40] = -np.inf
    check(arrays, cotangents, "mosaic", activate_gate=False)


@pytest.mark.gpu
def test_128k_tokens_train_through_one_kda_op():
    """A decay forgets, so the last tokens' gradients are those of a short sequence."""
    call = Builder().backward(Builder().delta([2**17]))
    _, arrays = call.draw()
    arrays["dt_bias"] = abs(arrays["dt_bias"])
    tail = {name: x[:, -512:] if x.ndim > 2 else x for name, x in arrays.items()}
    (_, got), (_, expected) = (
        jax.jit(call.function(backend))({}, x)
        for backend, x in (("auto", arrays), ("reference", tail))
    )
    assert all(jnp.isfinite(x).all() for x in got)
    got, expected = ([x[0, -256:] for x in xs if x.shape[1] >= 512] for xs in (got, expected))
    assert len(got) == 6  # The output, and the gradients of q, k, v, the gate and β.
    assert accuracy.distance(got, expected) <= TOLERANCE[BF16]
