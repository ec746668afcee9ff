"""The online softmax of the Hopper attention kernels, which seldom has to rescale.

A row's weights are 2^(scale·(score − maximum)), where `maximum` lags behind the row's true maximum:
it is raised only once a weight would pass 2⁸, an idea from FlashAttention-4. So most blocks need no
reduction across threads, and leave the output as it is.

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
from jax.typing import DTypeLike

from pallas_kernels.attention.inputs import NO_MAXIMUM
from pallas_kernels.mosaic_lib.fragments import any_above, broadcast_column, filled

_LOG2_HEADROOM = 8  # The log₂ of the largest weight.
_LARGEST_OFFSET = 1024  # Below this, an offset's rounding error is at most 2⁻¹⁴.
FOLDED_COLUMNS = 8  # A tile folds to so many columns with no exchange between threads.


class Softmax(NamedTuple):
    """The running state of 64 rows. `scale`, a scalar or a column, takes scores to log₂ weights."""

    maximum: Array  # It is an unscaled score.
    limit: Array  # A score above this sends its row down the slow path.
    offset: Array  # maximum·scale, or 0 in a row that always takes the slow path.
    sums: Array  # The sums of the weights, still spread over a folded tile's columns.

    @classmethod
    def empty(cls) -> "Softmax":
        return cls(
            maximum=filled(NO_MAXIMUM),
            limit=filled(-jnp.inf),
            offset=filled(0),
            sums=filled(0, FOLDED_COLUMNS),
        )

    @property
    def total(self) -> Array:
        """The sum of each row's weights."""
        return jnp.sum(self.sums, axis=1)

    def is_exceeded_by(self, scores: Array) -> Array:
        """Whether this warp must pass a block through `raise_maximum`."""
        return any_above(fold_maximum(scores), self.limit)

    def raise_maximum(self, scores: Array, scale: Array | float) -> tuple["Softmax", Array, Array]:
        """Takes the slow path. Returns the state, scores to `weigh`, and the output's factor."""
        largest = jnp.max(scores, axis=1)
        maximum = jnp.where(largest > self.limit, jnp.maximum(self.maximum, largest), self.maximum)
        shrink = jnp.exp2((self.maximum - maximum) * scale)
        is_small = jnp.abs(maximum * scale) < _LARGEST_OFFSET
        state = Softmax(
            maximum=maximum,
            limit=jnp.where(is_small, maximum + _LOG2_HEADROOM / scale, -jnp.inf),
            offset=jnp.where(is_small, maximum * scale, 0),
            sums=self.sums * broadcast_column(shrink, FOLDED_COLUMNS),
        )
        subtracted = jnp.where(is_small, 0, maximum)
        return state, scores - broadcast_column(subtracted, scores.shape[1]), shrink

    def weigh(self, scores: Array, scale: Array | float, gain: int = 0) -> tuple["Softmax", Array]:
        """Returns the state with a block's weights added to its sums, and those weights.

        Both are multiplied by 2^`gain`.
        """
        offset = self.offset - gain if gain else self.offset
        weights = jnp.exp2(scores * spread(scale, scores) - spread(offset, scores))
        return self._replace(sums=self.sums + fold(jnp.add, weights)), weights


def log2_gain(dtype: DTypeLike) -> int:
    """What takes weights to the top of float16's range, where very many small ones still count."""
    return 15 - _LOG2_HEADROOM if dtype == jnp.float16 else 0


def fold_maximum(scores: Array) -> Array:
    """A narrow tile with the same largest score in each row."""
    return fold(jnp.maximum, scores)


def spread(factor: Array | float, tile: Array) -> Array | float:
    """Broadcasts a column across a tile, and passes a scalar on."""
    return broadcast_column(jnp.asarray(factor), tile.shape[1]) if jnp.ndim(factor) else factor


def fold(combine: Callable[[Array, Array], Array], tile: Array) -> Array:
    """Reduces a tile to `FOLDED_COLUMNS` columns, within each thread's own registers."""
    parts = (
        tile[:, first : first + FOLDED_COLUMNS] for first in range(0, tile.shape[1], FOLDED_COLUMNS)
    )
    return functools.reduce(combine, parts)
