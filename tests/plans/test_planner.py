import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj

PAGING = {"pages": 9, "page_size": 4, "pages_per_request": 3}
CAPACITY = rj.Capacity(tokens=12, requests=4, slots=5, **PAGING)
BATCH = {
    "lengths": [5, 0, 1],
    "computed": [0, 3, 6],
    "slots": [4, 0, 2],
    "page_table": [[8, 0], [], [3, 5]],
    "capacity": CAPACITY,
}


def test_properties():
    plan = rj.plan_batch(**BATCH)
    assert plan.cu_seqlens.tolist() == [0, 5, 5, 6, 6]
    assert plan.lengths.tolist() == [5, 0, 1, 0]
    assert plan.computed.tolist() == [0, 3, 6, 0]
    assert plan.positions.tolist() == [0, 1, 2, 3, 4, 6] + [0] * 6


def test_shapes_depend_on_the_capacity_alone():
    empty = rj.plan_batch([], slots=[], page_table=[], capacity=CAPACITY)
    chex.assert_trees_all_equal_shapes_and_dtypes(rj.plan_batch(**BATCH), empty)
    chex.assert_type(jax.tree.leaves(empty), np.int32)


@pytest.mark.parametrize("convert", [tuple, np.array, jnp.array, lambda x: np.array(x, np.int8)])
def test_metadata_may_be_any_kind_of_array(convert):
    given = BATCH | {"page_table": [[8, 0], [-1, -1], [3, 5]]}
    converted = {name: convert(x) for name, x in given.items() if name != "capacity"}
    chex.assert_trees_all_equal(rj.plan_batch(**given | converted), rj.plan_batch(**BATCH))


def test_from_vllm():
    plan = rj.plan_from_vllm(
        np.array([0, 5, 6, 7, 8]),
        np.array([5, 7, 2, 0]),
        block_table=np.array([[8, 6], [3, 5], [1, 0], [0, 0]]),
        slots=[4, 2, 0, 3],
        capacity=CAPACITY,
    )
    table = [[8, 6], [3, 5], [1, -1], [-1, -1]]
    expected = rj.plan_batch(
        [5, 1, 1, 1],
        key_lengths=[5, 1, 1, 0],
        computed=[0, 6, 1, 0],
        slots=[4, 2, -1, -1],
        page_table=table,
        capacity=CAPACITY,
    )
    chex.assert_trees_all_equal(plan, expected)


def test_advance_resumes_from_the_written_slot():
    first = BATCH | {"lengths": [2, 0, 1], "source_slots": [4, 0, 1]}
    expected = rj.plan_batch(**first | {"computed": [2, 3, 7], "source_slots": None})
    chex.assert_trees_all_equal(jax.jit(rj.Plan.advance)(rj.plan_batch(**first)), expected)


def test_advance_clamps_the_accepted_counts():
    capacity = rj.Capacity(tokens=12, requests=4, **PAGING)
    plan = rj.plan_batch(**BATCH | {"slots": None, "capacity": capacity})
    assert jax.jit(rj.Plan.advance)(plan, np.array([2, 9, -1, 9])).computed.tolist() == [2, 3, 6, 0]
    with pytest.raises(ValueError, match="cannot take tokens back out of a recurrent state"):
        rj.plan_batch(**BATCH).advance([2, 0, 0, 0])


@pytest.mark.parametrize(("lookahead", "expected"), [(0, [0, 0, 0, 0]), (None, [0, 0, 0, 7])])
def test_vllms_stale_pages_are_not_written(lookahead, expected):
    """Even within the lookahead, request 0 may not enter page 2, which request 1 has in use."""
    capacity = rj.Capacity(tokens=2, requests=2, pages=4, page_size=4, pages_per_request=2)
    table, cache = [[1, 2], [2, 3]], np.zeros((4, 4, 1, 1), np.float32)
    plan = rj.plan_from_vllm(
        [0, 1, 2], [4, 4], block_table=table, lookahead=lookahead, capacity=capacity
    )
    new = np.full((2, 1, 1), 7, np.float32)
    assert (
        rj.write_kv_cache(new, new, cache, cache, plan.advance())[0][:, 0].ravel().tolist()
        == expected
    )


def test_vllms_seq_lens_are_the_packed_key_lengths():
    plan = rj.plan_from_vllm(
        [0, 2, 3], [5, 0], capacity=rj.Capacity(tokens=3, key_tokens=5, requests=2)
    )
    v = np.arange(5, dtype=np.float32).reshape(5, 1, 1)
    assert rj.packed_attention(0 * v[:3], v, v, plan).ravel().tolist() == [1.5, 2, 0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": [5, -1, 1]}, ValueError, r"lengths\[1\].*got -1"),
        ({"lengths": [5, 0.5, 1]}, TypeError, "lengths must hold integers"),
        ({"lengths": [True, False, True]}, TypeError, "lengths must hold integers"),
        ({"lengths": [[5, 0, 1]]}, ValueError, "lengths must have 1 dim"),
        ({"lengths": [8, 4, 1]}, ValueError, r"sum\(lengths\) is 13, but capacity.tokens is 12"),
        ({"lengths": [1] * 5}, ValueError, r"len\(lengths\) is 5, but capacity.requests is 4"),
        (
            {"computed": [0, 3]},
            ValueError,
            r"computed must have one entry per request \(3\), got 2",
        ),
        ({"computed": [0, 3, 2**40]}, ValueError, r"computed\[2\]"),
        ({"key_lengths": [9, 9, 9]}, ValueError, r"sum\(key_lengths\) is 27"),
        ({"slots": [2, 0, 2]}, ValueError, "slots: requests 0 and 2 both write slot 2"),
        ({"slots": [5, 0, 2]}, ValueError, r"slots\[0\] is 5, past the pool's 5"),
        ({"slots": [2**32, 0, 2]}, ValueError, r"slots\[0\] is 4294967296"),
        ({"source_slots": [4, 0, 1], "computed": None}, ValueError, "source_slots needs computed"),
        (
            {"capacity": rj.Capacity(tokens=12, requests=4, slots=5, key_tokens=20, **PAGING)},
            ValueError,
            "key_lengths must be given",
        ),
        ({"slots": None}, ValueError, "slots must be given"),
        ({"source_slots": [4, 0, 7]}, ValueError, r"source_slots\[2\] is 7"),
        ({"source_slots": [4, 0, 4]}, ValueError, r"source_slots\[2\] reads slot 4, which another"),
        ({"source_slots": [4, 0, -1]}, ValueError, r"source_slots\[2\] is null"),
        ({"page_table": [[8], [], [3, 5]]}, ValueError, r"page_table\[0\] is short.*2 pages"),
        ({"page_table": [[8, 9], [], [3, 5]]}, ValueError, r"page_table\[0\]\[1\] is 9, past"),
        ({"page_table": [[8, 5], [], [3, 5]]}, ValueError, "requests 0 and 2 write page 5"),
        ({"page_table": [[8, 0]]}, ValueError, "page_table must have one row per request"),
        ({"page_table": np.zeros((3, 4), int)}, ValueError, "pages_per_request is 3"),
        ({"page_table": np.zeros((3, 2))}, TypeError, "page_table must hold integers"),
        ({"capacity": 12}, TypeError, "capacity must be a Capacity"),
        (
            {"capacity": rj.Capacity(tokens=12, requests=4)},
            ValueError,
            "capacity.pages must be set",
        ),
        (
            {"capacity": rj.Capacity(tokens=12, requests=4, tokens_per_request=1)},
            ValueError,
            r"max\(lengths\) is 5",
        ),
    ],
)
def test_bad_metadata(change, error, message):
    with pytest.raises(error, match=message):
        rj.plan_batch(**BATCH | change)


def test_traced_metadata_is_refused():
    with pytest.raises(TypeError, match="lengths is traced"):
        jax.jit(lambda lengths: rj.plan_batch(**BATCH | {"lengths": lengths}))(np.array([5, 0, 1]))


@pytest.mark.parametrize(
    ("cu_seqlens", "seq_lens", "message"),
    [
        ([1, 2], [5], "cu_seqlens must start with 0"),
        ([0, 3, 2], [5, 5], "cu_seqlens must not decrease"),
        ([0, 3], [2], r"seq_lens\[0\] must include the request's 3 new tokens"),
        ([0, 9], [9], r"sum\(diff\(cu_seqlens\)\) is 9"),
        ([0, 3], [3, 3], "seq_lens must have one entry per request"),
    ],
)
def test_bad_vllm_metadata(cu_seqlens, seq_lens, message):
    with pytest.raises(ValueError, match=message):
        rj.plan_from_vllm(cu_seqlens, seq_lens, capacity=rj.Capacity(tokens=8, requests=2))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tokens": 0}, ValueError, "capacity.tokens must be at least 1"),
        ({"tokens": 2**24 + 1}, ValueError, "capacity.tokens must be at most 16777216"),
        ({"tokens": 8.0}, TypeError, "capacity.tokens must be an integer"),
        ({"requests": 8193}, ValueError, "capacity.requests must be at most 8192"),
        ({"pages": 4}, ValueError, "lacks page_size and pages_per_request"),
        (PAGING | {"pages": 2**30}, ValueError, "capacity.pages × page_size must be at most"),
    ],
)
def test_bad_capacity(change, error, message):
    with pytest.raises(error, match=message):
        rj.Capacity(**{"tokens": 8, "requests": 2} | change)
