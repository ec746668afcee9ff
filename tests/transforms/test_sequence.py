"""One sequence cut over devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import recurrent_jax as rj
from tests.layers.stepping import quick_jit
from tests.support import BF16, F16, F32, cases
from tests.transforms.cases import CASES, assert_trees_close, loss_of
from tests.transforms.meshes import collectives, mesh_of
from tests.transforms.shards import cut, wide

pytestmark = [pytest.mark.transforms, pytest.mark.usefixtures("on_cpu")]

NAMES = ("conv", "ssd", "kda", "bounded", "gdn")


@pytest.mark.covering
@pytest.mark.parametrize("name", cases(NAMES, fast=["conv"], spare=["bounded"]))
def test_outputs_and_gradients_equal_those_of_one_device(name, backend):
    case = CASES[name]()
    run = cut(case, case.arrays, backend, mesh_of(time=4))
    assert_trees_close(quick_jit(run)(case.arrays), case.oracle(wide(case.arrays)))
    got, expected = (
        quick_jit(jax.grad(loss_of(f)))(case.arrays) for f in (run, case.on("reference"))
    )
    assert_trees_close(got, expected)


@pytest.mark.covering
@pytest.mark.parametrize("devices", cases([1, 3], fast=[3]))
@pytest.mark.parametrize("name", cases(NAMES, fast=["gdn"]))
def test_16_bit_tokens_with_no_initial_state(name, devices):
    case = CASES[name]()
    arrays = case.params | {key: x.astype(BF16) for key, x in case.tokens.items()}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = quick_jit(cut(case, arrays, "pallas", mesh_of(time=devices)))(arrays)
    assert [x.dtype for x in got] == [BF16, BF16 if name == "conv" else F32]
    assert_trees_close(got, case.oracle(wide(arrays | {"initial_state": 0 * case.state})), BF16)


def test_a_parts_own_output_may_leave_float16s_range():
    def run(x, B, C, **options):
        dt, A, state = jnp.ones(x.shape[:3]), jnp.full(1, -1e-3), jnp.full((1, 1, 16, 16), -2900.0)
        return rj.ssd(x, dt, A, B, C, initial_state=state, **options)[0]

    x, B = np.full((2, 1, 4, 1, 16), np.reshape([100, 10], (2, 1, 1, 1, 1)), F16)
    C = np.broadcast_to(np.reshape([1, 1, 10, 1], (4, 1, 1)), x.shape).astype(F16)
    parts = {"mesh": mesh_of(time=2), "in_specs": P(None, "time"), "out_specs": P(None, "time")}
    got = quick_jit(jax.shard_map(lambda *x: run(*x, sequence_axis="time"), **parts))(x, B, C)
    assert_trees_close(got, run(x, B, C), F16)


@pytest.mark.parametrize("name", cases(NAMES))
def test_only_states_and_transitions_cross(name):
    case = CASES[name]()
    compiled = (
        quick_jit(cut(case, case.arrays, "xla", mesh_of(time=4))).lower(case.arrays).compile()
    )
    kinds, sizes = zip(*collectives(compiled), strict=True)
    assert set(kinds) == {"collective-permute", "all-reduce"}
    assert max(sizes) == case.state.size


def test_a_part_shorter_than_the_filters_history_is_refused():
    def conv(x):
        return rj.causal_conv(x, np.ones((1, 4), F32), sequence_axis="time")[0]

    run = jax.shard_map(
        conv, mesh=mesh_of(time=4), in_specs=P(None, "time"), out_specs=P(None, "time")
    )
    with pytest.raises(ValueError, match=r"needs 3 tokens on each device.*got 2"):
        run(np.ones((1, 8, 1), F32))
