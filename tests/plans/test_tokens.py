import dataclasses

import jax
import numpy as np
import pytest

import recurrent_jax as rj

CAPACITY = rj.Capacity(
    tokens=7,
    requests=3,
    pages=9,
    page_size=8,
    pages_per_request=2,
    conv_pages=9,
    conv_page_size=4,
    conv_pages_per_request=4,
    conv_width=4,
)


def plan(lengths, computed, conv_table, capacity=CAPACITY, **more):
    pages = [[5, 6], [2, 1], [3, 4]][: len(lengths)]
    tables = {"page_table": pages, "conv_table": conv_table}
    return rj.plan_batch(lengths, computed=computed, capacity=capacity, **tables, **more)


def lists(plan):
    return {name: x.tolist() for name, x in plan.token_metadata._asdict().items()}


def test_each_token_gets_its_position_owner_and_slots():
    planned = plan([3, 2], [7, 0], [[0, 8, 3], [-1]])
    assert lists(planned) == {
        "positions": [7, 8, 9, 0, 1, 0, 0],
        "seq_idx": [0, 0, 0, 1, 1, 0, 0],
        "query_start": [0, 0, 0, 3, 3, 0, 0],
        "conv_slots": [35, 12, 13, -1, -1, -1, -1],
        "attention_slots": [47, 48, 49, 16, 17, -1, -1],
        "conv_table": [[0, 8, 3, -1], [-1] * 4, [-1] * 4],
    }
    assert planned.owners.tolist() == [0, 0, 0, 1, 1, -1, -1]
    assert planned.page_table.tolist() == [[5, 6], [2, 1], [-1, -1]]


def test_advancing_on_the_device_equals_planning_again():
    capacity = dataclasses.replace(
        CAPACITY, slots=9, block_size=8, blocks_per_request=2, speculative_tokens=3
    )
    table, more = [[0, 8, 3], [], [1, 2]], {"slot_table": [[1, 2], [], [3, 4]], "speculative": True}
    advance = jax.jit(rj.Plan.advance)
    advanced = advance(plan([3, 0, 2], [7, 0, 2], table, capacity, **more), np.array([2, 0, 1]))
    assert lists(advanced) == lists(plan([3, 0, 2], [9, 0, 3], table, capacity, **more))
    for _ in range(2):
        advanced = advance(advanced)
    assert advanced.overflowed.tolist() == [True, False, True]
    assert lists(advanced)["attention_slots"] == [-1] * 7


def test_from_vllm():
    tables = {"block_table": [[5, 6], [2, 1]], "conv_table": [[7, 8, 3, 0], [1, 0, 0, 0]]}
    planned = rj.plan_from_vllm([0, 3, 5], [10, 2], capacity=CAPACITY, **tables)
    assert lists(planned) == lists(plan([3, 2], [7, 0], [[7, 8, 3], [1]]))


@pytest.mark.parametrize(
    ("lengths", "computed", "table"),
    [
        ([1], [8], [[0, 1, 0]]),  # A ring whose oldest page is out of reach.
        ([1], [4], [[0, 0]]),  # One page: the slot just behind the history.
        ([1, 1], [4, 4], [[0, 1], [0, 2]]),  # A shared prefix.
        ([1], [8], [[-1, 1, 2]]),  # An evicted page.
    ],
)
def test_recycled_and_shared_pages_are_allowed(lengths, computed, table):
    assert min(lists(plan(lengths, computed, table))["conv_slots"][: sum(lengths)]) >= 0


@pytest.mark.parametrize(
    ("lengths", "computed", "table", "message"),
    [
        ([5], [0], [[3, 3]], "position 0 of request 0 and position 4 of request 0 both write"),
        ([1, 1], [0, 0], [[3], [3]], "request 1 both write offset 0 of page 3"),
        ([2], [4], [[0, 0]], "reads its position 1, but position 5 of request 0 overwrites it"),
        ([4, 1], [0, 4], [[0], [0, 1]], "request 1 reads its position 1, but position 1 of"),
        ([1], [4], [[-1, 1]], "reads its position 1, but its page is a hole"),
        ([5], [0], [[3]], r"conv_table\[0\] is short: 5 tokens need 2 pages of 4"),
        ([1], [0], [[9]], r"past the cache's 9 pages \(capacity.conv_pages\)"),
        ([1], [0], [[0] * 5], "capacity.conv_pages_per_request is 4"),
        ([1], [0], None, "capacity.conv_pages is set, so conv_table must be given"),
    ],
)
def test_hazards_are_refused(lengths, computed, table, message):
    with pytest.raises(ValueError, match=message):
        plan(lengths, computed, table)


def test_a_conv_cache_needs_all_its_sizes():
    with pytest.raises(ValueError, match="sets conv_pages, but lacks conv_width"):
        dataclasses.replace(CAPACITY, conv_width=None)
