"""The backends of QKVR preparation: their limits, and when each is preferred."""

from typing import Any

from pallas_kernels.common.backends import Backends, Kernels
from pallas_kernels.qkvr.inputs import QKVRInputs
from pallas_kernels.qkvr.prepare import prepare

_MAX_DIM = 8192
_MAX_FEATURES = 128


def _obstacle(inputs: QKVRInputs, *_: Any, **__: Any) -> str | None:
    if (dim := len(inputs.q_norm)) > _MAX_DIM:
        return f"the head size is {dim}, and the kernel takes {_MAX_DIM}"
    if inputs.rel_proj is not None and (features := len(inputs.rel_proj)) > _MAX_FEATURES:
        return f"there are {features} relative features, and the kernel takes {_MAX_FEATURES}"
    return None


def _triton_prepare(*arrays: Any, **options: Any) -> Any:
    from pallas_kernels.qkvr import prepare_triton

    return prepare_triton.prepare(*arrays, **options)


PREPARE: Backends = {
    "pallas": Kernels(prepare, _obstacle),
    "triton": Kernels(_triton_prepare, _obstacle),
}
