"""Compiles for an NVIDIA GPU on a machine without one, and reports what each kernel uses.

`compile_for` compiles a whole program. It needs JAX's CUDA plugin, the `nvidia-cuda-nvcc` package
and `JAX_PLATFORMS=cpu`. `cubin` compiles one Triton kernel, and `allocate` only far enough to know
its shared memory. Those two need only Triton. Nothing runs.
`python -m benchmarks.offline [prefix ...]` prints the benchmark's kernels.
"""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from pallas_kernels.common import versions
from pallas_kernels.triton_lib import compiler
from pallas_kernels.triton_lib.call import TRITON_CALL
from pallas_kernels.triton_lib.kernel import Kernel as TritonKernel


@dataclasses.dataclass(frozen=True)
class Target:
    kind: str
    major: int
    minor: int
    cores: int
    shared_bytes: int  # For one program.

    @property
    def architecture(self) -> str:
        return f"sm_{self.major}{self.minor}{'a' if self.major >= 9 else ''}"


H100 = Target("NVIDIA H100 80GB HBM3", 9, 0, 132, 232448)
A100 = Target("NVIDIA A100-SXM4-80GB", 8, 0, 108, 166912)
L4 = Target("NVIDIA L4", 8, 9, 58, 101376)
B200 = Target("NVIDIA B200", 10, 0, 148, 232448)
RTX_5090 = Target("NVIDIA GeForce RTX 5090", 12, 0, 170, 101376)


class Entry(NamedTuple):
    """A kernel's PTX, and what its launch adds to that."""

    name: str
    ptx: str
    shared_bytes: int | None
    programs: int | None = None  # Known only for a Triton kernel.


class Allocation(NamedTuple):
    """A Triton kernel in MLIR's LLVM dialect, where its products are already PTX instructions."""

    shared_bytes: int
    tensor_columns: int  # Of Blackwell's tensor memory.
    code: str


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spill_bytes: int  # Stored by one thread.
    shared_bytes: int | None
    serialised: bool  # Whether ptxas had to wait for each tensor-core product before the next.
    injected_waits: int  # The waits for single products that it had to add.
    ptx: str = dataclasses.field(repr=False)


@functools.cache
def obstacle() -> str | None:
    """Why this process cannot compile for a GPU, if it cannot."""
    if os.environ.get("JAX_PLATFORMS") != "cpu":
        return "compiling without a GPU needs JAX_PLATFORMS=cpu"
    for package in ("jax-cuda13-plugin", "nvidia-cuda-nvcc", "jax-triton"):
        try:
            importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            return f"compiling without a GPU needs {package}"
    return None


def compile_for(
    target: Target, fn: Callable[..., Any], *args: Any, donate: tuple[int, ...] = ()
) -> tuple[jax.stages.Compiled, list[Kernel]]:
    """Compiles `fn` on arguments of these shapes and dtypes. Too much shared memory raises."""
    compiled, entries = ptx_for(target, fn, *args, donate=donate)
    return compiled, [assemble(target, x.name, x.ptx, x.shared_bytes) for x in entries]


def ptx_for(
    target: Target, fn: Callable[..., Any], *args: Any, donate: tuple[int, ...] = ()
) -> tuple[jax.stages.Compiled, list[Entry]]:
    """`compile_for`, without ptxas's reports.

    Mosaic reports a kernel only the first time that a process compiles it.
    """
    sharding = jax.sharding.SingleDeviceSharding(devices(target)[0])
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with tracing_for(target):
        # The arguments carry the device, so none may be dropped.
        traced = jax.jit(fn, donate_argnums=donate, keep_unused=True).trace(*specs)
        lowered = traced.lower()
    with tempfile.TemporaryDirectory() as dump:
        options = {
            "xla_dump_to": dump,
            "xla_dump_emitter_re": "ptx",
            "xla_gpu_disable_gpuasm_optimizations": True,  # Its cubins are never read.
            "xla_gpu_enable_triton_gemm": True,  # XLA's default, which the tests turn off.
        }
        with _mosaic_ptx_to(Path(dump, "mosaic.log")):
            compiled = lowered.compile(options)
        entries = list(_dumped(Path(dump)))
    for kernel in triton_kernels(traced.jaxpr):
        descriptor = compiler.describe(kernel)
        ptx, shared_bytes = compiler.ptx(descriptor), compiler.shared_bytes(descriptor)
        entries.append(Entry(kernel.name, ptx, shared_bytes, kernel.programs))
    return compiled, entries


def triton_kernels(jaxpr: Any) -> list[TritonKernel]:
    """The distinct Triton kernels that a jaxpr launches."""
    calls = (x for x in versions.equations(jaxpr) if x.primitive is TRITON_CALL)
    return list(dict.fromkeys(x.params["kernel"] for x in calls))


def cubin(kernel: TritonKernel) -> Any:
    """Triton's own `CompiledKernel`, with the stages that a launch would take.

    It has no line numbers, and ptxas optimises it lightly. `compile_for` reports on registers.
    """
    return kernel.fit(_triton_compile, lambda compiled: int(compiled.metadata.shared))


def allocate(kernel: TritonKernel) -> Allocation:
    """Compiles a kernel up to LLVM, in a third of the time. Too much shared memory raises."""
    return kernel.fit(_allocate, lambda allocation: allocation.shared_bytes)


def _triton_compile(kernel: TritonKernel) -> Any:
    import triton
    from triton.runtime.jit import mangle_type

    function, constants = kernel.function(), dict(kernel.constants)
    pointers = [mangle_type(triton.MockTensor(dtype)) for dtype in kernel.dtypes]
    types = pointers + ["constexpr"] * len(constants)
    signature = dict(zip(function.arg_names, types, strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "ptx_options": "-O1"}
    with mock.patch.dict(os.environ, TRITON_DISABLE_LINE_INFO="1"):
        os.environ.pop("TRITON_CACHE_DIR", None)  # jax-triton 0.3 blanks it, which Triton refuses.
        return triton.compile(
            triton.compiler.ASTSource(function, signature, constants, aligned),
            triton.backends.compiler.GPUTarget("cuda", kernel.device.capability, 32),
            compiler.options(kernel) | options,
        )


class _Allocated(Exception):
    """Ends a compilation early."""


@functools.cache
def _allocate(kernel: TritonKernel) -> Allocation:
    """Runs Triton's own passes, as far as the one that converts to the LLVM dialect."""
    from triton.backends.nvidia.compiler import CUDABackend, nvidia

    make_llir, add_conversion = CUDABackend.make_llir, nvidia.passes.ttgpuir.add_to_llvmir

    def convert(backend: Any, module: Any, *arguments: Any) -> None:
        def add_and_run(manager: Any, *options: Any) -> None:
            add_conversion(manager, *options)
            nvidia.passes.ttnvgpuir.add_nvgpu_to_llvm(manager)  # For Hopper's products.
            manager.run(module, "allocate")
            shared, columns = map(module.get_int_attr, ("ttg.shared", "ttg.tensor_memory_size"))
            raise _Allocated(Allocation(shared, columns, module.str_nodebug()))

        with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", add_and_run):
            make_llir(backend, module, *arguments)

    try:
        with (
            mock.patch.object(CUDABackend, "make_llir", convert),
            mock.patch.dict(os.environ, TRITON_ALWAYS_COMPILE="1"),
        ):
            _triton_compile(kernel)
    except _Allocated as stop:
        return Allocation(*stop.args[0])
    raise RuntimeError("this version of Triton converts to LLVM in another way")


def tracing_for(target: Target) -> Any:
    """A context in which ops choose their backends and tiles as they would on `target`."""
    device = jax.sharding.AbstractDevice(target.kind, target.cores, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


@functools.lru_cache(maxsize=64)
def assemble(target: Target, name: str, ptx: str, shared_bytes: int | None) -> Kernel:
    """Runs ptxas on one entry point, since neither XLA nor Triton keeps its report."""
    ptxas = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/ptxas")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [str(ptxas), "-v", f"-arch={target.architecture}", "-e", name, "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    (registers,) = re.findall(r"Used (\d+) registers", log)
    spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    serialised, waits = "are serialized" in log, log.count("(C7517)")
    return Kernel(name, int(registers), spills, shared_bytes, serialised, waits, ptx)


@functools.cache
def devices(target: Target, count: int = 1) -> Any:
    """GPUs that exist only for the compiler."""
    features = "feature_extension: ACCELERATED_FEATURES" if target.major == 9 else ""
    # XLA's GpuTargetConfigProto. The rates are an H100's, and only guide XLA's own fusions.
    config = f"""
        platform_name: "CUDA"
        device_description_str: "{target.kind}"
        runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {target.major} minor: {target.minor} {features} }}
          driver_version: "13.0.0" runtime_version: "13.0.0"
          core_count: {target.cores} fpus_per_core: 128 clock_rate_ghz: 1.98
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {target.shared_bytes}
          shared_memory_per_core: {target.shared_bytes + 1024} l2_cache_size: 52428800
          device_memory_size: 84929347584 memory_bandwidth: 3352320000000
        }}
    """
    options = {"target_config": config, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(target.kind, "cuda", **options).devices


@contextlib.contextmanager
def _mosaic_ptx_to(path: Path) -> Iterator[None]:
    """Has Mosaic print its PTX, into a file. Given a folder, it would also dump every pass."""
    flush = functools.partial(ctypes.CDLL(None).fflush, None)
    flush()
    stdout = os.dup(1)
    with path.open("wb") as file, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1"):
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            flush()
            os.dup2(stdout, 1)
            os.close(stdout)


def _dumped(dump: Path) -> Iterator[Entry]:
    """XLA's own kernels and Mosaic's."""
    thunks = "".join(path.read_text() for path in dump.glob("*.thunk_sequence.txt"))
    shared = dict(re.findall(r"(\w+) grid: .*shared_memory: (\d+) bytes", thunks))
    mosaic = re.split(r"(?m)^(?=\.version )", (dump / "mosaic.log").read_text())
    for ptx in [*mosaic, *(path.read_text() for path in sorted(dump.glob("*.ptx")))]:
        for name in re.findall(r"\.entry (\w+)", ptx):
            yield Entry(name, ptx, int(shared[name]) if name in shared else None)


def main(prefixes: tuple[str, ...]) -> None:
    from benchmarks.workloads import Builder, workloads

    if reason := obstacle():
        sys.exit(reason)
    for name, call in workloads(Builder()).items():
        if name.startswith(prefixes or ""):
            _, kernels = compile_for(H100, call.function(), *call.shapes(), donate=(0,))
            print(name, *kernels, sep="\n    ")


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
