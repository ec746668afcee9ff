"""`sinks` and `soft_cap` under `grad`, `vmap` and `shard_map`."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import recurrent_jax as rj
from tests.attention import EXTREME_SINKS
from tests.layers.stepping import quick_jit
from tests.support import BF16, F16, F32, normal
from tests.transforms.cases import (
    CASES,
    assert_matches_finite_differences,
    assert_trees_close,
    family,
    launches,
    loss_of,
)
from tests.transforms.meshes import mesh_of

pytestmark = pytest.mark.transforms


def small(seed=0, heads=4, dtype=F32):
    """The first three queries see no key."""
    rng = np.random.default_rng(seed)
    k, v = normal(rng, 2, 2, 9, 2, 8, dtype=dtype)
    q = normal(rng, 2, 12, heads, 8, dtype=dtype)
    return {"q": q, "k": k, "v": v, "sinks": normal(rng, heads, dtype=dtype)}


def on(backend):
    return lambda arrays: rj.attention(**arrays, soft_cap=2.0, return_lse=True, backend=backend)


def gradient(run):
    return jax.grad(loss_of(run))


def test_packed_gradients_match_finite_differences():
    """The loss weighs the LSE too, and padding rows hold NaN."""
    case = family("attention with options", packed=True)
    for backend in ("xla", "pallas"):
        got = quick_jit(gradient(case.on(backend)))(case.arrays)
        assert_matches_finite_differences(got, case)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_16_bit_gradients(dtype):
    arrays = small(dtype=dtype)
    got = quick_jit(gradient(on("pallas")))(arrays)
    assert {x.dtype for x in got.values()} == {dtype}
    wide = {name: x.astype(F32) for name, x in arrays.items()}
    assert_trees_close(got, quick_jit(gradient(on("reference")))(wide), dtype)


@pytest.mark.slow
def test_extreme_sinks_have_the_gradients_of_their_limits(backend):
    """±60 is as good as infinite. A query with no key and a sink of −∞ is left out of the loss."""
    arrays, counted = small(heads=8), np.ones((8, 12), bool)
    counted[np.isneginf(EXTREME_SINKS), :3] = False

    def gradients(backend, sinks):
        def run(arrays):
            out, lse = on(backend)(arrays)
            return out, jax.numpy.where(counted, lse, 0)

        return quick_jit(gradient(run))(arrays | {"sinks": sinks})

    expected = gradients("reference", EXTREME_SINKS.clip(-60, 60))
    assert_trees_close(gradients(backend, EXTREME_SINKS), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("key", "loops"), [("q", 0), ("sinks", 1)])
def test_mapped_gradients_equal_separate_ones(key, loops):
    """Mapped queries become one larger batch, which shares the sinks."""
    first = small()
    entries = first, first | {key: small(seed=1)[key]}
    stacked = first | {key: np.stack([x[key] for x in entries])}
    axes = ({name: 0 if name == key else None for name in first},)
    assert launches(jax.vmap(on("pallas"), axes), stacked)[1] == loops
    each = map(quick_jit(gradient(on("xla"))), entries)
    expected = jax.tree.map(lambda *x: np.stack(x), *each)
    assert_trees_close(quick_jit(jax.vmap(gradient(on("pallas")), axes))(stacked), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_gradients_with_heads_and_batch_on_four_devices(backend):
    """The sinks are split with the heads, and their gradient is summed over the batch's devices."""
    arrays, rows = small(), P("batch", None, "heads")
    sharded = jax.shard_map(
        on(backend),
        mesh=mesh_of(batch=2, heads=2),
        in_specs=({name: P("heads") if name == "sinks" else rows for name in arrays},),
        out_specs=(rows, P("batch", "heads")),
    )
    got, expected = (quick_jit(gradient(run))(arrays) for run in (sharded, on("reference")))
    assert_trees_close(got, expected)


@pytest.mark.parametrize("name", ["attention", "packed attention"])
def test_saving_the_named_results_spares_the_second_forward_kernel(name):
    case = CASES[name]()
    names = jax.checkpoint_policies.save_only_these_names("attention_output", "attention_lse")

    def kernels(wrap):
        run = wrap(lambda arrays: [case.on("pallas")(arrays)[0] ** 2])
        return launches(jax.grad(loss_of(run)), case.arrays)[0]

    plain = kernels(lambda run: run)
    assert kernels(functools.partial(jax.checkpoint, policy=names)) == plain
    assert kernels(jax.checkpoint) == plain + launches(case.on("pallas"), case.arrays)[0]
