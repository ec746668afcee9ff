"""The backends of the MLA ops: their limits, and when each is preferred."""

import math
from functools import partial
from typing import Any

import jax
from jax import Array

from pallas_kernels.attention import backends as attention
from pallas_kernels.attention import forward
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.batch.table import Batch
from pallas_kernels.common import fp8
from pallas_kernels.common.backends import Backends, Implementation, Kernels
from pallas_kernels.common.device import current_device
from pallas_kernels.mla.absorb import absorb, project
from pallas_kernels.mla.absorbed import PROGRAM_RANK, MLAInputs, MLASteps, absorbed
from pallas_kernels.mla.expanded import expanded
from pallas_kernels.mla.sparse_rows import select_rows

_HOPPER_RANKS = (128, 256, 512, 1024)
_HOPPER_ROPE_DIM = 64
_HOPPER_TILE_ROWS = 64
_FEW_KEYS = 2048
_FEW_KEYS_PER_SM = 160


def _hopper_latent_obstacle(inputs: AttentionInputs, *_: Any, **__: Any) -> str | None:
    q, cache, rank = inputs.q, inputs.k, inputs.v_dim
    if q.dtype.itemsize != 2 or cache.dtype not in (q.dtype, fp8.E4M3):
        return f"it takes 16-bit queries, and a like or fp8 cache; got {q.dtype} and {cache.dtype}"
    if rank not in _HOPPER_RANKS or q.shape[-1] != rank + _HOPPER_ROPE_DIM:
        got = f"{rank} and {q.shape[-1] - rank}"
        return f"it takes a rank in {_HOPPER_RANKS} and a rope_dim of {_HOPPER_ROPE_DIM}, got {got}"
    if (size := cache.shape[-1] * cache.dtype.itemsize) % 16:
        return f"it takes cache rows of a multiple of 16 bytes, got {size}"
    if (rows := q.shape[0] * q.shape[1]) >= 2**31:
        return f"q has {rows} tokens × heads, and the kernel takes fewer than 2³¹"
    return None


def _absorbed_obstacle(operands: MLAInputs, batch: Batch, **_: Any) -> str | None:
    return attention.obstacle(_absorbed(operands), batch) or fp8.obstacle(operands.q)


def _hopper_absorbed_obstacle(operands: MLAInputs, batch: Batch, **_: Any) -> str | None:
    return _hopper_latent_obstacle(_absorbed(operands)) or _absorbed_obstacle(operands, batch)


def _mixed_obstacle(operands: MLAInputs, batch: Batch, *_: Any, **__: Any) -> str | None:
    return _absorbed_obstacle(operands, batch) or attention.obstacle(_expanded(operands), batch)


def _hopper_mixed_obstacle(operands: MLAInputs, batch: Batch, *_: Any, **__: Any) -> str | None:
    return attention.hopper_obstacle(_expanded(operands)) or _mixed_obstacle(operands, batch)


def _prefers_hopper(inputs: AttentionInputs, batch: Batch, *, mask: Mask, **_: Any) -> bool:
    """Two passes on `pallas` start sooner, which wins only where there are few keys in all."""
    tokens, heads, _width = inputs.q.shape
    tiles = max(math.ceil(tokens * heads / _HOPPER_TILE_ROWS), min(tokens, batch.requests))
    programs = tiles * math.ceil(inputs.v_dim / PROGRAM_RANK)
    keys = mask.span(1, batch.most_cached)
    return keys > _FEW_KEYS or programs * keys > _FEW_KEYS_PER_SM * current_device().sm_count


def _prefers_hopper_absorbed(operands: MLAInputs, batch: Batch, **options: Any) -> bool:
    return _prefers_hopper(_absorbed(operands), batch, **options)


def _absorbed(operands: MLAInputs) -> AttentionInputs:
    """Returns placeholders with the shapes and dtypes that the absorbed attention gets."""
    shape = (*operands.q.shape[:2], len(operands.up) + operands.rope_dim)
    return operands.latent(jax.ShapeDtypeStruct(shape, operands.up.dtype))


def _expanded(operands: MLAInputs) -> AttentionInputs:
    """Returns placeholders with the head sizes and dtypes that the expanded attention gets."""
    rope_keys = jax.ShapeDtypeStruct((1, 1, operands.rope_dim), operands.up.dtype)
    return operands.expanded(operands.up, rope_keys)


def _hopper_latent(inputs: AttentionInputs, batch: Batch, **options: Any) -> tuple[Array, Any]:
    from pallas_kernels.mla.hopper import kernel

    return forward.attention_by(kernel.attend, inputs, batch, **options)


def _fastest_latent(inputs: AttentionInputs, batch: Batch, **options: Any) -> tuple[Array, Any]:
    """Attends the absorbed part of a mixed batch, which may be too small for the Hopper kernel."""
    if _prefers_hopper(inputs, batch, **options) and not _hopper_latent_obstacle(inputs):
        return _hopper_latent(inputs, batch, **options)
    return forward.attention(inputs, batch, **options)


# On `mosaic`, only attention is a Mosaic kernel. The other steps are those of `pallas`.
_STEPS = MLASteps(
    absorb=absorb,
    attend=forward.attention,
    project=project,
    expanded=partial(expanded, forward.triton_kernel),
)

LATENT: Backends = {
    "mosaic": Kernels(_hopper_latent, _hopper_latent_obstacle, is_preferred=_prefers_hopper),
    "pallas": Kernels(forward.attention, attention.obstacle),
}
ABSORBED: Backends = {
    "mosaic": Kernels(
        partial(absorbed, _STEPS._replace(attend=_hopper_latent)),
        _hopper_absorbed_obstacle,
        is_preferred=_prefers_hopper_absorbed,
    ),
    "pallas": Kernels(partial(absorbed, _STEPS), _absorbed_obstacle),
}
SPARSE_ROWS: Backends = {"pallas": Kernels(select_rows)}


def mixed_backends(mixed: Implementation) -> Backends:
    """Lists prefill's backends. `mixed` gives each request a form, and takes the steps."""
    hopper = _STEPS._replace(
        attend=_fastest_latent,
        expanded=partial(expanded, attention.hopper_kernel),
    )
    return {
        "mosaic": Kernels(partial(mixed, hopper), _hopper_mixed_obstacle),
        "pallas": Kernels(partial(mixed, _STEPS), _mixed_obstacle),
    }
