"""The backward kernels of all but the delta rule, where the shared cases do not reach."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks import accuracy
from benchmarks.offline import L4, tracing_for
from benchmarks.workloads import Builder
from pallas_kernels.common.versions import equations
from tests import ssd
from tests.layers.stepping import quick_jit
from tests.support import BF16, F16, F32, TOLERANCE, assert_close, cases, normal, only, pad_rows
from tests.transforms.cases import CASES, assert_trees_close, launches, loss_of

pytestmark = pytest.mark.transforms


def gradients(op, arrays, backend):
    loss = loss_of(lambda arrays: jax.tree.leaves(op(**arrays, backend=backend)))
    return quick_jit(jax.grad(loss))(arrays)


def check(op, arrays, dtype):
    wide = {name: x.astype(F32) for name, x in arrays.items()}
    assert_trees_close(gradients(op, arrays, "pallas"), gradients(op, wide, "reference"), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F16, F32])
def test_ssd_with_several_tiles_and_slices_and_clamped_steps(dtype):
    rng = np.random.default_rng(0)
    tokens, params = ssd.operands(rng, 1, 70, heads=2, dim=80, groups=1, state=136, dtype=dtype)
    del tokens["z"]
    op = functools.partial(rj.ssd, dt_softplus=True, dt_limit=(0.05, 0.3))
    check(op, tokens | params | {"D": normal(rng, 2, 80)}, dtype)


@pytest.mark.mosaic
@pytest.mark.parametrize(
    ("lengths", "heads", "dims", "skip"),
    [
        pytest.param((70, 0, 3), (2, 1), (64, 64), (2,), marks=pytest.mark.slow),
        *only(
            pytest.mark.gpu,
            ((700, 0, 1, 64, 129), (16, 2), (64, 128), (16,)),
            ((700, 0, 1, 64, 129), (3, 3), (128, 128), (3, 128)),
            ((9,) * 150, (6, 2), (192, 64), None),
        ),
    ],
)
def test_ssd_on_hopper(lengths, heads, dims, skip):
    """The padding holds NaN. Without D there is a z."""
    rng, used = np.random.default_rng(0), sum(lengths)
    sizes = dict(zip(("heads", "groups", "dim", "state"), (*heads, *dims), strict=True))
    tokens, params = ssd.operands(rng, used, **sizes, dtype=BF16)
    del (tokens if skip else params)["z" if skip else "D"]
    arrays = {name: pad_rows(x, used + 7) for name, x in tokens.items()} | params
    arrays |= {"D": normal(rng, *skip)} if skip else {}
    arrays["initial_state"] = normal(rng, len(lengths), heads[0], *dims)
    plan = rj.plan_batch(lengths, capacity=rj.Capacity(tokens=used + 7, requests=len(lengths)))
    op = functools.partial(rj.packed_ssd, plan=plan, dt_softplus=True)
    gradient = jax.grad(lambda x: op(**x, backend="mosaic")[1].sum())
    assert "hopper_ssd_gradients" in str(jax.make_jaxpr(gradient)(arrays))
    wide = {name: np.nan_to_num(x.astype(F32)) for name, x in arrays.items()}
    assert_trees_close(gradients(op, arrays, "mosaic"), gradients(op, wide, "xla"), BF16)


@pytest.mark.parametrize(
    ("taps", "channels", "activation", "dtype"),
    [(4, 520, "silu", F32), *only(pytest.mark.slow, (2, 1, None, F32), (7, 9, "silu", BF16))],
)
def test_conv_over_several_tiles(taps, channels, activation, dtype):
    """Requests start and end on either side of a tile's edge. Others are empty, or short."""
    rng, lengths = np.random.default_rng(0), [0, 128, 1, 254, 0, 2, 125, 133]
    plan = rj.plan_batch(lengths, capacity=rj.Capacity(tokens=790, requests=10))
    arrays = {
        "x": pad_rows(normal(rng, sum(lengths), channels, dtype=dtype), 790),
        "weight": normal(rng, channels, taps),
        "initial_state": normal(rng, 10, taps - 1, channels, dtype=dtype),
    }
    op = functools.partial(rj.packed_conv, plan=plan, activation=activation)
    got = gradients(op, arrays, "pallas")
    expected = gradients(op, {name: x.astype(F32) for name, x in arrays.items()}, "reference")
    for name in arrays:
        assert_close(got[name], expected[name], dtype)
    assert not got["x"][sum(lengths) :].any()


def test_an_infinite_last_token_reaches_only_the_last_taps_gradient():
    x = jnp.array([1, 2, np.inf]).reshape(1, 3, 1)
    d_w = jax.grad(lambda w: rj.causal_conv(x, w, backend="pallas")[0].sum())(jnp.ones((1, 3)))
    assert d_w.ravel().tolist() == [1, 3, np.inf]


def test_the_convs_gradient_holds_nothing_that_is_quadratic_in_the_batch():
    def largest(batch):
        x, weight = (jax.ShapeDtypeStruct(shape, F32) for shape in ((batch, 16, 8), (8, 4)))
        gradient = jax.grad(lambda w, x: rj.causal_conv(x, w, backend="pallas")[0].sum())
        program = equations(jax.make_jaxpr(gradient)(weight, x))
        return max(math.prod(v.aval.shape) for equation in program for v in equation.outvars)

    assert largest(1024) <= 8 * largest(128)


@pytest.mark.parametrize(
    ("shape", "options", "dtype"),
    [
        ((301, 200), {"group_size": 100, "eps": 0}, F32),
        *only(
            pytest.mark.slow,
            ((3, 7, 4, 128), {"activation": "sigmoid", "norm_before_gate": True}, BF16),
            ((3000,), {"activation": "sigmoid"}, F16),
        ),
    ],
)
def test_norm_over_several_tiles(shape, options, dtype):
    x, gate = normal(np.random.default_rng(0), 2, *shape, dtype=dtype)
    arrays = {"x": x, "gate": 5 * gate, "weight": normal(np.random.default_rng(1), shape[-1])}
    check(functools.partial(rj.gated_rms_norm, **options), arrays, dtype)


@pytest.mark.parametrize("name", cases(["conv", "packed conv", "norm"], fast=["norm"]))
def test_conv_and_norm_keep_every_mode_of_derivative(name):
    case = CASES[name]()
    key = next(iter(case.tokens))

    def derivatives(backend):
        def loss(factors):
            scaled = {
                key: factors[0] * case.arrays[key],
                "weight": factors[1] * case.arrays["weight"],
            }
            return loss_of(case.on(backend))(case.arrays | scaled)

        def linearized(x):
            return jax.linear_transpose(jax.linearize(loss, x)[1], x)(1.0)

        modes = jax.jacfwd(loss), linearized, jax.hessian(loss), jax.jacrev(jax.grad(loss))
        modes += (jax.jacrev(jax.jacfwd(loss)),)
        return quick_jit(lambda x: [mode(x) for mode in modes])(jnp.array([1.0, 0.5]))

    case.tokens[key][...] = np.nan_to_num(case.tokens[key])  # The factor's gradient sums all rows.
    assert_trees_close(derivatives("pallas"), derivatives("reference"))


@pytest.mark.parametrize("name", ["conv", "packed conv", "norm"])
def test_conv_and_norm_have_a_backward_kernel_and_keep_only_their_inputs(name):
    case = CASES[name]()
    assert launches(jax.grad(loss_of(case.on("pallas"))), case.arrays) == (2, 0)
    kept = jax.eval_shape(lambda x: jax.vjp(case.on("pallas"), x)[1], case.arrays)
    floats = sum(x.size for x in jax.tree.leaves(kept) if x.dtype == F32)
    assert floats == sum(x.size for x in case.arrays.values())


def test_ssd_with_a_state_that_grows():
    """With Δ = A = −1, the second output is −e·x₀ − x₁."""
    x = jnp.ones((1, 2, 1, 1))
    op = functools.partial(rj.ssd, dt_limit=(-np.inf, np.inf), backend="pallas")
    d_x = quick_jit(jax.grad(lambda v: op(v, -x[..., 0], -jnp.ones(1), x, x)[0][0, 1, 0, 0]))(x)
    assert d_x.ravel().tolist() == pytest.approx([-np.e, -1], rel=1e-5)


@pytest.mark.slow
def test_attention_with_heads_too_wide_for_one_kernel_of_keys():
    rng, sizes = np.random.default_rng(0), {"q": (3, 192), "k": (1, 192), "v": (1, 96)}
    arrays = {name: normal(rng, 1, 150, *size, dtype=BF16) for name, size in sizes.items()}
    check(functools.partial(rj.attention, causal=False, window=70), arrays, BF16)


@pytest.mark.slow
def test_nan_behind_the_window_reaches_no_gradient():
    rng, op = np.random.default_rng(0), functools.partial(rj.attention, window=8)
    q, (k, v) = normal(rng, 1, 2, 1, 8), normal(rng, 2, 1, 40, 1, 8)
    expected = gradients(op, {"q": q, "k": k, "v": v}, "reference")
    k[:, :31] = v[:, :31] = np.nan
    assert_trees_close(gradients(op, {"q": q, "k": k, "v": v}, "pallas"), expected)


@pytest.mark.usefixtures("as_if_triton")
def test_a_gradient_whose_tiles_do_not_fit_warns_and_takes_xla():
    x = jax.ShapeDtypeStruct((1, 32, 1, 512), F32)
    with tracing_for(L4), pytest.warns(rj.FallbackWarning, match="no backward tile") as caught:
        program = str(jax.make_jaxpr(jax.grad(lambda x: rj.attention(x, x, x).sum()))(x))
    assert {w.filename for w in caught if w.category is rj.FallbackWarning} == {__file__}
    assert "attention_online" in program
    assert "attention_key_gradients" not in program


@pytest.mark.gpu
def test_128k_tokens_train_through_ssd():
    """The last tokens' gradients depend on the others only through the state that those leave."""
    make, cut = Builder(), 2**17 - 512
    call = make.backward(make.ssd([2**17]))
    _, arrays = call.draw()

    @functools.partial(jax.jit, static_argnames="backend")
    def pull(arrays, backend, **state):
        return call.op(**arrays, **call.options, **state, backend=backend)[1]

    @jax.jit
    def state_at_cut(arrays):
        head = {n: x[:, :cut] if x.ndim > 1 else x for n, x in arrays.items() if n != "cotangent"}
        return rj.ssd(**head, dt_softplus=True)[1]

    got = pull(arrays, "auto")
    assert all(jnp.isfinite(x).all() for x in got.values())
    tail = {name: x[:, cut:] if x.ndim > 1 else x for name, x in arrays.items()}
    expected = pull(tail, "reference", initial_state=state_at_cut(arrays))
    for name in ("x", "dt", "B", "C"):
        assert accuracy.distance(got[name][0, cut:], expected[name][0]) <= TOLERANCE[BF16], name
