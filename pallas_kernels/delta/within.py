"""One chunk of the delta rule, as the kernels that take chunks side by side see it."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, fma
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.triton_lib.tiles import Axis, load_f32


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Absent rows get g = 0 and β = 0, which change nothing."""

    inputs: DeltaInputs
    rule: Rule
    item: Array
    rows: Axis

    @property
    def size(self) -> int:
        return len(self.rows.index)

    @property
    def valid(self) -> Array:
        assert self.rows.valid is not None
        return self.rows.valid

    @property
    def pairs(self) -> tuple[Array, Array]:
        return square_indices(self.size)

    @property
    def small(self) -> DTypeLike:
        return self.rule.small_dtype

    def apart(self, half: int) -> Array:
        """The pairs with one token in each half of one block of 2·half."""
        t, s = self.pairs
        return ((t ^ s) >= half) & ((t ^ s) < 2 * half)

    def parted(self, half: int) -> Array:
        """Those of them with s < t."""
        t, s = self.pairs
        return (t > s) & self.apart(half)

    def inverse_norm(self, parts: list[Array]) -> Array:
        return self.rule.inverse_norm(row_products(parts, parts))

    def log2_decay(self, gate: tuple[Array, Array | None, Array | None], axis: int = 0) -> Array:
        """g in base 2, from a gate whose tokens lie along `axis`."""
        g = LOG2_E * self.rule.log_decay(*gate)
        if self.rule.lower_bound is None:
            g = jnp.where(g < LOG2_DECAY_FLOOR, LOG2_DECAY_FLOOR, g)
        return jnp.where(lax.broadcast_in_dim(self.valid, g.shape, (axis,)), g, 0)

    def strength(self, head: Array) -> Array:
        beta = self.rule.strength(load_f32(self.inputs.beta, self.rows, head))
        return jnp.where(self.valid, beta, 0)


def wide(*tiles: Array) -> list[Array]:
    return [x.astype(jnp.float32) for x in tiles]


def row_products(left: list[Array], right: list[Array]) -> Array:
    """Σⱼ aᵢⱼ·bᵢⱼ, for two matrices that are cut into parts of their columns."""
    first, *rest = (wide(a, b) for a, b in zip(left, right, strict=True))
    terms = functools.reduce(lambda total, x: fma(x[0], x[1], total), rest, first[0] * first[1])
    return jnp.sum(terms, axis=1)


def square_indices(size: int) -> tuple[Array, Array]:
    """The row and the column of each entry of a `[size, size]` matrix."""
    row, column = (lax.broadcast_in_dim(iota(size), (size, size), (d,)) for d in (0, 1))
    return row, column


def halves(size: int) -> list[int]:
    """1, 2, 4, …: the sizes of the halves into which a chunk is cut, and cut again."""
    return [1 << i for i in range(size.bit_length() - 1)]


def to_middle(t: Any, s: Any, half: int) -> Any:
    """Whether gₛ is in the decay between token t and the middle of its block of 2·half."""
    return ((t ^ s) < half) & ((t & half > 0) == (s <= t))
