"""Says which rows of which stored tensors make each weight of a layer."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from recurrent_jax.layers.base import Layer


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A stored tensor. torch stores a matrix as `[outputs, inputs]`, and a filter in 3 dimensions.

    Attributes:
        rows: Which of its rows the weight takes; all by default.
        shape: Its shape, if it is stored as the weight reshaped, and not in torch's layout.
        plus: What to add to it.
    """

    name: str
    rows: NDArray[np.bool_] | None = None
    shape: tuple[int, ...] | None = None
    plus: float = 0


Sources: TypeAlias = dict[str, list[Source]]  # A weight's sources are joined along their rows.


class Recipe(NamedTuple):
    """A layer, and the stored tensors that make its weights.

    The tensors' names follow `module`. `sources` may also name weights that the layer lacks.
    """

    layer: Layer
    module: str
    sources: Sources


def modules(**stored: str) -> Sources:
    """Maps each of our projections to the weight and the bias of a torch module."""
    return {
        f"{ours}{suffix}": [Source(f"{theirs}.{leaf}")]
        for ours, theirs in stored.items()
        for suffix, leaf in (("", "weight"), ("_bias", "bias"))
    }


def bare(*names: str) -> Sources:
    return {name: [Source(name)] for name in names}


def fused(module: str, outputs: Mapping[str, int], repeats: int = 1) -> Sources:
    """Splits a torch module whose outputs are several of ours in turn, `repeats` times over."""
    owner = np.tile(np.repeat(list(outputs), list(outputs.values())), repeats)
    return {
        key: [dataclasses.replace(source, rows=owner == ours)]
        for ours in outputs
        for key, (source,) in modules(**{ours: module}).items()
    }


def suffixed(sizes: Mapping[str, int], suffix: str) -> dict[str, int]:
    return {f"{name}_{suffix}": size for name, size in sizes.items()}
