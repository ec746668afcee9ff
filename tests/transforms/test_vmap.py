import itertools

import jax
import numpy as np
import pytest

from tests.layers.stepping import quick_jit
from tests.support import cases, only
from tests.transforms.cases import (
    CASES,
    EVERY_OP,
    assert_trees_close,
    launches,
    loss_of,
    random_arguments,
)

pytestmark = pytest.mark.transforms


def mapped_over(name, keys, axis=0):
    """Two entries that differ in `keys`; those stacked; and vmap's `in_axes`."""
    first, other = (CASES[name](seed=seed).arrays for seed in (0, 1))
    entries = first, first | {key: other[key] * np.float32(0.9) for key in keys}
    stacked = first | {key: np.stack([x[key] for x in entries], axis) for key in keys}
    return entries, stacked, ({key: axis if key in keys else None for key in first},)


def check(run, name, keys, axis=0):
    entries, stacked, axes = mapped_over(name, keys, axis)
    expected = jax.tree.map(lambda *x: np.stack(x), *map(quick_jit(run), entries))
    assert_trees_close(quick_jit(jax.vmap(run, axes))(stacked), expected)


@pytest.mark.covering
@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize(
    "name", cases(CASES, fast=["norm"], spare=["bounded", "gdn", "packed kda", "packed bounded"])
)
def test_mapped_calls_equal_separate_ones(name, backend):
    case = CASES[name]()
    run, keys = case.on(backend), list(case.arrays)
    for subset in {tuple(keys), (keys[0],), (keys[-1],)}:
        check(run, name, subset, axis=int(len(subset) == 1))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("name", ["conv", "norm", "state passing"])
def test_every_subset_of_the_arguments(name, backend):
    case = CASES[name]()
    run = case.on(backend)
    for size in range(2, len(case.arrays)):
        for subset in itertools.combinations(case.arrays, size):
            check(run, name, subset)


@pytest.mark.parametrize(
    ("name", "backend", "keys"),
    [
        ("conv", "pallas", ["weight"]),  # The final state does not depend on it.
        ("state passing", "pallas", ["states"]),  # Its formula puts the mapped axis second.
        *only(
            pytest.mark.slow,
            *(
                (name, "pallas", None)
                for name in ("conv", "ssd", "gdn", "kda", "attention", "norm")
            ),
            *((f"packed {name}", "xla", None) for name in ("ssd", "attention")),
        ),
        *only(
            [pytest.mark.slow, pytest.mark.spare],
            *((name, "pallas", None) for name in ("bounded", "norm, then gate")),
        ),
    ],
)
def test_vmap_and_grad_compose_in_either_order(name, backend, keys):
    case = CASES[name]()
    keys, gradient = keys or list(case.tokens), jax.grad(loss_of(case.on(backend)))
    check(gradient, name, keys)

    entries, stacked, axes = mapped_over(name, keys)
    mapped = jax.vmap(loss_of(case.on(backend)), axes)
    each = list(map(quick_jit(gradient), entries))
    expected = {key: (np.stack if key in keys else sum)([x[key] for x in each]) for key in stacked}
    assert_trees_close(quick_jit(jax.grad(lambda x: mapped(x).sum()))(stacked), expected)


@pytest.mark.parametrize("name", ["conv", "ssd", "kda", "attention", "norm"])
def test_mapped_tokens_become_one_larger_batch(name):
    case = CASES[name]()
    run = case.on("pallas")
    kernels, _ = launches(run, case.arrays)
    for keys, loops in ((list(case.tokens)[:1], 0), (list(case.params)[:1], 1)):
        if keys:
            _, stacked, axes = mapped_over(name, keys)
            assert launches(jax.vmap(run, axes), stacked) == (kernels, loops)


@pytest.mark.parametrize("name", cases(["ssd", "kda", "gdn", "attention"], fast=["attention"]))
def test_mapped_backward_kernels_become_one_larger_batch_too(name):
    case = CASES[name]()
    loss, (_, stacked, axes) = loss_of(case.on("pallas")), mapped_over(name, list(case.tokens))
    kernels, _ = launches(jax.grad(loss), case.arrays)
    assert launches(jax.vmap(jax.grad(loss), axes), stacked) == (kernels, 0)
    assert launches(jax.grad(lambda x: jax.vmap(loss, axes)(x).sum()), stacked) == (kernels, 0)


@pytest.mark.parametrize("name", cases(["ssd_prefill", "write_kv_cache", "sparse_mla"]))
def test_ops_that_serve_are_mapped_too(name):
    (first, options), (second, _) = (random_arguments(name, seed) for seed in (0, 1))

    def run(arrays):
        return EVERY_OP[name][0](**arrays, **options, backend="pallas")

    stacked, expected = (
        jax.tree.map(lambda *x: np.stack(x), *pair)
        for pair in ((first, second), map(quick_jit(run), (first, second)))
    )
    assert_trees_close(quick_jit(jax.vmap(run))(stacked), expected)


def test_nested_and_empty_maps():
    case = CASES["conv"]()
    x, weight = (np.stack([case.arrays[key] * i for i in (1, 2, 3)]) for key in ("x", "weight"))

    def nested(backend):
        def run(x, weight):
            return case.on(backend)(case.arrays | {"x": x, "weight": weight})

        return quick_jit(jax.vmap(jax.vmap(run, (0, None)), (None, 0)))

    assert_trees_close(nested("pallas")(x, weight), nested("reference")(x, weight))
    assert nested("pallas")(x[:0], weight)[0].shape == (3, 0, *x.shape[1:])


@pytest.mark.gpu
def test_a_triton_kernel_is_mapped_and_sharded():
    run = CASES["state passing"]().on("triton")
    check(run, "state passing", ["states"])
    mesh, arrays = jax.make_mesh((1,), ("x",)), CASES["state passing"]().arrays
    sharded = jax.shard_map(run, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    placed = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("x")))
    assert_trees_close(jax.jit(sharded)(placed), run(arrays))
