"""The backends of the convolution ops: their limits, and when each is preferred."""

from typing import Any

from jax import Array

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.backends import Backends, Backward, Kernels
from pallas_kernels.conv.backward import gradients
from pallas_kernels.conv.inputs import ConvInputs
from pallas_kernels.conv.kernels import decode, prefill, verify
from pallas_kernels.recurrence.backends import window_obstacle

_MAX_TAPS = 7  # vLLM has the same limit. Compile time grows steeply past it.


def _obstacle(inputs: ConvInputs, *_: Any, **__: Any) -> str | None:
    if (taps := inputs.weight.shape[1]) > _MAX_TAPS:
        return f"weight has {taps} taps, and the kernel takes {_MAX_TAPS}"
    return None


def _verify_obstacle(inputs: ConvInputs, _: Array, batch: Batch, **__: Any) -> str | None:
    return _obstacle(inputs) or window_obstacle(batch)


PREFILL: Backends = {"pallas": Kernels(prefill, _obstacle, backward=Backward(gradients))}
DECODE: Backends = {"pallas": Kernels(decode, _obstacle)}
VERIFY: Backends = {"pallas": Kernels(verify, _verify_obstacle)}
