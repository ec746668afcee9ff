"""The backends of attention and of cache writes: their limits, and when each is preferred."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import Array

from pallas_kernels.attention import forward
from pallas_kernels.attention.backward.gradients import gradients, keep_results
from pallas_kernels.attention.backward.normalisers import may_shift
from pallas_kernels.attention.backward.tuning import choose_tilings
from pallas_kernels.attention.cache_write import write_caches
from pallas_kernels.attention.call import Outputs
from pallas_kernels.attention.inputs import AttentionInputs, Mask, most_keys
from pallas_kernels.attention.tuning import choose_tiling
from pallas_kernels.batch.table import Batch
from pallas_kernels.common import fp8
from pallas_kernels.common.backends import Backends, Backward, Kernels
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import tile_size

_MAX_HEAD_DIM = 512
_MAX_RANK = 1024
_LEAST_HOPPER_BACKWARD_DIM = 64
_FEW_ROWS = 64  # A row is a (token, head) pair.
_FEW_KEYS, _FEW_BIASED_KEYS = 1280, 256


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
    """Says why the Hopper kernel, or the Triton kernels beside it, cannot take a call."""
    from pallas_kernels.attention.hopper import bias
    from pallas_kernels.attention.hopper.tiling import HopperTiling

    if inputs.terms is not None:
        return "it takes no bias or mask for each score"
    call = forward.sizes(inputs)
    page_size, longest = (
        (0, inputs.q.shape[-3]) if batch is None else (batch.page_size, batch.longest)
    )
    tiling = HopperTiling.of(call, page_size, max(longest, 1))
    cached = [x for x in (inputs.k, inputs.v) if x is not None]
    is_fp8 = all(x.dtype == fp8.E4M3 for x in cached)
    operands = (inputs.q, inputs.shared_k, inputs.rel, *([] if is_fp8 else cached))
    dtypes = {str(x.dtype) for x in operands if x is not None}
    if dtypes not in ({"bfloat16"}, {"float16"}):
        got = " and ".join(sorted(dtypes))
        return f"it takes bfloat16 or float16 throughout, but for an fp8 cache; got {got}"
    if any(size % 16 or size > 256 for size in (call.qk_dim, call.v_dim)):
        return f"it takes heads of 16·n, up to 256; got {call.qk_dim} and {call.v_dim}"
    if inputs.shared_k is not None and call.own_dim % 64:
        return f"beside a shared key, it takes keys of 64·n; got {call.own_dim}"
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


def _prefers_hopper(
    inputs: AttentionInputs, batch: Batch | None = None, *, mask: Mask, **_: Any
) -> bool:
    """Triton runs several programs on an SM, and so is quicker on small tiles that see few keys."""
    call = forward.sizes(inputs)
    longest = inputs.q.shape[-3] if batch is None else batch.longest
    if longest * call.group > _FEW_ROWS:
        return True
    if call.extent and call.group != tile_size(call.group):  # Hopper would read keys repeatedly.
        return False
    keys = inputs.k.shape[-3] if batch is None else most_keys(inputs, batch)
    is_small = max(call.qk_dim, call.v_dim) <= 128 and call.kv_dtype == call.dtype
    return not is_small or mask.span(longest, keys) > (
        _FEW_BIASED_KEYS if call.extent else _FEW_KEYS
    )


def hopper_kernel(*arguments: Any) -> Outputs:
    """Runs the Hopper kernel as a `forward.Kernel`, and imports Mosaic only then."""
    from pallas_kernels.attention.hopper import kernel

    return kernel.attend(*arguments)


def _hopper_gradients(arrays: tuple[AttentionInputs, Batch], *rest: Any, **options: Any) -> Any:
    """Narrower heads, and soft caps so high that they need shifts, take the Triton kernels."""
    from pallas_kernels.attention.hopper.backward import kernel

    call = forward.sizes(arrays[0])
    fits = min(call.qk_dim, call.v_dim) >= _LEAST_HOPPER_BACKWARD_DIM
    fits &= not (call.soft_cap and may_shift(call))
    return gradients(arrays, *rest, **options, passes=kernel.vjp if fits else None)


_BACKWARD = Backward(run=gradients, obstacle=_backward_obstacle, forward=keep_results)
ATTENTION: Backends = {
    "mosaic": Kernels(
        partial(forward.attention_by, hopper_kernel),
        hopper_obstacle,
        is_preferred=_prefers_hopper,
        backward=_BACKWARD._replace(run=_hopper_gradients),
    ),
    "pallas": Kernels(forward.attention, obstacle, backward=_BACKWARD),
}
CACHE_WRITE: Backends = {"pallas": Kernels(write_caches, _write_obstacle)}
