"""The smem of the Hopper prefill, for a stage of 64 tokens in four chunks of 16.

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

# The rows of `by_token`: β, the factors on S·k and on S·q, and a scalar gate's Γ and Γ_last − Γ.
_TOKEN_ROWS = 5
BETA, K_FACTOR, Q_FACTOR, GAMMA, GAMMA_TO_END = range(_TOKEN_ROWS)
# Row i of `by_channel` is chunk i's exp Γ_last. The gate's offsets and slope follow; see `gate`.
OFFSETS, SLOPE = BLOCKS, BLOCKS + 1

# Where each warp finds its chunk, in a strip of `keys_queries` and of `solves`.
KEYS = Place(row=0, down=2 * BLOCK)
QUERIES = Place(row=BLOCK, down=2 * BLOCK)
UPDATE_SOLVE = Place(row=0, down=0, right=BLOCK)
OUTPUT_SOLVE = Place(row=BLOCK, down=0, right=BLOCK)


class DeltaStageSmem(NamedTuple):
    """A stage's buffers. A scalar gate has no `gate` and no `by_channel`."""

    keys_queries: Ref  # Each chunk's keys and then its queries, so that one wgmma reads both.
    solves: Ref  # Each chunk's T above its scores·T. The chunks lie side by side.
    by_token: Ref  # Float32 vectors with an element for each token.
    gate: Ref  # The raw gate, which the preparer replaces by `written_keys`.
    by_channel: Ref  # Float32 vectors with an element for each channel of a key.

    @classmethod
    def of(cls, slots: int, key_dim: int, per_channel: bool) -> "DeltaStageSmem":
        """Returns the shapes to allocate, with a leading axis of slots."""
        smem = cls(
            keys_queries=operand(slots, (2 * ROWS,), key_dim, jnp.bfloat16),
            solves=operand(slots, (2 * BLOCK,), STRIP, jnp.bfloat16),
            by_token=plgpu.SMEM((slots, _TOKEN_ROWS, ROWS), jnp.float32),
            gate=operand(slots, (ROWS,), key_dim, jnp.bfloat16),
            by_channel=plgpu.SMEM((slots, SLOPE + 1, key_dim), jnp.float32),
        )
        return smem if per_channel else smem._replace(gate=None, by_channel=None)

    def keys(self, chunk: Index) -> Ref:
        return _block(self.keys_queries, 2 * chunk)

    def queries(self, chunk: Index) -> Ref:
        return _block(self.keys_queries, 2 * chunk + 1)

    def written_keys(self, chunk: Index) -> Ref:
        """Returns a prepared chunk's k·exp(−Γ) under a bounded gate, or else k·exp(Γ_last − Γ)."""
        return _block(self.gate, chunk)


def _block(ref: Ref, number: Index) -> Ref:
    return ref.at[:, pl.ds(number * BLOCK, BLOCK)]
