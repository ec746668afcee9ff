"""The checks that every op makes while tracing, and so before any donated array is lost."""

import contextlib
import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.fp8 import E4M3
from recurrent_jax.ops.dims import can_split
from recurrent_jax.plans.metadata import is_traced

FP8 = E4M3  # The dtype of a quantised cache.
FLOATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
INTEGERS = tuple(jnp.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64))

_FLOAT32 = np.finfo(np.float32)
_T = TypeVar("_T")


class Shapes:
    """Checks the arrays of one call. The first to name a dimension fixes its size for the rest.

    Args:
        on_mesh: Whether explicit mesh axes may split the dimensions that `can_split` names.
        backend: That of a differentiable op, whose `reference` takes float64 too.
    """

    def __init__(self, *, on_mesh: bool = False, backend: object = None) -> None:
        is_exact = isinstance(backend, str) and backend == "reference"
        self.floats = (*FLOATS, jnp.dtype(jnp.float64)) if is_exact else FLOATS
        self._on_mesh = on_mesh
        self._known: dict[str, tuple[int, str]] = {}

    def __getitem__(self, dim: str) -> int:
        return self._known[dim][0]

    def fix(self, dim: str, size: int, origin: str) -> None:
        self._known[dim] = (size, origin)

    def array(
        self, name: str, value: Any, dims: str, dtypes: Sequence[Any] = FLOATS, empty: str = ""
    ) -> Array:
        """Checks `value` and returns it as a JAX array.

        `dims` names its dimensions, and only the one named by `empty` may be 0.
        """
        dtypes = self.floats if dtypes is FLOATS else dtypes
        array = as_array(name, value, dtypes, on_mesh=self._on_mesh)
        names = dims.split()
        if array.ndim != len(names):
            raise ValueError(f"{name} must have shape {self._describe(names)}, got {array.shape}")
        for dim, size in zip(names, array.shape, strict=True):
            expected, origin = self._known.setdefault(dim, (size, name))
            if size != expected:
                raise ValueError(
                    f"{name} must have shape {self._describe(names)}, got {array.shape}; "
                    f"{dim} comes from {origin}"
                )
        if any(size == 0 and dim != empty for dim, size in zip(names, array.shape, strict=True)):
            raise ValueError(f"{name} must not be empty, got shape {array.shape}")
        for dim, axes in zip(names, jax.typeof(array).sharding.spec, strict=False):
            if axes and "batch" in names and not can_split(dim):
                raise ValueError(
                    f"{name} has its `{dim}` split over the mesh axis {axes!r}, and only the batch "
                    "and the heads can stay split: reshard it first"
                )
        return array

    def optional(self, name: str, value: Any, dims: str, empty: str = "") -> Array | None:
        return None if value is None else self.array(name, value, dims, empty=empty)

    def or_zeros(self, name: str, value: Any, dims: str, dtype: Any) -> Array:
        if value is None:
            return jnp.zeros([self[dim] for dim in dims.split()], dtype)
        return self.array(name, value, dims)

    def divides(self, part: str, whole: str) -> None:
        (a, from_a), (b, from_b) = self._known[part], self._known[whole]
        if b % a:
            raise ValueError(f"the {a} {part} of {from_a} must divide the {b} {whole} of {from_b}")

    def _describe(self, names: Sequence[str]) -> str:
        return f"[{', '.join(f'{n}={self[n]}' if n in self._known else n for n in names)}]"


def as_array(name: str, value: Any, dtypes: Sequence[Any], *, on_mesh: bool = False) -> Array:
    check_array(name, value, dtypes)
    array = value if isinstance(value, Array) else jnp.asarray(value)
    if not on_mesh and any(spec := jax.typeof(array).sharding.spec):
        raise ValueError(
            f"{name} is split over explicit mesh axes, as {spec}: call this inside jax.shard_map"
        )
    return array


def check_array(name: str, value: Any, dtypes: Sequence[Any]) -> None:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}")
    if jax.dtypes.canonicalize_dtype(value.dtype) not in dtypes:
        wanted = "an integer type" if dtypes is INTEGERS else " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have dtype {wanted}, got {value.dtype}")


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    sizes = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(own in (1, size) for own, size in sizes)


def float_dtype(name: str, value: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if jnp.dtype(value) in FLOATS:
            return jnp.dtype(value)
    raise TypeError(f"{name} must be {' or '.join(map(str, FLOATS))}, got {value!r}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, and static under jit; got {value!r}")
    return bool(value)


def number(name: str, value: object) -> float:
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0 and not is_traced(value):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, and static under jit; got {value!r}")
    if math.isnan(value):
        raise ValueError(f"{name} must not be NaN")
    return float(value)


def positive(name: str, value: object) -> float:
    result = number(name, value)
    if not float(_FLOAT32.tiny) <= result <= float(_FLOAT32.max):
        raise ValueError(f"{name} must be positive, and within float32's range; got {result}")
    return result


def one_of(name: str, value: _T, choices: Collection[_T]) -> _T:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value
