"""The grid of a kernel that passes once over each request's state, in tiles of whole rows."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.triton_lib.tiles import Axis, block

Tile: TypeAlias = tuple[Array, Axis, Axis]  # A head, and some rows and columns of its state.

# (elements in a tile, whether workers interleave). A small batch is bound by latency, and takes
# small tiles with a program each. A larger capacity loops, so its unused part launches nothing.
_DIRECT, _LOOPED = (512, True), (2048, False)
_PROGRAMS_PER_SM = 128


@dataclasses.dataclass(frozen=True)
class StateGrid:
    heads: int
    rows: int
    columns: int
    height: int
    workers: int
    warps: int
    interleaved: bool = False  # Neighbouring programs take the same tile of different workers.

    @classmethod
    def of(cls, batch: Batch, heads: int, rows: int, columns: int) -> "StateGrid":
        """A program is one warp, which needs no shared memory to sum along a row."""
        for elements, interleaved in (_DIRECT, _LOOPED):
            height = tile_size(rows, most=max(1, elements // tile_size(columns)))
            workers = count_workers(batch.requests, heads * pl.cdiv(rows, height), _PROGRAMS_PER_SM)
            grid = cls(heads, rows, columns, height, workers, warps=1, interleaved=interleaved)
            if workers == batch.requests:
                break
        return grid

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.height)

    @property
    def programs(self) -> int:
        return self.workers * self.heads * self.blocks

    def locate(self, program: Array, least_columns: int = 1) -> tuple[Array, Tile]:
        """A program's worker, and its tile of the state."""
        worker, head, number = self._split(program)
        columns = block(0, tile_size(self.columns, least_columns), self.columns)
        return worker, (head, block(number, self.height, self.rows), columns)

    def first_row(self, program: Array) -> Array:
        """Of a program's tile."""
        return self._split(program)[2] * self.height

    def _split(self, program: Array) -> tuple[Array, Array, Array]:
        if self.interleaved:
            rest, worker = divide(program, self.workers)
        else:
            worker, rest = divide(program, self.heads * self.blocks)
        return worker, *divide(rest, self.blocks)

    def for_each_request(self, worker: Array, batch: Batch, body: Callable[[Array], None]) -> None:
        """`body` must do nothing for an empty request."""
        if self.workers == batch.requests:
            body(worker)  # Its loads need not wait for the count.
        else:
            for_each(worker, self.workers, batch.count, body)
