"""Everything that depends on the version of JAX, or on an optional package."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
from jax.extend import core

PALLAS_TRITON = "jax.experimental.pallas.triton"
_INTERPRETER_THREADS = 4


def pallas_triton() -> ModuleType:
    """Pallas's Triton backend. JAX has deprecated it, so nothing imports it until it is used."""
    return importlib.import_module(PALLAS_TRITON)


@functools.cache
def import_failure(module: str) -> str | None:
    """Why `module` cannot be imported, or None if it can."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        return f"{module} cannot be imported ({error})"
    return None


def has_pallas_triton() -> bool:
    return import_failure(PALLAS_TRITON) is None


def mosaic_failure() -> str | None:
    """Why the Hopper kernels cannot be used with this installation, or None if they can."""
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs JAX 0.11.2 or newer, and this is {jax.__version__}"
    return import_failure("jax.experimental.pallas.mosaic_gpu")


def mosaic_interpreter_failure() -> str | None:
    """Each warpgroup blocks one of XLA's threads, of which there is one for each core or device.
    With too few, the interpreter would wait for ever."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (threads := max(cores or 1, jax.local_device_count("cpu"))) >= _INTERPRETER_THREADS:
        return None
    return (
        f"its interpreter needs {_INTERPRETER_THREADS} threads, and XLA has {threads}; "
        f"set JAX_NUM_CPU_DEVICES={_INTERPRETER_THREADS} before JAX starts"
    )


def abstract_gpu() -> tuple[str, int] | None:
    """The kind and core count of the GPU that an enclosing `use_abstract_mesh` compiles for."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None or "NVIDIA" not in device.device_kind:
        return None
    return device.device_kind, device.num_cores or 1


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation of a jaxpr, open or closed, and of the jaxprs nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def read_only(ref_type: Any) -> Any:
    """Mosaic's `RefType`. JAX 0.12 refuses inline code that may write to a kernel's input."""
    return dataclasses.replace(ref_type, write=False) if hasattr(ref_type, "write") else ref_type
