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
from jax.extend.core import Primitive
from jax.interpreters import mlir

from pallas_kernels.triton_lib import cache
from pallas_kernels.triton_lib.kernel import Kernel

# Field numbers in jaxlib's triton.proto: TritonAnyKernelCall.kernel_call.kernel, and within that.
_KERNEL = (1, 1)
_SHARED_BYTES = 3
_PTX = 4

# It hides a call until that is lowered. JAX 0.12.2 would fail in jax-triton 0.4.1's rule for
# removing dead code, which takes the arguments of older releases.
_OPAQUE = Primitive("opaque_call")
_OPAQUE.def_abstract_eval(lambda *operands, call: jax.make_jaxpr(call)(*operands).out_avals[0])
mlir.register_lowering(
    _OPAQUE, mlir.lower_fun(lambda *operands, call: call(*operands), multiple_results=False)
)


def options(kernel: Kernel) -> dict[str, Any]:
    """Returns Triton's compile options, other than the warps and stages."""
    return {
        # Contracting a·b + c would round otherwise than the interpreter. Kernels ask for `fma`.
        "enable_fp_fusion": False,
        "sanitize_overflow": False,
        "ptx_version": _ptx_version(kernel.device.capability or 0),
    }


def _ptx_version(capability: int) -> int:
    """Returns the oldest PTX that will do, since JAX's ptxas may be older than Triton's."""
    if capability < 100:
        return 85  # CUDA 12.6 is the first that JAX takes.
    return 90 if capability == 110 else 88  # CUDA 13.0 and 12.9 first know these Blackwell GPUs.


def custom_call(descriptor: bytes, aliases: Mapping[int, int]) -> Any:
    """Returns the lowering rule that launches a compiled kernel.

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
    """Returns the descriptor of a kernel that fits its device, from the cache if it is there."""
    return kernel.fit(_cached, shared_bytes)


def shared_bytes(descriptor: bytes) -> int:
    return int(_field(zlib.decompress(descriptor), *_KERNEL, _SHARED_BYTES))


def ptx(descriptor: bytes) -> str:
    return bytes(_field(zlib.decompress(descriptor), *_KERNEL, _PTX)).decode()


@functools.lru_cache(maxsize=1024)
def _cached(kernel: Kernel) -> bytes:
    """Reads a kernel's descriptor from disk, or compiles it and saves it there."""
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
    """Lowers a call of the kernel through jax-triton, and takes the descriptor out of the MLIR."""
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
    hidden = jax.jit(functools.partial(_OPAQUE.bind, call=call))
    module: Any = hidden.trace(*operands).lower(lowering_platforms=("cuda",)).compiler_ir()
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
    """Whether jax-triton has the older interface of 0.3.1, its last release for Python 3.11."""
    jax_triton_version, *_ = _versions()
    return jax_triton_version.startswith("0.3.")


def _field(message: bytes, number: int, *inner: int) -> Any:
    """Reads a field of a protocol buffer, or of a message within it. An absent one is 0."""
    value = dict(_fields(message)).get(number, 0)
    return _field(value, *inner) if inner else value


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yields the number and value of each field of a message that has only integers and strings."""
    place = 0

    def varint() -> int:
        nonlocal place
        first = place
        while message[place] & 0x80:
            place += 1
        place += 1
        return sum((byte & 0x7F) << 7 * n for n, byte in enumerate(message[first:place]))

    while place < len(message):
        number, is_string = divmod(varint(), 8)
        if is_string:
            length = varint()
            yield number, message[place : place + length]
            place += length
        else:
            yield number, varint()
