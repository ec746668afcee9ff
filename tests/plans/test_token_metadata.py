"""vLLM's per-token arrays: a fault is refused on the host, and stops its request on the device."""

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from tests.support import F32, jitted, same_bits

# Request 0 resumes at position 4, request 1 starts, request 2 decodes, and the last row is padding.
GOOD = {
    "positions": [4, 5, 0, 1, 2, 0],
    "seq_idx": [0, 0, 1, 1, 2, 0],
    "query_start": [0, 0, 2, 2, 4, 0],
    "conv_slots": [4, 5, 8, 9, 14, -1],
    "attention_slots": [0, 1, 2, 3, 4, -1],
    "conv_table": [[0, 1], [2, -1], [3, -1]],
}
ROWS = [[0, 1], [2, 3], [4]]
# The changed entries, the error, and the requests that stop.
FAULTS = [
    ({"conv_slots": {2: 16}}, r"conv_slots\[2\] is 16, past the 16 slots of conv_cache", [1]),
    ({"attention_slots": {0: 8}}, r"attention_slots\[0\] is 8, past the 8 slots", [0]),
    ({"positions": {4: -1}}, r"positions\[4\] is -1, but must not be negative", [2]),
    ({"seq_idx": {4: 3}}, r"seq_idx\[4\] is 3, but conv_table has 3 rows", [2]),
    ({"query_start": {2: 3}}, r"query_start\[2\] is 3, but must be from 0 to the token's", [1]),
    ({"query_start": {4: 2}}, r"query_start\[4\] is 2, .* not consecutive positions", [2]),
    ({"conv_slots": {3: 4}}, r"conv_slots\[3\] is 4, but conv_table puts the token's", [1]),
    ({"conv_table": {0: [-1, 1]}}, r"positions\[0\] is 4, but conv_table has no page", [0]),
    ({"conv_table": {0: [4, 1]}}, r"positions\[0\] is 4, but conv_table has no page", [0]),
    ({"attention_slots": {4: 3}}, r"attention_slots\[3\] is 3, which another token also", [1, 2]),
    (
        {"conv_table": {1: [1, -1]}, "conv_slots": {2: 4, 3: 5}},
        r"conv_slots\[0\] is 4, which another token also writes",
        [0, 1],
    ),
    ({"conv_table": {0: [1, 1]}}, r"conv_slots\[1\] is 5, which holds conv history", [0]),
    ({"conv_table": {0: [2, 1]}}, r"conv_slots\[3\] is 9, which holds conv history", [0, 1]),
]


def metadata(changes):
    arrays = {name: np.array(values, np.int32) for name, values in GOOD.items()}
    for name, entries in changes.items():
        for index, value in entries.items():
            arrays[name][index] = value
    return rj.TokenMetadata(**arrays)


def prepare(tokens):
    x, taps, gain = np.arange(1, 25, dtype=F32).reshape(6, 4), np.ones((1, 4), F32), np.ones(1, F32)
    conv, paged = np.full((4, 1, 4, 2), 7, F32), np.full((2, 4, 1, 1), 7, F32)
    arrays = x, taps, taps, gain, gain, taps, conv, paged, paged
    q, _, *caches = rj.qkvr_prep(*arrays, tokens, heads=1, backend="xla")
    return q.ravel(), caches


@pytest.mark.parametrize(("changes", "message"), [fault[:2] for fault in FAULTS])
def test_concrete_faults_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: prepare(metadata(changes)))


@pytest.mark.parametrize(("changes", "stopped"), [fault[::2] for fault in FAULTS])
def test_a_traced_fault_gives_nan_and_writes_nothing_for_its_requests_alone(changes, stopped):
    rows = [row for request in stopped for row in ROWS[request]]
    without = dict.fromkeys(("conv_slots", "attention_slots"), dict.fromkeys(rows, -1))
    expected_q, expected = jitted(prepare)(metadata(without))

    q, caches = jitted(prepare)(metadata(changes))

    assert np.isfinite(expected_q).all()
    np.testing.assert_array_equal(q, np.where(np.isin(range(6), rows), np.nan, expected_q))
    assert all(map(same_bits, caches, expected))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"conv_slots": {0: -1}, "attention_slots": {1: -5, 2: -5}},
        {"positions": {5: -9}, "seq_idx": {5: 99}, "query_start": {5: 99}},  # Stale padding.
        {"conv_table": {2: [0, 3]}, "positions": {4: 4}, "conv_slots": {4: 12}},  # A shared prefix.
    ],
)
def test_sound_metadata_gives_the_same_concrete_and_traced(changes):
    tokens = metadata(changes)
    concrete, traced = jax.jit(lambda: prepare(tokens))(), jitted(prepare)(tokens)
    assert np.isfinite(traced[0]).all()
    for a, b in zip(jax.tree.leaves(concrete), jax.tree.leaves(traced), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)
