"""Tables that would lose or overwrite tokens are refused on the host. Pages hold 4 tokens."""

import dataclasses
import timeit
import tracemalloc

import chex
import numpy as np
import pytest

import recurrent_jax as rj
from tests.probes import counter_inputs, counter_pool, flat, mean_step
from tests.support import F32, only
from tests.valid import VALID

PAGED = rj.Capacity(tokens=16, requests=3, pages=8, page_size=4, pages_per_request=3)
CONV = dataclasses.replace(
    PAGED, conv_pages=8, conv_page_size=4, conv_pages_per_request=3, conv_width=4
)
ALIGN = rj.Capacity(tokens=8, requests=2, slots=9, block_size=16, blocks_per_request=2)
DRAFTS = dataclasses.replace(ALIGN, speculative_tokens=4)
# In a huge cache the planner compares the pages' low bits first.
CACHES = pytest.mark.parametrize("pages", [8, 2**28])


@pytest.fixture(params=["xla", *only(pytest.mark.slow, ["reference"], ["pallas"])])
def backend(request):
    """These faults lie on the host, so one backend is enough for a quick run."""
    return request.param


@CACHES
@pytest.mark.parametrize(
    ("lengths", "computed", "table", "message"),
    [
        ([1], [4], [[2, 2]], "request 0 writes page 2 at its column 1, but request 0 .* column 0"),
        ([1], [9], [[2, 3, 2]], "request 0 writes page 2 at its column 2"),
        ([1, 1], [4, 5], [[1, 2], [2, 3]], "request 0 writes page 2 .* but request 1"),
        ([1, 1], [9, 0], [[1, 2, 3], [2]], "request 1 writes page 2 .* request 0 .* column 1"),
        ([0, 1], [2, 4], [[5], [1, 5]], "request 1 writes page 5 .* but request 0"),
    ],
)
def test_a_write_over_tokens_in_use_is_refused(pages, lengths, computed, table, message):
    capacity = dataclasses.replace(PAGED, pages=pages)
    with pytest.raises(ValueError, match=message):
        rj.plan_batch(lengths, computed=computed, page_table=table, capacity=capacity)


def test_pages_with_the_same_low_bits_do_not_collide():
    capacity, table = dataclasses.replace(PAGED, pages=2**28), [[2**27 + 1, -1, 2**26 - 1]]
    table.append([2**26 + 1, 2**27 - 1, 1])
    plan = rj.plan_batch([1, 1], computed=[8, 8], page_table=table, capacity=capacity)
    assert plan.page_table[:2].tolist() == table


def test_a_request_may_read_a_prefix_that_another_fills(backend):
    table = [[0, 1, 0], [0, 2, 0]]  # Zeros also pad it.
    plan = rj.plan_batch([5, 1], computed=[0, 4], page_table=table, capacity=PAGED)
    out, _ = mean_step(np.full((8, 4, 1, 16), np.nan, F32), plan, backend=backend)
    assert out[:6].tolist() == pytest.approx([0, 0.5, 1, 1.5, 2, 2])


@pytest.mark.parametrize("declared", [False, True], ids=["holes", "capacity.window"])
def test_a_ring_of_pages_serves_a_window_if_it_is_large_enough(backend, declared):
    capacity = dataclasses.replace(PAGED, pages_per_request=8, window=8 if declared else None)

    def plan(ring, computed):
        table = np.arange(8) % ring
        if not declared:
            table[: max(computed - 7, 0) // 4] = -1
        return rj.plan_batch([8], computed=[computed], page_table=[table], capacity=capacity)

    cache = np.full((8, 4, 1, 16), np.nan, F32)
    for computed in range(0, 32, 8):
        out, cache = mean_step(cache, plan(4, computed), window=8, backend=backend)
        expected = [(max(p - 7, 0) + p) / 2 for p in range(computed, computed + 8)]
        assert out[:8].tolist() == pytest.approx(expected)
    for computed in (8, 16):
        with pytest.raises(ValueError, match="request 0 still has tokens there"):
            plan(3, computed)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize(
    "op",
    [rj.paged_attention, rj.relative_attention, rj.latent_attention, rj.mla_decode, rj.mla_prefill],
)
def test_attention_may_not_look_past_the_capacitys_window(op, window):
    capacity = dataclasses.replace(VALID[op]["plan"].capacity, window=8)
    plan = rj.plan_batch([5], slots=[1], page_table=[[0, 2]], capacity=capacity)
    with pytest.raises(ValueError, match=r"window must be at most plan\.capacity\.window=8"):
        op(**VALID[op] | {"plan": plan}, window=window)


@pytest.mark.parametrize(
    ("capacity", "tables", "name"),
    [
        (PAGED, {"page_table": [[2, -1]]}, "page_table"),
        (PAGED, {"page_table": np.array([[2, -(2**40), 3]])}, "page_table"),
        (PAGED, {"page_table": [[]]}, "page_table"),
        (CONV, {"page_table": [[2, 3]], "conv_table": [[2, -1]]}, "conv_table"),
        (dataclasses.replace(ALIGN, block_size=4), {"slot_table": [[5, -1]]}, "slot_table"),
        (
            dataclasses.replace(ALIGN, block_size=4),
            {"slot_table": [[5, 0]], "null_slot": 0},
            "slot_table",
        ),
    ],
)
def test_padding_does_not_hide_a_short_table(capacity, tables, name):
    with pytest.raises(ValueError, match=rf"{name}\[0\] is short: 6 tokens need 2"):
        rj.plan_batch([6], capacity=capacity, **tables)


def test_a_row_that_is_null_throughout_is_a_null_request(backend):
    plan = rj.plan_batch([6, 1], computed=[13, 0], slot_table=[[-1], [1]], capacity=ALIGN)
    y, pool = rj.ssd_prefill(*counter_inputs(8), counter_pool([7] * 9), plan, backend=backend)
    assert flat((y, pool)) == ([0] * 6 + [1, 0], [7, 1] + [7] * 7)


@pytest.mark.parametrize(
    ("sizes", "metadata"),
    [
        ({"tokens_per_request": 1, "slots": 2}, {"slots": [1]}),
        ({"tokens": 1, "slots": 2}, {"slots": [1]}),
        ({"speculative_tokens": 4, "slots": 2}, {"slots": [1], "speculative": True}),
        (
            {"tokens_per_request": 1, "pages": 2, "page_size": 4, "pages_per_request": 1},
            {"page_table": [[1]]},
        ),
    ],
)
def test_decodes_and_drafts_must_state_computed(sizes, metadata):
    capacity = rj.Capacity(**{"tokens": 4, "requests": 1} | sizes)
    with pytest.raises(ValueError, match="computed must be given, since request 0"):
        rj.plan_batch([1], capacity=capacity, **metadata)
    assert rj.plan_batch([1], computed=[0], capacity=capacity, **metadata).lengths[0] == 1


@pytest.mark.parametrize("new", [1, 5])
def test_vllms_null_block_is_a_hole(backend, new):
    cache = np.full((8, 4, 1, 16), 1000, F32)
    plan = rj.plan_from_vllm([0, new], [5], block_table=[[0, 3]], capacity=PAGED)
    out, after = mean_step(cache, plan, backend=backend)
    assert out[new - 1] == 4
    assert (after[0] == 1000).all()


@pytest.mark.parametrize("seq_lens", [[3, 3], [3, 99]])
def test_vllms_dummy_batch_holds_null_requests(backend, seq_lens):
    capacity = dataclasses.replace(CONV, slots=9, block_size=4, blocks_per_request=3)
    tables = dict.fromkeys(("block_table", "conv_table", "slot_table"), np.zeros((2, 8), np.int32))
    plan = rj.plan_from_vllm([0, 3, 6], seq_lens, slots=[0, 0], capacity=capacity, **tables)
    out, cache = mean_step(np.full((8, 4, 1, 16), 1000, F32), plan, backend=backend)
    y, pool = rj.ssd_prefill(*counter_inputs(16), counter_pool([7] * 9), plan, backend=backend)
    assert flat((out, y, pool)) == ([0] * 16, [0] * 16, [7] * 9)
    assert (cache == 1000).all()
    assert (plan.token_metadata.conv_slots < 0).all()


@pytest.mark.parametrize("convert", [list, np.array, lambda x: np.array(x, np.uint8)])
def test_vllms_table_may_be_wider_than_the_capacity(convert):
    table = convert([[1, 2, 3, 99, 1, 0, 0, 0]])
    plan = rj.plan_from_vllm([0, 1], [12], block_table=table, lookahead=50, capacity=PAGED)
    expected = rj.plan_batch([1], computed=[11], page_table=[[1, 2, 3]], capacity=PAGED)
    chex.assert_trees_all_equal(plan, expected)
    for wide in (table, convert([[0, 0, 0, 4]])):
        with pytest.raises(ValueError, match=r"block_table\[0\] uses is 4, but capacity.pages_per"):
            rj.plan_from_vllm([0, 1], [13], block_table=wide, capacity=PAGED)


def test_a_partial_acceptance_needs_a_slot_in_the_first_block(backend):
    def plan(total, table):
        return rj.plan_from_vllm(
            [0, 4], [total], slots=[8], slot_table=[table], speculative=True, capacity=DRAFTS
        )

    with pytest.raises(ValueError, match=r"slot_table\[0\]\[0\] is null, but request 0"):
        plan(17, [0, 8])
    assert plan(20, [0, 8]).computed[0] == 16

    first, pool, inputs = plan(17, [5, 8]), counter_pool([0] * 8 + [13]), counter_inputs(8)
    _, records = rj.ssd_verify(*inputs, pool, first, backend=backend)
    pool, _ = rj.recoverssm_commit(records, None, pool, None, first, [2, 0], backend=backend)
    y, _ = rj.ssd_verify(*inputs, pool, first.advance([2, 0]), backend=backend)
    assert flat(y)[:4] == [16, 17, 18, 19]


@pytest.mark.parametrize("vllm", [False, True])
@pytest.mark.parametrize("name", ["page_table", "conv_table", "slot_table"])
def test_a_huge_row_is_refused_before_the_table_is_padded(name, vllm):
    sizes = {"tokens": 8192, "requests": 8192, "slots": 9, "block_size": 4, "blocks_per_request": 3}
    capacity, ones = dataclasses.replace(CONV, **sizes), np.ones(8192, int)
    tables = dict.fromkeys(("page_table", "conv_table", "slot_table"), -ones[:, None])
    tables[name] = [[-1]] * 8191 + [np.ones(200_000, np.int32)]

    def plan():
        if not vllm:
            return rj.plan_batch(ones, capacity=capacity, **tables)
        tables["block_table"], totals = tables.pop("page_table"), [*ones[1:], 800_000]
        return rj.plan_from_vllm(np.arange(8193), totals, capacity=capacity, **tables)

    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"_table\[8191\].* is 200000, but capacity"):
            plan()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**23


def test_planning_time_grows_no_faster_than_the_tables():
    """The least of many runs is steady on a busy machine, and ratios hold on a slow one."""

    def seconds(requests, width, pool=1):
        rng, pages = np.random.default_rng(0), requests * width * pool
        paging = {"pages": pages, "page_size": 4, "pages_per_request": width}
        batch = {
            "capacity": rj.Capacity(tokens=requests, requests=requests, slots=requests, **paging),
            "lengths": np.ones(requests, int),
            "computed": rng.integers(0, 4 * width, requests),
            "slots": rng.permutation(requests),
            "page_table": rng.choice(pages, (requests, width), replace=False).astype(np.int32),
        }
        return min(timeit.repeat(lambda: rj.plan_batch(**batch), number=1, repeat=100))

    base = seconds(256, 64)
    assert seconds(8 * 256, 64) < 2 * 8 * base
    assert seconds(256, 8 * 64) < 2 * 8 * base
    assert seconds(256, 64, pool=10_000) < 8 * base
