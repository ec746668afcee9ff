"""Everything that depends on the version of JAX, or on an optional package."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

# This is both the newest JAX that has run the Hopper kernels on a GPU, and the oldest that can.
TESTED_JAX = "0.11.2"
INSTALL = (
    "Install recurrent-jax with its `cuda` extra, or `cuda12` for an older driver; "
    "or run `pip install jax-triton`"
)

_TESTED_JAX = tuple(map(int, TESTED_JAX.split(".")))
_INTERPRETER_THREADS = 4


@functools.cache
def triton_failure() -> str | None:
    """Says why Triton kernels cannot be compiled with this installation, or None if they can."""
    try:
        importlib.import_module("jax_triton")
    except Exception as error:  # It uses JAX's private modules, so a newer JAX may break it anyhow.
        return f"jax-triton cannot be imported: {error}"
    return None


def mosaic_failure() -> str | None:
    """Says why this JAX is too old for the Hopper kernels, if it is."""
    if jax.__version_info__ < _TESTED_JAX:
        return f"it needs JAX {TESTED_JAX} or newer, and this is {jax.__version__}"
    return None


def is_untested_jax() -> bool:
    return jax.__version_info__ > _TESTED_JAX


def mosaic_interpreter_failure() -> str | None:
    """Says why Mosaic's interpreter cannot run here, if it cannot.

    Each warpgroup blocks one of XLA's threads, of which there is one for each CPU core or device.
    With too few, the interpreter would wait for ever.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (threads := max(cores or 1, jax.local_device_count("cpu"))) >= _INTERPRETER_THREADS:
        return None
    return (
        f"its interpreter needs {_INTERPRETER_THREADS} threads, and XLA has {threads}; "
        f"set JAX_NUM_CPU_DEVICES={_INTERPRETER_THREADS} before JAX starts"
    )


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Yields every equation of a jaxpr, open or closed, and of the jaxprs nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def read_only(ref_type: Any) -> Any:
    """Marks a Mosaic `RefType` as unwritten: JAX 0.12 refuses inline code that may write inputs."""
    return dataclasses.replace(ref_type, write=False) if hasattr(ref_type, "write") else ref_type
