"""Tracks the mesh axes over which arrays differ, as `jax.shard_map` checks them.

Outside `shard_map`, or with its checks off, there are none, and these functions change nothing.
"""

from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

_Tree = TypeVar("_Tree")


def _axes(tree: Any) -> frozenset[Any]:
    """Returns the mesh axes over which any leaf varies."""
    types = (jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(kind.varying for kind in types))


def vary(tree: _Tree, like: Any) -> _Tree:
    """Marks `tree` as varying wherever `like` does, since a loop's carry must start as it ends."""
    axes = _axes(like)

    def mark(leaf: Any) -> Any:
        missing = sorted(axes - _axes(leaf), key=str)
        return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    result: _Tree = jax.tree.map(mark, tree)
    return result


def unmarked(tree: _Tree) -> _Tree:
    """Types `tree` as if it varied over no axis. `vary` must mark all that is computed from it.

    Kernels need this: Mosaic GPU's warps and Pallas's interpreter both refuse varying operands.
    """
    result: _Tree = jax.tree.map(lambda x: _UNMARK.bind(x) if _axes(x) else x, tree)
    return result


# `lax.pcast` only casts the other way.
_UNMARK = Primitive("unmark")
_UNMARK.def_impl(lambda x: x)
_UNMARK.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_UNMARK, lambda _, x: [x])
