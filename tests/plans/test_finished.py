"""`Plan.advance` retires finished requests, and a plan's `repr` shows its requests."""

import dataclasses

import jax
import numpy as np
import pytest

import recurrent_jax as rj

PAGED = rj.Capacity(tokens=2, requests=2, pages=4, page_size=2, pages_per_request=2)
SLOTS = rj.Capacity(tokens=6, requests=2, slots=6)
ALIGNED = dataclasses.replace(SLOTS, block_size=4, blocks_per_request=3, speculative_tokens=3)
FIRST, SECOND, NEITHER = [True, False], [False, True], [False, False]


def paged(table, computed=(1, 0)):
    return rj.plan_batch([1, 1], computed=computed, page_table=table, capacity=PAGED)


def test_a_request_that_ends_on_its_last_page_has_finished_and_not_overflowed():
    plan = paged([[0], [1, 2]]).advance(finished=FIRST).advance(finished=NEITHER).advance()
    assert (plan.finished.tolist(), plan.overflowed.tolist()) == (FIRST, NEITHER)
    assert plan.computed.tolist() == [2, 3]
    assert plan.page_table.tolist() == [[-1, -1], [1, 2]]


def test_an_overflow_cannot_pass_for_a_finish():
    plan = paged([[0], [1, 2]]).advance().advance(finished=FIRST)
    assert (plan.finished.tolist(), plan.overflowed.tolist()) == (NEITHER, FIRST)


def test_a_finished_request_keeps_its_pages_from_the_others():
    plan = paged([[0], [1, 0]]).advance(finished=FIRST).advance()
    assert plan.overflowed.tolist() == SECOND


@pytest.mark.parametrize(
    ("capacity", "slots"),
    [
        (dataclasses.replace(SLOTS, speculative_tokens=3), {"slots": [0, 3]}),
        (ALIGNED, {"slot_table": [[0, 1, 2], [3, 4, 5]]}),
    ],
)
def test_a_finished_request_commits_nothing_more(capacity, slots):
    plan = rj.plan_batch(
        [3, 3], computed=[1, 1], speculative=[True] * 2, capacity=capacity, **slots
    )
    plan = plan.advance([2, 3], finished=FIRST).advance([3, 3])
    assert (plan.computed.tolist(), plan.finished.tolist()) == ([3, 7], FIRST)
    assert (rj.plan_commit(plan, [1, 1]).final_slots >= 0).tolist() == SECOND


@pytest.mark.parametrize(
    ("finished", "error", "message"),
    [([0, 1], TypeError, "finished must hold booleans"), ([True], ValueError, r"shape \(2,\)")],
)
def test_bad_flags_are_named(finished, error, message):
    with pytest.raises(error, match=message):
        paged([[0], [1]]).advance(finished=finished)


def test_repr_shows_the_requests_wherever_it_can():
    plan = paged([[0], [1, 2]])
    assert repr(plan.advance(finished=FIRST)) == (
        "Plan(lengths=[1, 1], computed=[2, 1], page_table=[[], [1, 2]], finished=[True, False], "
        f"capacity={PAGED})"
    )
    many = rj.Capacity(tokens=99, requests=99, slots=99)
    long = repr(rj.plan_batch([1] * 99, computed=[0] * 99, slots=np.arange(99), capacity=many))
    assert "slots=[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, …]" in long
    assert repr(rj.plan_batch([], slots=[], capacity=SLOTS)).startswith("Plan(lengths=[], ")
    hidden = [rj.join_plans([plan, plan]), jax.eval_shape(lambda x: x, plan)]
    jax.jit(lambda traced: hidden.append(repr(traced)))(plan)
    assert set(map(str, hidden)) == {f"Plan({PAGED})"}
