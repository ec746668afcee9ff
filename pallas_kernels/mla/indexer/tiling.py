"""The tile sizes of the indexer's kernels."""

import dataclasses

from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import tile_size
from pallas_kernels.common.maths import float32_bytes
from pallas_kernels.mla.indexer.inputs import IndexerInputs

UNIT = 256  # Work is shared out in units of so many keys.
QUERY_BYTES = 64 * 1024  # The shared memory for a tile's queries.
_MOST_QUERIES = 4  # With fewer, a prefill would wait for its keys to come from L2.
_PRODUCT_BYTES = 512  # Of one channel, over the columns of a product. Each product costs a fence.
_BUFFER = 8192  # Four warps hold so many scores in registers while they search them.


@dataclasses.dataclass(frozen=True)
class IndexerTiling:
    """How the indexer cuts up a call.

    Attributes:
        top_k: The keys that a token keeps.
        queries: The tokens of a tile, which share each key that is read.
        heads: The heads of one product, for each of those tokens.
        keys: The keys of one step.
        kept: The entries at the front of a buffer that hold its best `top_k`.
        buffer: The scores that a worker gathers for a token before it prunes them.
        workers: The programs of the first kernel, which are all resident at once.
    """

    top_k: int
    queries: int
    heads: int
    keys: int
    kept: int
    buffer: int
    workers: int
    warps: int
    stages: int
    merge_warps: int


def query_bytes(inputs: IndexerInputs) -> int:
    """The shared memory that one token's queries take."""
    _, heads, dim = inputs.q.shape
    itemsize = 2 if inputs.q.dtype.itemsize == 2 else float32_bytes(64)
    return tile_size(heads, 16) * tile_size(dim, 16) * itemsize


def choose_tiling(inputs: IndexerInputs, longest: int, top_k: int) -> IndexerTiling:
    """Chooses the tiles for requests of at most `longest` new tokens."""
    fitting = QUERY_BYTES // tile_size(query_bytes(inputs))
    queries = tile_size(longest, most=min(fitting, _MOST_QUERIES))
    kept = tile_size(top_k, UNIT)
    return IndexerTiling(
        top_k=top_k,
        queries=queries,
        heads=tile_size(
            inputs.q.shape[1], 16, _PRODUCT_BYTES // inputs.q.dtype.itemsize // queries
        ),
        keys=64,
        kept=kept,
        buffer=max(2 * kept, min(8 * kept, _BUFFER)),
        # While one program of an SM sums or prunes, the other has the tensor cores.
        workers=2 * current_device().sm_count,
        warps=4,
        stages=3,
        # Many tokens have short merges, two to an SM. Few may have long ones.
        merge_warps=4 if len(inputs.q) > current_device().sm_count else 8,
    )
