"""Reads a Hugging Face checkpoint as layers and arrays."""

import functools
import numbers
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from recurrent_jax.layers.base import Layer
from recurrent_jax.layers.loading.files import CONFIG, Files, read_json
from recurrent_jax.layers.loading.models import read_recipes, text_model
from recurrent_jax.layers.loading.tensors import Tensors
from recurrent_jax.layers.weights import Parameter
from recurrent_jax.ops.checks import float_dtype
from recurrent_jax.plans.metadata import integer

_PREFIXES = "model.language_model.", "model.llm.", "language_model.", "model.", "backbone.", ""
_DERIVED = "rotary_emb.inv_freq"  # Old checkpoints store what the config implies.
_Fill: TypeAlias = Callable[[np.ndarray], None]


class Pretrained:
    """A checkpoint of `config.json` and safetensors, sharded or not. It needs the `load` extra.

    Tensors are read, and shards are downloaded, only when they are asked for.

    Args:
        source: A folder, or the name of a model on the Hugging Face Hub.
        revision: The model's branch, tag or commit on the Hub; the main branch by default.
        ignore: Entries of `config.json` to leave out, with `outer.inner` for a nested one; none by
            default. Any other that could change a layer, and is not implemented, is an error.

    Attributes:
        config: `config.json`; for a multimodal model, its text model's part.
        layers: The token mixer of each of the model's layers.
        names: The names of the stored tensors.
        prefix: What comes before `layers.0.` in those names.

    Raises:
        FileNotFoundError: For a missing folder, model or file.
        OSError: For a failed download. The error is `huggingface_hub`'s own.
        ValueError, TypeError: For a file that is truncated or malformed.
        NotImplementedError: For a model, an option or a dtype that is not implemented.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        ignore: Collection[str] = (),
    ) -> None:
        if isinstance(ignore, str):
            raise TypeError(f"ignore must be a list of names, got {ignore!r}")
        self._files = Files(source, revision)
        whole = _without(read_json(self.file(CONFIG)), ignore)
        self.config: dict[str, Any] = _without(text_model(whole), ignore)
        self._recipes = read_recipes(self.config)
        self.layers: tuple[Layer, ...] = tuple(recipe.layer for recipe in self._recipes)
        self._tensors = Tensors(self._files, self.config.get("transformers_weights"))
        self.names: tuple[str, ...] = tuple(self._tensors.shards)
        used = (p for p in _PREFIXES if any(n.startswith(f"{p}layers.") for n in self.names))
        self.prefix: str = next(used, "model.")

    def weights(
        self, index: int | Sequence[int], *, dtype: DTypeLike = jnp.float32
    ) -> dict[str, Array]:
        """Loads the weights of one token mixer, or those of several, stacked for a scan.

        Args:
            index: A place in `layers`, or a sequence of the places of equal layers.
            dtype: That of the matrices; float32 by default. The other weights are always float32.

        Returns:
            A dictionary of the arrays that the layer's class lists as its weights. For a sequence,
            each has a leading axis of layers.

        Raises:
            ValueError: For a tensor that is missing, misshapen, or in the mixer but not used by it.
        """
        matrices = float_dtype("dtype", dtype)
        stacked = not isinstance(index, numbers.Number | str)
        given: Any = index if stacked else [index]
        indices = [integer("index", i, 0, len(self.layers) - 1) for i in given]
        if len({self.layers[i] for i in indices}) != 1:
            raise ValueError(f"index must name one or more equal layers, got {indices}")
        for i in indices:
            self._check_all_used(i)

        def load(name: str, parameter: Parameter) -> Array:
            fills = [functools.partial(self._fill, i, name, parameter) for i in indices]
            like = parameter.shape, parameter.dtype(matrices)
            return _stack(fills, *like) if stacked else _load(fills[0], *like)

        return {name: load(name, p) for name, p in self.layers[indices[0]]._parameters().items()}

    def tensor(
        self,
        name: str | Sequence[str],
        shape: Sequence[int] | None = None,
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> Array:
        """Loads a tensor in its stored layout, for the parts of a model outside its mixers.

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
        fills = [functools.partial(self._tensors.copy, each) for each in names]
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

    def _module(self, index: int) -> str:
        return f"{self.prefix}layers.{index}.{self._recipes[index].module}."

    def _check_all_used(self, index: int) -> None:
        (layer, _, sources), module = self._recipes[index], self._module(index)
        used = {module + source.name for name in layer._parameters() for source in sources[name]}
        stored = {name for name in self.names if name.startswith(module)} - {module + _DERIVED}
        if missing := sorted(used - stored):
            raise ValueError(f"the checkpoint has no tensor {', '.join(missing)}")
        if unused := sorted(stored - used):
            raise ValueError(f"the layer that {CONFIG} describes does not use {', '.join(unused)}")

    def _fill(self, index: int, name: str, parameter: Parameter, out: np.ndarray) -> None:
        start = 0
        for source in self._recipes[index].sources[name]:
            if source.shape:
                view = out.reshape(source.shape)
            else:
                view = out[:, None] if parameter.kind == "filter" else out.T
            if source.rows is not None:
                view = view[start : start + source.rows.sum()]
                start += len(view)
            self._tensors.copy(self._module(index) + source.name, view, source.rows)
            if source.plus:
                view += source.plus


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
