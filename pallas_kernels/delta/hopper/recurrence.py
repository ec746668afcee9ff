"""What the delta rule's Hopper scans have in common: the work of the producer and the preparer.

They run on `recurrence.hopper.pipeline`, whose stage of 64 tokens is four chunks of 16 here. The
producer warp fetches q, k and the gate by TMA, and activates β and a scalar gate. The converters
activate a gate for each channel. The preparer (`hopper.prepare`) finds each chunk's small matrices.
Queries and keys stay unnormalised, and their norms go into those.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, div, divide
from pallas_kernels.delta.hopper.gate import (
    LOG2_SHIFT,
    channel_log2_decay,
    channel_terms,
    log2_decay,
)
from pallas_kernels.delta.hopper.prepare import prepare_stage
from pallas_kernels.delta.hopper.smem import (
    BETA,
    GAMMA,
    GAMMA_TO_END,
    OFFSETS,
    SLOPE,
    DeltaStageSmem,
)
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.mma import BLOCK, BLOCKS
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_row
from pallas_kernels.mosaic_lib.warp import LANES
from pallas_kernels.recurrence.hopper.pipeline import count_consumers
from pallas_kernels.recurrence.hopper.stages import CONVERTERS, PREFETCH_TOKENS, Fetch, Stage

_CONVERTED_ROWS = 8  # A converter's share at a time.
_ROWS_IN_FLIGHT = 4  # It loads so many of those before it stores any.


def flatten_heads(inputs: DeltaInputs) -> DeltaInputs:
    """Makes q, k and the gate `[tokens, columns]` matrices for TMA, and drops v.

    A float16 gate for each channel passes for bfloat16, which is what later takes its place in
    smem.
    """
    q, k, gate = (x.reshape(len(x), -1) for x in (inputs.q, inputs.k, inputs.gate))
    gate = lax.bitcast_convert_type(gate, jnp.bfloat16) if inputs.per_channel else gate
    absent: Any = None
    return inputs._replace(q=q, k=k, v=absent, gate=gate)


@dataclasses.dataclass(frozen=True)
class DeltaRecurrence:
    """All of a `Recurrence` but its name and `advance`."""

    rule: Rule
    gate_dtype: Any  # That of a gate for each channel, or None for a scalar gate.
    key_dim: int
    value_dim: int
    heads_per_key: int
    consumers: int

    backwards: ClassVar[bool] = False
    has_queries: ClassVar[bool] = True

    @classmethod
    def of(cls, inputs: DeltaInputs, batch: Batch, rule: Rule) -> Self:
        _, heads, value_dim = inputs.v.shape
        _, key_heads, key_dim = inputs.k.shape
        gate_dtype = inputs.gate.dtype if inputs.per_channel else None
        consumers = count_consumers(inputs.v, batch, value_dim)
        return cls(rule, gate_dtype, key_dim, value_dim, heads // key_heads, consumers)

    @property
    def strips(self) -> int:
        return self.consumers

    @property
    def registers(self) -> tuple[int, int]:
        preparer = 168 if self.consumers == 2 else 160
        consumer = 152
        return preparer, consumer

    @property
    def slots(self) -> int:
        return 3 if self.per_channel and self.has_queries else 4

    @property
    def per_channel(self) -> bool:
        return self.gate_dtype is not None

    @property
    def is_bounded(self) -> bool:
        """Whether it has a gate for each channel, and a bound on that."""
        return self.per_channel and self.rule.lower_bound is not None

    @property
    def gain(self) -> float:
        if not self.is_bounded:
            return 1.0
        return 2.0 ** (LOG2_SHIFT if self.backwards else -LOG2_SHIFT)

    @property
    def copies(self) -> int:
        tiles = (1 + self.has_queries) * BLOCKS + self.per_channel
        return tiles * self.key_dim // STRIP

    def buffers(self) -> DeltaStageSmem:
        return DeltaStageSmem.of(self.slots, self.key_dim, self.per_channel, self.has_queries)

    def head(self, unit: Array) -> Array:
        return div(unit, self.value_dim // (self.strips * ROWS))

    def fetches(self, inputs: DeltaInputs, smem: DeltaStageSmem, unit: Array) -> list[Fetch]:
        """Lists the TMA copies of each chunk's keys and queries, and of a gate for each channel."""
        head = self.head(unit)
        key_column = div(head, self.heads_per_key) * self.key_dim
        fetches = []
        for chunk in range(BLOCKS):
            fetches.append(Fetch(inputs.k, chunk * BLOCK, key_column, smem.keys(chunk)))
            if self.has_queries:
                fetches.append(Fetch(inputs.q, chunk * BLOCK, key_column, smem.queries(chunk)))
        if self.per_channel:
            fetches.append(Fetch(inputs.gate, 0, head * self.key_dim, smem.gate))
        return fetches

    def activate(self, inputs: DeltaInputs, stage: Stage) -> Callable[[DeltaStageSmem], None]:
        """Computes β and the gate's terms in the producer's registers, before a slot is free.

        Returns:
            A function that stores them in the slot.
        """
        head, lane = self.head(stage.unit), warp.lane_id()
        a_log = warp.read(inputs.A_log, head)
        ahead = -PREFETCH_TOKENS if self.backwards else PREFETCH_TOKENS

        # An entry is a row of the buffer, a first column, and a value in each lane.
        by_token: list[tuple[int, int, Array]] = []
        by_channel: list[tuple[int, int, Array]] = []
        for first in range(0, ROWS, LANES):
            rows = stage.row + first + lane
            real = first + lane < stage.tokens
            beta = self.rule.strength(warp.read_tokens(inputs.beta, rows, head, ahead))
            by_token.append((BETA, first, jnp.where(real, beta, 0)))
            if not self.per_channel:
                gate = warp.read_tokens(inputs.gate, rows, head, ahead)
                g = log2_decay(self.rule, inputs, head, a_log, gate, real)
                gamma = warp.running_sum(g, BLOCK)
                gamma_last = warp.shuffle(gamma, lane | (BLOCK - 1))
                by_token += [(GAMMA, first, gamma), (GAMMA_TO_END, first, gamma_last - gamma)]
        if self.per_channel and self.rule.activate_gate:
            slope, offsets = channel_terms(self.rule, inputs, head, a_log, lane, self.key_dim)
            by_channel.append((SLOPE, 0, slope))
            by_channel += [(OFFSETS, first, offset) for first, offset in offsets.items()]

        def store(smem: DeltaStageSmem) -> None:
            for row, first, value in by_token:
                warp.store(smem.by_token.at[row], first, value)
            for row, first, value in by_channel:
                warp.store(smem.by_channel.at[row], first, value)

        return store

    @property
    def convert(self) -> Callable[[DeltaStageSmem, Stage, Array], None] | None:
        return self._activate_channels if self.per_channel else None

    def _activate_channels(self, smem: DeltaStageSmem, stage: Stage, converter: Array) -> None:
        """Replaces the raw gate by g, in base 2 and float16. A lane has 2 channels of a strip."""
        strips = self.key_dim // STRIP

        def convert_rows(item: Array) -> None:
            number, strip = divide(item, strips)
            gate, first = smem.gate.at[strip], number * _CONVERTED_ROWS
            slope, offsets = None, [None, None]
            if self.rule.activate_gate:
                slope, channel = smem.by_channel[SLOPE, 0], strip * STRIP + 2 * warp.lane_id()
                offsets = [warp.read(smem.by_channel.at[OFFSETS], channel + i) for i in range(2)]
            activate = functools.partial(channel_log2_decay, self.rule)
            for at in range(0, _CONVERTED_ROWS, _ROWS_IN_FLIGHT):
                rows = range(at, at + _ROWS_IN_FLIGHT)
                pairs = [warp.load_pair(gate, first, row, self.gate_dtype) for row in rows]
                decays = [list(map(activate, pair, [slope] * 2, offsets)) for pair in pairs]
                for row, pair in zip(rows, decays, strict=True):
                    warp.store_pair(gate, first, row, pair)

        for_each(converter, CONVERTERS, cdiv(stage.tokens, _CONVERTED_ROWS) * strips, convert_rows)

    def prepare(self, smem: DeltaStageSmem, stage: Stage) -> None:
        prepare_stage(smem, stage.tokens, self.rule, transposed=self.backwards)

    def over_chunks(self, tokens: Array, step: Callable[[Array, Any], Any], state: Any) -> Any:
        """Passes a state through `step(chunk, state)` for each chunk that has tokens.

        If this loop were unrolled, the three roles would overflow the instruction cache.
        """
        count = cdiv(tokens, BLOCK)

        def turn(i: Array, state: Any) -> Any:
            return step(count - 1 - i if self.backwards else i, state)

        return lax.fori_loop(jnp.int32(0), count, turn, state)

    def decayed(self, smem: DeltaStageSmem, chunk: Array, state: Array) -> Array:
        """Returns state·diag(exp Γ_last)."""
        if self.per_channel:
            return state * load_row(smem.by_channel.at[chunk])
        return state * jnp.exp2(smem.by_token[GAMMA, chunk * BLOCK + BLOCK - 1])
