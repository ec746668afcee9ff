"""The static sizes of the Hopper latent kernel."""

import dataclasses
import math
from typing import NamedTuple

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.schedule import Cut
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.mla.absorbed import PROGRAM_RANK
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.operands import ROW_BYTES, STRIP
from pallas_kernels.mosaic_lib.warp import LANES

ACCUMULATORS = 2
BLOCK_KEYS = LANES  # A lane looks up one key.
QUERY_SLOTS = ROWS // BLOCK_KEYS  # A tile's queries pass through so many slots of the ring.

_MOST_HELD_WIDTH = 448  # The scorer has registers for so many columns of the queries.
_LEAST_COPY_ROWS = 16


class Part(NamedTuple):
    """The 128 bytes of each row that one copy moves from a matrix into a strip of a slot."""

    column: int
    strip: int


@dataclasses.dataclass(frozen=True)
class LatentTiling:
    """How a call is shared among programs, and a tile among a program's warpgroups.

    Attributes:
        cluster: The programs, 1 or 2, that split the columns of a tile. Together they are a worker.
        workers: The number of clusters.
        copy_rows: The rows of one TMA copy; or 0 if pages are so small that rows are gathered.
        mixes_tokens: Whether a tile may have rows of several tokens, which see different keys.
    """

    call: AttentionCall
    cluster: int
    workers: int
    copy_rows: int
    mixes_tokens: bool

    @classmethod
    def of(cls, call: AttentionCall, batch: Batch) -> "LatentTiling":
        device = current_device()
        cluster = 2 if call.v_dim > PROGRAM_RANK and device.is_nvidia else 1
        run = math.gcd(batch.page_size, BLOCK_KEYS)
        return cls(
            call=call,
            cluster=cluster,
            workers=device.sm_count // cluster,
            copy_rows=run if run >= _LEAST_COPY_ROWS else 0,
            mixes_tokens=batch.longest > 1 and call.heads % ROWS != 0,
        )

    @property
    def cut(self) -> Cut:
        call = self.call
        return Cut(call, ROWS, rows_per_token=call.heads, keys=BLOCK_KEYS, workers=self.workers)

    @property
    def widens(self) -> bool:
        """Whether the cache is fp8."""
        return self.call.kv_dtype != self.call.dtype

    @property
    def stages(self) -> int:
        """The slots of the ring. In a cluster, the exchange takes the room of one."""
        return 5 if self.cluster == 1 else 4

    @property
    def program_width(self) -> int:
        """The columns of the latent that one program holds."""
        return self.call.v_dim // self.cluster

    @property
    def accumulator_width(self) -> int:
        """The columns of the output that one accumulator holds."""
        return self.program_width // ACCUMULATORS

    @property
    def strips(self) -> int:
        """The strips of a slot: the program's columns of the latent, and then the rotary ones."""
        return self.program_width // STRIP + 1

    @property
    def copies(self) -> int:
        """The TMA copies that fill a slot with 16-bit rows."""
        return self.strips * BLOCK_KEYS // self.copy_rows if self.copy_rows else 0

    @property
    def held_strips(self) -> int:
        """The first strips of the queries, which the scorer holds in registers."""
        return min(self.program_width, _MOST_HELD_WIDTH) // STRIP

    def parts(self, itemsize: int) -> list[Part]:
        """The copies that fill a slot: the latent's, and last the rotary key's.

        The latent's columns count from the program's first. `boxes` says where fp8 lands.
        """
        step = ROW_BYTES // itemsize
        ends = range(step, self.program_width + 1, step)
        latent = [Part(end - step, end // STRIP - 1) for end in ends]
        return [*latent, Part(self.call.v_dim, self.strips - 1)]
