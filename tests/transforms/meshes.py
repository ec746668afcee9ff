"""Meshes of virtual CPU devices."""

import json
import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh


def mesh_of(kind=AxisType.Auto, devices=None, **sizes):
    shape = tuple(sizes.values())
    grid = np.reshape(devices or jax.devices("cpu")[: np.prod(shape)], shape)
    return Mesh(grid, tuple(sizes), axis_types=(kind,) * len(sizes))


def collectives(compiled):
    """The kind of each transfer between devices, and the elements of its largest array."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
    return [
        (kind, max(math.prod(json.loads(shape)) for shape in re.findall(r"\[[\d,]*\]", shapes)))
        for shapes, kind in found
    ]
