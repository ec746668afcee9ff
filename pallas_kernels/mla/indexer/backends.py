"""The backends of the indexer, and their limits."""

from pallas_kernels.batch.table import Batch
from pallas_kernels.common import fp8
from pallas_kernels.common.backends import Backends, Kernels
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import tile_size
from pallas_kernels.mla.indexer.inputs import IndexerInputs
from pallas_kernels.mla.indexer.kernels import choose_keys
from pallas_kernels.mla.indexer.tiling import QUERY_BYTES, UNIT, choose_tiling, query_bytes

_MAX_TOP_K = 8192
_MAX_DIM = 256


def _obstacle(inputs: IndexerInputs, batch: Batch, *, top_k: int) -> str | None:
    tokens, heads, dim = inputs.q.shape
    if top_k > _MAX_TOP_K:
        return f"top_k is {top_k}, and the kernel takes {_MAX_TOP_K}"
    if dim > _MAX_DIM:
        return f"the head size is {dim}, and the kernel takes {_MAX_DIM}"
    if query_bytes(inputs) > QUERY_BYTES:
        return f"{heads} heads of {dim} in {inputs.q.dtype} do not fit in shared memory"
    tiling, device = choose_tiling(inputs, batch.longest, top_k), current_device()
    key_bytes = tiling.keys * tile_size(dim, 16) * max(inputs.cache.dtype.itemsize, 2)
    if tiling.queries * query_bytes(inputs) + key_bytes > device.shared_bytes:
        return f"no tile of these sizes fits in the shared memory of {device.kind}"
    if tokens * (batch.most_cached // UNIT + 2) >= 2**30:
        return (
            f"{tokens} tokens that may each see {batch.most_cached} keys "
            "are too many to count in int32"
        )
    return fp8.obstacle(inputs.cache)


INDEXER: Backends = {"pallas": Kernels(choose_keys, _obstacle)}
