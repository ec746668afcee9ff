"""The grid of a kernel that passes once over each request's state, in tiles of whole rows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.triton_lib.tiles import Axis, block

Tile: TypeAlias = tuple[Array, Axis, Axis]  # A head, and some rows and columns of its state.


class _Tuning(NamedTuple):
    elements: int  # The elements of a state in one tile.
    interleaved: bool


# A small batch is bound by latency, and takes small tiles with a program each. A larger capacity
# loops over the requests, so that its unused part launches nothing.
_DIRECT = _Tuning(elements=512, interleaved=True)
_LOOPED = _Tuning(elements=2048, interleaved=False)
_PROGRAMS_PER_SM = 128
_IDLE_PROGRAMS_PER_SM = 32  # Even a program that finds no work takes time to launch.


@dataclasses.dataclass(frozen=True)
class StateGrid:
    """A grid with a program for each worker, head and block of a state's rows.

    A program keeps to its tile, and visits it in each of its worker's requests.
    """

    heads: int
    rows: int
    columns: int
    height: int  # The rows in one tile.
    workers: int
    warps: int
    interleaved: bool = False  # Neighbouring programs take the same tile of different workers.
    is_often_idle: bool = False  # The batch may well have no request.

    @classmethod
    def of(
        cls, batch: Batch, heads: int, rows: int, columns: int, *, is_often_idle: bool = False
    ) -> "StateGrid":
        """Chooses the grid for a batch's capacity.

        A program is one warp, which needs no smem to sum along a row.
        """
        per_sm = _IDLE_PROGRAMS_PER_SM if is_often_idle else _PROGRAMS_PER_SM
        for elements, interleaved in (_DIRECT, _LOOPED):
            height = tile_size(rows, most=max(1, elements // tile_size(columns)))
            workers = count_workers(batch.requests, heads * pl.cdiv(rows, height), per_sm)
            grid = cls(heads, rows, columns, height, workers, 1, interleaved, is_often_idle)
            if workers == batch.requests:
                break
        return grid

    @property
    def blocks(self) -> int:
        """The number of tiles in one head's state."""
        return -(-self.rows // self.height)

    @property
    def programs(self) -> int:
        return self.workers * self.heads * self.blocks

    def locate(self, program: Array, least_columns: int = 1) -> tuple[Array, Tile]:
        """Returns a program's worker, and its tile, which is at least `least_columns` wide."""
        worker, head, number = self._split(program)
        columns = block(0, tile_size(self.columns, least_columns), self.columns)
        return worker, (head, block(number, self.height, self.rows), columns)

    def first_row(self, program: Array) -> Array:
        """Returns the state's row at which a program's tile starts."""
        _worker, _head, number = self._split(program)
        return number * self.height

    def _split(self, program: Array) -> tuple[Array, Array, Array]:
        """Returns a program's worker, its head, and the number of its block of rows."""
        if self.interleaved:
            rest, worker = divide(program, self.workers)
        else:
            worker, rest = divide(program, self.heads * self.blocks)
        return worker, *divide(rest, self.blocks)

    def for_each_request(self, worker: Array, batch: Batch, body: Callable[[Array], None]) -> None:
        """Calls `body` on each of a worker's requests. It must do nothing for an empty one."""
        if self.workers == batch.requests and not self.is_often_idle:
            body(worker)  # Its loads need not wait for the count.
        else:
            for_each(worker, self.workers, batch.count, body)
