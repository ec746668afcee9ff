"""Reads a Hugging Face checkpoint as layers and arrays."""

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from recurrent_jax.layers.loading import quantisation
from recurrent_jax.layers.loading.files import CONFIG, Files, read_json
from recurrent_jax.layers.loading.models import read_recipes, text_model
from recurrent_jax.layers.loading.recipes import (
    PREFIXES,
    Mixers,
    Recipe,
    Source,
    names_of,
    sources_of,
)
from recurrent_jax.layers.loading.tensors import Tensors
from recurrent_jax.layers.weights import Parameter
from recurrent_jax.ops.checks import float_dtype, positive
from recurrent_jax.plans.metadata import integer

_DERIVED = "rotary_emb.inv_freq"  # Old checkpoints store what the config implies.
_Fill: TypeAlias = Callable[[np.ndarray], None]


class Pretrained:
    """A checkpoint of `config.json` and safetensors, sharded or not. It needs the `load` extra.

    Tensors are read, and shards are downloaded, only when they are asked for. Those in fp8 are
    dequantised.

    Args:
        source: A folder, or the name of a model on the Hugging Face Hub.
        revision: The model's branch, tag or commit on the Hub; the main branch by default.
        ignore: Entries of `config.json` to leave out, with `outer.inner` for a nested one; none by
            default. Any other that could change a layer, and is not implemented, is an error.
        recipes: For a model that has no recipe here: a function from `config` to a list with an
            entry for each layer, which is a `Recipe`, a tuple of them or None. No entry of the
            config is then checked but its quantisation. By default, `model_type` chooses.

    Attributes:
        config: `config.json`; for a multimodal model, its text model's part.
        layers: The token mixer of each of the model's layers. It is None for a layer without one,
            and a tuple for a layer with several, which read the same input and add their outputs.
        names: The names of the stored tensors.
        prefix: What comes before `layers.0.` in those names.

    Raises:
        FileNotFoundError: For a missing folder, model or file.
        OSError: For a failed download. The error is `huggingface_hub`'s own.
        ValueError, TypeError: For a file that is truncated or malformed.
        NotImplementedError: For a model, an option or a quantisation that is not implemented.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        ignore: Collection[str] = (),
        recipes: Callable[[dict[str, Any]], Sequence[Mixers]] | None = None,
    ) -> None:
        if isinstance(ignore, str):
            raise TypeError(f"ignore must be a list of names, got {ignore!r}")
        self._files = Files(source, revision)
        whole = _without(read_json(self.file(CONFIG)), ignore)
        self.config: dict[str, Any] = _without(text_model(whole, check=not recipes), ignore)
        mixers = _own_mixers(recipes, self.config) if recipes else read_recipes(self.config)
        matrices = {name for recipe in jax.tree.leaves(mixers) for name in _matrices(recipe)}
        self._tensors = Tensors(
            self._files,
            self.config.get("transformers_weights"),
            quantisation.read_quantisation(self.config, matrices),
        )
        self.names: tuple[str, ...] = tuple(self._tensors.shards)
        used = (p for p in PREFIXES if any(n.startswith(f"{p}layers.") for n in self.names))
        self.prefix: str = next(used, "model.")

        def located(recipe: Recipe) -> Recipe:
            recipe = dataclasses.replace(recipe, module=self.prefix + recipe.module)
            return quantisation.with_cache_scales(recipe, self._tensors.shards)

        self._mixers: list[Mixers] = mixers if recipes else jax.tree.map(located, mixers)
        self.layers: tuple[Any, ...] = jax.tree.map(lambda x: x.layer, tuple(self._mixers))

    def weights(self, index: int | Sequence[int], *, dtype: DTypeLike = jnp.float32) -> Any:
        """Loads the weights of one token mixer, or those of several, stacked for a scan.

        Args:
            index: A place in `layers`, or a sequence of the places of equal layers.
            dtype: That of the matrices; float32 by default. The other weights are always float32.

        Returns:
            A dictionary of the arrays that the layer's class lists as its weights. For a sequence,
            each has a leading axis of layers. Where `layers` has a tuple this is a tuple of
            dictionaries, and where it has None this is None.

        Raises:
            ValueError: For a tensor that is missing, misshapen, or in the mixer but not used by it.
        """
        matrices = float_dtype("dtype", dtype)
        stacked = not isinstance(index, numbers.Number | str)
        given: Any = index if stacked else [index]
        indices = [integer("index", i, 0, len(self.layers) - 1) for i in given]
        if len({self.layers[i] for i in indices}) != 1:
            raise ValueError(f"index must name one or more equal layers, got {indices}")
        mixers = [self._mixers[i] for i in indices]
        for recipe in jax.tree.leaves(mixers):
            self._check_all_used(recipe)

        def load(*recipes: Recipe) -> dict[str, Array]:
            weights = {}
            for name, parameter in recipes[0].layer.parameters().items():
                sources = (sources_of(recipe, name) for recipe in recipes)
                fill = self._fill
                if name in quantisation.CACHE_SCALES and getattr(
                    recipes[0].layer, "cache_scales", False
                ):
                    fill = self._fill_cache_scale
                fills = [functools.partial(fill, own, parameter) for own in sources]
                like = parameter.shape, parameter._dtype(matrices)
                weights[name] = _stack(fills, *like) if stacked else _load(fills[0], *like)
            return weights

        return jax.tree.map(load, *mixers)

    def tensor(
        self,
        name: str | Sequence[str],
        shape: Sequence[int] | None = None,
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> Array:
        """Loads a tensor in its stored layout, for the parts of a model outside its mixers.

        One in fp8 is multiplied by its scales.

        Args:
            name: One of `names`, or a sequence of them to stack.
            shape: The shape that each must have; by default, that of the first.
            dtype: That of the result; float32 by default.

        Returns:
            The array, which for a sequence has a leading axis of the names.
        """
        names = [name] if isinstance(name, str) else list(name)
        if not names:
            raise ValueError("name must name one or more tensors")
        shape = self._tensors.shape(names[0]) if shape is None else shape
        fills = [functools.partial(self._fill_as_stored, each) for each in names]
        like = shape, float_dtype("dtype", dtype)
        return _load(fills[0], *like) if isinstance(name, str) else _stack(fills, *like)

    def file(self, name: str) -> Path:
        """Finds another of the checkpoint's files, and downloads it if need be.

        Args:
            name: The file's name in the checkpoint, such as `tokenizer.json`.

        Returns:
            Its path on this machine.

        Raises:
            FileNotFoundError: If the checkpoint has no such file.
        """
        return self._files.path(name)

    def find(self, name: str) -> Path | None:
        """Finds a file that the checkpoint may lack, and downloads it if need be.

        Args:
            name: The file's name in the checkpoint, such as `chat_template.jinja`.

        Returns:
            Its path on this machine, or None if the checkpoint has no such file. A failed download
            is an error.
        """
        return self._files.find(name)

    def _check_all_used(self, recipe: Recipe) -> None:
        used = set(_names(recipe, recipe.layer.parameters()))
        if missing := sorted(used - self._tensors.shards.keys()):
            raise ValueError(f"the checkpoint has no tensor {', '.join(missing)}")
        for name in sorted(used):
            if scale := self._tensors.scale_of(name):
                module = name.removesuffix("weight")
                used |= {scale, *(module + own for own in quantisation.INPUT_SCALES)}
        stored = {name for name in self.names if name.startswith(f"{recipe.module}.")}
        if getattr(recipe.layer, "cache_scales", False):
            used |= set(filter(quantisation.ATTENTION_SCALES.fullmatch, stored))
        if unused := sorted(stored - used - {f"{recipe.module}.{_DERIVED}"}):
            raise ValueError(f"the layer does not use {', '.join(unused)}")

    def _fill(self, sources: Sequence[Source], parameter: Parameter, out: np.ndarray) -> None:
        """Fills a weight from its sources, each of which gives the next of its outputs."""
        if (shape := sources[0].shape) is not None:
            if len(sources) > 1 or math.prod(shape) != out.size:
                raise ValueError(
                    f"a source with a shape must be a whole weight, but {names_of(*sources)} has "
                    f"{shape} for one of {out.shape}"
                )
            view = out.reshape(shape)
        else:
            view = out[:, None] if parameter.kind == "filter" else out.T
        view = np.atleast_1d(view)
        expected = len(view) if len(names_of(*sources)) == 1 else None
        pieces = [(x, *piece) for x in sources for piece in self._masks(x, view, expected).items()]
        *starts, total = np.cumsum([0, *(rows.sum() for *_, rows in pieces)])
        if total != len(view):
            names = " and ".join(names_of(*sources))
            raise ValueError(f"{names} would give {total} outputs to a weight with {len(view)}")
        for (source, name, rows), start in zip(pieces, starts, strict=True):
            own = view[start : start + rows.sum()]
            self._tensors.copy(name, rows, own, source.times, source.plus)

    def _fill_cache_scale(
        self, sources: Sequence[Source], parameter: Parameter, out: np.ndarray
    ) -> None:
        """A layer has one scale, so of one for each head it takes the largest."""
        (name,) = names_of(*sources)
        self._fill_as_stored(name, scales := np.empty(self._tensors.shape(name), np.float32))
        out[...] = positive(name, sources[0].times * scales.max() + sources[0].plus)

    def _masks(
        self, source: Source, view: np.ndarray, expected: int | None
    ) -> dict[str, np.ndarray]:
        """Returns the rows that a source takes of each of its tensors.

        `expected` is the number of a weight's outputs, if they all come from one tensor.
        """
        names, rows = names_of(source), source.rows
        sizes = [math.prod(self._tensors.shape(name)) // view[0].size for name in names]
        if rows is None or isinstance(rows, slice):
            mask = np.zeros(expected if expected and rows is None else sum(sizes), bool)
            mask[rows or slice(None)] = True
        elif (mask := np.asarray(rows)).dtype != bool or mask.ndim != 1:
            raise TypeError(f"the rows of {names[0]} must be a slice or a boolean mask")
        return dict(zip(names, np.split(mask, np.cumsum(sizes[:-1], dtype=int)), strict=True))

    def _fill_as_stored(self, name: str, out: np.ndarray) -> None:
        if (shape := self._tensors.shape(name)) != out.shape:
            raise ValueError(f"{name} must have shape {out.shape}, got {shape}")
        out = np.atleast_1d(out)
        self._tensors.copy(name, np.ones(len(out), bool), out)


def _own_mixers(recipes: Callable[..., Any], config: dict[str, Any]) -> list[Mixers]:
    mixers = recipes(config)
    if not isinstance(mixers, list | tuple):
        raise TypeError(f"recipes must return a list, got {type(mixers).__name__}")
    for i, entry in enumerate(mixers):
        own = entry if isinstance(entry, tuple) else [entry]
        if entry is not None and not all(isinstance(recipe, Recipe) for recipe in own):
            raise TypeError(f"recipes gave layer {i} no Recipe, tuple of them or None: {entry!r}")
    return list(mixers)


def _names(recipe: Recipe, weights: Iterable[str]) -> list[str]:
    return [name for weight in weights for name in names_of(*sources_of(recipe, weight))]


def _matrices(recipe: Recipe) -> list[str]:
    """Lists the torch modules that hold a layer's matrices."""
    matrices = (name for name, x in recipe.layer.parameters().items() if x.kind == "matrix")
    names = _names(recipe, matrices)
    return [name.removesuffix(".weight") for name in names if name.endswith(".weight")]


def _without(entries: Mapping[str, Any], ignore: Collection[str]) -> dict[str, Any]:
    """Drops the entries that `ignore` names. It may name a nested one, as `outer.inner`."""
    kept = {key: value for key, value in entries.items() if key not in ignore}
    for key, value in kept.items():
        if isinstance(value, dict):
            inner = [name[len(key) + 1 :] for name in ignore if name.startswith(f"{key}.")]
            kept[key] = _without(value, inner)
    return kept


def _load(fill: _Fill, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Puts one array on the device, and waits so that the host's copy is freed before the next."""
    fill(array := np.empty(shape, dtype))
    result: Array = jax.device_put(array).block_until_ready()
    return result


def _stack(fills: Sequence[_Fill], shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Builds a stack on the device, while the host holds one entry at a time."""
    stack = jnp.zeros((len(fills), *shape), dtype)
    for i, fill in enumerate(fills):
        stack = _set(stack, _load(fill, shape, dtype), i).block_until_ready()
    return stack


@functools.partial(jax.jit, donate_argnames="stack")
def _set(stack: Array, entry: Array, index: int) -> Array:
    return jax.lax.dynamic_update_index_in_dim(stack, entry, index, 0)
