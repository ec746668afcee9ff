import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests import delta, oracles, ssd
from tests.recurrences import blank_pools, commit, draw, pack, run
from tests.support import (
    BF16,
    F16,
    F32,
    assert_close,
    cases,
    jitted,
    normal,
    only,
    pad_rows,
    row_slices,
    same_bits,
)

CAPACITY = rj.Capacity(tokens=16, requests=6, slots=7, speculative_tokens=4)
# A full window, an empty request, a null slot, a prefill, and a new request that forks nothing.
PLAN = rj.plan_batch(
    [4, 0, 2, 5, 3],
    computed=[9, 9, 9, 9, 0],
    source_slots=[6, 1, -1, 3, 0],
    slots=[2, 1, -1, 3, 0],
    speculative=[True, True, True, False, True],
    capacity=CAPACITY,
)
ACCEPTED = np.array([3, 1, 2, 5, 7, 1])


def drafts(rng, family, count, rows, columns, dtype):
    """A family's verify op, its oracle and its options, and then tokens and parameters."""
    if family == "ssd":
        operands = ssd.operands(rng, count, dim=rows, state=columns, dtype=dtype)
        return rj.ssd_verify, oracles.ssd, {"dt_softplus": True}, *operands
    operands = delta.operands(rng, family, count, value_dim=rows, key_dim=columns, dtype=dtype)
    return rj.delta_rule_verify, oracles.delta_rule, delta.GATES[family], *operands


@pytest.mark.covering("rows", backend=["xla", "pallas"])
@pytest.mark.covering("family", "backend")
@pytest.mark.parametrize("family", cases(["ssd", "bounded", "gdn"], fast=["gdn"]))
@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "pool_dtype"),
    [
        (128, 128, BF16, F32),
        pytest.param(3, 2, F32, F32, marks=pytest.mark.slow),
        pytest.param(2, 1, F32, F32, marks=pytest.mark.slow),
        pytest.param(80, 200, F16, BF16, marks=pytest.mark.slow),
    ],
)
def test_verify_then_commit(backend, family, rows, columns, dtype, pool_dtype):
    rng = np.random.default_rng(0)
    op, oracle, options, tokens, params = drafts(rng, family, 14, rows, columns, dtype)
    tokens = {name: pad_rows(x, 16) for name, x in tokens.items()}
    for x in tokens.values():
        x[3:11] = np.nan  # A rejected draft, and the requests that are not verified.
    pool = np.full((7, 4, rows, columns), np.nan, pool_dtype)
    pool[6] = normal(rng, *pool.shape[1:])

    y, records = jitted(op, backend=backend, **options)(**tokens, **params, pool=pool, plan=PLAN)
    after, nothing = commit(records, None, pool, None, PLAN, ACCEPTED, backend=backend)

    assert nothing is None
    assert not np.delete(y.astype(F32), [0, 1, 2, 3, 11, 12, 13], axis=0).any()
    for kept, state, slot in (
        (slice(0, 3), pool[6], 2),
        (slice(11, 14), np.zeros(pool.shape[1:]), 0),
    ):
        own = {name: x[kept] for name, x in tokens.items()}
        output, state = oracle(**own, **params, state=state, **options)
        assert_close(y[kept], output, dtype)
        assert_close(after[slot], state, pool_dtype)
    assert same_bits(np.delete(after, [0, 2], axis=0), np.delete(pool, [0, 2], axis=0))


@pytest.mark.covering
@pytest.mark.parametrize("family", cases(["ssd", "bounded", "gdn"], fast=["bounded"]))
@pytest.mark.parametrize(
    ("window", "rows", "columns", "dtype"),
    [(16, 24, 128, BF16), *only(pytest.mark.slow, (9, 3, 1, F32), (13, 20, 200, F32))],
)
def test_a_long_window(family, window, rows, columns, dtype):
    """The kernels loop over its tokens. The first request's last two drafts are NaN."""
    rng, lengths = np.random.default_rng(0), [window, 2, window - 3]
    capacity = rj.Capacity(tokens=3 * window, requests=4, slots=3, speculative_tokens=window)
    slots = {"computed": [9, 9, 0], "slots": [2, -1, 0]}
    plan = rj.plan_batch(lengths, **slots, speculative=True, capacity=capacity)
    op, oracle, options, tokens, params = drafts(rng, family, sum(lengths), rows, columns, dtype)
    tokens = {name: pad_rows(x, capacity.tokens) for name, x in tokens.items()}
    for x in tokens.values():
        x[window - 2 : window + 2] = np.nan
    pool = np.full((3, 4, rows, columns), np.nan, F32)
    pool[2] = normal(rng, *pool.shape[1:])

    y, records = jitted(op, backend="pallas", **options)(**tokens, **params, pool=pool, plan=plan)
    accepted = np.array([window - 2, 2, window, 0])
    after, _ = commit(records, None, pool, None, plan, accepted, backend="pallas")

    first, null, last = row_slices(lengths)
    assert not np.r_[y[null], y[last.stop :]].astype(F32).any()
    for kept, state, slot in (
        (slice(first.stop - 2), pool[2], 2),
        (last, np.zeros(pool.shape[1:]), 0),
    ):
        own = {name: x[kept] for name, x in tokens.items()}
        output, state = oracle(**own, **params, state=state, **options)
        assert_close(y[kept], output, dtype)
        assert_close(after[slot], state)
    for field in jax.tree.leaves(records):
        assert not np.r_[field[1], field[2, lengths[2] :], field[3]].any()


def verified(backend, pools, layer=None):
    tokens, params = draw(np.random.default_rng(1), "gdn", 14)
    return run(
        "verify", "gdn", pack([tokens], CAPACITY), params, pools, PLAN, layer, backend=backend
    )[1]


@pytest.mark.slow
def test_one_layer_of_a_stack(backend):
    stacks = jax.tree.map(jnp.ones_like, blank_pools(3, 7))
    lone = tuple(stack[0] for stack in stacks)
    expected = commit(*verified(backend, lone), *lone, PLAN, ACCEPTED, backend=backend)
    for layer in (1, 3, -1):
        saved = verified(backend, stacks, layer)
        after = commit(*saved, *stacks, PLAN, ACCEPTED, layer=layer, backend=backend)
        for i in range(3):
            own = tuple(stack[i] for stack in after)
            chex.assert_trees_all_close(own, expected if i == layer else lone, atol=1e-6)


def test_records_take_under_a_quarter_of_a_state():
    keys, heads = jax.ShapeDtypeStruct((16, 32, 128), BF16), jax.ShapeDtypeStruct((16, 32), BF16)
    pool = jax.ShapeDtypeStruct((7, 32, 128, 128), F32)
    _, records = jax.eval_shape(rj.delta_rule_verify, keys, keys, keys, keys, heads, pool, PLAN)
    conv = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((16, 12288), (12288, 4), (7, 3, 12288)))
    _, window = jax.eval_shape(rj.conv_verify, *conv, PLAN)
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((records, window)))
    assert held / CAPACITY.requests < 32 * 128 * 128 * 4 / 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"records": lambda r: jax.tree.map(lambda x: x[:, :3], r)},
            ValueError,
            "records must have shape.*window=4",
        ),
        (
            {"records": lambda r: jax.tree.map(lambda x: x[:5], r)},
            ValueError,
            "records must have shape.*requests=6",
        ),
        (
            {"records": lambda r: jax.tree.map(lambda x: x[None], r)},
            ValueError,
            "records must have shape",
        ),
        ({"records": jax.tree.leaves}, TypeError, "records must be Records"),
        ({"records": lambda _: None}, ValueError, "records and pool must be given together"),
        ({"pool": lambda x: x[..., :8]}, ValueError, "records must have shape.*from pool"),
        (
            {"conv_window": lambda x: x[:, :4]},
            ValueError,
            "conv_window must have speculative_tokens=4",
        ),
        ({"conv_pool": lambda x: x[:, :2]}, ValueError, "history of 1 to 2"),
        ({"accepted": lambda x: x[:5]}, ValueError, r"accepted must have shape \(6,\)"),
        ({"accepted": lambda x: x / 2}, TypeError, "accepted must hold integers"),
        (
            {
                "plan": lambda _: rj.plan_batch(
                    [1], slots=[0], capacity=rj.Capacity(tokens=16, requests=6, slots=7)
                )
            },
            ValueError,
            "plan has no speculative requests",
        ),
    ],
)
def test_a_bad_commit_loses_no_pool(change, error, message):
    pools = blank_pools(7)
    names = ("records", "conv_window", "pool", "conv_pool", "plan", "accepted")
    given = zip(names, (*verified("xla", pools), *pools, PLAN, ACCEPTED), strict=True)
    arguments = {name: change.get(name, lambda x: x)(x) for name, x in given}
    with pytest.raises(error, match=message):
        jax.jit(rj.recoverssm_commit, donate_argnames=("pool", "conv_pool"))(**arguments)
    assert not arguments["pool"].is_deleted()
    assert not arguments["conv_pool"].is_deleted()
