import numpy as np
import pytest

import recurrent_jax as rj


def test_cuts_on_positions_within_each_request():
    plan = rj.plan_chunks([13, 10], computed=[5, 0], chunk_size=8)
    assert plan.cu_chunk_seqlens.tolist() == [0, 3, 11, 13, 21, 23]
    assert plan.seq_idx.tolist() == [0, 0, 0, 1, 1]
    assert plan.last_chunk_indices.tolist() == [2, 4]
    assert plan.checkpoint_chunk_indices.tolist() == [-1, -1]


def test_cuts_at_checkpoints():
    plan = rj.plan_chunks([13, 10], computed=[5, 0], chunk_size=8, checkpoint_offsets=[0, 4])
    assert plan.cu_chunk_seqlens.tolist() == [0, 3, 11, 13, 17, 21, 23]
    assert plan.checkpoint_chunk_indices.tolist() == [-1, 3]


@pytest.mark.parametrize("seed", range(20))
def test_a_padded_plan_follows_the_rule_token_by_token(seed):
    rng = np.random.default_rng(seed)
    lengths, computed = rng.integers(0, 20, 4) * rng.integers(0, 3, 4), rng.integers(0, 30, 4)
    offsets = rng.integers(0, lengths + 1)
    capacity = rj.Capacity(tokens=max(1, lengths.sum()), requests=4)
    plan = rj.plan_chunks(
        lengths, computed=computed, chunk_size=8, checkpoint_offsets=offsets, capacity=capacity
    )
    cuts = [
        (lengths[:i].sum() + t, i)
        for i, length in enumerate(lengths)
        for t in range(1, length + 1)
        if (computed[i] + t) % 8 == 0 or t in (length, offsets[i])
    ]
    padding = [(lengths.sum(), -1)] * (len(plan.seq_idx) - len(cuts))
    assert list(zip(plan.cu_chunk_seqlens[1:], plan.seq_idx, strict=True)) == cuts + padding
    assert (plan.last_chunk_indices < 0).tolist() == (lengths == 0).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_size": 12}, "chunk_size must be a power of two"),
        ({"chunk_size": 8, "checkpoint_offsets": [6]}, r"checkpoint_offsets\[0\] is 6, past"),
        ({"chunk_size": 8, "capacity": rj.Capacity(tokens=4, requests=1)}, "over capacity"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        rj.plan_chunks([5], **options)
