"""Inputs that are awkward but legal: every backend must stay as accurate as float32 arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests import oracles
from tests.support import BF16, F16, F32, assert_close, distance, jitted, normal, same_bits

slow = pytest.mark.slow
MOSAIC = pytest.param("mosaic", marks=[pytest.mark.mosaic, pytest.mark.gpu])
every_backend = pytest.mark.parametrize(
    "backend", [pytest.param("reference", marks=slow), "xla", "pallas", MOSAIC]
)
kernels = pytest.mark.parametrize("backend", [pytest.param("pallas", marks=slow), MOSAIC])
KEYS = 64  # The narrowest that `mosaic` takes.
GATES = {"gdn": {}, "kda": {"lower_bound": -5.0}}


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def _gradients(op, backend, arrays, options, cotangent):
    out, pull = jax.vjp(
        lambda x: jax.tree.leaves(op(**x, backend=backend, **dict(options)))[0], arrays
    )
    return pull(cotangent.astype(out.dtype))[0]


def gradient_errors(op, backend, arrays, cotangent, **options):
    """Each gradient's distance from that of `reference` on the same values in float32."""
    wide, options = {name: x.astype(F32) for name, x in arrays.items()}, tuple(options.items())
    got = _gradients(op, backend, arrays, options, cotangent)
    expected = _gradients(op, "reference", wide, options, cotangent.astype(F32))
    return {name: distance(got[name][None], expected[name][None]) for name in arrays}


def reflections(gate, form, time=256, noise=0.01, dim=KEYS):
    """Near-equal keys with β·|k|² close to 2 and hardly any decay, in one of three forms."""
    rng = np.random.default_rng(0)
    q, v = normal(rng, 2, 1, time, 1, dim)
    k = normal(rng, dim) + noise * normal(rng, 1, time, 1, dim)
    beta, options = 8.0, {"negative_eigenvalues": True}
    if form == "activated beta":
        beta, options = 1.99, {"activate_beta": False}
    if form == "long keys":
        k, options = 1.41 * k / np.linalg.norm(k, axis=-1, keepdims=True), {"normalize_qk": False}
    raw = np.full((1, time, 1, *[dim] * (gate == "kda")), -12.0)
    arrays = {"q": q, "k": k, "v": v, "gate": raw, "beta": np.full((1, time, 1), beta)}
    return {name: x.astype(BF16) for name, x in arrays.items()}, options | GATES[gate]


def check_delta_rule(backend, arrays, options, dtype, state=None):
    """Each token's output, and the final state, against float64."""
    first = {name: x[0] for name, x in arrays.items()}
    state = (
        np.zeros((1, *first["v"].shape[1:], first["k"].shape[-1]), F32) if state is None else state
    )
    got = jitted(rj.delta_rule, backend=backend, **options)(**arrays, initial_state=state)
    for ours, exact in zip(
        got, oracles.delta_rule(**first, state=state[0], **options), strict=True
    ):
        assert_close(ours[0], exact, dtype)


@every_backend
@pytest.mark.parametrize(
    ("gate", "form", "time", "noise"),
    [
        ("gdn", "negative eigenvalues", 256, 0.01),
        pytest.param("kda", "negative eigenvalues", 1024, 0.05, marks=slow),
        pytest.param("gdn", "activated beta", 1024, 0.3, marks=slow),
        pytest.param("gdn", "long keys", 256, 0.01, marks=slow),
    ],
)
def test_reflections_do_not_add_up_rounding(backend, gate, form, time, noise):
    if (backend, form) == ("mosaic", "long keys"):
        pytest.skip("`mosaic` refuses keys that it does not normalise")
    check_delta_rule(backend, *reflections(gate, form, time, noise), BF16)


@kernels
@pytest.mark.parametrize(("gate", "form"), [("gdn", "activated beta"), ("kda", "negative")])
def test_nor_do_their_gradients(backend, gate, form):
    arrays, options = reflections(gate, form, dim=128 if backend == "mosaic" else 16)
    cotangent = normal(np.random.default_rng(1), *arrays["v"].shape, dtype=BF16)
    errors = gradient_errors(rj.delta_rule, backend, arrays, cotangent, **options)
    assert max(errors.values()) < 0.02, errors


def out_of_range(x, b, c, dt):
    shape = 1, 70, 1
    arrays = {"x": np.full((*shape, 16), x), "dt": np.full(shape, dt)}
    arrays |= {"B": np.full((*shape, 32), b), "C": np.full((*shape, 32), c)}
    return {name: value.astype(F16) for name, value in arrays.items()} | {"A": -np.ones(1, F32)}


@pytest.mark.parametrize(
    ("x", "b", "c", "dt", "initial"),
    [
        pytest.param(0.001, 50, 50, 1, 0, id="C·B overflows"),
        pytest.param(0, 1, 0.001, 1, 1e5, id="the state overflows"),
        pytest.param(0.001, 1000, 0.1, 1000, 0, id="Δ·B overflows"),
        pytest.param(1e-4, 1e-4, 6e4, 0.5, 0, id="the state vanishes"),
    ],
)
def test_ssds_products_may_leave_float16s_range(backend, x, b, c, dt, initial):
    arrays, state = out_of_range(x, b, c, dt), np.full((1, 1, 16, 32), initial, F32)
    y, _ = jitted(rj.ssd, backend=backend)(**arrays, initial_state=state)
    first = {name: x if name == "A" else x[0] for name, x in arrays.items()}
    assert_close(y[0], oracles.ssd(**first, state=state[0])[0], F16)


@slow
def test_and_so_may_those_of_its_gradient():
    arrays = out_of_range(0.001, 50, 50, 1)
    errors = gradient_errors(rj.ssd, "pallas", arrays, np.full(arrays["x"].shape, 1e-3, F16))
    assert max(errors.values()) < 2e-3, errors


@pytest.mark.parametrize("gate", ["gdn", pytest.param("kda", marks=slow)])
def test_the_delta_rules_state_may_leave_float16s_range(backend, gate):
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, 3, 1, 40, 1, 16, dtype=F16)
    raw, beta = normal(rng, 1, 40, 1, *[16] * (gate == "kda")) - 4, normal(rng, 1, 40, 1)
    arrays = {"q": q, "k": k, "v": v, "gate": raw, "beta": beta}
    check_delta_rule(backend, arrays, {"scale": 1e-3}, F16, 1e6 * normal(rng, 1, 1, 16, 16))


@kernels
@pytest.mark.parametrize("sizes", [(1e-2, 1e-2, 500, 500), (1e-4, 1e4, 2e-3, 2e-3)])
def test_attentions_score_gradients_may_leave_float16s_range(backend, sizes):
    drawn = normal(np.random.default_rng(0), 4, 1, 128, 1, KEYS)
    q, k, v, cotangent = ((x * size).astype(F16) for x, size in zip(drawn, sizes, strict=True))
    errors = gradient_errors(rj.attention, backend, {"q": q, "k": k, "v": v}, cotangent)
    assert errors["q"] < 1e-3
    assert np.isfinite(errors["k"])


@slow
def test_large_padding_does_not_set_that_range():
    plan = rj.plan_batch([48], capacity=rj.Capacity(tokens=64, requests=1))
    q, k, v, cotangent = normal(np.random.default_rng(0), 4, 64, 1, KEYS, dtype=F16)
    v[48:] = cotangent[48:] = 6e4
    op = functools.partial(rj.packed_attention, plan=plan)
    errors = gradient_errors(op, "pallas", {"q": q, "k": k, "v": v}, cotangent)
    assert max(errors.values()) < 1e-3, errors


with_gradients = pytest.mark.parametrize(
    "backend", ["xla", pytest.param("pallas", marks=slow), MOSAIC]
)


def shared_offset(offset):
    q, k, v, cotangent = normal(np.random.default_rng(0), 4, 1, 128, 1, KEYS, dtype=BF16)
    k[..., 0] = offset
    return {"q": q, "k": k, "v": v}, cotangent


@with_gradients
@pytest.mark.parametrize("offset", [128, 1024])
def test_an_offset_that_all_keys_share_does_not_reach_dq(backend, offset):
    assert gradient_errors(rj.attention, backend, *shared_offset(offset))["q"] < 0.02


def equal_scores(score, time, dim=KEYS):
    """Queries and keys whose every score is about `score` at a scale of 1/8; and v[j] = j."""
    q = np.zeros((time, 1, dim), BF16)
    q[..., 0] = np.sqrt(8 * abs(score))
    v = np.broadcast_to(np.arange(time)[:, None, None], q.shape).astype(BF16)
    return q, (np.sign(score) * q).astype(BF16), v


SCORES = 1e6, 2e8, 1e10, -1e10, 1e30


@every_backend
def test_equal_scores_of_any_size_give_the_mean(backend):
    for score in SCORES:
        q, k, v = equal_scores(score, 200)
        out, lse = jitted(rj.attention, backend=backend, return_lse=True)(q[None], k[None], v[None])
        np.testing.assert_allclose(np.asarray(out[0, :, 0, 0], F32), np.arange(200) / 2, 2**-7)
        exact = float(q[0, 0, 0]) * float(k[0, 0, 0]) / 8 + np.log(np.arange(1, 201))
        np.testing.assert_allclose(lse[0, 0], exact, 1e-6)


@every_backend
@pytest.mark.parametrize("form", ["paged", "latent"])
def test_and_so_they_do_in_a_decode_whose_keys_are_split(backend, form):
    for score in SCORES:
        q, k, _ = equal_scores(score, 2560, 192 if form == "latent" else KEYS)
        k[2048:, :, 1] = 1  # The value of the last 352 keys.
        out = long_decode(backend, form, q[:1], k, scale=1 / 8)
        assert float(out[1]) == pytest.approx(352 / 2400, rel=2**-7)


@every_backend
@pytest.mark.parametrize("form", ["paged", "latent"])
def test_large_scores_that_differ_a_little_are_weighed_across_pieces(backend, form):
    """The last 352 keys score 2²³ + 1 and the others 2²³, which float32 holds exactly."""
    q, k = np.zeros((2, 2560, 1, 192 if form == "latent" else KEYS), BF16)
    q[..., 0], k[..., 0] = 2**11, 2**12
    q[..., 1] = k[2048:, :, 1] = 1
    later = 352 * np.exp(0.5)
    out = long_decode(backend, form, q[:1], k, scale=0.5)
    assert float(out[1]) == pytest.approx(later / (2048 + later), rel=2**-7)


def long_decode(backend, form, q, k, scale):
    """One query over the first 2400 rows of `k`, which are also the values."""
    capacity = rj.Capacity(tokens=1, requests=1, pages=160, page_size=16, pages_per_request=160)
    plan = rj.plan_batch([1], computed=[2399], page_table=[range(150)], capacity=capacity)
    cache, options = k.reshape(160, 16, 1, -1), {"scale": scale, "backend": backend}
    if form == "paged":
        return jitted(rj.paged_attention, **options)(q, cache, cache, plan)[0, 0]
    return jitted(rj.latent_attention, rank=128, **options)(q, cache[:, :, 0], plan)[0, 0]


@with_gradients
def test_equal_scores_of_any_size_give_the_means_dv(backend):
    for score in SCORES[:3]:
        arrays = dict(zip("qkv", (x[None] for x in equal_scores(score, 128)), strict=True))
        assert gradient_errors(rj.attention, backend, arrays, arrays["v"])["v"] < 0.01


def overflowing_rate(gate, time, raw):
    """A state of ones that nothing writes to, and an exp(A_log) past float32's range."""
    ones = np.ones((1, time, 1, 128), BF16)
    raw = np.full(ones.shape[: 3 + (gate == "kda")], raw, BF16)
    arrays = {
        "q": ones,
        "k": ones,
        "v": ones,
        "gate": raw,
        "beta": np.full((1, time, 1), -99.0, F32),
    }
    return arrays | {"A_log": np.array([100], F32), "initial_state": np.ones((1, 1, 128, 128), F32)}


@every_backend
@pytest.mark.parametrize("time", [1, pytest.param(3, marks=slow)])
def test_a_rate_that_overflows_may_meet_a_closed_gate(backend, time):
    for raw, kept in ((-200, 1), (-100, np.exp(-time)), (0, 0)):
        _, state = jitted(rj.delta_rule, backend=backend)(**overflowing_rate("gdn", time, raw))
        np.testing.assert_allclose(state, kept, rtol=1e-4, atol=np.finfo(F32).tiny)


@slow
@every_backend
@pytest.mark.parametrize(("gate", "options"), [("kda", GATES["kda"]), ("gdn", {})])
def test_and_its_gates_gradient_is_then_0(backend, gate, options):
    arrays = overflowing_rate(gate, 3, -200)
    found = _gradients(rj.delta_rule, backend, arrays, tuple(options.items()), arrays["v"])
    assert all(jnp.isfinite(x).all() for x in found.values())
    for name in ("gate", "A_log"):
        np.testing.assert_allclose(np.asarray(found[name], F32), 0, atol=1e-12)


@every_backend
def test_an_infinite_ssd_rate_may_meet_a_step_of_0(backend):
    x = np.ones((1, 3, 2, KEYS), BF16)
    dt = np.broadcast_to(np.array([0, 1], F32), (1, 3, 2))
    arrays = x, dt, np.full(2, -np.inf, F32), x[:, :, :1], x[:, :, :1]
    initial = np.full((1, 2, KEYS, KEYS), 5, F32)
    _, state = jitted(rj.ssd, backend=backend)(*arrays, initial_state=initial)
    assert state[0, :, 0, 0].tolist() == [5, 1]


@every_backend
@pytest.mark.parametrize(
    ("gate", "options"),
    [("kda", GATES["kda"]), *(pytest.param(x, {}, marks=slow) for x in ("kda", "gdn"))],
)
def test_later_tokens_change_no_bit_of_earlier_outputs(backend, gate, options):
    rng, time = np.random.default_rng(0), 40
    shapes = [(1, time, 1, KEYS)] * (3 + (gate == "kda")) + [(1, time, 1)] * (1 + (gate == "gdn"))
    arrays = [normal(rng, *shape, dtype=BF16) for shape in shapes]
    run = jitted(rj.delta_rule, backend=backend, **options)
    for first in (8, 23):
        changed = [
            np.concatenate([x[:, :first], 2 - 3 * x[:, first:]], 1, dtype=BF16) for x in arrays
        ]
        before, after = run(*arrays)[0], run(*changed)[0]
        assert same_bits(before[:, :first], after[:, :first])
        assert not same_bits(before[:, first], after[:, first])
