"""The backends of the delta-rule ops: their limits, and when each is preferred."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.sums import WHOLE, RowSums
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.backends import Backends, Backward, Kernels
from pallas_kernels.delta.backward.gradients import gradients
from pallas_kernels.delta.inputs import MAX_KEY_DIM, DeltaInputs, Rule
from pallas_kernels.delta.precision import is_always_wide
from pallas_kernels.delta.prefill import prefill
from pallas_kernels.delta.step import load_token
from pallas_kernels.recurrence.backends import (
    HOPPER_STAGE,
    decode_backends,
    pipeline_obstacle,
    verify_backends,
)

_HOPPER_BACKWARD_DIM = 128  # The only key_dim and value_dim that the Hopper backward kernel takes.
_HOPPER_BACKWARD_HEADS_PER_KEY = 8


def _obstacle(inputs: DeltaInputs, *_: Any, **__: Any) -> str | None:
    if (size := inputs.k.shape[-1]) > MAX_KEY_DIM:
        return f"key_dim is {size}, and the kernel takes {MAX_KEY_DIM}"
    return None


def _hopper_obstacle(inputs: DeltaInputs, *_: Any, rule: Rule) -> str | None:
    if inputs.v.shape[-1] % HOPPER_STAGE:
        return f"it takes a value_dim of {HOPPER_STAGE}·n, got {inputs.v.shape[-1]}"
    if not rule.normalize:
        return "it needs normalize_qk"
    return pipeline_obstacle(inputs.v, inputs.k.shape[-1], widths=(64, 128))


def _prefers_hopper(inputs: DeltaInputs, _: Array, batch: Batch, *, rule: Rule) -> bool:
    return batch.longest > 1 and not is_always_wide(inputs, rule)


def _fits_hopper_backward(inputs: DeltaInputs) -> bool:
    """Whether the Hopper backward kernel takes these sizes and this gate.

    It sums the gradients of a shared key in 16 bits, so few heads may share one. A gate for each
    channel leaves no registers for that sum.
    """
    _, heads, value_dim = inputs.v.shape
    _, key_heads, key_dim = inputs.k.shape
    sharing = 1 if inputs.per_channel else _HOPPER_BACKWARD_HEADS_PER_KEY
    fits = key_dim == value_dim == _HOPPER_BACKWARD_DIM and heads <= sharing * key_heads
    is_wide_gate = inputs.per_channel and inputs.gate.dtype != jnp.bfloat16
    return fits and not is_wide_gate


def _hopper_prefill(*arrays: Any, rule: Rule) -> tuple[Array, Array]:
    from pallas_kernels.delta.hopper import prefill

    return prefill.prefill(*arrays, rule=rule)


def _hopper_gradients(
    arrays: Any, kept: None, cotangents: Any, *, rule: Rule, sums: RowSums = WHOLE
) -> Any:
    from pallas_kernels.delta.hopper.backward.kernel import PASSES

    inputs, _, _ = arrays
    passes = PASSES if _fits_hopper_backward(inputs) else None
    return gradients(arrays, kept, cotangents, rule=rule, sums=sums, bfloat16_passes=passes)


PREFILL: Backends = {
    "mosaic": Kernels(
        _hopper_prefill, _hopper_obstacle, _prefers_hopper, Backward(_hopper_gradients)
    ),
    "pallas": Kernels(prefill, _obstacle, backward=Backward(gradients)),
}
DECODE = decode_backends(load_token, _obstacle)
VERIFY = verify_backends(load_token, _obstacle)
