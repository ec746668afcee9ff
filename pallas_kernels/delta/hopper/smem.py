"""The smem of the Hopper scans, for a stage of 64 tokens in four chunks of 16.

The pipeline holds the values. These are the buffers that the delta rule adds to each of its slots.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.indexing import Index
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS, Place
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.wgmma import Columns

# The rows of `by_token`: β, the factors on S·k and on S·q, and a scalar gate's Γ and Γ_last − Γ.
_TOKEN_ROWS = 5
BETA, K_FACTOR, Q_FACTOR, GAMMA, GAMMA_TO_END = range(_TOKEN_ROWS)
# Row i of `by_channel` is chunk i's exp Γ_last. The gate's offsets and slope follow; see `gate`.
OFFSETS, SLOPE = BLOCKS, BLOCKS + 1

# Where each warp finds its chunk in `solves`.
UPDATE_SOLVE = Place(row=0, down=0, right=BLOCK)
OUTPUT_SOLVE = Place(row=BLOCK, down=0, right=BLOCK)


class DeltaStageSmem(NamedTuple):
    """A stage's buffers. A scalar gate has no `gate` and no `by_channel`."""

    keys_queries: Ref  # Each chunk's keys and then any queries, so that one wgmma reads both.
    solves: Ref  # Each chunk's T above the matrix for its outputs. The chunks lie side by side.
    by_token: Ref  # Float32 vectors with an element for each token.
    gate: Ref  # The raw gate; then g, with the bits of float16; and then `written_keys`.
    by_channel: Ref  # Float32 vectors with an element for each channel of a key.

    @classmethod
    def of(cls, slots: int, key_dim: int, per_channel: bool, has_queries: bool) -> "DeltaStageSmem":
        """Returns the shapes to allocate, with a leading axis of slots."""
        smem = cls(
            keys_queries=operand(slots, ((1 + has_queries) * ROWS,), key_dim, jnp.bfloat16),
            solves=operand(slots, (2 * BLOCK,), STRIP, jnp.bfloat16),
            by_token=plgpu.SMEM((slots, _TOKEN_ROWS, ROWS), jnp.float32),
            gate=operand(slots, (ROWS,), key_dim, jnp.bfloat16),
            by_channel=plgpu.SMEM((slots, SLOPE + 1, key_dim), jnp.float32),
        )
        return smem if per_channel else smem._replace(gate=None, by_channel=None)

    @property
    def places(self) -> list[Place]:
        """Where each warp finds its chunk's keys, and then any queries, in a strip."""
        return [Place(row=i * BLOCK, down=self._tiles * BLOCK) for i in range(self._tiles)]

    def keys(self, chunk: Index) -> Ref:
        return _blocks(self.keys_queries, self._tiles * chunk)

    def queries(self, chunk: Index) -> Ref:
        return _blocks(self.keys_queries, 2 * chunk + 1)

    def readers(self, chunk: Index) -> Ref:
        """Returns a chunk's keys together with any queries."""
        return _blocks(self.keys_queries, self._tiles * chunk, self._tiles)

    def written_keys(self, chunk: Index) -> Ref:
        """Returns the keys under which a prepared chunk writes.

        A gate for each channel makes them k·exp(Γ_last − Γ), or k·exp(−Γ) if it is bounded.
        """
        return self.keys(chunk) if self.gate is None else _blocks(self.gate, chunk)

    def solves_of(self, chunk: Index) -> list[Columns]:
        """Returns a chunk's two matrices."""
        return [Columns(_blocks(self.solves, i), chunk * BLOCK, BLOCK) for i in range(2)]

    @property
    def _tiles(self) -> int:
        return int(self.keys_queries.shape[1]) // ROWS


def _blocks(ref: Ref, first: Index, count: int = 1) -> Ref:
    return ref.at[:, pl.ds(first * BLOCK, count * BLOCK)]
