import jax
import numpy as np
import pytest

import recurrent_jax as rj

CAPACITY = rj.Capacity(tokens=10, requests=5)
LENGTHS = [3, 2, 0, 5, 0]


def worked(workspace=12):
    return rj.plan_mla_chunks(
        LENGTHS, computed=[7, 0, 0, 15, 7], window=4, workspace=workspace, capacity=CAPACITY
    )


def fields(chunk):
    """Without the entries that pad it to static shapes."""
    size, rows = int(chunk.requests[1] - chunk.requests[0]), int(chunk.key_rows)
    ends = {"cu_q": size + 1, "cu_k": size + 1, "starts": size, "token_to_seq": rows}
    return {
        name: (x[: ends[name]] if name in ends else x).tolist()
        for name, x in chunk._asdict().items()
    }


FIRST = {
    "requests": [0, 3],
    "query_rows": [0, 5],
    "cu_q": [0, 3, 5, 5],
    "cu_k": [0, 6, 8, 8],
    "starts": [4, 0, 0],
    "token_to_seq": [0] * 6 + [1] * 2,
    "key_rows": 8,
    "max_q": 3,
    "max_k": 6,
}


def test_a_worked_plan():
    chunks = worked()
    assert chunks.count == 2
    assert fields(chunks.chunk(0)) == FIRST
    assert fields(chunks.chunk(1)) == {
        "requests": [3, 5],
        "query_rows": [5, 10],
        "cu_q": [0, 5, 5],
        "cu_k": [0, 8, 11],
        "starts": [12, 4],
        "token_to_seq": [0] * 8 + [1] * 3,
        "key_rows": 11,
        "max_q": 5,
        "max_k": 8,
    }
    for index in (2, 99):
        assert fields(chunks.chunk(index))["cu_k"] == [0]


def test_a_worked_refinement():
    refine = jax.jit(lambda chunks, computed, i: chunks.refine(computed).chunk(i))
    assert fields(refine(worked(), np.array([2, 0, 0, 15, 7]), 0)) == FIRST | {
        "starts": [0, 0, 0],
        "cu_k": [0, 5, 7, 7],
        "token_to_seq": [0, 0, 0, 0, 0, 1, 1, 2],
    }


def test_a_request_past_its_bound_gets_no_rows():
    assert fields(worked().refine([7, 1, 0, 15, 7]).chunk(0))["cu_k"] == [0, 6, 6, 6]


def test_a_request_is_never_split():
    with pytest.raises(ValueError, match="request 3 needs 8 key rows, but the workspace holds 7"):
        worked(7)


@pytest.mark.parametrize("lengths", [[], [1, 1]])
def test_no_prefills_give_no_chunks(lengths):
    assert rj.plan_mla_chunks(lengths, window=4, capacity=CAPACITY).count == 0


def test_decodes_keep_their_query_rows_and_take_no_keys():
    options = {"computed": [9, 9, 9], "window": 4, "capacity": CAPACITY}
    chunk = fields(rj.plan_mla_chunks([2, 3, 1], decode_tokens=2, **options).chunk(0))
    assert (chunk["cu_q"], chunk["cu_k"]) == ([0, 2, 5, 6], [0, 0, 6, 6])


@pytest.mark.parametrize(
    ("requests", "options", "rows"),
    [
        (64, {}, [0, 0, 4129, 16, 271, 0]),
        (64, {"window": 257}, [0, 288, 289, 16, 271, 0]),
        (6, {}, [0, 0, 4129, 16, 271, 0]),
        (64, {"decode_tokens": 1}, [4112, 4128, 4129, 16, 271, 0]),
    ],
)
def test_by_default_short_prefills_after_many_keys_are_absorbed(requests, options, rows):
    options = options | {"capacity": rj.Capacity(tokens=256, requests=requests), "workspace": 65536}
    lengths, computed = [16, 32, 33, 16, 16, 1], [4096, 4096, 4096, 0, 255, 0]
    chunks = rj.plan_mla_chunks(lengths, computed=computed, **options)
    assert np.diff(chunks.chunk(0).cu_k)[:6].tolist() == rows


def test_the_default_workspace_holds_the_longest_request():
    capacity = rj.Capacity(tokens=10, requests=5, pages=99, page_size=8, pages_per_request=9)
    chunks = rj.plan_mla_chunks([5, 5], computed=[67, 67], capacity=capacity)
    assert (chunks.workspace, chunks.count) == (72, 2)
    bounded = rj.plan_mla_chunks([5], computed=[70], workspace=65536, capacity=capacity)
    assert bounded.chunk(0).key_rows == 72


def test_a_request_past_the_default_workspace_takes_no_rows():
    chunks = rj.plan_mla_chunks([5, 5], computed=[10**5, 1], capacity=CAPACITY)
    assert (chunks.workspace, fields(chunks.chunk(0))["cu_k"]) == (65536, [0, 0, 6])
