"""With `segment_ids`, each document's outputs and gradients are those that it has alone."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from recurrent_jax.ops import documents
from tests import ssd
from tests.layers import small
from tests.layers.stepping import quick_jit
from tests.support import BF16, F32, assert_close, cases, normal, same_bits
from tests.transforms.cases import (
    FAMILIES,
    TIME,
    VARIANTS,
    assert_matches_finite_differences,
    assert_trees_close,
    family,
    loss_of,
)

pytestmark = pytest.mark.transforms

OPS = ["conv", "ssd", "kda", "gdn", "bounded", "attention with options"]


def ids_of(*rows):
    """Ids for runs of these lengths. They alternate, so each comes back."""
    return np.stack([np.repeat(np.arange(len(row)) % 2 - 1, row) for row in rows]).astype(np.int32)


LAYOUTS = {
    # Left padding, single tokens, one shorter than the filter, and more than one group.
    "ragged": ids_of([5, 1, 1, 2, 61, 2], [64, 8]),
    "whole rows": ids_of([TIME], [TIME]),
    "single tokens": ids_of([1] * TIME, [TIME - 1, 1]),
}


def runs(row):
    edges = [0, *np.flatnonzero(np.diff(row)) + 1, len(row)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def twin(name, case, ids, arrays):
    """The float64 formula, on one document at a time."""
    oracle, rows = (FAMILIES | VARIANTS)[name][2], []
    shared = {key: arrays[key] for key in case.params} | case.options
    for i, row in enumerate(ids):
        results = []
        for run in runs(row):
            state = None if case.state is None else arrays["initial_state"][i] * (run.start == 0)
            own = {key: arrays[key][i, run] for key in case.tokens}
            results.append(oracle(**own, **shared, state=state))
        ys, seconds = zip(*results, strict=True)
        rows.append((np.concatenate(ys), np.concatenate(seconds) if state is None else seconds[-1]))
    return [np.stack(column) for column in zip(*rows, strict=True)]


@functools.cache
def program(name, backend):
    """(the arrays, traced ids, a factor on the first cotangent) → the outputs and the gradients."""
    case = family(name, packed=False)

    def loss(arrays, ids, factor):
        y, second = case.on(backend, segment_ids=ids)(arrays)
        return loss_of(lambda: [y * factor, second])(), [y, second]

    return case, quick_jit(jax.grad(loss, has_aux=True))


@pytest.mark.covering("name", backend=["pallas"])
@pytest.mark.parametrize("backend", cases(["reference", "xla", "pallas"], fast=["xla"]))
@pytest.mark.parametrize("name", cases(OPS, fast=["conv"], spare=["bounded"]))
def test_an_op_gives_each_document_its_own_result(name, backend):
    case, run = program(name, backend)
    ones = np.ones((*LAYOUTS["ragged"].shape, 1, 1)[: 3 if name == "conv" else 4], F32)
    for ids in LAYOUTS.values():
        gradients, outputs = run(case.arrays, ids, ones)
        own = case._replace(oracle=functools.partial(twin, name, case, ids))
        assert_trees_close(outputs, own.oracle(case.arrays))
        assert_matches_finite_differences(gradients, own)

    # NaN in the inputs and the cotangents of a document that ends inside a chunk, and a tile.
    ids, spoiled = LAYOUTS["ragged"], np.zeros(LAYOUTS["ragged"].shape, bool)
    spoiled[0, 7:9] = True

    def spoil(x):
        return np.where(spoiled.reshape(spoiled.shape + (1,) * (x.ndim - 2)), np.nan, x).astype(F32)

    tokens = {key: spoil(x) for key, x in case.tokens.items()}
    (d_clean, clean), (d_dirty, dirty) = (
        run(case.arrays, ids, ones),
        run(case.arrays | tokens, ids, spoil(ones)),
    )
    for a, b in [(clean[0], dirty[0]), *((d_clean[key], d_dirty[key]) for key in tokens)]:
        assert np.isnan(np.asarray(b)[spoiled]).any()
        assert same_bits(np.asarray(a)[~spoiled], np.asarray(b)[~spoiled])


@pytest.mark.parametrize(
    "name", cases(small.LAYERS, spare=["KDA", "Gated DeltaNet", "sliding MLA"])
)
def test_a_layer_gives_each_document_its_own_result(name):
    """The rows hold one pair of documents, each first in one of them and so as if alone."""
    layer, rng = small.LAYERS[name], np.random.default_rng(0)
    first, second = (normal(rng, 2, n, small.HIDDEN) for n in (21, 50))  # Inputs and cotangents.
    x, dy = np.stack([np.concatenate(x, axis=1) for x in ((first, second), (second, first))], 1)

    @quick_jit
    def run(x, ids):
        y, vjp = jax.vjp(lambda x: layer.dense(small.weights(layer), x, segment_ids=ids), x)
        return y, *vjp(dy)

    ids = ids_of([21, 50], [50, 21])
    clean = run(x, ids)
    for result in clean:
        assert_close(result[0], np.roll(result[1], 21, axis=0))
    x[0, :21] = np.nan
    for a, b in zip(clean, run(x, ids), strict=True):
        assert same_bits(a[0, 21:], b[0, 21:])


@pytest.mark.slow
def test_mapped_examples_each_have_their_own_ids():
    case, ids = family("gdn", packed=False), LAYOUTS["ragged"]

    def example(tokens, ids):
        arrays = jax.tree.map(lambda x: x[None], tokens) | case.params
        return case.on("pallas", segment_ids=ids[None])(arrays)[0][0]

    expected = twin("gdn", case, ids, case.arrays | {"initial_state": 0 * case.state})[0]
    assert_close(quick_jit(jax.vmap(example))(case.tokens, ids), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [16, 700])
@pytest.mark.parametrize("name", ["Mamba-2", "KDA", "Gated DeltaNet", "GQA"])
def test_bfloat16_layers_at_a_models_head_sizes_follow_xla(name, count):
    """Both have bfloat16 activations, whose rounding alone moves some gradients by 8%."""
    sizes = {"hidden": 512, "heads": 8}
    layer = {
        "Mamba-2": rj.layers.Mamba2(**sizes, dim=64, state=128),
        "KDA": rj.layers.KDA(**sizes, key_dim=128, value_dim=128, lower_bound=-5),
        "Gated DeltaNet": rj.layers.GatedDeltaNet(**sizes, key_dim=128, value_dim=128),
        "GQA": rj.layers.Attention(**sizes, kv_heads=2, dim=128, sinks=True),
    }[name]
    rng = np.random.default_rng(0)
    ids = np.sort(rng.integers(count, size=(4, 2048)), axis=1)
    arrays = small.weights(layer), normal(rng, 4, 2048, 512)

    def gradients(backend):
        def run(weights, x):
            return [layer.dense(weights, x.astype(BF16), segment_ids=ids, backend=backend)]

        return jax.tree.leaves(jax.jit(jax.grad(loss_of(run), (0, 1)))(*arrays))

    for got, expected in zip(gradients("auto"), gradients("xla"), strict=True):
        assert jnp.linalg.norm(got - expected) < 0.05 * jnp.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.mosaic
@pytest.mark.parametrize("name", ["attention", "ssd"])
def test_hoppers_gradients_over_several_groups_of_documents(name):
    rng, time = np.random.default_rng(0), 100
    ids = np.sort(rng.integers(4, size=(1, time)), axis=1)
    arrays = {name: normal(rng, 1, time, 1, 64, dtype=BF16) for name in "qkv"}
    op, cotangent = rj.attention, normal(rng, 1, time, 1, 64)
    if name == "ssd":
        tokens, params = ssd.operands(rng, 1, time, heads=1, groups=1, dim=64, state=64, dtype=BF16)
        arrays, op = tokens | params, lambda **x: rj.ssd(**x, dt_softplus=True)[0]

    def loss(arrays, backend):
        return jnp.sum(op(**arrays, segment_ids=ids, backend=backend) * cotangent)

    got, expected = (
        jax.jit(jax.grad(loss), static_argnums=1)(arrays, x) for x in ("mosaic", "xla")
    )
    for key in arrays:
        assert_close(got[key][None], expected[key][None], BF16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"segment_ids": np.zeros((2, TIME), F32)},
            TypeError,
            "segment_ids must have dtype an int",
        ),
        (
            {"segment_ids": np.zeros(TIME, int)},
            ValueError,
            r"segment_ids must have shape \[batch=2",
        ),
        ({"segment_ids": [[0] * TIME] * 2}, TypeError, "segment_ids must be a JAX or NumPy array"),
    ],
)
def test_bad_ids_are_named(changes, error, message):
    for name in ("conv", "ssd", "gdn", "attention"):
        case = family(name, packed=False)
        with pytest.raises(error, match=message):
            case.on("auto", **changes)(case.arrays)
    layer = small.LAYERS["GQA"]
    with pytest.raises(error, match=message):
        layer.dense(small.weights(layer), np.zeros((2, TIME, small.HIDDEN), F32), **changes)


def test_ids_are_refused_where_they_have_no_meaning():
    q, ids = np.zeros((1, 4, 1, 8), F32), np.zeros((1, 4), int)
    with pytest.raises(ValueError, match="as many keys as queries, got 3 and 4"):
        rj.attention(q, q[:, 1:], q[:, 1:], segment_ids=ids)
    with pytest.raises(NotImplementedError, match="together with sequence_axis"):
        rj.causal_conv(q[:, :, 0], q[0, :2, 0].T, segment_ids=ids, sequence_axis="x")


def test_the_compiler_does_not_fold_constant_ids():
    """It would take half a minute for 8k tokens, and hours for 128k."""
    ids = jnp.asarray(ids_of([7] * 70, [490]))
    program = jax.jit(lambda x: documents.bounds(documents.starts_of(ids))[0] + x)
    assert "reduce-window(" in program.lower(0).compile().as_text()
