"""Runs code that states no shardings under a mesh whose axes are `Explicit`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from recurrent_jax.ops.dims import SHARED, Dims, present


def in_auto_mode(function: Callable[..., Any], specs: Any, *arrays: Any) -> Any:
    """Calls `function` with the explicit axes made `Auto`, and types its results by `specs`."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    context = jax.sharding.get_abstract_mesh()
    mesh = next((x for x in meshes if x.explicit_axes), context) if context.empty else context
    if not mesh.explicit_axes:
        return function(*arrays)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(
        *arrays
    )


def result_specs(dims: Dims, arrays: Any) -> Any:
    """Splits each result's dimensions as the first operand that splits them does."""
    chosen: dict[str, Any] = {}
    names = jax.tree.leaves(present(dims.arrays, arrays))
    has_heads = any("heads" in own.split() for own in names)
    for own, x in sorted(
        zip(names, jax.tree.leaves(arrays), strict=True), key=lambda x: -x[1].ndim
    ):
        for dim, axes in zip(own.split(), jax.typeof(x).sharding.spec, strict=False):
            if axes and not _names(axes) & set().union(*map(_names, chosen.values())):
                chosen.setdefault("heads" if has_heads and dim in SHARED else dim, axes)
    return jax.tree.map(lambda own: PartitionSpec(*map(chosen.get, own.split())), dims.results)


def off_batch_axes(weights: Any, x: Any) -> Any:
    """Gathers weights along the explicit axes that split the batch of `x`, as FSDP intends.

    In auto mode, XLA might gather the batch instead.
    """
    batch = _names(jax.typeof(x).sharding.spec[0] or ())

    def gathered(weight: Any) -> Any:
        sharding = jax.typeof(weight).sharding
        own = [axes if isinstance(axes, tuple) else (axes,) for axes in sharding.spec]
        if not batch & {axis for axes in own for axis in axes}:
            return weight
        spec = (tuple(axis for axis in axes if axis and axis not in batch) or None for axes in own)
        return jax.sharding.reshard(weight, NamedSharding(sharding.mesh, PartitionSpec(*spec)))

    return jax.tree.map(gathered, weights)


def _names(axes: str | tuple[str, ...]) -> set[str]:
    return set(axes) if isinstance(axes, tuple) else {axes}
