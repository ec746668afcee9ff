"""The backends of the Mamba-2 ops: their limits, and when each is preferred."""

from typing import Any

from jax import Array

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.backends import Backends, Backward, Kernels
from pallas_kernels.recurrence.backends import (
    HOPPER_STAGE,
    decode_backends,
    pipeline_obstacle,
    verify_backends,
)
from pallas_kernels.ssd.backward.gradients import gradients
from pallas_kernels.ssd.inputs import MAX_STATE, SSDInputs
from pallas_kernels.ssd.prefill import prefill
from pallas_kernels.ssd.state_passing import state_passing
from pallas_kernels.ssd.step import load_token

_HOPPER_BACKWARD_STATE = 128


def _obstacle(inputs: SSDInputs, *_: Any, **__: Any) -> str | None:
    if (size := inputs.B.shape[-1]) > MAX_STATE:
        return f"the state size is {size}, and the kernel takes {MAX_STATE}"
    return None


def _hopper_obstacle(inputs: SSDInputs, *_: Any, **__: Any) -> str | None:
    if inputs.x.shape[-1] % HOPPER_STAGE:
        return f"it takes a head_dim of {HOPPER_STAGE}·n, got {inputs.x.shape[-1]}"
    if inputs.z is not None and inputs.z.dtype != inputs.x.dtype:
        return f"z must have the dtype of x, got {inputs.z.dtype}"
    return pipeline_obstacle(inputs.x, inputs.B.shape[-1], widths=(64, 128, 256))


def _prefers_hopper(inputs: SSDInputs, _: Array, batch: Batch, **__: Any) -> bool:
    """Within a single stage, the pipeline's three roles have nothing to overlap."""
    return batch.longest > 1 and len(inputs.x) > HOPPER_STAGE


def _hopper_prefill(*arrays: Any, **options: Any) -> tuple[Array, Array]:
    from pallas_kernels.ssd.hopper import prefill

    return prefill.prefill(*arrays, **options)


def _hopper_gradients(arrays: tuple[SSDInputs, Array, Batch], *rest: Any, **options: Any) -> Any:
    """With a wider state, dB and dC would not fit in one warpgroup's registers."""
    from pallas_kernels.ssd.hopper.backward import kernel

    by_chunks = kernel.vjp if arrays[0].B.shape[-1] <= _HOPPER_BACKWARD_STATE else None
    return gradients(arrays, *rest, **options, forward=_hopper_prefill, by_chunks=by_chunks)


def _triton_state_passing(*arrays: Any, **options: Any) -> Array:
    from pallas_kernels.ssd import state_passing_triton

    return state_passing_triton.state_passing(*arrays, **options)


PREFILL: Backends = {
    "mosaic": Kernels(
        _hopper_prefill, _hopper_obstacle, _prefers_hopper, Backward(_hopper_gradients)
    ),
    "pallas": Kernels(prefill, _obstacle, backward=Backward(gradients)),
}
DECODE = decode_backends(load_token, _obstacle)
VERIFY = verify_backends(load_token, _obstacle)
STATE_PASSING: Backends = {
    "pallas": Kernels(state_passing),
    "triton": Kernels(_triton_state_passing),
}
