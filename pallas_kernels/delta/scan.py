"""The loop over a request's prepared chunks, in either direction, on one slice of its state.

Everything is transposed, so that the state is a left operand and stays in registers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.batch.schedule import count_workers
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, div, tile_size
from pallas_kernels.common.maths import dot
from pallas_kernels.delta.chunks import Chunking, Prepared
from pallas_kernels.delta.inputs import DeltaInputs
from pallas_kernels.recurrence.state_grid import StateGrid, Tile
from pallas_kernels.triton_lib.tiles import Axis, block, load, staged

_PROGRAMS_PER_SM = 32


@dataclasses.dataclass(frozen=True)
class ScanTiling:
    """The tuning of a scan."""

    chunk: int  # The tokens in a chunk.
    rows: int  # The rows of the state that one program holds.
    warps: int
    stages: int  # How deeply Triton pipelines the chunks' loads.


def scan_grid(states: Array, spans: int, tiling: ScanTiling) -> StateGrid:
    """Gives each program a slice of one head's rows, and a worker's share of so many spans."""
    _, heads, value_dim, key_dim = states.shape
    height = tile_size(value_dim, 16, tiling.rows)
    workers = count_workers(spans, heads * pl.cdiv(value_dim, height), _PROGRAMS_PER_SM)
    return StateGrid(heads, value_dim, key_dim, height, workers, tiling.warps)


class DecayedKeys(NamedTuple):
    """A chunk's decayed queries or keys: a tile, times a factor for each token if there is one."""

    dtype: DTypeLike  # `Rule.operand_dtype`.
    tile: Array
    factor: Array | None = None

    def read(self, state: Array) -> Array:
        """Returns state·keysᵀ."""
        product = dot(state, self.tile.T)
        return product if self.factor is None else product * self.factor[None, :]

    def write(self, values: Array) -> Array:
        """Returns values·keys, for float32 values with a column for each token."""
        weighted = values if self.factor is None else values * self.factor[None, :]
        return dot(weighted.astype(self.dtype), self.tile)


class PreparedChunk(NamedTuple):
    """One chunk of `Prepared`, loaded. The compiler drops what a kernel does not use."""

    number: Array  # The chunk's place in its request.
    rows: Axis
    q: DecayedKeys
    k: DecayedKeys
    k_last: DecayedKeys
    solve: Array
    scores: Array
    decay: Array

    def error(self, entering: Array, v: Array) -> Array:
        """Returns Eᵀ, as `delta.prefill` defines it, from the state that enters the chunk."""
        residual = staged(v, self.rows).T.astype(jnp.float32) - self.k.read(entering)
        return dot(residual.astype(self.solve.dtype), self.solve.T)


@dataclasses.dataclass(frozen=True)
class Scan:
    """One program's walk over the chunks of one request, for one tile of its state."""

    inputs: DeltaInputs
    prepared: Prepared
    batch: Batch
    chunking: Chunking
    request: Array
    tile: Tile

    def run(
        self,
        advance: Callable[[PreparedChunk, Array], Array],
        state: Array,
        span: tuple[Array, Array],
        *,
        backwards: bool = False,
    ) -> Array:
        """Passes the state through `advance` for each chunk of the rows [start, end) in `span`."""
        inputs, prepared, chunking = self.inputs, self.prepared, self.chunking
        head, _, columns = self.tile
        start, end = span
        size = chunking.size
        origin = chunking.origin(self.batch, self.request)
        first_item = chunking.first_item(self.batch, self.request)
        first, stop = div(start - origin, size), cdiv(end - origin, size)
        square = block(0, size, size)
        keys = functools.partial(DecayedKeys, prepared.solve.dtype)

        def locate(turn: Array) -> tuple[Array, Axis]:
            """Returns the number and the rows of the chunk that this turn of the loop takes."""
            number = jnp.maximum(first + stop - 1 - turn, first) if backwards else turn
            return number, chunking.rows(origin + number * size, start, end)

        def prefetch(turn: Array) -> list[Array]:
            """Loads what Triton would not pipeline: the decay, and then any scalar factors."""
            number, rows = locate(turn)
            channels = columns if inputs.per_channel else 0
            decay = load(prepared.decay, head, first_item + number, channels, where=turn < stop)
            factors = () if inputs.per_channel else prepared.decayed
            return [decay, *(load(ref, head, rows) for ref in factors)]

        def step(turn: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            state, (decay, *factors) = carry
            number, rows = locate(turn)
            if inputs.per_channel:
                q, k, k_last = (keys(load(ref, head, rows, columns)) for ref in prepared.decayed)
            else:
                following = prefetch(turn + 1)
                key_head = inputs.key_head(head)
                raw_q, raw_k = (load(ref, rows, key_head, columns) for ref in (inputs.q, inputs.k))
                q, k, k_last = map(keys, (raw_q, raw_k, raw_k), factors)
            solve, scores = (load(x, head, rows, square) for x in (prepared.solve, prepared.scores))
            state = advance(PreparedChunk(number, rows, q, k, k_last, solve, scores, decay), state)
            if inputs.per_channel:
                # A vector of decays is fetched into the registers that the last one has just left.
                # If it came earlier, ptxas would wait for it in this turn, to move it there.
                following = prefetch(turn + 1)
            return state, following

        state, _ = lax.fori_loop(first, stop, step, (state, prefetch(first)))
        return state
