"""The device that the code being traced will run on."""

import dataclasses

import jax

from pallas_kernels import compat

_KIB = 1024
_SHARED_BYTES = {80: 163 * _KIB, 90: 227 * _KIB, 100: 227 * _KIB}
_LEAST_SHARED_BYTES = 99 * _KIB
_CAPABILITIES = {"H100": 90, "H200": 90, "A100": 80, "L4": 89, "T4": 75}


@dataclasses.dataclass(frozen=True)
class Device:
    """What launchers need to know of a device."""

    kind: str
    capability: int | None  # NVIDIA's compute capability, 90 for Hopper; None elsewhere.
    cores: int

    @property
    def is_nvidia(self) -> bool:
        return self.capability is not None

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one program may use. The interpreter takes Hopper's tiles."""
        return _SHARED_BYTES.get(self.capability or 90, _LEAST_SHARED_BYTES)


def current_device() -> Device:
    """JAX's default device, or the GPU named by an abstract mesh when compiling ahead of time."""
    device = jax.config.values["jax_default_device"]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
        capability = round(10 * float(device.compute_capability))
        return Device(device.device_kind, capability, device.core_count)
    if abstract := compat.abstract_gpu():
        kind, cores = abstract
        known = (value for name, value in _CAPABILITIES.items() if name in kind)
        return Device(kind, next(known, 86), cores)
    # The interpreter runs programs one by one. A few cores still exercise the split paths.
    return Device(device.device_kind, None, 4)
