"""The grid of a kernel that passes once over each request's state, in tiles of whole rows."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch import Batch
from pallas_kernels.schedule import count_lanes, for_each
from pallas_kernels.tiles import Axis, block, divide, tile_size

Tile: TypeAlias = tuple[Array, Axis, Axis]  # A head, and some rows and columns of its state.

# (elements in a tile, programs for each core). A small batch is bound by latency, and takes small
# tiles with a program each. A larger capacity loops, so its unused part launches nothing.
_DIRECT, _LOOPED = (512, 128), (2048, 128)


@dataclasses.dataclass(frozen=True)
class StateGrid:
    heads: int
    rows: int
    columns: int
    height: int
    lanes: int
    warps: int
    interleaved: bool = False  # Neighbouring programs take the same tile of different lanes.

    @classmethod
    def of(cls, batch: Batch, heads: int, rows: int, columns: int) -> "StateGrid":
        """A program is one warp, which needs no shared memory to sum along a row."""
        for elements, programs_per_core in (_DIRECT, _LOOPED):
            height = tile_size(rows, most=max(1, elements // tile_size(columns)))
            lanes = count_lanes(batch.requests, heads * pl.cdiv(rows, height), programs_per_core)
            grid = cls(heads, rows, columns, height, lanes, warps=1)
            if lanes == batch.requests:
                return dataclasses.replace(grid, interleaved=elements == _DIRECT[0])
        return grid

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.height)

    @property
    def programs(self) -> int:
        return self.lanes * self.heads * self.blocks

    def locate(self, program: Array, least_columns: int = 1) -> tuple[Array, Tile]:
        """A program's lane, and its tile of the state."""
        lane, head, number = self._split(program)
        columns = block(0, tile_size(self.columns, least_columns), self.columns)
        return lane, (head, block(number, self.height, self.rows), columns)

    def first_row(self, program: Array) -> Array:
        """Of a program's tile."""
        return self._split(program)[2] * self.height

    def _split(self, program: Array) -> tuple[Array, Array, Array]:
        if self.interleaved:
            rest, lane = divide(program, self.lanes)
        else:
            lane, rest = divide(program, self.heads * self.blocks)
        return lane, *divide(rest, self.blocks)

    def for_each_request(self, lane: Array, batch: Batch, body: Callable[[Array], None]) -> None:
        """`body` must do nothing for an empty request."""
        if self.lanes == batch.requests:
            body(lane)  # Its loads need not wait for the count.
        else:
            for_each(lane, self.lanes, batch.count, body)
