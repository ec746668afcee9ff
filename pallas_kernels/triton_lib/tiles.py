"""Masked loads and stores of tiles, with the same meaning on a GPU and in the interpreter."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.typing import ArrayLike

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.common.indexing import Index, cdiv, iota
from pallas_kernels.common.tracing import Ref

_MOST_SCALARS = 16  # The longest vector that `store_vector` stores an element at a time.
_FILL_ELEMENTS = 4096  # The size of the tile that `fill_rows` stores at a time.

_Tiles = TypeVar("_Tiles")

source_info_util.register_exclusion(__file__)  # Errors name the line that called into this file.


@dataclasses.dataclass(frozen=True)
class Axis:
    """The indices that a tile visits along one axis of an array, and which of them exist.

    They are usually a vector, and take one of the tile's dimensions. A matrix takes two.
    """

    index: Array
    valid: Array | None = None


def span(first: Index, size: int, end: Index) -> Axis:
    """Returns `size` consecutive indices from `first`, of which those before `end` exist."""
    index = first + iota(size)
    if isinstance(first, int) and isinstance(end, int) and first + size <= end:
        return Axis(index)
    return Axis(index, index < end)


def block(number: Index, size: int, extent: int) -> Axis:
    """Returns block `number` of a dimension of `extent` that is cut into blocks of `size`."""
    index = number * size + iota(size)
    return Axis(index, index < extent if extent % size else None)


def rearrange(axis: Axis, fn: Callable[[Array], Array]) -> Axis:
    """Applies a reshape or a broadcast to an axis's indices and to its mask alike."""
    return Axis(fn(axis.index), None if axis.valid is None else fn(axis.valid))


def all_of(*masks: Array | None) -> Array | None:
    """Returns the conjunction of the masks that are given, or None if none is."""
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else None


def load(ref: Ref, *index: Index | Axis, where: Array | None = None, other: float = 0) -> Array:
    """Loads a tile with a dimension per `Axis`. Absent elements are unread, and give `other`."""
    return jnp.asarray(ref.load(*_address(index, where), other))


def gather(ref: Ref, *index: Array, where: Array) -> Array:
    """Gathers the elements at index arrays that broadcast together, with 0 for absent ones."""
    *indices, mask = jnp.broadcast_arrays(*index, where)
    return jnp.asarray(ref.load(tuple(indices), mask))


def staged(tile: Array, rows: Axis) -> Array:
    """Passes a tile from these rows on unchanged, for a loop that transposes it in registers.

    Triton would prefetch such a tile into registers too, and spill. With a select between the load
    and the transposition, it prefetches into shared memory.
    """
    return tile if rows.valid is None else jnp.where(rows.valid[:, None], tile, 0)


def load_f32(ref: Ref, *index: Index | Axis, where: Array | None = None) -> Array:
    return load(ref, *index, where=where).astype(jnp.float32)


def store(ref: Ref, *index: Index | Axis, value: ArrayLike, where: Array | None = None) -> None:
    """Writes the elements of a tile that exist, rounded to the ref's dtype."""
    indices, mask = _address(index, where)
    shape = _tile_shape(index)
    tile = jnp.broadcast_to(jnp.asarray(value).astype(ref.dtype), shape)
    ref.store(indices, tile, mask)


def store_vector(ref: Ref, *index: Index, first: Array, value: Array, where: Array) -> None:
    """Writes a vector to `ref[*index, first:]`, as far as the array reaches.

    A short one goes an element at a time. Triton would otherwise pass it through shared memory,
    which takes room from the L1 cache.
    """
    size, end = len(value), ref.shape[-1]
    if size > _MOST_SCALARS:
        store(ref, *index, span(first, size, end), value=value, where=where)
        return
    for i in range(size):
        element = jnp.sum(jnp.where(iota(size) == i, value, 0))
        store(ref, *index, first + i, value=element, where=where & (first + i < end))


def _tile_shape(index: tuple[Index | Axis, ...]) -> tuple[int, ...]:
    return tuple(size for i in index if isinstance(i, Axis) for size in i.index.shape)


def _address(
    index: tuple[Index | Axis, ...], where: Array | None
) -> tuple[tuple[Index, ...], Array | None]:
    """Returns index tiles and their mask. It avoids `pl.ds`, which the interpreter clamps."""
    shape = _tile_shape(index)
    indices: list[Index] = []
    masks = [where]
    taken = 0  # How many of the tile's dimensions the earlier axes have.
    for i in index:
        if not isinstance(i, Axis):
            indices.append(i)
            continue
        along = tuple(range(taken, taken + i.index.ndim))
        taken += i.index.ndim
        indices.append(lax.broadcast_in_dim(i.index, shape, along))
        masks.append(None if i.valid is None else lax.broadcast_in_dim(i.valid, shape, along))
    mask = all_of(*masks)
    return tuple(indices), None if mask is None else jnp.broadcast_to(mask, shape)


def sum_over(term: Callable[[Index], _Tiles], count: int) -> _Tiles:
    """Sums term(0) + … + term(count − 1) in a loop. A term is a tile, or a pytree of them."""
    if count == 1:
        return term(0)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(lambda: term(0)))

    def add(number: Array, total: _Tiles) -> _Tiles:
        summed: _Tiles = jax.tree.map(jnp.add, total, term(number))
        return summed

    total: _Tiles = lax.fori_loop(jnp.int32(0), jnp.int32(count), add, zeros)
    return total


def fill_rows(
    ref: Ref,
    first: Index,
    end: Index,
    *rest: Index | Axis,
    worker: Index = 0,
    workers: int = 1,
    value: Array | float = 0,
) -> None:
    """Sets `ref[first:end, *rest]` to a value; each of `workers` callers does its share."""
    width = math.prod(len(i.index) for i in rest if isinstance(i, Axis))
    height = max(1, _FILL_ELEMENTS // width)

    def fill(tile: Array) -> None:
        store(ref, span(first + tile * height, height, end), *rest, value=value)

    for_each(worker, workers, cdiv(jnp.maximum(end - first, 0), height), fill)
