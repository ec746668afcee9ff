"""The backends of attention and of cache writes: their limits, and when each is preferred."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from pallas_kernels.attention import forward
from pallas_kernels.attention.backward.gradients import gradients, keep_results
from pallas_kernels.attention.backward.tuning import choose_tilings
from pallas_kernels.attention.cache_write import write_caches
from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.attention.tuning import choose_tiling
from pallas_kernels.batch.table import Batch
from pallas_kernels.common import fp8
from pallas_kernels.common.backends import Backends, Backward, Kernels
from pallas_kernels.common.device import current_device

_MAX_HEAD_DIM = 512
_MAX_RANK = 1024
_HOPPER_TILE_ROWS = 128  # A row is a (token, head) pair.


def obstacle(inputs: AttentionInputs, batch: Batch | None = None, **_: Any) -> str | None:
    """Says why the Triton kernels cannot take these operands. A dense call has no `batch`."""
    call = forward.sizes(inputs)
    if call.latent and call.v_dim > _MAX_RANK:
        return f"the latent rank is {call.v_dim}, and the kernel takes {_MAX_RANK}"
    widest = call.qk_dim - call.v_dim if call.latent else max(call.qk_dim, call.v_dim)
    if widest > _MAX_HEAD_DIM:
        return f"the head size is {widest}, and the kernel takes {_MAX_HEAD_DIM}"
    if (rows := call.tokens * call.heads) >= 2**31:
        return f"q has {rows} tokens × heads, and the kernel takes fewer than 2³¹"
    if choose_tiling(call, call.tokens if batch is None else batch.longest) is None:
        return f"no tile of these sizes fits in the shared memory of {current_device().kind}"
    return fp8.obstacle(inputs.k, inputs.v)


def hopper_obstacle(inputs: AttentionInputs, batch: Batch | None = None, **_: Any) -> str | None:
    """Says why the Hopper kernel, or the Triton kernels that do its decodes, cannot take a call."""
    from pallas_kernels.attention.hopper import bias
    from pallas_kernels.attention.hopper.tiling import HopperTiling

    call = forward.sizes(inputs)
    page_size = 0 if batch is None else batch.page_size
    tiling = HopperTiling.of(call, page_size)
    operands = (inputs.q, inputs.k, inputs.v, inputs.shared_k, inputs.rel)
    dtypes = {str(x.dtype) for x in operands if x is not None}
    if dtypes not in ({"bfloat16"}, {"float16"}):
        return f"it takes bfloat16 or float16 throughout, got {' and '.join(sorted(dtypes))}"
    sizes = (call.own_dim, call.qk_dim, call.v_dim)
    if any(size % 64 for size in sizes) or call.qk_dim > 256 or call.v_dim > 128:
        return f"it takes heads of 64·n, up to 256 and 128; got {call.qk_dim} and {call.v_dim}"
    if tiling.copy_keys < 8:
        return f"it takes pages of a multiple of 8 tokens, got {page_size}"
    if call.features not in (0, bias.FEATURES) or (call.extent % 8 and not call.features):
        return f"it takes {bias.FEATURES} relative features, or logits of an extent of 8·n"
    if tiling.stages < 2:
        return f"an extent of {call.extent} does not fit in shared memory"
    return obstacle(inputs, batch)


def _backward_obstacle(inputs: AttentionInputs, *_: Any, **__: Any) -> str | None:
    if choose_tilings(forward.sizes(inputs)) is None:
        device = current_device().kind
        return f"no backward tile of these sizes fits in the shared memory of {device}"
    return None


def _write_obstacle(_: Sequence[Array], caches: Sequence[Array], *__: Any) -> str | None:
    return fp8.obstacle(*caches)


def _prefers_hopper(inputs: AttentionInputs, batch: Batch | None = None, **_: Any) -> bool:
    """The Hopper kernel never splits a request's keys, so a request should fill half of a tile."""
    longest = inputs.q.shape[-3] if batch is None else batch.longest
    group_rows = longest * inputs.q.shape[-2] // inputs.k.shape[-2]
    return longest > 1 and group_rows > _HOPPER_TILE_ROWS // 2


def hopper_prefill(*arguments: Any) -> Outputs:
    """Runs the Hopper kernel as a `forward.Prefill`, and imports Mosaic only then."""
    from pallas_kernels.attention.hopper import kernel

    return kernel.prefill(*arguments)


def _hopper_attention(
    inputs: AttentionInputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Array, Array | None]:
    """Runs the Hopper kernel, except on a mixed batch's decodes, whose keys Triton splits."""
    call = AttentionCall.of(inputs, mask, scale)
    splits = batch.longest > 1 and forward.splits_keys(call, inputs, batch)
    return forward.prefill_and_decode(hopper_prefill, call, inputs, batch, with_lse, splits)


_BACKWARD = Backward(run=gradients, obstacle=_backward_obstacle, forward=keep_results)
ATTENTION: Backends = {
    "mosaic": Kernels(
        _hopper_attention, hopper_obstacle, is_preferred=_prefers_hopper, backward=_BACKWARD
    ),
    "pallas": Kernels(forward.attention, obstacle, backward=_BACKWARD),
}
CACHE_WRITE: Backends = {"pallas": Kernels(write_caches, _write_obstacle)}
