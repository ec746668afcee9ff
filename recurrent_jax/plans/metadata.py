"""Reads the integers that describe a batch, from lists, NumPy arrays or JAX arrays."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = Sequence[int] | NDArray[np.integer] | jax.Array
Table: TypeAlias = Sequence[Ints] | NDArray[np.integer] | jax.Array
Flags: TypeAlias = Sequence[bool] | NDArray[np.bool_] | jax.Array
IntArray: TypeAlias = NDArray[np.int64]

MAX_POSITION = 2**30


def integer(name: str, value: object, least: int, most: int | None = None) -> int:
    """Checks that `value` is a Python or NumPy integer from `least` to `most`, and returns it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = int(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, got {number}")
    return number


def window_size(window: object) -> int | None:
    """Checks an attention window. One so wide that no position can leave it becomes None."""
    if window is None or (size := integer("window", window, 1)) >= MAX_POSITION:
        return None
    return size


def is_traced(value: object) -> bool:
    """Says whether `value` holds anything that is known only on the device."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def host_array(name: str, values: object, ndim: int) -> np.ndarray:
    try:
        array = np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            f"{name} is traced, but planning runs on the host: plan outside jax.jit and pass the "
            "plan in, or use Plan.advance"
        ) from None
    except ValueError:
        raise ValueError(f"{name} must have {ndim} dimension(s), got uneven nesting") from None
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimension(s), got shape {array.shape}")
    return array


def integer_array(name: str, values: Ints | Table, ndim: int) -> NDArray[np.integer]:
    """Reads integers into a host array, and keeps the dtype that they came in."""
    array = host_array(name, values, ndim)
    if array.size == 0:
        array = array.astype(np.int64)
    if array.dtype.kind == "i":
        return array
    if array.dtype.kind != "u":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.max(initial=0) >= 2**63:
        raise ValueError(f"{name} holds {array.max()}, which is past any limit")
    return array


def vector(name: str, values: Ints, size: int | None = None) -> IntArray:
    """Reads one integer for each request, as int64."""
    array = integer_array(name, values, 1).astype(np.int64, copy=False)
    if size is not None and len(array) != size:
        raise ValueError(f"{name} must have one entry per request ({size}), got {len(array)}")
    return array


def counts(name: str, values: Ints, size: int | None = None) -> IntArray:
    """Reads one number of tokens for each request, and checks its range."""
    array = vector(name, values, size)
    # Seen as unsigned, a negative count is huge. Planning time goes by the number of NumPy calls.
    if largest(unsigned := array.view(np.uint64)) > MAX_POSITION:
        i = (unsigned > MAX_POSITION).argmax()
        raise ValueError(f"{name}[{i}] must be from 0 to {MAX_POSITION}, got {array[i]}")
    return array


def device_vector(name: str, values: Ints, size: int | None = None, origin: str = "") -> jax.Array:
    """Reads integers that may be traced, as int32. They saturate, so one out of range stays so."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
    array = jnp.asarray(values) if on_device else vector(name, values)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.ndim != 1 or size not in (None, len(array)):
        wanted = "1 dimension" if size is None else f"shape ({size},) ({origin})"
        raise ValueError(f"{name} must have {wanted}, got shape {array.shape}")
    return as_int32(array)


def device_flags(name: str, values: Flags, size: int) -> jax.Array:
    """Reads one boolean for each of a capacity's requests. They may be traced."""
    array = jnp.asarray(values)
    if array.dtype != jnp.bool_:
        raise TypeError(f"{name} must hold booleans, got {array.dtype}")
    if array.shape != (size,):
        raise ValueError(f"{name} must have shape ({size},) (capacity.requests), got {array.shape}")
    return array


def device_table(name: str, values: Table, empty: bool = False) -> jax.Array:
    """Reads a matrix as `device_vector` does. It must have entries unless it may be `empty`."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
    array = jnp.asarray(values) if on_device else integer_array(name, values, 2)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.ndim != 2 or (array.size == 0 and not empty):
        raise ValueError(f"{name} must have 2 dimensions and not be empty, got shape {array.shape}")
    return as_int32(array)


def as_int32(values: jax.Array | NDArray[np.integer]) -> jax.Array:
    limits = np.iinfo(values.dtype)
    if limits.max >= 2**31:
        values = values.clip(max(limits.min, -(2**31)), 2**31 - 1)
    return jnp.asarray(values.astype(np.int32))


def largest(values: NDArray[np.integer]) -> int:
    """Returns the largest entry, or 0 if there is none. `max` takes 3 times as long to call."""
    return values.item(values.argmax()) if values.size else 0


def smallest(values: NDArray[np.integer]) -> int:
    """Returns the smallest entry, or 0 if there is none."""
    return values.item(values.argmin()) if values.size else 0


def first_where(condition: NDArray[np.bool_]) -> int | None:
    return int(condition.argmax()) if np.count_nonzero(condition) else None


def first_repeat(values: NDArray[np.integer]) -> int | None:
    """Returns the smallest value that occurs twice, or None."""
    ordered = values.copy()
    ordered.sort()
    i = first_where(ordered[1:] == ordered[:-1])
    return None if i is None else int(ordered[i])


def is_among(values: NDArray[np.integer], others: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Computes `np.isin`, which itself takes several times as long on short arrays."""
    ordered = np.sort(others)
    return ordered.searchsorted(values, "right") > ordered.searchsorted(values)


def check_unjoined(name: str, table: Any, size: int) -> None:
    """Refuses a joined plan outside `shard_map`, where all devices would follow the first shard."""
    if len(table) != size:
        raise ValueError(
            f"{name} holds the tables of {len(table) / size:g} shards, not one. In jax.shard_map, "
            "join_plans needs a plan for each device of an axis, and the spec P(axis); a lone plan "
            "needs P()"
        )
