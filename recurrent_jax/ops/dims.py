"""Names the dimensions of a dense op's arrays, so that `vmap` and meshes can merge and split them.

The names form a pytree like the arrays, with a string such as "batch time heads dim" for each.
"""

from typing import Any, NamedTuple

import jax

SHARED = "groups", "key_heads", "kv_heads"  # Each is shared by a run of consecutive `heads`.


def can_split(dim: str) -> bool:
    """Whether an op's work is independent along a dimension. "axis1" and so on are more batches."""
    return dim in ("batch", "heads", "channels", *SHARED) or dim.startswith("axis")


def has_batch(dims: str) -> bool:
    return dims.split()[0] == "batch"


class Dims(NamedTuple):
    """The names for a function's arguments and for its results. Every result has a batch."""

    arrays: tuple[Any, ...]
    results: Any

    @property
    def forward(self) -> "Dims":
        """Those of `Backward.forward`, which keeps its results or nothing."""
        return Dims(self.arrays, (self.results, self.results))

    @property
    def backward(self) -> "Dims":
        """Those of `Backward.run`, which gives a parameter a cotangent from each sequence."""
        cotangents = jax.tree.map(lambda x: x if has_batch(x) else f"batch {x}", self.arrays)
        return Dims((self.arrays, self.results, self.results), cotangents)


def present(dims: Any, tree: Any) -> Any:
    """Returns the names of just those arrays that `tree` has."""
    return jax.tree.map(lambda x, own: None if x is None else own, tree, dims, is_leaf=_is_none)


def _is_none(x: Any) -> bool:
    return x is None
