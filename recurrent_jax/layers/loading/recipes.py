"""Says which rows of which stored tensors make each weight of a layer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from recurrent_jax.layers.base import Layer
from recurrent_jax.ops.checks import number

# What may come before "layers.0." in a tensor's name.
PREFIXES = (
    *("model.language_model.", "model.llm.", "language_model.model.", "language_model."),
    *("model.", "backbone.", ""),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A stored tensor that makes a weight, or some of its outputs, in a `Recipe`.

    It is read in torch's layout: a matrix as `[outputs, inputs]`, and a filter as
    `[channels, 1, taps]`. Axes of size 1 do not matter.

    Attributes:
        name: The tensor's name within the recipe's module, such as "q_proj.weight". A tuple of
            names stands for those tensors joined along their rows.
        rows: A slice or a boolean mask of the rows to take, for a tensor that fuses several
            projections. All by default.
        shape: The stored shape, if the tensor is the weight reshaped and not transposed. None by
            default, for torch's layout.
        times: A factor on its values; 1 by default.
        plus: What is then added, such as 1 where a gain is stored less 1. 0 by default.
    """

    name: str | tuple[str, ...]
    rows: slice | NDArray[np.bool_] | None = None
    shape: tuple[int, ...] | None = None
    times: float = 1
    plus: float = 0

    def __post_init__(self) -> None:
        if not self.name or not all(isinstance(name, str) for name in self.name):
            raise TypeError(f"Source.name must be a name or a tuple of names, got {self.name!r}")
        for field in ("times", "plus"):
            number(f"Source.{field} of {self.name}", getattr(self, field))
        if isinstance(self.rows, slice) and (self.rows.step or 1) < 0:
            raise ValueError(f"the rows of {self.name} keep their order, so cannot be {self.rows}")


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """Tells `Pretrained` how to load one token mixer.

    Attributes:
        layer: The `Layer`.
        module: What the names of its tensors start with, such as "model.layers.0.self_attn". A
            tensor in it that no weight uses is an error.
        sources: For each of the layer's weights, a tensor's name within the module, a `Source`, or
            a list of them to join along their rows. It may name more weights than the layer has.
    """

    layer: Layer
    module: str
    sources: Mapping[str, str | Source | Sequence[str | Source]]

    def __post_init__(self) -> None:
        if not isinstance(self.layer, Layer):
            raise TypeError(f"Recipe.layer must be a Layer, got {type(self.layer).__name__}")
        if missing := sorted(
            self.layer.parameters().keys() - filter(self.sources.get, self.sources)
        ):
            raise ValueError(f"Recipe.sources lacks the weights {missing} of {self.module}")


Sources: TypeAlias = dict[str, Source]
Mixers: TypeAlias = Recipe | tuple[Recipe, ...] | None  # Those of one of a model's layers.


def sources_of(recipe: Recipe, weight: str) -> list[Source]:
    """Returns one weight's sources, with their whole names."""
    given = recipe.sources[weight]
    entries = [given] if isinstance(given, str | Source) else given
    sources = (Source(entry) if isinstance(entry, str) else entry for entry in entries)
    return [
        dataclasses.replace(x, name=tuple(f"{recipe.module}.{name}" for name in names_of(x)))
        for x in sources
    ]


def names_of(*sources: Source) -> list[str]:
    return [name for x in sources for name in ([x.name] if isinstance(x.name, str) else x.name)]


def modules(**stored: str) -> Sources:
    """Maps each of our projections to the weight and the bias of a torch module."""
    return {
        f"{ours}{suffix}": Source(f"{theirs}.{leaf}")
        for ours, theirs in stored.items()
        for suffix, leaf in (("", "weight"), ("_bias", "bias"))
    }


def bare(*names: str) -> Sources:
    return {name: Source(name) for name in names}


def fused(module: str, outputs: Mapping[str, int], repeats: int = 1) -> Sources:
    """Splits a torch module whose outputs are several of ours in turn, `repeats` times over."""
    owner = np.tile(np.repeat(range(len(outputs)), list(outputs.values())), repeats)
    return {
        key: dataclasses.replace(source, rows=owner == i)
        for i, ours in enumerate(outputs)
        for key, source in modules(**{ours: module}).items()
    }


def suffixed(sizes: Mapping[str, int], suffix: str) -> dict[str, int]:
    return {f"{name}_{suffix}": size for name, size in sizes.items()}


def scaled(sources: Sources, before: float = 1, **after: float) -> Sources:
    """Folds factors into some projections: one on their input, and one on each one's output."""
    factors = {name: before * factor for name, factor in after.items()}
    factors |= {f"{name}_bias": factor for name, factor in after.items()}
    return sources | {x: dataclasses.replace(sources[x], times=n) for x, n in factors.items()}
