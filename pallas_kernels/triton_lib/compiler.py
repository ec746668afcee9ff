"""Has jax-triton compile a kernel, once. All that depends on jax-triton's version is here.

jax-triton lowers a call to an XLA custom call with one attribute, its *descriptor*. That holds the
PTX, the grid and the size of shared memory. jax-triton would compile it again in every process, so
the descriptor is kept on disk and the custom call is made from that.
"""

import functools
import hashlib
import importlib.metadata
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from pallas_kernels.triton_lib import cache
from pallas_kernels.triton_lib.kernel import Kernel

# Field numbers in jaxlib's triton.proto: TritonAnyKernelCall.kernel_call.kernel, and within that.
_KERNEL, _SHARED_BYTES, _PTX = (1, 1), 3, 4


def options(kernel: Kernel) -> dict[str, Any]:
    """Triton's compile options, other than the warps and stages."""
    capability = kernel.device.capability or 0
    return {
        # Contracting a·b + c would round otherwise than the interpreter. Kernels ask for `fma`.
        "enable_fp_fusion": False,
        "sanitize_overflow": False,
        # JAX's ptxas assembles the PTX, and may be older than Triton's. These are CUDA 12.6, 12.9
        # and 13.0: the first that JAX takes, and the first that know each Blackwell GPU.
        "ptx_version": 85 if capability < 100 else 90 if capability == 110 else 88,
    }


def custom_call(descriptor: bytes, aliases: Mapping[int, int]) -> Any:
    """The lowering rule that launches a compiled kernel.

    The kernel's pointers are the call's operands and then its results, as far as they reach. So the
    results that alias an operand must come last.
    """
    if _is_before_0_4():
        return jax.ffi.ffi_lowering(
            "triton_kernel_call",
            api_version=2,
            backend_config=descriptor,  # type: ignore[arg-type]
            operand_output_aliases=aliases,
        )
    import jax_triton

    rule = jax.ffi.ffi_lowering(jax_triton.CUSTOM_CALL_TARGET_NAME, operand_output_aliases=aliases)
    return functools.partial(rule, opaque=descriptor)


def describe(kernel: Kernel) -> bytes:
    """The descriptor of a kernel that fits its device, from the cache if it is there."""
    return kernel.fit(_cached, shared_bytes)


def shared_bytes(descriptor: bytes) -> int:
    return int(_field(zlib.decompress(descriptor), *_KERNEL, _SHARED_BYTES))


def ptx(descriptor: bytes) -> str:
    return bytes(_field(zlib.decompress(descriptor), *_KERNEL, _PTX)).decode()


@functools.lru_cache(maxsize=1024)
def _cached(kernel: Kernel) -> bytes:
    key = hashlib.sha256(repr((kernel.digest, options(kernel), _versions())).encode())
    name = f"{kernel.name}-{key.hexdigest()[:32]}.bin"
    descriptor = cache.read(name)
    try:
        zlib.decompress(descriptor)  # Its checksum fails for a file that is missing or damaged.
    except zlib.error:
        # This runs while JAX lowers the caller. A new thread has none of that one's contexts.
        with ThreadPoolExecutor(1) as thread:
            descriptor = thread.submit(_compile, kernel).result()
        cache.save(name, descriptor)
    return descriptor


def _compile(kernel: Kernel) -> bytes:
    import jax_triton

    # A descriptor records neither the arrays' shapes nor which are results. One must be a result,
    # or JAX would drop the call.
    *operands, result = (jax.ShapeDtypeStruct((1,), dtype) for dtype in kernel.dtypes)
    versioned = (
        {"out_shape": result, "enable_fp_fusion": options(kernel)["enable_fp_fusion"]}
        if _is_before_0_4()
        else {"out_type": result, "backend_options": options(kernel)}
    )
    call = functools.partial(
        jax_triton.triton_call,
        kernel=kernel.function(),
        name=kernel.name,
        grid=(kernel.programs,),
        num_warps=kernel.warps,
        num_stages=kernel.stages,
        compute_capability=kernel.device.capability,
        **versioned,
        **dict(kernel.constants),
    )
    module: Any = jax.jit(call).trace(*operands).lower(lowering_platforms=("cuda",)).compiler_ir()
    operations = module.body.operations[0].body.blocks[0].operations
    (launch,) = (x.attributes for x in operations if "call_target_name" in x.attributes)
    found = (
        launch["backend_config"] if _is_before_0_4() else launch["mhlo.backend_config"]["opaque"]
    )
    return bytes(found.value_bytes)


@functools.cache
def _versions() -> tuple[str, ...]:
    return tuple(map(importlib.metadata.version, ("jax-triton", "triton", "jaxlib")))


def _is_before_0_4() -> bool:
    """jax-triton 0.3.1 is the last for Python 3.11."""
    return _versions()[0].startswith("0.3.")


def _field(message: bytes, number: int, *inner: int) -> Any:
    """A field of a protocol buffer, or of a message within it. An absent one is 0."""
    value = dict(_fields(message)).get(number, 0)
    return _field(value, *inner) if inner else value


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The number and value of each field of a message that has only integers and strings."""
    place = 0

    def varint() -> int:
        nonlocal place
        first = place
        while message[place] & 0x80:
            place += 1
        place += 1
        return sum((byte & 0x7F) << 7 * n for n, byte in enumerate(message[first:place]))

    while place < len(message):
        (number, is_string), value = divmod(varint(), 8), varint()
        yield number, message[place : place + value] if is_string else value
        place += value if is_string else 0
