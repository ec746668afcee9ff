"""Copies tensors out of safetensors files, sharded or not, a few rows at a time."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recurrent_jax.layers.loading.files import CONFIG, Files, inner_name, optional_module, read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")
_BLOCK = 2**20  # The elements that are read at once.


class Tensors:
    """The tensors of a checkpoint. `shards` gives the file of each.

    Args:
        named: The config's `transformers_weights`: the file or index to read, if not the usual.
    """

    def __init__(self, files: Files, named: object = None) -> None:
        self._files, self._first = files, _first_file(files, named)
        self.shards: dict[str, str]
        if self._first.endswith(".json"):
            self.shards = _read_index(files.path(self._first))
        else:
            with self._open(self._first) as file:
                self.shards = dict.fromkeys(file.keys(), self._first)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shards:
            raise ValueError(f"the checkpoint has no tensor {name}")
        index, shard = self._first, self.shards[name]
        with self._open(shard) as file:
            stored = set(file.keys())
            if name not in stored:
                raise ValueError(f"{index} puts {name} in {shard}, which lacks it")
            if unlisted := sorted(stored - self.shards.keys()):
                raise ValueError(f"{index} omits {', '.join(unlisted)} of {shard}")
            tensor = file.get_slice(name)
            if (dtype := tensor.get_dtype()) not in _FLOATS:
                raise NotImplementedError(
                    f"{name} has dtype {dtype}, and only {', '.join(_FLOATS)} are read"
                )
            return tuple(tensor.get_shape())

    def copy(self, name: str, out: np.ndarray, rows: NDArray[np.bool_] | None = None) -> None:
        """Fills `out`, which may be any view, with the tensor or its chosen rows."""
        expected = out.shape if rows is None else (len(rows), *out.shape[1:])
        if (shape := self.shape(name)) != expected:
            raise ValueError(f"{name} must have shape {expected}, got {shape}")
        if not shape:
            with self._open(self.shards[name]) as file:
                return _convert(name, file.get_tensor(name), out)
        chosen = np.arange(len(out)) if rows is None else np.flatnonzero(rows)
        step = max(1, _BLOCK // max(1, math.prod(shape[1:])))
        for start in range(0, len(chosen), step):
            some = chosen[start : start + step]
            # A file stays mapped while it is open, so each block opens it anew.
            with self._open(self.shards[name]) as file:
                block = file.get_slice(name)[int(some[0]) : int(some[-1]) + 1]
            _convert(name, block[some - some[0]], out[start : start + step])

    @contextlib.contextmanager
    def _open(self, shard: str) -> Iterator[Any]:
        safetensors, path = optional_module("safetensors"), self._files.path(shard)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, or is not safetensors: {error}") from error


def _first_file(files: Files, named: object) -> str:
    """Returns the file that holds all the tensors, or the index of their shards."""
    if named is not None:
        key = f"{CONFIG}'s transformers_weights"
        if not (name := inner_name(key, named)).endswith((".safetensors", ".index.json")):
            raise ValueError(f"{key} must name safetensors or their index, got {name!r}")
        if not files.find(name):
            raise FileNotFoundError(f"{files.source} has no {name}, which {key} names")
        return name
    for name in (_SINGLE, _INDEX):
        if files.find(name):
            return name
    raise FileNotFoundError(f"{files.source} has no {_INDEX} and no {_SINGLE}")


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    names = shards.values() if isinstance(shards, dict) else ()
    if not shards or not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{path} must have a weight_map from tensors to files")
    return {key: inner_name(f"{path}'s entry for {key}", name) for key, name in shards.items()}


def _convert(name: str, values: np.ndarray, out: np.ndarray) -> None:
    with np.errstate(over="ignore"):
        converted = values.astype(out.dtype, copy=False)
    if converted is not values and (np.isinf(converted) & np.isfinite(values)).any():
        raise ValueError(f"{name} has values past the range of {out.dtype}")
    out[...] = converted
