"""One chunk of the delta rule, for the kernels that give each chunk its own program.

In a chunk's square matrices, row t is the token that reads, and column s the token that wrote.
Several algorithms *halve* the chunk again and again. Any two tokens then fall on either side of the
middle of exactly one block, whose halves have the size of the highest bit in t XOR s.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, fma, widened
from pallas_kernels.delta.inputs import DeltaInputs, RawGate, Rule
from pallas_kernels.triton_lib.tiles import Axis, load_f32


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A chunk's rows and their activations. Absent rows get g = 0 and β = 0, and change nothing."""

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
        """The indices t and s of each entry of a square matrix."""
        return square_indices(self.size)

    def inverse_norm(self, parts: list[Array]) -> Array:
        """Returns each row's `Rule.inverse_norm`, for a tile in parts of its columns."""
        return self.rule.inverse_norm(row_products(parts, parts))

    def log2_decay(self, gate: RawGate, axis: int = 0) -> Array:
        """Returns g in base 2, from a gate whose tokens lie along `axis`."""
        g = LOG2_E * self.rule.log_decay(*gate)
        if self.rule.lower_bound is None:
            g = floored(g)
        return jnp.where(lax.broadcast_in_dim(self.valid, g.shape, (axis,)), g, 0)

    def strength(self, head: Array) -> Array:
        """Loads one head's β, and activates it."""
        beta = self.rule.strength(load_f32(self.inputs.beta, self.rows, head))
        return jnp.where(self.valid, beta, 0)


def row_products(left: list[Array], right: list[Array]) -> Array:
    """Returns Σⱼ aᵢⱼ·bᵢⱼ, for two matrices that are cut into parts of their columns."""
    (a, b), *rest = (widened(pair) for pair in zip(left, right, strict=True))
    terms = a * b
    for a, b in rest:
        terms = fma(a, b, terms)
    return jnp.sum(terms, axis=1)


def square_indices(size: int) -> tuple[Array, Array]:
    """Returns the row and the column of each entry of a `[size, size]` matrix."""
    row, column = (lax.broadcast_in_dim(iota(size), (size, size), (d,)) for d in (0, 1))
    return row, column


def halves(size: int) -> list[int]:
    """Returns 1, 2, 4, …: the sizes of the halves into which a chunk is cut, and cut again."""
    return [1 << i for i in range(size.bit_length() - 1)]


def apart(t: Any, s: Any, half: int) -> Any:
    """Masks the pairs with one token in each half of one block of 2·half."""
    return ((t ^ s) >= half) & ((t ^ s) < 2 * half)


def corners(t: Any, s: Any, half: int) -> Any:
    """Masks the pairs that are `apart` and have s < t: the blocks' lower left corners."""
    return (t > s) & apart(t, s, half)


def floored(g: Array) -> Array:
    """Raises g, in base 2, to `LOG2_DECAY_FLOOR`. A NaN stays one."""
    return jnp.where(g < LOG2_DECAY_FLOOR, LOG2_DECAY_FLOOR, g)


def to_middle(t: Any, s: Any, half: int) -> Any:
    """Whether gₛ is in the decay between token t and the middle of its block of 2·half."""
    return ((t ^ s) < half) & ((t & half > 0) == (s <= t))
