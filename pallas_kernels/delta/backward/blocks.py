"""What the kernels for the gradients of q, k, β and the gate know of a block of tokens.

Once the errors E and the cotangent dV are known, the rule is plain linear attention. Token s writes
Eₛ under the key βₛ·k̂ₛ, and token t reads twice: with q̂ₜ, whose result has the cotangent scale·dOₜ,
and with k̂ₜ, whose result has −dVₜ. So every block is independent, given the state S that enters it
and the cotangent D of the one that leaves.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch.sums import RowSums
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import Index, tile_size
from pallas_kernels.common.maths import dot
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.within import Chunk, square_indices
from pallas_kernels.triton_lib.tiles import Axis, block, load, sum_over


@dataclasses.dataclass(frozen=True)
class BlockTiling:
    """The tuning of a kernel that takes blocks."""

    tokens: int  # The tokens in a block.
    channels: int  # How many of a key's channels it takes at a time.
    values: int  # How many of a value's channels it takes at a time.
    warps: int


class Swept(NamedTuple):
    """The output's cotangent, and what the two scans found."""

    d_output: Ref
    d_v: Ref
    error: Ref  # E, shaped as v.
    entering: Ref  # S, as `[blocks, heads, value_dim, key_dim]`.
    d_leaving: Ref  # D, in the same shape.


class Passes(NamedTuple):
    """The kernels of a backward pass, which agree on the length of a block.

    Attributes:
        sweep: Takes the inputs, the initial states, the batch, and the cotangents of the output and
            of the final states. It runs the two scans, and also returns the initial states'
            cotangent.
        blocks: Returns the gradients of all inputs but v. Those of β and of a scalar gate are with
            respect to the activated values.
    """

    sweep: Callable[[DeltaInputs, Array, Batch, tuple[Array, Array], Rule], tuple[Swept, Array]]
    blocks: Callable[[DeltaInputs, Batch, Swept, Rule, RowSums], DeltaInputs]


class Values(NamedTuple):
    """Some channels of one head's dO, dV and E."""

    dims: Axis
    d_output: Array
    d_v: Array
    error: Array


# Each takes a function that multiplies some value channels, and sums its results over all of them.
# `OverStates` also passes that function those channels of S and of D.
OverValues: TypeAlias = Callable[[Callable[[Values], list[Array]]], list[Array]]
OverStates: TypeAlias = Callable[[Callable[[Values, Array, Array], list[Array]]], list[Array]]


@dataclasses.dataclass(frozen=True)
class Block(Chunk):
    """One head of one block. A key's channels are cut into *parts*, to fit in registers."""

    swept: Swept
    tiling: BlockTiling
    out: DeltaInputs
    head: Array

    @property
    def part_count(self) -> int:
        return pl.cdiv(self.inputs.k.shape[2], self._part_width)

    @property
    def parts(self) -> list[Axis]:
        return [self.part(i) for i in range(self.part_count)]

    @property
    def _part_width(self) -> int:
        return tile_size(self.inputs.k.shape[2], 16, self.tiling.channels)

    def part(self, number: Index) -> Axis:
        """Returns the channels of one part."""
        return block(number, self._part_width, self.inputs.k.shape[2])

    def load_parts(self, ref: Ref) -> list[Array]:
        """Loads this head's q or k, as a tile for each part."""
        key_head = self.inputs.key_head(self.head)
        return [load(ref, self.rows, key_head, part) for part in self.parts]

    def over_values(self) -> OverValues:
        """Returns a function that sums over the value channels. If they fit, they load once."""
        value_dim, width = self.inputs.v.shape[2], self._value_width

        def values(number: Index) -> Values:
            dims = block(number, width, value_dim)
            refs = self.swept.d_output, self.swept.d_v, self.swept.error
            return Values(dims, *(load(ref, self.rows, self.head, dims) for ref in refs))

        if value_dim <= width:
            whole = values(0)
            return lambda products: products(whole)
        return lambda products: sum_over(lambda i: products(values(i)), pl.cdiv(value_dim, width))

    def with_states(self, over_values: OverValues, part: Axis) -> OverStates:
        """Extends `over_values` to products that also take a part of S and of D."""
        value_dim, width = self.inputs.v.shape[2], self._value_width

        def states(dims: Axis) -> list[Array]:
            refs = self.swept.entering, self.swept.d_leaving
            return [load(ref, self.item, self.head, dims, part) for ref in refs]

        if value_dim <= width:
            whole = states(block(0, width, value_dim))
            return lambda products: over_values(lambda x: products(x, *whole))
        return lambda products: over_values(lambda x: products(x, *states(x.dims)))

    @property
    def _value_width(self) -> int:
        return tile_size(self.inputs.v.shape[2], 16, self.tiling.values)

    def over_parts(self, gradients: Callable[[Axis], list[Array]]) -> list[Array]:
        """Sums `gradients(part)` over the parts of a key's channels."""
        return sum_over(lambda number: gradients(self.part(number)), self.part_count)


def column_products(a: Array, b: Array) -> Array:
    """Returns Σᵢ aᵢⱼ·bᵢⱼ. As the diagonal of aᵀb, it needs neither 16-bit tile in registers."""
    if a.dtype == jnp.float32:
        return jnp.sum(a * b, axis=0)
    return diagonal(dot(a.T, b))


def diagonal(matrix: Array) -> Array:
    row, column = square_indices(len(matrix))
    return jnp.sum(jnp.where(row == column, matrix, 0), axis=1)
