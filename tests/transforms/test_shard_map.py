"""Ops inside `jax.shard_map`, with requests or heads on each device."""

import jax
import numpy as np
import pytest
from jax import P

import recurrent_jax as rj
from tests.layers.stepping import quick_jit
from tests.support import F32, cases
from tests.transforms.cases import (
    CASES,
    EVERY_OP,
    assert_trees_close,
    loss_of,
    random_arguments,
)
from tests.transforms.meshes import collectives, mesh_of

pytestmark = [pytest.mark.transforms, pytest.mark.usefixtures("on_cpu")]


def on_shards(name, backend, split):
    """The op on four devices, whose arguments in `split` differ; and each device's arguments."""
    first, options = random_arguments(name)
    each = [first | {n: random_arguments(name, i)[0][n] for n in split} for i in range(4)]
    joined = first | {
        n: jax.tree.map(lambda *x: np.concatenate(x), *(a[n] for a in each)) for n in split
    }

    def run(arrays):
        return EVERY_OP[name][0](**arrays, **options, backend=backend)

    specs = {n: P("x") if n in split else P() for n in first}
    sharded = jax.shard_map(run, mesh=mesh_of(x=4), in_specs=(specs,), out_specs=P("x"))
    return sharded, joined, run, each


@pytest.mark.covering
@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("name", cases(EVERY_OP, fast=["ssd_prefill"]))
def test_every_op_gives_each_device_its_own_result(name, backend):
    sharded, joined, run, each = on_shards(name, backend, split=random_arguments(name)[0])
    compiled = quick_jit(sharded).lower(joined).compile()
    expected = jax.tree.map(lambda *x: np.concatenate(x), *map(quick_jit(run), each))
    assert_trees_close(compiled(joined), expected)
    assert collectives(compiled) == []


@pytest.mark.covering("name", backend=["xla"])
@pytest.mark.parametrize("backend", ["reference", "xla"])
@pytest.mark.parametrize("name", cases(EVERY_OP, fast=["ssd_decode"]))
def test_the_checks_pass_whichever_argument_varies(name, backend):
    for key in random_arguments(name)[0]:
        sharded, joined, run, each = on_shards(name, backend, split=[key])
        got, own = (
            jax.tree.leaves(jax.eval_shape(*call)) for call in ((sharded, joined), (run, each[0]))
        )
        assert [x.shape for x in got] == [(4 * len(x), *x.shape[1:]) for x in own]


def explicit_mesh(**sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), devices=jax.devices("cpu"))


@pytest.mark.covering
@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("name", cases(EVERY_OP, fast=["packed_conv"]))
def test_replicated_arrays_under_an_explicit_mesh(name, backend):
    """Also with only one of its axes manual."""
    *_, run, (arrays, *_) = on_shards(name, backend, split=())
    expected = [x.shape for x in jax.tree.leaves(jax.eval_shape(run, arrays))]
    with jax.set_mesh(explicit_mesh(x=2, y=2)):
        partly = jax.shard_map(lambda: run(arrays), in_specs=(), out_specs=P(), axis_names={"x"})
        for lowered in (jax.jit(run).lower(arrays), jax.jit(partly).lower()):
            assert [x.shape for x in jax.tree.leaves(lowered.out_info)] == expected


@pytest.mark.parametrize("name", cases(["conv", "packed ssd", "packed attention"]))
def test_gradients_under_an_explicit_mesh(name):
    case = CASES[name]()
    gradient = jax.grad(loss_of(case.on("pallas")))
    with jax.set_mesh(explicit_mesh(x=4)):
        got = quick_jit(gradient)(case.arrays)
    assert_trees_close(got, quick_jit(gradient)(case.arrays))


def test_a_plan_advances_under_an_explicit_mesh():
    plan = rj.plan_batch([3, 2], capacity=rj.Capacity(tokens=6, requests=2))
    with jax.set_mesh(explicit_mesh(x=4)):
        assert jax.jit(lambda plan: plan.advance().computed)(plan).tolist() == [3, 2]


def test_explicitly_split_packed_rows_are_refused_outside_shard_map():
    x = jax.device_put(np.ones((4, 2), F32), jax.NamedSharding(explicit_mesh(x=4), P("x")))
    plan = rj.plan_batch([4], capacity=rj.Capacity(tokens=4, requests=1))
    with pytest.raises(ValueError, match=r"x is split over explicit mesh axes.*jax.shard_map"):
        jax.jit(rj.packed_conv)(x, np.ones((2, 2), F32), plan)


@pytest.mark.slow
def test_each_shard_gets_its_own_mla_chunks():
    arrays, options = random_arguments("mla_prefill")
    capacity, each = arrays["plan"].capacity, []
    for lengths in ([5, 1], [2, 3]):
        plan = rj.plan_batch(lengths, slots=[0, 1], page_table=[[0, 2], [1]], capacity=capacity)
        each.append({"plan": plan, "chunks": rj.plan_mla_chunks(lengths, capacity=capacity)})

    def run(plans):
        return rj.mla_prefill(**arrays | plans, **options)

    sharded = jax.shard_map(run, mesh=mesh_of(x=2), in_specs=P("x"), out_specs=P("x"))
    joined = {key: rj.join_plans([plans[key] for plans in each]) for key in each[0]}
    assert_trees_close(quick_jit(sharded)(joined), np.concatenate(list(map(quick_jit(run), each))))


def head_axis(name, x):
    if name in ("A", "D", "A_log", "dt_bias", "weight", "bias", "dA_cumsum"):
        return 0
    if x.shape[-1] in (4, 8) and name not in "qk":
        return x.ndim - 1
    return 1 if name == "initial_state" else x.ndim - 2


@pytest.mark.covering
@pytest.mark.parametrize(
    ("backend", "checks"), [("xla", True), ("pallas", True), ("pallas", False)]
)
@pytest.mark.parametrize(
    "name",
    cases(
        [name for name in CASES if "bounded" not in name],
        fast=["packed conv"],
        spare=["gdn", "packed kda", "norm, then gate"],
    ),
)
def test_gradients_with_heads_on_two_devices(name, backend, checks):
    case = CASES[name]()
    run = case.on(backend)
    specs = {key: P(*[None] * head_axis(key, x), "x") for key, x in case.arrays.items()}
    y, *more = jax.eval_shape(run, case.arrays)
    outputs = [P(*[None] * head_axis("y", y), "x")]
    outputs += [specs.get("initial_state", P(*[None] * (x.ndim - 1), "x")) for x in more]
    sharded = jax.shard_map(
        run, mesh=mesh_of(x=2), in_specs=(specs,), out_specs=outputs, check_vma=checks
    )
    got, expected = (quick_jit(jax.grad(loss_of(f)))(case.arrays) for f in (sharded, run))
    assert_trees_close(got, expected)


def test_a_gathered_array_is_seen():
    gather = jax.shard_map(
        lambda x: jax.lax.all_gather(x, "x"), mesh=mesh_of(x=4), in_specs=P("x"), out_specs=P("x")
    )
    assert collectives(jax.jit(gather).lower(np.ones((4, 3), F32)).compile()) == [
        ("all-gather", 12)
    ]


def test_join_plans_names_what_is_wrong():
    one, other = (rj.plan_batch([1], capacity=rj.Capacity(tokens=n, requests=1)) for n in (1, 2))
    with pytest.raises(ValueError, match=r"plans\[1\] is .*tokens=2.*plans\[0\] is .*tokens=1"):
        rj.join_plans([one, other])
    with pytest.raises(ValueError, match="must not be empty"):
        rj.join_plans([])
    with pytest.raises(TypeError, match="list or tuple, got Plan"):
        rj.join_plans(one)
    with pytest.raises(TypeError, match=r"plans\[1\] must be a Plan"):
        rj.join_plans([one, None])
