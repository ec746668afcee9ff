"""Copies tensors out of safetensors files, sharded or not, a few rows at a time.

A tensor in fp8 is multiplied by its scales as it is read.
"""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from recurrent_jax.layers.loading.files import CONFIG, Files, inner_name, optional_module, read_json
from recurrent_jax.layers.loading.quantisation import KEY, Quantisation

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_FP8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
_DTYPES = _FLOATS | _FP8 | {"F8_E8M0": ml_dtypes.float8_e8m0fnu}
_SCALES = "_scale_inv", "_scale"  # Both multiply the fp8 values, whatever their names say.
_BLOCK = 2**20  # The elements that are read at once.
# Gives a scale for each value of some rows.
_Scales: TypeAlias = Callable[[np.ndarray], np.ndarray]


class _Stored(NamedTuple):
    """Where a tensor lies."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # Of its first byte in the file.

    def read(self, width: int, first: int, count: int) -> np.ndarray:
        """Reads `count` rows, with the tensor seen as rows of `width` elements."""
        dtype = np.dtype(_DTYPES[self.dtype])
        start, size = (n * width * dtype.itemsize for n in (first, count))
        data = np.fromfile(self.path, np.uint8, size, offset=self.offset + start)
        if len(data) != size:
            raise ValueError(f"{self.path} is truncated")
        return data.view(dtype).reshape(count, width)


class Tensors:
    """The tensors of a checkpoint. `shards` gives the file of each.

    Args:
        named: The config's `transformers_weights`: the file or index to read, if not the usual.
    """

    def __init__(self, files: Files, named: object, quantisation: Quantisation) -> None:
        self._first, self._quantisation = _first_file(files, named), quantisation
        self._header = functools.lru_cache(8)(lambda shard: _read_header(files.path(shard)))
        self.shards: dict[str, str]
        if self._first.endswith(".json"):
            self.shards = _read_index(files.path(self._first))
        else:
            self.shards = dict.fromkeys(sorted(self._header(self._first)), self._first)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def scale_of(self, name: str) -> str | None:
        """Returns the name of an fp8 tensor's scale, or None for a tensor that is not in fp8."""
        if self._find(name).dtype not in _FP8:
            return None
        found = [name + suffix for suffix in _SCALES if name + suffix in self.shards]
        if len(found) != 1:
            wanted = " or ".join(name + suffix for suffix in _SCALES)
            raise ValueError(
                f"{name} is in fp8 and needs one scale, but the checkpoint has "
                f"{'more than one' if found else 'no'} tensor {wanted}"
            )
        return found[0]

    def copy(
        self, name: str, rows: np.ndarray, out: np.ndarray, times: float = 1, plus: float = 0
    ) -> None:
        """Fills `out`, which may be any view, with the rows that a mask takes from a tensor."""
        stored, expected = self._find(name), (len(rows), *out.shape[1:])
        if _squeezed(stored.shape) != _squeezed(expected):
            raise ValueError(f"{name} must have shape {expected}, got {stored.shape}")
        chosen, width = np.flatnonzero(rows), math.prod(expected[1:])
        scales = self._scales(name, len(rows), width)
        step = max(1, _BLOCK // max(1, width))
        for start in range(0, len(chosen), step):
            some = chosen[start : start + step]
            block = stored.read(width, int(some[0]), int(some[-1] - some[0]) + 1)[some - some[0]]
            if scales or (times, plus) != (1, 0):
                block = block.astype(np.float64 if stored.dtype == "F64" else np.float32)
                if scales:
                    block *= scales(some)
                block *= times
                block += plus
            _convert(name, block.reshape(len(some), *out.shape[1:]), out[start : start + step])

    def _scales(self, name: str, rows: int, width: int) -> _Scales | None:
        """Reads the scales of a tensor in fp8: one in all, one for each row, or one for a block."""
        if (own := self.scale_of(name)) is None:
            return None
        stored, block = self._find(own), self._quantisation.block
        size = math.prod(stored.shape)
        if block and self.shape(name) == (rows, width):
            choices = {(-(-rows // block[0]), -(-width // block[-1])): (block[0], block[-1])}
        else:
            choices = {}
        choices |= {(1, 1): (rows, width), (rows, 1): (1, width)}
        grid = stored.shape if len(stored.shape) == 2 else (size, 1)
        if size > 1 and len(self.shape(name)) != 2:
            raise NotImplementedError(
                f"{name} has several scales, which are read only for a matrix"
            )
        if grid not in choices:
            wanted = " or ".join(map(str, choices))
            hint = "" if block else f"; blocks need {CONFIG}'s {KEY}.weight_block_size"
            raise ValueError(f"{own} must have shape {wanted}, got {stored.shape}{hint}")
        high, wide = choices[grid]
        values = stored.read(grid[1], 0, grid[0]).astype(np.float32)
        if not np.isfinite(values).all():
            raise ValueError(f"{own} holds a scale that is not finite")
        return lambda some: values[some // high].repeat(wide, axis=1)[:, :width]

    def _find(self, name: str) -> _Stored:
        if name not in self.shards:
            raise ValueError(f"the checkpoint has no tensor {name}")
        index, shard = self._first, self.shards[name]
        header = self._header(shard)
        if name not in header:
            raise ValueError(f"{index} puts {name} in {shard}, which lacks it")
        if unlisted := sorted(header.keys() - self.shards.keys()):
            raise ValueError(f"{index} omits {', '.join(unlisted)} of {shard}")
        if (dtype := header[name].dtype) not in _DTYPES:
            method = self._quantisation.method
            origin = (
                f", from the quantisation {method!r},"
                if method
                else ", as a quantisation such as NVFP4 or GPTQ leaves it,"
            )
            raise NotImplementedError(
                f"{name} has dtype {dtype}{origin} and only {', '.join(_DTYPES)} are read"
            )
        return header[name]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _read_header(path: Path) -> dict[str, _Stored]:
    """Lists a file's tensors. safetensors checks the file, but cannot give fp8 to NumPy."""
    safetensors = optional_module("safetensors")
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not safetensors: {error}") from error
    return {
        name: _Stored(path, x["dtype"], tuple(x["shape"]), 8 + length + x["data_offsets"][0])
        for name, x in header.items()
        if name != "__metadata__"
    }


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
