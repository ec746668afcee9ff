"""What the kernels for the gradients of q, k, β and the gate know of a block of tokens.

Once the errors E and the cotangent dV are known, the rule is plain linear attention. Token s writes
Eₛ under the key βₛ·k̂ₛ, and token t reads twice: with q̂ₜ, whose result has the cotangent scale·dOₜ,
and with k̂ₜ, whose result has −dVₜ. So every block is independent, given the state S that enters it
and the cotangent D of the one that leaves.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.delta.within import Chunk, square_indices
from pallas_kernels.launch import Ref
from pallas_kernels.maths import dot
from pallas_kernels.tiles import Axis, Index, block, load, store, tile_size


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    tokens: int
    channels: int  # Of a key, at a time.
    values: int  # Of a value's channels, at a time.
    warps: int
    stages: int


class Swept(NamedTuple):
    """The output's cotangent, and what the two scans found."""

    d_output: Ref
    d_v: Ref
    error: Ref
    entering: Ref  # S, as `[blocks, heads, value_dim, key_dim]`.
    d_leaving: Ref  # D, likewise.


class Values(NamedTuple):
    """Some channels of one head's dO, dV and E."""

    dims: Axis
    d_output: Array
    d_v: Array
    error: Array


Products: TypeAlias = Callable[[Values], list[Array]]


@dataclasses.dataclass(frozen=True)
class Block(Chunk):
    swept: Swept
    config: BlockConfig

    @property
    def part_count(self) -> int:
        return -(-self.inputs.k.shape[2] // self._part_width)

    @property
    def parts(self) -> list[Axis]:
        return [self.part(i) for i in range(self.part_count)]

    @property
    def _part_width(self) -> int:
        return tile_size(self.inputs.k.shape[2], 16, self.config.channels)

    def part(self, number: Index) -> Axis:
        """Some of a key's channels."""
        return block(number, self._part_width, self.inputs.k.shape[2])

    def load_parts(self, ref: Ref, key_head: Array) -> list[Array]:
        return [load(ref, self.rows, key_head, part) for part in self.parts]

    def over_values(self, head: Array) -> Callable[[Products], list[Array]]:
        """A function that sums products over the value channels. If they fit, they load once."""
        value_dim = self.inputs.v.shape[2]
        width = tile_size(value_dim, 16, self.config.values)

        def values(number: Index) -> Values:
            dims = block(number, width, value_dim)
            return Values(dims, *(load(ref, self.rows, head, dims) for ref in self.swept[:3]))

        if value_dim <= width:
            whole = values(0)
            return lambda products: products(whole)

        def total(products: Products) -> list[Array]:
            def add(number: Array, sums: list[Array]) -> list[Array]:
                return list(map(jnp.add, sums, products(values(number))))

            shapes = jax.eval_shape(lambda: products(values(0)))
            zeros = [jnp.zeros(x.shape, x.dtype) for x in shapes]
            stop = jnp.int32(pl.cdiv(value_dim, width))
            return list(lax.fori_loop(jnp.int32(0), stop, add, zeros))

        return total

    def states(self, head: Array, dims: Axis, part: Axis) -> tuple[Array, Array]:
        """A tile of S, and of D."""
        entering, d_leaving = (load(ref, self.item, head, dims, part) for ref in self.swept[3:])
        return entering, d_leaving

    def store_through_norm(
        self, ref: Ref, head: Array, raw: list[Array], d_unit: list[Array]
    ) -> None:
        """Stores the gradient of q or k, given its parts and those of the unit vector's."""
        norm = self.inverse_norm(raw)[:, None]
        if self.rule.normalize:
            terms = sum(x.astype(jnp.float32) * d for x, d in zip(raw, d_unit, strict=True))
            along = jnp.sum(terms, axis=1)[:, None] * norm * norm
            d_unit = [norm * (d - along * x) for x, d in zip(raw, d_unit, strict=True)]
        for part, tile in zip(self.parts, d_unit, strict=True):
            store(ref, self.rows, head, part, value=tile)


def column_products(a: Array, b: Array) -> Array:
    """Σᵢ aᵢⱼ·bᵢⱼ. As a diagonal of aᵀb, it needs neither of two 16-bit tiles in registers."""
    if a.dtype == jnp.float32:
        return jnp.sum(a * b, axis=0)
    return diagonal(dot(a.T, b))


def diagonal(matrix: Array) -> Array:
    row, column = square_indices(len(matrix))
    return jnp.sum(jnp.where(row == column, matrix, 0), axis=1)
