"""The comparison on which the other suites rely cannot pass by accident."""

import numpy as np
import pytest

from tests.support import assert_close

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
