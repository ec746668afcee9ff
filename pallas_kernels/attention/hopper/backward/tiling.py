"""The sizes of one pass of the Hopper backward kernel."""

import dataclasses

from jax.experimental import pallas as pl

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.inputs import Mask
from pallas_kernels.common.device import current_device
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.operands import ROW_BYTES, STRIP
from pallas_kernels.mosaic_lib.ring import CONSUMERS

TILE_ROWS = CONSUMERS * ROWS
_TILE_REGISTERS = 192  # A consumer has so many for its gradients, S, dP and held operands.
_RESERVED_BYTES = 3072  # The smem that mbarriers, notes and alignment take, with two statistics.
_MOST_SLOTS = 8
_LEAST_ROOMY_SLOTS = 6


def passes_of(call: AttentionCall) -> list[str]:
    """Lists the passes in order. The first finds each query's mean, which the others need."""
    is_joint = (call.qk_dim + call.v_dim) // 2 + ROWS <= _TILE_REGISTERS
    return ["q", "kv"] if is_joint else ["q", "k", "v"]


@dataclasses.dataclass(frozen=True)
class Pass:
    """One launch.

    Attributes:
        wanted: The gradients that it finds: "q", "kv", "k" or "v".
        parts: Among how many tiles a KV head's query heads are shared out, in a pass over keys.
            With more than one, the gradients are partial sums in float32.
    """

    call: AttentionCall
    wanted: str
    parts: int = 1

    @classmethod
    def of(cls, call: AttentionCall, wanted: str, key_tokens: int) -> "Pass":
        """Under a causal mask, the longest tile is twice the mean, so each SM needs two."""
        if wanted == "q":
            return cls(call, wanted)
        tiles = pl.cdiv(key_tokens, TILE_ROWS) * call.kv_heads
        divisors = (n for n in range(1, call.group + 1) if call.group % n == 0)
        enough = (n for n in divisors if tiles * n >= 1.75 * current_device().sm_count)
        return cls(call, wanted, next(enough, call.group))

    @property
    def holds_queries(self) -> bool:
        return self.wanted == "q"

    @property
    def has_d_scores(self) -> bool:
        return self.wanted != "v"

    @property
    def mask(self) -> Mask:
        """Which streamed rows a held row meets."""
        return self.call.mask if self.holds_queries else self.call.mask.mirrored

    @property
    def heads(self) -> int:
        """The tiles of the same rows."""
        return self.call.heads if self.holds_queries else self.call.kv_heads * self.parts

    @property
    def members(self) -> int:
        """The heads that stream past a tile."""
        return 1 if self.holds_queries else self.call.group // self.parts

    @property
    def dims(self) -> tuple[int, int]:
        """The columns of the first and of the second of a pair of operands."""
        return self.call.qk_dim, self.call.v_dim

    @property
    def held_dims(self) -> tuple[int, ...]:
        return self.dims if self.has_d_scores else self.dims[:1]

    @property
    def gradient_dims(self) -> dict[str, int]:
        return {name: self.dims[name == "v"] for name in self.wanted}

    @property
    def block(self) -> int:
        """The rows in a streamed block."""
        return 2 * ROWS if max(self.dims) <= STRIP else ROWS

    @property
    def in_registers(self) -> int:
        """How many of the held operands stay in registers. wgmma reads the others from smem."""
        scores = (1 + self.has_d_scores) * self.block
        free = 2 * _TILE_REGISTERS - sum(self.gradient_dims.values()) - scores
        fitting = sum(sum(self.held_dims[: i + 1]) // 2 <= free for i in range(len(self.held_dims)))
        return 0 if self.call.soft_cap and self.holds_queries else fitting

    @property
    def overlaps(self) -> bool:
        """Whether a consumer finds P while its dP is in flight.

        Otherwise dP comes first. That frees a slot sooner, and keeps no cap's slope in registers.
        """
        return self.call.soft_cap is None and self.slots > 3

    @property
    def held_depth(self) -> int:
        """The tiles that smem holds at once."""
        are_read_once = self.in_registers == len(self.held_dims) and not self.holds_queries
        return 1 if are_read_once or self._slots_beside(2) < _LEAST_ROOMY_SLOTS else 2

    @property
    def slots(self) -> int:
        """The size of the ring of streamed operands, in which a block takes two slots."""
        return min(_MOST_SLOTS, self._slots_beside(self.held_depth))

    @property
    def slot_strips(self) -> int:
        return strips(max(self.dims))

    def _slots_beside(self, depth: int) -> int:
        held = depth * TILE_ROWS * ROW_BYTES * sum(map(strips, self.held_dims))
        free = current_device().shared_bytes - _RESERVED_BYTES - held
        slot_bytes = self.block * ROW_BYTES * self.slot_strips
        slots = free // slot_bytes
        # A deeper ring has more statistics than the reserve holds.
        return slots if slots <= 4 else (free - _MOST_SLOTS * 4 * self.block) // slot_bytes


def strips(columns: int) -> int:
    return -(-columns // STRIP)
