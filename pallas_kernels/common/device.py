"""The device that the code being traced will run on."""

import dataclasses
import re

import jax

# The shared memory that one program may use, in KiB, by compute capability.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_LEAST_SHARED_KIB = 99  # Every other GPU since Ampere has this much.

# Patterns for the models of each compute capability. An abstract device has only its name.
_MODELS = {
    70: "V100S?|TITAN V",
    75: r"T4G?|T(?:4|6|10|12|20)00|GTX 16[3-6]0|RTX 20[6-8]0|Quadro RTX \d+|TITAN RTX",
    80: "A100|A800|A30",
    86: r"A2|A10G?|A16|A40|RTX A\d+|RTX 30[5-9]0",
    87: "Orin",
    89: r"L2|L4|L20|L40S?|RTX 40[5-9]0D?|RTX \d+ (?:SFF )?Ada",
    90: "H20|H100|H200|H800|GH200",
    100: "B100|B200|GB200",
    103: "B300|GB300",
    110: "Thor",
    120: r"RTX 50[5-9]0D?|RTX PRO \d+",
    121: "GB10",
}


@dataclasses.dataclass(frozen=True)
class Device:
    """What launchers need to know of a device."""

    kind: str  # Its name, such as "NVIDIA H100 80GB HBM3".
    capability: int | None  # NVIDIA's compute capability, 90 for Hopper; None elsewhere.
    sm_count: int

    @property
    def is_nvidia(self) -> bool:
        return self.capability is not None

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one program may use. The interpreter takes Hopper's tiles."""
        return 1024 * _SHARED_KIB.get(self.capability or 90, _LEAST_SHARED_KIB)

    @property
    def is_roomy(self) -> bool:
        """Whether it has as much shared memory as Hopper, for which the largest tiles are tuned."""
        return self.shared_bytes >= 1024 * _SHARED_KIB[90]


def current_device() -> Device:
    """JAX's default device, or the GPU named by an abstract mesh when compiling ahead of time."""
    device = jax.config.values["jax_default_device"]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    named = jax.sharding.get_abstract_mesh().abstract_device
    is_other = named is not None and named.device_kind != device.device_kind
    if is_other and (capability := capability_of(named.device_kind)):
        return Device(named.device_kind, capability, named.num_cores or 1)
    if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
        capability = round(10 * float(device.compute_capability))
        return Device(device.device_kind, capability, device.core_count)
    # The interpreter runs programs one by one. A few SMs still exercise the split paths.
    return Device(device.device_kind, capability=None, sm_count=4)


def capability_of(kind: str) -> int | None:
    """The compute capability of the NVIDIA GPU of this name, or None for another maker's device.

    Raises:
        ValueError: For an NVIDIA GPU that is not known.
    """
    for capability, models in _MODELS.items():
        if re.search(rf"\b(?:{models})\b", kind):
            return capability
    if re.match("NVIDIA|Tesla|Quadro", kind):
        raise ValueError(
            f"the compute capability of {kind!r} is not known, so no kernel can be compiled for it "
            "ahead of time; compile on that GPU, or name one of the same capability, such as "
            "'NVIDIA A100', 'NVIDIA L4', 'NVIDIA H100', 'NVIDIA B200' or 'NVIDIA GeForce RTX 5090'"
        )
    return None
