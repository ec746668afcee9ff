"""The other suites' comparison cannot pass by accident, and their thinning loses no value."""

import numpy as np
import pytest

from tests.support import assert_close
from tests.thinning import cover

NAN = np.nan


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        ([[NAN, NAN]], [[NAN, NAN]]),
        ([[1, 2]], [[NAN, NAN]]),
        ([[NAN, NAN]], [[1, NAN]]),
        ([[NAN, NAN]], [[0, 0]]),
        ([[1, 2], [NAN, 4]], [[1, 2], [3, 4]]),
    ],
)
def test_nan_does_not_pass(got, expected):
    with pytest.raises(AssertionError):
        assert_close(got, expected)


def test_entries_that_are_expected_to_be_nan_are_not_judged():
    assert_close([[1, 5], [NAN, NAN]], [[1, NAN], [NAN, NAN]])


def test_a_covering_subset_keeps_the_quick_cases_and_covers_every_value():
    matrix = {(a, b): {("a", a), ("b", b)} for a in range(4) for b in range(3)}
    kept = cover(matrix, [(3, 2)])
    assert (len(kept), kept[0]) == (4, (3, 2))
    assert [set(values) for values in zip(*kept, strict=True)] == [{0, 1, 2, 3}, {0, 1, 2}]
