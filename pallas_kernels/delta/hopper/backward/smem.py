"""The smem of the Hopper backward kernel, which holds one stage: one head of 64 tokens.

There is no room for a second stage. So a stage's operands come in three rings of one slot each, and
the consumers release a ring as soon as they have read it. The next stage's operands then arrive
while this one is still at work.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.mma import BLOCKS
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring

DIM = CONSUMERS * STRIP  # The channels of a key and of a value. Each consumer takes one strip.
SLOT = 0  # A ring's only slot.

# The tiles of `input_ring`, of `cotangents` and of `operands`.
RAW_Q, RAW_K, RAW_GATE = range(3)
D_OUTPUT, D_V = range(2)
QUERY, READER, WRITER = range(3)

# The rows of `by_token`. From `DIAGONAL` on, there is one for each consumer.
BETA = 0
GAMMA = 1  # A scalar gate's Γ.
DIAGONAL = 2  # The diagonals of `d_scores`, which itself leaves them out.
ALONG_Q = DIAGONAL + CONSUMERS  # ⟨q̂, dq̂⟩ over the consumer's channels.
ALONG_K = ALONG_Q + CONSUMERS  # ⟨k̂, dk̂⟩ over the consumer's channels.

# The first columns of the strips in a row of `by_chunk`. They hold the chunk's whole decay, ones,
# and what the chunk adds to the gate's gradient in earlier and in later chunks.
DECAY, ONES, TO_EARLIER, TO_LATER = range(0, 4 * STRIP, STRIP)

# The rows of `by_channel`, which hold the results of `gate.channel_terms`.
OFFSETS, SLOPE = range(2)


class BackwardSmem(NamedTuple):
    """The rings in the order of their use, and the buffers beside them."""

    input_ring: Ring  # q, k and a gate for each channel. It also guards `by_channel` and β.
    state_ring: Ring  # S. It also guards dV and Γ.
    d_state_ring: Ring  # D and E. It also guards dO.
    cotangents: Ref  # dO and dV. The two matrices of `d_scores` then take dO's place.
    operands: Ref  # q̂ and k̂ times the gate's read factor, and β·k̂ times its write factor.
    by_token: Ref  # Float32 vectors with an element for each token.
    by_chunk: Ref  # For each consumer, a float32 row for each chunk of 16 tokens.
    by_channel: Ref  # Float32 vectors with an element for each channel of a key.
    consumer_barrier: Ref  # The mbarrier of `sync_consumers`.

    @classmethod
    def of(cls, per_channel: bool) -> "BackwardSmem":
        """Returns the shapes and mbarriers to allocate."""

        def tiles(count: int, rows: int = ROWS) -> Any:
            return operand(count, (rows,), DIM, jnp.bfloat16)

        def ring(buffers: Any, fetched: int) -> Ring:
            """TMA copies each strip of the fetched tiles separately."""
            return Ring.of(buffers, 1, fetched * DIM // STRIP)

        inputs = 3 if per_channel else 2
        return cls(
            input_ring=ring(tiles(inputs), fetched=inputs),
            state_ring=ring(tiles(1, rows=DIM), fetched=2),
            d_state_ring=ring((tiles(1, rows=DIM), tiles(1)), fetched=3),
            cotangents=tiles(2),
            operands=tiles(3),
            by_token=plgpu.SMEM((ALONG_K + CONSUMERS, ROWS), jnp.float32),
            by_chunk=plgpu.SMEM((CONSUMERS, BLOCKS, TO_LATER + STRIP), jnp.float32),
            by_channel=plgpu.SMEM((2, DIM), jnp.float32),
            consumer_barrier=plgpu.Barrier(num_arrivals=CONSUMERS),
        )

    @property
    def raw(self) -> Ref:
        """The inputs as they were fetched, by `RAW_Q`, `RAW_K` and `RAW_GATE`."""
        return self.input_ring.buffers

    @property
    def state(self) -> Ref:
        """S, the state that enters the block."""
        return self.state_ring.buffers.at[SLOT]

    @property
    def d_state(self) -> Ref:
        """D, the cotangent of the state that leaves the block."""
        d_state, _ = self.d_state_ring.buffers
        return d_state.at[SLOT]

    @property
    def error(self) -> Ref:
        """E, the values that the block's tokens write."""
        _, error = self.d_state_ring.buffers
        return error.at[SLOT]

    @property
    def d_output(self) -> Ref:
        return self.cotangents.at[D_OUTPUT]

    @property
    def d_v(self) -> Ref:
        return self.cotangents.at[D_V]

    @property
    def d_scores(self) -> Ref:
        """The consumers' dQK and dKK, below their diagonals, in strips `QUERY` and `READER`."""
        return self.d_output

    def sync_consumers(self) -> None:
        plgpu.barrier_arrive(self.consumer_barrier)
        plgpu.barrier_wait(self.consumer_barrier)
