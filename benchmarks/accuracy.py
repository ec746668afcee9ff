"""The distance between two results, computed on the device."""

from typing import Any

import jax

from recurrent_jax.demo.run import distance as worst_row


def distance(got: Any, expected: Any) -> float:
    """The worst relative L2 error of a token, slot or page, over a pytree. NaN is infinite."""
    return max(map(float, jax.tree.leaves(jax.tree.map(jax.jit(worst_row), got, expected))))
