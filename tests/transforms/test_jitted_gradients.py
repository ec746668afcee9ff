"""Every op's and layer's gradient, with all of XLA's rewrites. CI runs it on each JAX."""

import jax
import numpy as np
import pytest

from recurrent_jax.layers.rope import Rope, dense_positions, rotate
from tests.layers import small
from tests.layers.stepping import quick_jit
from tests.support import ON_GPU, cases, normal
from tests.transforms.cases import (
    CASES,
    assert_matches_finite_differences,
    assert_trees_close,
    loss_of,
)

pytestmark = pytest.mark.transforms


def unfused_jit(function):
    """The reference shares code with the backends, so a faulty fusion could spoil both alike."""
    options = {"xla_disable_hlo_passes": "fusion", "xla_backend_optimization_level": 0}
    return jax.jit(function, compiler_options=None if ON_GPU else options)


@pytest.mark.parametrize("name", CASES)
def test_ops(name):
    case = CASES[name]()
    gradients = quick_jit(jax.grad(loss_of(case.on("xla"))))(case.arrays)
    assert_matches_finite_differences(gradients, case)


@pytest.mark.parametrize("name", cases(small.LAYERS, fast=["GQA"]))
def test_layers(name):
    """20 tokens make one tile, which XLA takes out of its loop and fuses with its neighbours."""
    layer = small.LAYERS[name]
    arrays = small.weights(layer), normal(np.random.default_rng(0), 2, 20, small.HIDDEN)

    def gradient(backend):
        return jax.grad(loss_of(lambda *x: [layer.dense(*x, backend=backend)]), (0, 1))

    got, expected = quick_jit(gradient("xla")), unfused_jit(gradient("reference"))
    assert_trees_close(got(*arrays), expected(*arrays))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_reads_both_halves_of_a_pair_before_it_writes_one(interleaved):
    """A reshape of the result is what makes JAX 0.10.2 overlap them on a CPU."""
    rope = Rope(dim=16, interleaved=interleaved)

    def turn(x):
        return rotate(rope, x, dense_positions(x), start=16)[None]

    x = normal(np.random.default_rng(0), 2, 20, 4, 32)
    assert_trees_close(jax.jit(turn)(x), unfused_jit(turn)(x))
