"""The backends of the gated RMSNorm: their limits, and when each is preferred."""

from typing import Any

from jax import Array

from pallas_kernels.common.backends import Backends, Backward, Kernels
from pallas_kernels.norm.backward import gradients
from pallas_kernels.norm.kernel import gated_rms_norm

_MAX_GROUP = 32768  # A group stays in one program's registers.


def _obstacle(x: Array, *_: Any, **__: Any) -> str | None:
    if x.shape[-1] > _MAX_GROUP:
        return f"a group has {x.shape[-1]} channels, and the kernel takes {_MAX_GROUP}"
    return None


NORM: Backends = {"pallas": Kernels(gated_rms_norm, _obstacle, backward=Backward(gradients))}
