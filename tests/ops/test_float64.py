"""With x64 on, the `reference` backend of a differentiable op computes in float64."""

import jax
import numpy as np
import pytest

from tests.layers.stepping import quick_jit
from tests.support import cases
from tests.transforms.cases import CASES

NAMES = [name for name in CASES if name != "state passing"]


@pytest.mark.parametrize("name", cases(NAMES, fast=["ssd"]))
def test_it_equals_the_formula_to_float64s_precision(name):
    case = CASES[name]()
    # A third is not a float32. The parameters stay narrow, as a caller may leave them.
    arrays = case.arrays | {key: np.float64(x) / 3 for key, x in case.tokens.items()}
    expected = case.oracle({key: np.float64(x) for key, x in arrays.items()})
    with jax.enable_x64(True):
        y, *_ = quick_jit(case.on("reference"))(arrays)
        with pytest.raises(TypeError, match=r"must have dtype .*, got float64"):
            case.on("xla")(arrays)
    assert y.dtype == np.float64
    np.testing.assert_allclose(y, expected[0], rtol=1e-10, atol=1e-12)
