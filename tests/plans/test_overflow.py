"""A loop on the device that outruns its tables stops that request alone. Pages hold 4 tokens."""

import contextlib
import dataclasses
import functools

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from tests.probes import counter_inputs, counter_pool, mean_step
from tests.support import F32, same_bits
from tests.valid import VALID

NAN = np.nan
PAGED = rj.Capacity(
    tokens=2, requests=2, tokens_per_request=1, pages=8, page_size=4, pages_per_request=3
)
ALIGN = rj.Capacity(
    tokens=2, requests=2, tokens_per_request=1, slots=6, block_size=2, blocks_per_request=3
)


@functools.partial(jax.jit, static_argnames=("step", "steps", "options"))
def _scan(step, state, plan, steps, options):
    def body(carry, _):
        state, plan = carry
        out, state = step(state, plan, **dict(options))
        return (state, plan.advance()), (out.ravel(), plan.overflowed)

    return jax.lax.scan(body, (state, plan), length=steps)


def counter_step(pool, plan, backend):
    return rj.ssd_decode(*counter_inputs(2), pool, plan, backend=backend)


def loop(step, state, plan, steps, **options):
    """Each request's outputs and flags by step, the last state, and the last plan."""
    (state, plan), (out, flags) = _scan(step, state, plan, steps, tuple(options.items()))
    return np.asarray(out).T, flags.T.tolist(), np.asarray(state), plan


def history(table, computed):
    """A cache that holds each request's positions so far, and NaN elsewhere."""
    cache = np.full((8, 4, 1, 16), NAN, F32)
    for row, count in zip(table, computed, strict=True):
        for position in range(count):
            cache[row[position // 4], position % 4] = position
    return cache


def flags_after(plan, steps):
    for _ in range(steps):
        plan = plan.advance()
    return plan.overflowed.tolist()


@pytest.mark.parametrize(
    ("table", "first"),
    [
        ([[0, 4, 0], [1, 0, 0]], 1),
        ([[4, 0, 5], [1, 0, 0]], 8),  # The page stands at the same column of both.
        ([[0, 4, 0], [1, -1, -1]], 1),
        ([[0, 4, 0], [1, 1, 1]], 1),
    ],
)
def test_a_loop_stops_at_the_tables_padding(backend, table, first):
    plan = rj.plan_batch([1, 1], computed=[first, 3], page_table=table, capacity=PAGED)

    out, flags, cache, plan = loop(mean_step, history(table, [first, 3]), plan, 3, backend=backend)

    np.testing.assert_allclose(out, [(first + np.arange(3)) / 2, [1.5, NAN, NAN]], 1e-6)
    assert flags == [[False] * 3, [False, True, True]]
    assert same_bits(cache, history(table, [first + 3, 4]))
    assert plan.computed.tolist() == [first + 3, 4]


@pytest.mark.parametrize(("lookahead", "last"), [(None, [2, 2.5, 3]), (0, [NAN] * 3)])
def test_a_loop_uses_only_the_pages_that_vllm_has_allocated(backend, lookahead, last):
    table = [[2, 3, 4]]
    plan = rj.plan_from_vllm([0, 1], [1], block_table=table, lookahead=lookahead, capacity=PAGED)
    out, flags, cache, _ = loop(mean_step, history(table, [0]), plan, 7, backend=backend)
    np.testing.assert_allclose(out, [[0, 0.5, 1, 1.5, *last], [0] * 7], 1e-6)
    assert flags[0] == [False] * 4 + [lookahead == 0] * 3
    assert same_bits(cache, history(table, [4 if lookahead == 0 else 7]))


@pytest.mark.parametrize(
    ("table", "computed", "steps", "expected"),
    [
        ([[0, 1, 2], [3, 4, 5]], [11, 0], 1, [True, False]),  # Past the table's width.
        ([[1, 0], [2, 0]], [3, 3], 1, [True, True]),  # Both enter one page at once.
        ([[0, -1], [2, 0]], [3, 1], 3, [True, True]),  # A stopped request keeps its pages.
        ([[0, 1], [2, 0]], [3, 3], 1, [False, True]),
        ([[0, 1, 2], [0, 3, 4]], [4, 6], 5, [False, False]),  # A shared prefix.
        ([[-1], [0, 1, 2]], [2, 0], 11, [False, False]),  # A null request.
    ],
)
def test_who_overflows(table, computed, steps, expected):
    plan = rj.plan_batch([1, 1], computed=computed, page_table=table, capacity=PAGED)
    assert flags_after(plan, steps - 1) != [True, True]
    assert flags_after(plan, steps) == expected


def test_a_loop_goes_round_a_ring_that_is_large_enough(backend):
    capacity = dataclasses.replace(PAGED, pages_per_request=6, window=6)
    table = [[0, 1, 2] * 2, [3, 4] * 3]
    plan = rj.plan_batch([1, 1], computed=[0, 0], page_table=table, capacity=capacity)
    out, flags, *_ = loop(mean_step, history([], []), plan, 24, window=6, backend=backend)
    means = [(max(p - 5, 0) + p) / 2 for p in range(24)]
    np.testing.assert_allclose(out, [means, means[:8] + [NAN] * 16], 1e-6)
    assert flags == [[False] * 24, [False] * 8 + [True] * 16]


@pytest.mark.parametrize("row", [[3], [3, 0, 0], [3, 3, 3]])
def test_a_loop_stops_at_the_end_of_its_slots(backend, row):
    plan = rj.plan_batch([1, 1], computed=[0, 0], slot_table=[[0, 1, 2], row], capacity=ALIGN)
    out, flags, pool, _ = loop(counter_step, counter_pool([9] * 6), plan, 5, backend=backend)
    np.testing.assert_array_equal(out, [[1, 2, 3, 4, 5], [1, 2, NAN, NAN, NAN]])
    assert flags == [[False] * 5, [False] * 2 + [True] * 3]
    assert pool.ravel().tolist() == [2, 4, 5, 2, 9, 9]


def test_a_loop_does_not_overwrite_the_prefix_that_it_resumed_from():
    batch = {"computed": [3], "source_slots": [0], "slot_table": [[-1, 4, 0]]}
    assert flags_after(rj.plan_batch([1], **batch, capacity=ALIGN), 1) == [True, False]


def test_drafts_past_the_slot_table_are_not_committed(backend):
    sizes = {"tokens": 4, "tokens_per_request": 2, "speculative_tokens": 2}
    plan = rj.plan_batch(
        [2, 2],
        computed=[0, 0],
        slot_table=[[0, 1], [3]],
        speculative=True,
        capacity=dataclasses.replace(ALIGN, **sizes),
    ).advance([1, 1])
    pool = counter_pool([1] * 6)
    y, records = rj.ssd_verify(*counter_inputs(4), pool, plan, backend=backend)
    pool, _ = rj.recoverssm_commit(records, None, pool, None, plan, [2, 1], backend=backend)
    np.testing.assert_array_equal(y.ravel(), [2, 3, NAN, NAN])
    assert pool.ravel().tolist() == [2, 3, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("length", "row", "steps"),
    [
        (1, [5] * 4, None),  # One page holds a token and the three before it.
        (2, [5, 6] * 2, None),
        (2, [5] * 4, 2),
        (2, [5, -1, -1, -1], 2),
        (1, [5, 0, 0, 0], 4),  # Its neighbour's page.
    ],
)
def test_a_conv_ring_that_is_too_small_overflows(length, row, steps):
    sizes = {"conv_pages": 8, "conv_page_size": 4, "conv_pages_per_request": 4, "conv_width": 4}
    capacity = dataclasses.replace(PAGED, tokens=3, tokens_per_request=2, **sizes)
    tables = {"page_table": [[0, 1, 2], [3, 4, 5]], "conv_table": [[0, 1, 2], row]}
    plan = rj.plan_batch([1, length], computed=[0, 0], **tables, capacity=capacity)
    for step in range(6):
        stopped = steps is not None and step >= steps
        assert plan.overflowed.tolist() == [False, stopped]
        for slots in plan.token_metadata[3:5]:
            assert (slots[: 1 + length] >= 0).tolist() == [True] + [not stopped] * length
        plan = plan.advance()


def _sparse(op):
    def run(plan, cache, rows, backend, **arguments):
        selection = rj.sparse_mla_rows(rows, plan, cache, backend=backend)
        return op(cache=cache, rows=selection[0], counts=selection[1], backend=backend, **arguments)

    return run


_SERVING = [
    *(rj.conv_prefill, rj.ssd_prefill, rj.delta_rule_prefill, rj.paged_attention),
    *(rj.relative_attention, rj.latent_attention, rj.mla_decode, rj.mla_prefill),
    *(rj.sparse_latent_attention, rj.sparse_mla),
]


@pytest.mark.parametrize("op", _SERVING)
@pytest.mark.parametrize("backend", ["xla", pytest.param("pallas", marks=pytest.mark.slow)])
def test_every_op_gives_nan_to_a_stopped_request_alone(backend, op):
    capacity = VALID[rj.paged_attention]["plan"].capacity
    plan = rj.plan_batch([3, 2], page_table=[[0], [1]], slots=[0, 1], capacity=capacity).advance()
    arguments = VALID[op] | {"plan": plan, "backend": backend}
    if op is rj.mla_prefill:
        arguments["chunks"] = rj.plan_mla_chunks([3, 2], computed=[3, 2], capacity=capacity)
    if op is rj.paged_attention:
        arguments["return_lse"] = True

    out, *rest = jax.tree.leaves((_sparse(op) if "rows" in arguments else op)(**arguments))

    expected = np.array([True] * 3 + [False] * 3)[:, None]
    assert (np.isnan(out).reshape(6, -1) == expected).all()
    if op is rj.paged_attention:
        assert (expected == np.isnan(rest[0]).T).all()
    if "pool" in arguments:
        assert same_bits(rest[0][0], arguments["pool"][0])


@pytest.mark.parametrize("op", [rj.conv_prefill, rj.paged_attention], ids=["pool", "cache"])
def test_a_traced_layer_outside_the_stack_gives_nan(backend, op):
    arguments = {
        name: x[None] if name.endswith(("pool", "cache")) else x for name, x in VALID[op].items()
    }
    run = jax.jit(lambda layer: jax.tree.leaves(op(**arguments, layer=layer, backend=backend)))
    for layer in (-1, 0, 1):
        out, *pools = run(layer)
        assert ([layer != 0] * 5 + [False] == np.isnan(out).reshape(6, -1).T).all()
        assert layer == 0 or all(same_bits(pool, arguments["pool"]) for pool in pools)


@pytest.mark.parametrize("setting", ["strict", "x64", "explicit mesh"])
@pytest.mark.slow
def test_advancing_works_under_any_setting(setting):
    sizes = {"conv_pages": 8, "conv_page_size": 4, "conv_pages_per_request": 3, "conv_width": 1}
    sizes |= {"slots": 6, "block_size": 4, "blocks_per_request": 3}
    tables = dict.fromkeys(("page_table", "conv_table", "slot_table"), ([0, 1], [2]))
    capacity = dataclasses.replace(PAGED, **sizes)
    plan = rj.plan_batch([1, 1], computed=[3, 3], **tables, capacity=capacity)
    strict = setting == "strict"
    with (
        jax.numpy_rank_promotion("raise" if strict else "allow"),
        jax.numpy_dtype_promotion("strict" if strict else "standard"),
        jax.enable_x64(setting == "x64"),
        contextlib.ExitStack() as stack,
    ):
        if setting == "explicit mesh":
            stack.enter_context(jax.set_mesh(jax.make_mesh((1,), ("x",))))
        out, _ = jax.jit(
            lambda p: mean_step(history([[0], [2]], [4, 4]), p.advance(), backend="xla")
        )(plan)
        assert plan.advance().overflowed.tolist() == [False, True]
        np.testing.assert_array_equal(out, [2, NAN])
