"""Shares the indexer's work evenly among its workers, from the true lengths.

Each request's tokens are cut into tiles, whose costs are laid end to end: a unit for each `UNIT`
keys, and then some for the pruning. Worker w takes the units from w·share up to (w + 1)·share. So
only its first tile and its last can have keys that go to other workers.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.schedule import find_owner
from pallas_kernels.batch.table import COMPUTED, Batch, owners
from pallas_kernels.common.indexing import cdiv, divide, iota
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.indexer.tiling import UNIT, IndexerTiling


class IndexerTile(NamedTuple):
    """Consecutive tokens of one request."""

    request: Array
    token: Array  # The packed row of the first.
    length: Array
    position: Array  # Of the first.
    keys: Array  # How many the last sees.
    units: Array  # Of keys to score. It has none if every token keeps all that it sees.

    @classmethod
    def of(cls, tiling: IndexerTiling, batch: Batch, request: Array, token: Array) -> "IndexerTile":
        start, end = batch.rows(request)
        length = jnp.minimum(end - token, tiling.queries)
        position = batch.field(COMPUTED, request) + token - start
        keys = jnp.minimum(position + length, batch.most_cached)
        units = jnp.where(keys > tiling.top_k, cdiv(keys, UNIT), 0)
        return cls(request, token, length, position, keys, units)

    @classmethod
    def at(cls, tiling: IndexerTiling, batch: Batch, token: Array) -> "IndexerTile":
        """Finds the tile that starts at a packed row, in a kernel."""
        return cls.of(tiling, batch, find_owner(batch, token), token)

    @property
    def cost(self) -> Array:
        """Pruning a token's scores takes about two units' time, or one with no search."""
        return self.units + jnp.where(self.units > 0, 2 * self.length, self.length)


class Shares(NamedTuple):
    """The tile that holds each worker's first unit. A last entry stands for the end of the work."""

    tokens: Ref  # [workers + 1]: its first packed row.
    begins: Ref  # [workers + 1]: its first unit; or the total, for a worker with no work.

    @classmethod
    def of(cls, tiling: IndexerTiling, batch: Batch, tokens: int) -> "Shares":
        token = iota(tokens)
        request = owners(batch, token)
        _, place = divide(token - batch.rows(request)[0], tiling.queries)
        is_first = (place == 0) & (token < batch.tokens)
        costs = jnp.where(is_first, IndexerTile.of(tiling, batch, request, token).cost, 0)
        ends = jnp.cumsum(costs, dtype=jnp.int32)
        firsts = iota(tiling.workers + 1) * cdiv(ends[-1], tiling.workers)
        passed = ends <= firsts[:, None]
        return cls(
            jnp.sum(passed, axis=1, dtype=jnp.int32), jnp.max(jnp.where(passed, ends, 0), axis=1)
        )

    @property
    def total(self) -> Array:
        return jnp.asarray(self.begins[len(self.begins) - 1])

    @property
    def share(self) -> Array:
        return cdiv(self.total, len(self.begins) - 1)
