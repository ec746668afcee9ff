"""How the programs of a QKVR preparation share the work, in either kernel."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.indexing import tile_size
from pallas_kernels.qkvr.inputs import QKVRInputs, QKVRSizes

UNROLLED_TAPS = 8  # The most taps of the convolution that are unrolled.
_FEW_TOKENS = 128  # Below this, a launch is bound by its latency, and takes the smallest tiles.


class _Tuning(NamedTuple):
    """The tile sizes to aim for, before they are fitted to a call's dims."""

    kv_elements: int
    q_elements: int
    rel_rows: int
    rel_columns: int
    warps: int


_SMALL = _Tuning(kv_elements=128, q_elements=512, rel_rows=16, rel_columns=128, warps=1)
_LARGE = _Tuning(kv_elements=1024, q_elements=4096, rel_rows=32, rel_columns=256, warps=4)


@dataclasses.dataclass(frozen=True)
class QKVRTiling:
    """The tile sizes, and the number of programs in each role.

    The roles lie along the grid as keys, values, queries and relative logits. Keys and values start
    first because they are the slowest.
    """

    sizes: QKVRSizes
    rel_dim: int  # The width of `rel`: the extent, or the features if they are passed on.
    kv_rows: int  # The tokens of one head in a tile of keys or values.
    q_rows: int  # The (token, head) pairs in a tile of queries.
    rel_rows: int  # The (token, head) pairs in a tile of `rel`.
    rel_columns: int
    warps: int

    @classmethod
    def of(cls, sizes: QKVRSizes, inputs: QKVRInputs) -> "QKVRTiling":
        tuning = _SMALL if sizes.tokens < _FEW_TOKENS else _LARGE
        is_float32 = inputs.x.dtype == jnp.float32
        dim = tile_size(sizes.dim)
        if inputs.rel_proj is None:
            rel_dim = sizes.features
            rel_columns = tile_size(rel_dim)
            rel_rows = max(1, tuning.q_elements // rel_columns)
        else:
            rel_dim = inputs.rel_proj.shape[1]
            # A split float32 product needs two accumulators.
            rel_columns = tile_size(rel_dim, 16, 64 if is_float32 else tuning.rel_columns)
            rel_rows = tuning.rel_rows
        return cls(
            sizes=sizes,
            rel_dim=rel_dim,
            kv_rows=max(1, tuning.kv_elements // dim),
            q_rows=max(1, tuning.q_elements // dim),
            rel_rows=rel_rows,
            rel_columns=rel_columns,
            warps=max(tuning.warps, min(8, dim // 512), 4 if is_float32 else 1),
        )

    @property
    def skips_padding(self) -> bool:
        """Whether a program first asks if it has only padding. A small launch cannot wait."""
        return self.sizes.tokens >= _FEW_TOKENS

    @functools.cached_property
    def kv_programs(self) -> int:
        """The programs that take keys. As many again take values."""
        return pl.cdiv(self.sizes.tokens, self.kv_rows) * self.sizes.kv_heads

    @functools.cached_property
    def q_programs(self) -> int:
        return pl.cdiv(self.sizes.tokens * self.sizes.heads, self.q_rows)

    @functools.cached_property
    def rel_blocks(self) -> int:
        """The tiles across a row of `rel`."""
        return pl.cdiv(self.rel_dim, self.rel_columns)

    @functools.cached_property
    def programs(self) -> int:
        rel_tiles = pl.cdiv(self.sizes.tokens * self.sizes.heads, self.rel_rows)
        return 2 * self.kv_programs + self.q_programs + rel_tiles * self.rel_blocks

    def outputs(self, inputs: QKVRInputs) -> list[jax.ShapeDtypeStruct]:
        """Returns the shapes of q and rel, which have a row for each (token, head) pair."""
        rows = self.sizes.tokens * self.sizes.heads
        widths = (self.sizes.dim, self.rel_dim)
        return [jax.ShapeDtypeStruct((rows, width), inputs.x.dtype) for width in widths]
