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
# tiles with a program each. A larger capacity loops, so that its unused part launches nothing.
_DIRECT, _LOOPED = (1024, 64), (4096, 32)


@dataclasses.dataclass(frozen=True)
class StateGrid:
    heads: int
    rows: int
    columns: int
    height: int
    lanes: int
    warps: int = 4

    @classmethod
    def of(
        cls, batch: Batch, heads: int, rows: int, columns: int, tiles=(_DIRECT, _LOOPED), warps=4
    ) -> "StateGrid":
        for elements, programs_per_core in tiles:
            height = tile_size(rows, most=max(1, elements // tile_size(columns)))
            lanes = count_lanes(batch.requests, heads * pl.cdiv(rows, height), programs_per_core)
            if lanes == batch.requests:
                break
        return cls(heads, rows, columns, height, lanes, warps)

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.height)

    @property
    def programs(self) -> int:
        return self.lanes * self.heads * self.blocks

    def locate(self, program: Array) -> tuple[Array, Tile]:
        """A program's lane, and its tile of the state."""
        lane, rest = divide(program, self.heads * self.blocks)
        head, number = divide(rest, self.blocks)
        columns = block(0, tile_size(self.columns), self.columns)
        return lane, (head, block(number, self.height, self.rows), columns)

    def is_first_block(self, program: Array) -> Array:
        """Whether a program's tile holds the first rows of its head."""
        return divide(program, self.blocks)[1] == 0

    def for_each_request(self, lane: Array, batch: Batch, body: Callable[[Array], None]) -> None:
        """`body` must do nothing for an empty request."""
        if self.lanes == batch.requests:
            body(lane)  # Its loads need not wait for the count.
        else:
            for_each(lane, self.lanes, batch.count, body)
