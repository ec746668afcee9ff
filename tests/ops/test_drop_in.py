"""`dot_product_attention` equals `jax.nn`'s, and `flax_attention` equals Flax's own."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks import offline
from tests.layers.stepping import quick_jit
from tests.support import BF16, F32, cases, normal
from tests.transforms.cases import assert_trees_close, launches, loss_of

RNG = np.random.default_rng(0)
BATCH, TIME, HEADS = 2, 70, 4


def operands(keys, dim=16, dtype=F32):
    shapes = {"query": (TIME, HEADS), "key": (keys, 2), "value": (keys, 2)}
    rng = np.random.default_rng(1)
    return {name: normal(rng, BATCH, *shape, dim, dtype=dtype) for name, shape in shapes.items()}


def mask(*shape):
    """Some queries see no key."""
    return (RNG.random(shape) < 0.6) & (RNG.random((*shape[:-1], 1)) < 0.9)


def left_padding(hidden):
    """With a causal mask, the first queries see only keys with this bias."""
    return np.where(np.arange(TIME) < np.array([5, 0])[:, None, None, None], hidden, 0).astype(F32)


LENGTHS = {"query_seq_lengths": np.int32([70, 9]), "key_value_seq_lengths": np.int32([0, 33])}
# The number of keys, and the options.
CALLS = {
    "plain": (50, {"scale": -0.3}),
    "causal window": (TIME, {"is_causal": True, "local_window_size": 9}),
    "uneven window": (TIME, {"local_window_size": (3, 20), "query_seq_lengths": np.int32([1, 69])}),
    "causal, more keys": (90, {"is_causal": True}),
    "window, fewer keys": (40, {"local_window_size": (5, -1)}),
    "lengths": (TIME, LENGTHS),
    "mask": (50, {"mask": mask(BATCH, 1, TIME, 50)}),
    "bias and mask": (
        TIME,
        {"bias": normal(RNG, HEADS, TIME, TIME), "mask": mask(BATCH, HEADS, 1, TIME)}
        | {"is_causal": True},
    ),
    "bias of -1e9": (TIME, {"bias": left_padding(-1e9), "is_causal": True}),
    "the least bias": (TIME, {"bias": left_padding(np.finfo(F32).min / 2), "is_causal": True}),
}


def results(attend, name, **sizes):
    """The output, the residual, and the gradients."""
    keys, options = CALLS[name]
    arrays = operands(keys, **sizes) | {key: options[key] for key in {"bias"} & options.keys()}

    def loss(arrays):
        out, lse = attend(**options | arrays, return_residual=True)
        return loss_of(lambda: [out])(), (out, jnp.clip(lse, min=-1e4))

    return quick_jit(jax.grad(loss, has_aux=True))(arrays)


def theirs(**arguments):
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(**arguments)


@pytest.mark.covering("name", backend=["pallas"])
@pytest.mark.covering("backend", name=["bias and mask"])
@pytest.mark.parametrize("backend", cases(["reference", "xla", "pallas"], fast=["xla"]))
@pytest.mark.parametrize("name", cases(CALLS, fast=["bias and mask"]))
def test_it_equals_that_of_jax(name, backend):
    ours = functools.partial(rj.dot_product_attention, backend=backend)
    assert_trees_close(results(ours, name), results(theirs, name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_bfloat16_heads_of_128_equal_those_of_jax(name):
    def wide(**arguments):
        return theirs(
            **arguments | {x: arguments[x].astype(F32) for x in ("query", "key", "value")}
        )

    got, expected = (
        results(f, name, dim=128, dtype=BF16) for f in (rj.dot_product_attention, wide)
    )
    assert_trees_close(got, expected, BF16)


@pytest.mark.slow
def test_second_derivatives_reach_the_bias_and_a_scale_may_be_traced():
    arrays = {name: x[0, :5] for name, x in operands(5).items()}

    def curvature(attend):
        def slope(bias, scale):
            def loss(query):
                return attend(**arrays | {"query": query}, bias=bias, scale=scale).var()

            return jax.grad(loss)(arrays["query"]).var()

        return quick_jit(jax.grad(slope, (0, 1)))(normal(np.random.default_rng(0), 5, 5), 0.3)

    ours = functools.partial(rj.dot_product_attention, backend="xla")
    assert_trees_close(curvature(ours), curvature(theirs))


@pytest.mark.slow
def test_mapped_examples_with_their_own_masks_are_one_launch():
    arrays = operands(50) | {"mask": mask(BATCH, TIME, 50)}

    def mapped(attend):
        return lambda arrays: [jax.vmap(lambda own: attend(**own))(arrays)]

    ours = mapped(functools.partial(rj.dot_product_attention, backend="pallas"))
    assert launches(ours, arrays) == (1, 0)
    assert_trees_close(quick_jit(ours)(arrays), quick_jit(mapped(theirs))(arrays))


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.covering
@pytest.mark.parametrize("target", [offline.H100, offline.L4], ids=["H100", "L4"])
@pytest.mark.parametrize(("dim", "dtype"), [(128, BF16), (256, BF16), (128, F32)])
def test_a_bias_and_a_mask_run_on_kernels_that_fit(target, dim, dtype):
    q = jax.ShapeDtypeStruct((2, 2048, 8, dim), dtype)
    terms = [jax.ShapeDtypeStruct((2, 8, 2048, 2048), own) for own in (F32, bool)]

    def loss(q, *terms):
        return rj.dot_product_attention(q, q, q, *terms, is_causal=True).astype(F32).sum()

    with offline.tracing_for(target):
        kernels = offline.triton_kernels(jax.make_jaxpr(jax.grad(loss))(q, *terms))
    assert len(kernels) >= 3
    assert all(offline.allocate(x).shared_bytes <= target.shared_bytes for x in kernels)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"mask": np.ones((3, TIME, 50), bool)},
            ValueError,
            r"mask must broadcast to .*\(2, 4, 70",
        ),
        ({"mask": np.ones((TIME, 50), F32)}, TypeError, "mask must have dtype bool"),
        ({"bias": np.ones((1, 1, 1, 1, 1), F32)}, ValueError, "bias must broadcast"),
        ({"query_seq_lengths": np.int32([1])}, ValueError, "query_seq_lengths must have shape"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size"),
        ({"dropout_rate": 0.1}, NotImplementedError, "dropout_rate is 0.1"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        rj.dot_product_attention(**operands(50), **changes)


def flax_module(api, **options):
    """Builds a module with the same weights each time, as a function of (x, its keywords)."""
    flax, x = importlib.import_module(f"flax.{api}"), np.ones((1, 1, 8), F32)
    if api == "nnx":
        return flax.MultiHeadAttention(2, 8, decode=False, rngs=flax.Rngs(0), **options)
    module = flax.MultiHeadDotProductAttention(2, **options)
    weights = flax.MultiHeadDotProductAttention(2).init(jax.random.key(0), x)
    return functools.partial(module.apply, weights, rngs={"dropout": jax.random.key(1)})


@pytest.mark.flax
@pytest.mark.slow
@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_flax_drops_no_mask_and_no_dropout(api):
    x, hidden = normal(np.random.default_rng(0), 2, 3, 9, 8), np.float32(mask(2, 3, 1, 9, 9))
    ours = flax_module(api, attention_fn=rj.flax_attention, dropout_rate=0.5)
    with jax.default_matmul_precision("highest"):
        expected = flax_module(api)(x, mask=hidden)
        assert_trees_close(ours(x, mask=hidden, deterministic=True), expected)
    with pytest.raises(NotImplementedError, match="dropout is not implemented"):
        ours(x, deterministic=False)
    with pytest.raises(NotImplementedError, match="sow_weights"):
        ours(x, deterministic=True, sow_weights=True)


@pytest.mark.flax
def test_linen_cannot_drop_them_from_the_other_functions_either():
    x = np.ones((1, 3, 8), F32)
    with pytest.raises(NotImplementedError, match="give Flax flax_attention"):
        flax_module("linen", attention_fn=rj.attention)(x, mask=np.ones((1, 1, 3, 3)))
    for attend in (rj.attention, rj.dot_product_attention):
        with pytest.raises(NotImplementedError, match="dropout is not implemented"):
            flax_module("linen", attention_fn=attend, dropout_rate=0.5)(x, deterministic=False)
