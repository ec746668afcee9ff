"""An array in gmem as a kernel sees it, with intrinsics for its masked accesses.

An intrinsic's body is what the interpreter runs. For a GPU, `primitives` translates it by its name.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util

from pallas_kernels.common.intrinsics import intrinsic

source_info_util.register_exclusion(__file__)  # Errors name the line that called into this file.


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A Pallas ref to a whole array, which is read and written by index tiles.

    An index has an integer or an integer tile for every axis, and its tiles have one shape. It must
    be in bounds wherever the mask holds: a GPU neither wraps nor clamps it.
    """

    ref: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.ref.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.ref.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Array:
        return self.load(index if isinstance(index, tuple) else (index,))

    def load(self, index: tuple[Any, ...], mask: Array | None = None, other: float = 0) -> Array:
        """Reads the elements at `index`. Where `mask` is false it reads none, and gives `other`."""
        if mask is None:
            return _load(self.ref, *self._checked(index))
        return _masked_load(self.ref, mask, np.asarray(other, self.dtype), *self._checked(index))

    def store(self, index: tuple[Any, ...], tile: Array, mask: Array | None = None) -> None:
        """Writes `tile` to the elements at `index`, except where `mask` is false."""
        if mask is None:
            _store(self.ref, tile, *self._checked(index))
        else:
            _masked_store(self.ref, tile, mask, *self._checked(index))

    def finish_reads(self) -> None:
        """Orders every thread's loads before the stores that follow, for an update in place."""
        _barrier(self.ref)

    def finish_writes(self) -> None:
        """Orders every thread's stores before the loads that follow, within one program."""
        _barrier(self.ref)

    def _checked(self, index: tuple[Any, ...]) -> list[Any]:
        if len(index) != self.ndim or any(i is ... or isinstance(i, slice) for i in index):
            raise IndexError(
                f"an array of shape {self.shape} takes an integer or an integer tile for each "
                f"axis, got {index}"
            )
        return [i.astype(jnp.int32) if isinstance(i, Array) else np.int32(i) for i in index]


@intrinsic
def _load(ref: Any, *index: Array) -> Array:
    return jnp.asarray(ref[index])


@intrinsic
def _masked_load(ref: Any, mask: Array, other: Any, *index: Array) -> Array:
    return jnp.where(mask, ref[index], other)


@intrinsic
def _store(ref: Any, tile: Array, *index: Array) -> None:
    ref[...] = ref[...].at[index].set(tile, mode="drop")


@intrinsic
def _masked_store(ref: Any, tile: Array, mask: Array, first: Array, *rest: Array) -> None:
    # Masked elements are sent out of bounds. Writing their old values back could undo a live write.
    index = (jnp.where(mask, first, ref.shape[0]), *rest)
    ref[...] = ref[...].at[index].set(tile, mode="drop")


@intrinsic
def _barrier(ref: Any) -> None:
    ref[...] = ref[...]  # JAX would drop a call that has no effect.
