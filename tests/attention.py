"""What the tests of attention share."""

import numpy as np

from tests.support import F32, assert_close

LARGEST = float(np.finfo(F32).max)
EXTREME_SINKS = np.array([-np.inf, np.inf, LARGEST, -LARGEST, 1e30, -1e30, 200, 0.5], F32)


def assert_attends(out, lse, expected, dtype):
    assert_close(out, expected[0], dtype)
    np.testing.assert_allclose(lse, expected[1], atol=1e-4 if dtype == F32 else 2e-3)


def assert_padding(out, lse, used):
    assert not np.asarray(out[used:]).astype(F32).any()
    assert np.isneginf(lse[:, used:]).all()


def unseen(queries, keys, window):
    """How many of the oldest keys no query sees."""
    return keys if not queries else max(0, keys - queries - window + 1) if window else 0
