import dataclasses

import jax
import numpy as np
import pytest

import recurrent_jax as rj

PLAIN = rj.Capacity(tokens=32, requests=6, slots=20, speculative_tokens=4)
ALIGN = dataclasses.replace(PLAIN, block_size=16, blocks_per_request=2)


def fields(commit):
    return [
        x.tolist()
        for x in (
            commit.lengths,
            commit.final_slots,
            commit.boundary_lengths,
            commit.boundary_slots,
        )
    ]


def test_row_selection():
    drafts = np.array([3, -1, -1, -1, 2, 0], np.int16)
    prefilling = [False, True, False, False, False, False]
    flags, rows = rj.recoverssm_spec_rows(prefilling, [0, 4, 11, 12, 12, 15, 16], drafts, 5)
    assert (flags.tolist(), flags.dtype) == ([1, -1, 1, -1, 1, -1], np.int16)
    assert (rows.tolist(), rows.dtype) == ([0, 2, 4], np.int64)
    assert drafts[0] == 3

    plan = rj.plan_batch(
        [4, 7, 1, 0, 3, 1], computed=[9] * 6, slots=range(6), speculative=flags > 0, capacity=PLAIN
    )
    assert plan.speculative_rows.tolist() == [0, 2, 4, -1, -1, -1]


def test_request_indices():
    indices = rj.recoverssm_request_indices([0, 2, 4], 3)
    assert (indices.tolist(), indices.dtype) == ([0, 2, 4], np.int32)
    assert rj.recoverssm_request_indices([0, 1, 2], 3) is None
    assert rj.recoverssm_request_indices([], 0) is None
    with pytest.raises(ValueError, match="rows must have count=3 entries, got 2"):
        rj.recoverssm_request_indices([0, 2], 3)


def test_the_plain_commit_plan_clamps_the_counts():
    speculative = [True] * 5 + [False]
    plan = rj.plan_batch(
        [4, 2, 4, 4, 4, 4],
        computed=[9] * 6,
        slots=[7, 0, 3, 4, -1, 5],
        speculative=speculative,
        capacity=PLAIN,
    )
    commit = jax.jit(rj.plan_commit)(plan, np.array([3, 9, 0, -5, 2, 2]))
    assert fields(commit) == [[3, 2, 0, 0, 0, 0], [7, 0, -1, -1, -1, -1], [0] * 6, [-1] * 6]
    assert rj.recoverssm_metadata(plan) is None


def align_plan():
    table = np.arange(10).reshape(5, 2)
    speculative = [True, True, False, True, True]
    return rj.plan_batch(
        [4] * 5, computed=[13] * 5, slot_table=table, speculative=speculative, capacity=ALIGN
    )


def test_the_align_commit_plan():
    lengths, final, room, boundary = fields(rj.plan_commit(align_plan(), [2, 3, 4, 4, 0, 4]))
    assert lengths == [2, 3, 0, 4, 0, 0]
    assert final == [0, 2, -1, 7, -1, -1]
    assert room == [3, 3, 0, 3, 0, 0]
    assert boundary == [-1, 2, -1, 6, -1, -1]


def test_postprocess():
    metadata = jax.jit(rj.recoverssm_metadata)(align_plan())
    assert (metadata.num_spec_decodes, metadata.block_size) == (4, 16)
    assert metadata.request_indices.tolist() == [0, 1, 3, 4, -1, -1]
    assert metadata.block_table.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [-1, -1]]
    accepted, mapping = np.array([3, 99, 4, 4, 4, 4]), np.array([4, 0, 1, -1, 5, 2])
    columns, counts = jax.jit(rj.recoverssm_postprocess)(
        metadata, accepted, mapping, np.full(5, 7), np.full(5, 9)
    )
    assert columns.tolist() == [1, 7, 7, 7, 0]
    assert counts.tolist() == [1, 9, 9, 9, 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": [5, 4]}, ValueError, r"lengths\[0\] is 5.*speculative_tokens is 4"),
        ({"speculative": None}, ValueError, "speculative must be given"),
        ({"speculative": [1, -1]}, TypeError, "speculative must hold True or False"),
        ({"speculative": [True]}, ValueError, "speculative must have one entry per request"),
        (
            {"slot_table": [[0, 1], [0, 3]]},
            ValueError,
            "boundary slots: requests 0 and 1 both write",
        ),
    ],
)
def test_bad_speculation(change, error, message):
    valid = {
        "lengths": [4, 4],
        "computed": [13, 13],
        "slot_table": [[0, 1], [2, 3]],
        "speculative": True,
    }
    with pytest.raises(error, match=message):
        rj.plan_batch(**valid | change, capacity=ALIGN)


def test_a_block_holds_a_window():
    with pytest.raises(ValueError, match="block_size must be at least the speculative window"):
        dataclasses.replace(ALIGN, block_size=3)
