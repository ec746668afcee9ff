import pytest

import recurrent_jax as rj

CAPACITY = rj.Capacity(
    tokens=999, requests=4, slots=20, checkpoints=True, block_size=64, blocks_per_request=4
)
TABLE = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]


@pytest.mark.parametrize(
    ("computed", "length", "policy", "expected"),
    [
        (0, 200, {"hash_block_size": 64}, (192, 2)),
        (0, 128, {"hash_block_size": 64}, (64, 0)),
        (192, 8, {"hash_block_size": 64}, (0, -1)),
        (0, 250, {"hash_block_size": 16}, (240, 2)),
        (0, 250, {"hash_block_size": 16, "granularity": 32}, (224, 2)),
        (0, 250, {"hash_block_size": 16, "lookahead": 11}, (224, 2)),
        (0, 250, {"hash_block_size": 8}, (0, -1)),  # 248 is misaligned.
        (8, 242, {"hash_block_size": 8}, (240, 2)),
        (3, 247, {"hash_block_size": 16}, (0, -1)),
        (0, 60, {"hash_block_size": 16}, (0, -1)),
    ],
)
def test_the_policy(computed, length, policy, expected):
    offsets, columns = rj.CheckpointPolicy(**policy).choose([length], [computed], block_size=64)
    assert (offsets[0], columns[0]) == expected


def test_the_plan_takes_the_policys_slots_from_its_table():
    policy = rj.CheckpointPolicy(hash_block_size=64)
    plan = rj.plan_batch(
        [200, 128, 8],
        computed=[0, 0, 192],
        slot_table=TABLE,
        checkpoint_policy=policy,
        capacity=CAPACITY,
    )
    assert plan.checkpoint_offsets.tolist() == [192, 64, 0, 0]
    assert plan.checkpoint_slots.tolist() == [3, 5, -1, -1]
    assert not plan.advance().checkpoint_offsets.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"checkpoint_offsets": [24, 0, 0]}, r"checkpoint_offsets\[0\] is 24.*multiple of 16"),
        ({"checkpoint_offsets": [48, 0, 0]}, "past the request's 40 tokens"),
        ({"checkpoint_offsets": [2, 0, 0]}, "covers the conv history"),
        ({"checkpoint_offsets": [-16, 0, 0]}, r"checkpoint_offsets\[0\] must be from 0"),
        ({"checkpoint_slots": [5, 0, 0]}, "checkpoint_slots: requests 1 and 0 both write slot 5"),
        ({"checkpoint_slots": [1, 0, 0]}, "request 0 twice writes slot 1"),
        (
            {"checkpoint_slots": [9, 0, 0]},
            r"reads slot 9, which another request writes \(checkpoint",
        ),
        ({"checkpoint_slots": [20, 0, 0]}, r"checkpoint_slots\[0\] is 20, past"),
        ({"lengths": [0, 40, 40]}, "past the request's 0 tokens"),
        ({"slots": [1, 5, 15]}, r"slots\[2\] is 15, but slot_table\[2\] has 10"),
        (
            {"slot_table": [[1], [5], [-1, 10]]},
            r"slot_table\[2\] is null where the request resumes",
        ),
        ({"checkpoint_slots": None}, "must be given together"),
        (
            {"checkpoint_policy": rj.CheckpointPolicy(hash_block_size=16)},
            "checkpoint_policy excludes",
        ),
        ({"slot_table": [[1], [5], [9]]}, r"slot_table\[2\] is short: 104 tokens need 2 blocks"),
        ({"slot_table": [[1], [5], [9, 20]]}, r"slot_table\[2\]\[1\] is 20, past"),
        (
            {
                "capacity": rj.Capacity(
                    tokens=999, requests=4, slots=20, block_size=64, blocks_per_request=4
                )
            },
            "capacity.checkpoints must be set",
        ),
    ],
)
def test_bad_checkpoints(change, message):
    valid = {"lengths": [40] * 3, "computed": [0, 0, 64], "slot_table": TABLE, "capacity": CAPACITY}
    valid |= {"checkpoint_offsets": [32, 0, 0], "checkpoint_slots": [19, 0, 0]}
    assert rj.plan_batch(**valid).checkpoint_slots[0] == 19
    with pytest.raises(ValueError, match=message):
        rj.plan_batch(**valid | change)
