"""The online softmax of the Hopper attention kernels, which seldom has to rescale.

A row's weights are 2^(scale·(score − maximum)), where `maximum` lags behind the row's true maximum:
it is raised only once a weight would pass 2⁸, an idea from FlashAttention-4. So most
blocks need no reduction across threads, and leave the output as it is.

An exponent is one fused multiply-add, score·scale − offset, and the offset is a rounded product.
Once that is large, its rounding error would distort the weights or overflow them. Such a row takes
the slow path in every block, where the maximum is subtracted before the scale is applied.

Whole warps take the slow path, but a row's bits never depend on the other rows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import NO_MAXIMUM
from pallas_kernels.mosaic_lib.fragments import across, any_above, filled

_HEADROOM = 8  # log₂ of the largest weight.
_LARGEST_OFFSET = 1024  # Its rounding error is then at most 2⁻¹⁴.
_FOLDED = 8  # A tile folds to so many columns with no exchange between threads.


class Softmax(NamedTuple):
    """The running state of 64 rows. `scale` takes a score to its weight's log₂."""

    maximum: Array
    limit: Array  # A score above this sends its row down the slow path.
    offset: Array
    sums: Array  # A folded tile of the sums of the weights.

    @classmethod
    def empty(cls) -> "Softmax":
        return cls(filled(NO_MAXIMUM), filled(-jnp.inf), filled(0), filled(0, _FOLDED))

    @property
    def total(self) -> Array:
        return jnp.sum(self.sums, axis=1)

    def is_exceeded_by(self, scores: Array) -> Array:
        """Whether this warp must pass a block through `raised`."""
        return any_above(_fold(jnp.maximum, scores), self.limit)

    def raised(self, scores: Array, scale: Array | float) -> tuple["Softmax", Array, Array]:
        """The slow path. Returns the state, the scores for `weigh`, and the output's factor."""
        largest = jnp.max(scores, axis=1)
        maximum = jnp.where(largest > self.limit, jnp.maximum(self.maximum, largest), self.maximum)
        shrink = jnp.exp2((self.maximum - maximum) * scale)
        is_small = jnp.abs(maximum * scale) < _LARGEST_OFFSET
        state = Softmax(
            maximum=maximum,
            limit=jnp.where(is_small, maximum + _HEADROOM / scale, -jnp.inf),
            offset=jnp.where(is_small, maximum * scale, 0),
            sums=self.sums * across(shrink, _FOLDED),
        )
        return state, scores - across(jnp.where(is_small, 0, maximum), scores.shape[1]), shrink

    def weigh(self, scores: Array, scale: Array | float) -> tuple["Softmax", Array]:
        """Returns the state with a block's weights added to its sums, and those weights."""
        weights = jnp.exp2(scores * scale - across(self.offset, scores.shape[1]))
        return self._replace(sums=self.sums + _fold(jnp.add, weights)), weights


def _fold(combine: Callable[[Array, Array], Array], tile: Array) -> Array:
    parts = (tile[:, first : first + _FOLDED] for first in range(0, tile.shape[1], _FOLDED))
    return functools.reduce(combine, parts)
