import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests.layers.stepping import quick_jit
from tests.support import BF16, F32, cases, distance, normal, row_slices
from tests.transforms.cases import (
    CASES,
    EVERY_OP,
    LENGTHS,
    PACKED,
    assert_matches_finite_differences,
    assert_trees_close,
    directions,
    loss_of,
    random_arguments,
)

pytestmark = pytest.mark.transforms

DIFFERENTIABLE = {
    "causal_conv",
    "ssd",
    "delta_rule",
    "attention",
    "gated_rms_norm",
    "ssd_state_passing",
}
DIFFERENTIABLE |= {name for name in EVERY_OP if name.startswith("packed_")}
# These have backward kernels.
FUSED = ["ssd", "packed ssd", "kda", "packed gdn", "attention", "packed attention"]


def gradients(case, backend, arrays=None):
    return quick_jit(jax.grad(loss_of(case.on(backend))))(arrays or case.arrays)


@pytest.mark.covering("name", backend=["xla", "pallas"])
@pytest.mark.parametrize("name", cases(PACKED, fast=["packed conv", "packed ssd", "packed gdn"]))
def test_packed_documents_match_the_formula(name, backend):
    case = CASES[name]()
    outputs = quick_jit(case.on(backend))(case.arrays)
    assert_trees_close(outputs, case.oracle(case.arrays))
    assert not outputs[0][sum(LENGTHS) :].any()


@pytest.mark.parametrize("name", cases(CASES, fast=["packed ssd", "packed attention", "norm"]))
def test_gradients_match_the_reference_and_it_matches_finite_differences(name):
    case = CASES[name]()
    expected = gradients(case, "reference")
    for backend in ("xla", "pallas"):
        assert_trees_close(gradients(case, backend), expected)
    assert_matches_finite_differences(expected, case)


@pytest.mark.parametrize(
    "name",
    cases(
        ["conv", "ssd", "kda", "attention", *PACKED],
        spare=["ssd", "packed kda", "packed bounded", "attention"],
    ),
)
def test_gradients_of_16_bit_tokens_keep_their_dtype(name):
    case = CASES[name]()
    narrow = case.arrays | {n: x.astype(BF16) for n, x in case.tokens.items()}
    got = gradients(case, "pallas", narrow)
    assert {n: x.dtype for n, x in got.items()} == {n: x.dtype for n, x in narrow.items()}
    wide = {n: x.astype(F32) for n, x in narrow.items()}
    assert_trees_close(got, gradients(case, "reference", wide), BF16)


@pytest.mark.parametrize(
    "name",
    cases(CASES, fast=["packed conv"], spare=["bounded", "gdn", "packed kda", "packed bounded"]),
)
def test_forward_mode_and_second_derivatives_on_xla(name):
    case = CASES[name]()

    def derivatives(backend):
        def both(arrays, direction):
            run = case.on(backend)
            return [jax.jvp(f, (arrays,), (direction,))[1] for f in (run, jax.grad(loss_of(run)))]

        return quick_jit(both)(case.arrays, directions(case.arrays))

    assert_trees_close(derivatives("xla"), derivatives("reference"))


@pytest.mark.covering("name", backend=["pallas"])
@pytest.mark.parametrize("name", cases(PACKED, fast=["packed gdn"], spare=["packed bounded"]))
def test_no_gradient_crosses_between_documents(name, backend):
    case, (first, _, second, last) = CASES[name](), row_slices(LENGTHS)

    def of_second(arrays):
        y, more = case.on(backend)(arrays)
        return y[second], more[second if case.state is None else 2]

    gradient = quick_jit(jax.grad(loss_of(of_second)))
    clean, poisoned = gradient(case.arrays), {n: x.copy() for n, x in case.tokens.items()}
    for x in poisoned.values():
        x[first] = x[last] = np.nan
    beside_nan = gradient(case.arrays | poisoned)
    for key in case.tokens:
        assert clean[key][second].all()
        assert not np.delete(clean[key], second, axis=0).any()
        np.testing.assert_array_equal(beside_nan[key][second], clean[key][second])
    if case.state is not None:
        assert [bool(x.any()) for x in clean["initial_state"]] == [i == 2 for i in range(5)]


def kept_for_gradient(case, backend):
    return jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(case.on(backend), x)[1], case.arrays))


@pytest.mark.parametrize("name", ["ssd", "kda", "packed ssd", "packed gdn"])
def test_a_gradient_on_xla_keeps_one_state_for_each_chunk(name):
    case = CASES[name]()
    kept = kept_for_gradient(case, "xla")
    states = [x.shape for x in kept if x.shape[-3:] == case.state.shape[1:]]
    chunks = {"ssd": (2, 2), "kda": (5, 2)}.get(name, (6,))
    assert [shape[:-3] for shape in states if shape != case.state.shape] == [chunks]


@pytest.mark.parametrize("name", FUSED)
def test_backward_kernels_keep_at_most_twice_the_inputs(name):
    case = CASES[name]()
    kept = sum(x.size * x.dtype.itemsize for x in kept_for_gradient(case, "pallas"))
    assert kept <= 2 * sum(x.nbytes for x in case.arrays.values())


@pytest.mark.parametrize("name", cases(FUSED, fast=["ssd"]))
def test_backward_kernels_name_the_backend_for_other_derivatives(name):
    case = CASES[name]()
    key = next(iter(case.tokens))

    def loss(factor):
        return loss_of(case.on("pallas"))(case.arrays | {key: factor * case.arrays[key]})

    for derivative in (
        lambda x: jax.jvp(loss, (x,), (x,)),
        jax.jacfwd(loss),
        jax.hessian(loss),
        jax.grad(jax.grad(loss)),
    ):
        with pytest.raises(NotImplementedError, match=r'reverse mode only.*backend="xla"'):
            jax.jit(derivative).lower(1.0)


@pytest.mark.parametrize("name", cases(["ssd", "packed attention"]))
def test_backward_kernels_run_under_checkpoint_scan_and_strict_promotion(name):
    case = CASES[name]()
    narrow = case.arrays | {n: x.astype(BF16) for n, x in case.tokens.items()}
    plain = loss_of(lambda arrays: [y.astype(F32) for y in case.on("pallas")(arrays)])

    def twice(arrays):
        return jax.lax.map(lambda _: jax.checkpoint(plain)(arrays), jnp.arange(2)).mean()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = quick_jit(jax.grad(twice))(narrow)
    assert_trees_close(got, quick_jit(jax.grad(plain))(narrow))


def delta_probe(backend, gate, g, beta, v, plan=None):
    """The gradients of the summed output, with q = k = e₀."""
    k = np.tile(np.eye(1, 4, dtype=F32), (len(v), 1, 1))
    gates = np.full(k.shape if gate == "kda" else k.shape[:2], g, F32)
    arrays = {"q": k, "k": k, "v": v.astype(F32)[:, None, None], "gate": gates}
    arrays["beta"] = np.full(k.shape[:2], beta, F32)
    options = {"scale": 1, "activate_gate": False, "activate_beta": False, "backend": backend}

    def loss(arrays):
        if plan:
            return rj.packed_delta_rule(**arrays, plan=plan, **options)[0].sum()
        return rj.delta_rule(**{n: x[None] for n, x in arrays.items()}, **options)[0].sum()

    result = quick_jit(jax.grad(loss))(arrays)
    assert all(np.isfinite(x).all() for x in result.values())
    return result["v"].ravel()


@pytest.mark.covering("gate", "backend")
@pytest.mark.covering("time", backend=["xla", "pallas"])
@pytest.mark.parametrize("gate", cases(["kda", "gdn"], fast=["kda"]))
@pytest.mark.parametrize(
    ("time", "g"), [(64, -5), *(pytest.param(128, g, marks=pytest.mark.slow) for g in (-5, -100))]
)
def test_fast_decay_gives_finite_gradients(backend, gate, time, g):
    of_v = delta_probe(backend, gate, g, 0.5, np.ones(time))
    assert of_v[-1] == pytest.approx(0.5, rel=1e-5)
    assert of_v[0] == pytest.approx(0.5 / (1 - 0.5 * np.exp(g)), rel=1e-5)


@pytest.mark.covering("gate", backend=["pallas"])
@pytest.mark.slow
@pytest.mark.parametrize("gate", ["kda", "gdn"])
def test_equal_keys_and_nan_padding_give_finite_gradients(backend, gate):
    np.testing.assert_allclose(delta_probe(backend, gate, 0, 1, np.arange(256) % 7), 1, rtol=1e-4)
    plan = rj.plan_batch([63], capacity=rj.Capacity(tokens=64, requests=1))
    of_v = delta_probe(backend, gate, 0, 1, np.append(np.arange(63), np.nan), plan)
    np.testing.assert_allclose(of_v, [1] * 63 + [0], rtol=1e-4)


@pytest.mark.slow
def test_a_huge_step_leaves_later_gradients_right(backend):
    ones, dt = np.ones((1, 64, 1, 1), F32), np.array([1e8] + [0.1] * 63, F32)[None, :, None]
    arrays = {"x": 10 * ones, "dt": dt, "A": -np.ones(1, F32), "B": ones, "C": ones}
    arrays["x"][0, 0] = 0
    got = quick_jit(jax.grad(lambda arrays: rj.ssd(**arrays, backend=backend)[1].sum()))(arrays)
    assert all(np.isfinite(x).all() for x in got.values())
    expected = 0.1 * np.exp(-0.1 * np.arange(62, -1, -1))
    assert distance(got["x"].ravel()[1:], expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
def test_packed_attention_with_other_key_lengths(causal):
    """The first request has queries that see no key, the second no key, and the last no query."""
    rng, capacity = np.random.default_rng(0), rj.Capacity(tokens=90, key_tokens=80, requests=4)
    plan = rj.plan_batch([70, 3, 9, 0], key_lengths=[40, 0, 33, 4], capacity=capacity)
    arrays = normal(rng, 90, 4, 8), *normal(rng, 2, 80, 2, 8)

    def gradient(backend):
        loss = loss_of(lambda x: [rj.packed_attention(*x, plan, causal=causal, backend=backend)])
        return quick_jit(jax.grad(loss))(arrays)

    expected = gradient("reference")
    for backend in ("xla", "pallas"):
        assert_trees_close(gradient(backend), expected)


def test_every_op_is_listed():
    functions = {name: getattr(rj, name) for name in rj.__all__}
    with_backend = {
        name
        for name, fn in functions.items()
        if inspect.isfunction(fn) and "backend" in inspect.signature(fn).parameters
    }
    drop_ins = {"dot_product_attention", "flax_attention"}  # `test_drop_in.py` has their tests.
    assert with_backend == set(EVERY_OP) | drop_ins


@pytest.mark.parametrize("backend", ["reference", "xla", "pallas"])
@pytest.mark.parametrize(
    "name", sorted(set(EVERY_OP) - DIFFERENTIABLE - {"sparse_mla_rows", "sparse_mla_indices"})
)
def test_an_op_that_serves_names_the_call_to_train_with(name, backend):
    arrays, options = random_arguments(name)
    floats = {n: x for n, x in arrays.items() if getattr(x, "dtype", None) == F32}

    def loss(floats):
        outputs = EVERY_OP[name][0](**arrays | floats, **options, backend=backend)
        return jnp.sum(jax.tree.leaves(outputs)[0])

    with pytest.raises(NotImplementedError, match=f"{name} is for inference") as caught:
        jax.eval_shape(jax.grad(loss), floats)
    for other in str(caught.value).split("train with ")[1].split(" or "):
        assert other in DIFFERENTIABLE or other in ("layers.MLA.dense", "layers.Inkling.dense")
