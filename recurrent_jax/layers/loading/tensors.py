"""Copies tensors out of safetensors files, sharded or not, a few rows at a time."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recurrent_jax.layers.loading.files import Files, optional_module, read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")
_BLOCK = 2**20  # Elements that are read at once.


class Tensors:
    """`shards` gives the file of each tensor."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.shards: dict[str, str]
        try:
            with self._open(_SINGLE) as file:
                self.shards = dict.fromkeys(file.keys(), _SINGLE)
        except FileNotFoundError as no_single:
            try:
                index = files.path(_INDEX)
            except FileNotFoundError as error:
                raise FileNotFoundError(f"found no safetensors: {no_single}; {error}") from None
            self.shards = read_json(index).get("weight_map", {})
            values = self.shards.values() if isinstance(self.shards, dict) else ()
            if not values or not all(isinstance(shard, str) for shard in values):
                raise ValueError(f"{index} must have a weight_map from tensors to files") from None

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shards:
            raise ValueError(f"the checkpoint has no tensor {name}")
        with self._open(self.shards[name]) as file:
            stored = set(file.keys())
            if name not in stored:
                raise ValueError(f"{_INDEX} puts {name} in {self.shards[name]}, which lacks it")
            if unlisted := sorted(stored - self.shards.keys()):
                raise ValueError(f"{_INDEX} omits {', '.join(unlisted)} of {self.shards[name]}")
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


def _convert(name: str, values: np.ndarray, out: np.ndarray) -> None:
    with np.errstate(over="ignore"):
        converted = values.astype(out.dtype, copy=False)
    if converted is not values and (np.isinf(converted) & np.isfinite(values)).any():
        raise ValueError(f"{name} has values past the range of {out.dtype}")
    out[...] = converted
