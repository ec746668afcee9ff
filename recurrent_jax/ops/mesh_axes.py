"""Reads how a mesh splits an op's operands, and chooses the splits that the op can keep."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.sharding import Mesh

from recurrent_jax.ops.dims import SHARED, can_split

_Axes: TypeAlias = tuple[str, ...]  # The mesh axes that split one dimension, the major one first.


class Rule(NamedTuple):
    """Tells XLA which dimensions are split alike, in the notation of `def_partition`."""

    text: str
    sizes: dict[str, int]


def sizes_of(dims: Sequence[str], arrays: Sequence[Any]) -> dict[str, int]:
    pairs = (zip(own.split(), x.shape, strict=True) for own, x in zip(dims, arrays, strict=True))
    return {dim: size for own in pairs for dim, size in own}


def sharding_rule(inputs: Sequence[str], outputs: Sequence[str], sizes: dict[str, int]) -> Rule:
    factors, extra = {}, {}
    for shared in sizes.keys() & SHARED if "heads" in sizes else ():
        if sizes[shared] == sizes["heads"]:
            factors["heads"] = shared
        elif sizes[shared] > 1:
            factors["heads"] = f"({shared} members)"
            extra["members"] = sizes["heads"] // sizes[shared]

    def text(arrays: Sequence[str]) -> str:
        return ", ".join(" ".join(factors.get(x, x) for x in own.split()) for own in arrays)

    return Rule(f"{text(inputs)} -> {text(outputs)}", extra)


def prime_mesh(mesh: Mesh, sharding: Any) -> Mesh:
    """Cuts each mesh axis into its prime factors, since XLA may split a dimension over a part."""
    if mesh.empty:  # The program's shardings have no names.
        mesh = Mesh(np.array(sorted(sharding.device_set, key=lambda x: x.id)), "devices")
    shape = {}
    for axis, size in mesh.shape.items():
        while size > 1:
            prime = next(n for n in range(2, size + 1) if size % n == 0)
            shape[f"{axis}/{size}"], size = prime, size // prime
    return Mesh(mesh.devices.reshape(*shape.values()), tuple(shape))


def axes_of(operand: Any, mesh: Mesh) -> list[_Axes]:
    """Finds the axes that split each dimension, from where a step along each axis leads."""
    blocks = operand.sharding.devices_indices_map((mesh.size,) * operand.ndim)
    steps = {
        axis: [part.start or 0 for part in blocks[mesh.devices[tuple(step)]]]
        for axis, step in zip(mesh.axis_names, np.eye(len(mesh.shape), dtype=int), strict=True)
    }
    moves = (sorted((-step[i], axis) for axis, step in steps.items()) for i in range(operand.ndim))
    return [tuple(axis for distance, axis in own if distance) for own in moves]


def choose_axes(
    dims: Sequence[str], given: Sequence[list[_Axes]], sizes: dict[str, int], mesh: Mesh
) -> dict[str, _Axes]:
    """Picks the axes that split each dimension. Activations decide before parameters."""

    def count(axes: _Axes) -> int:
        return math.prod(mesh.shape[axis] for axis in axes)

    def dividing(axes: _Axes, size: int) -> _Axes:
        return next(axes[:n] for n in range(len(axes), -1, -1) if size % count(axes[:n]) == 0)

    shared = sizes.keys() & SHARED if "heads" in sizes else set()
    operands = sorted(zip(dims, given, strict=True), key=lambda x: "batch" not in x[0].split())
    chosen: dict[str, _Axes] = {}
    for names, splits in operands:
        for dim, axes in zip(names.split(), splits, strict=True):
            dim = "heads" if dim in shared else dim
            taken = {x for other, own in chosen.items() if other != dim for x in own}
            free = dividing(tuple(x for x in axes if x not in taken), sizes[dim])
            if can_split(dim) and count(free) > count(chosen.get(dim, ())):
                chosen[dim] = free
    for dim in shared if "heads" in chosen else ():
        # A device takes whole KV heads or groups, or else some of the heads of a single one.
        chosen[dim] = dividing(chosen["heads"], sizes[dim])
        if count(chosen[dim]) != sizes[dim]:
            chosen["heads"] = chosen[dim]
    return {dim: axes for dim, axes in chosen.items() if axes}


def warn_of_gathers(
    name: str, dims: Sequence[str], given: Sequence[list[_Axes]], kept: dict[str, _Axes]
) -> None:
    """Warns of each dimension of an activation that is split over more than the `kept` axes."""
    lost: dict[str, set[str]] = {}
    for names, splits in zip(dims, given, strict=True):
        for dim, axes in zip(names.split(), splits, strict=True) if "batch" in names else ():
            if gathered := {
                axis.rpartition("/")[0] for axis in axes if axis not in kept.get(dim, ())
            }:
                lost[dim] = lost.get(dim, set()) | gathered
    for dim, meshes in lost.items():
        warnings.warn(
            f"{name} cannot keep `{dim}` split over the mesh axis {' and '.join(sorted(meshes))}, "
            "so it is gathered. Split the batch, or the heads in whole groups; a recurrence's time "
            "can be cut with sequence_axis.",
            stacklevel=1,  # XLA calls this, and no frame of the caller's is at hand.
        )
