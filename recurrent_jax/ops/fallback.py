"""What `backend="auto"` tells the user when it cannot take the fastest kernel."""

import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar

import jax

from pallas_kernels.common import versions
from pallas_kernels.common.backends import Backends, Backward, Implementation

ACCEPT = 'Keep the call within that limit, or pass backend="xla" to accept the slower path'

_Result = TypeVar("_Result")

_warned: set[str] = set()
_broken: set[str] = set()


class FallbackWarning(UserWarning):
    """On an NVIDIA GPU, a call or its derivative runs on a slower backend than it could.

    No kernel supports the call, jax-triton is not installed, or this JAX cannot build the Hopper
    kernels. The message gives the cause and the remedy.
    """


def warn_once(problem: str, remedy: str, *, key: str | None = None) -> None:
    """Warns at the caller's line, unless this `key`, or else this problem, has been reported."""
    if (key or problem) not in _warned:
        _warned.add(key or problem)
        warnings.warn(f"{problem}. {remedy}.", FallbackWarning, stacklevel=_depth_of_caller())


def unless_broken(
    name: str, on_mosaic: Callable[[], _Result], otherwise: Callable[[], _Result]
) -> _Result:
    """`on_mosaic()`; or `otherwise()`, now and from then on, if tracing the former fails.

    Mosaic GPU's interface changes between JAX's releases, and the library accepts all newer ones.
    """
    if name in _broken:
        return otherwise()
    try:
        return on_mosaic()
    except (Warning, jax.errors.JaxRuntimeError):  # Such as running out of memory.
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
    result = otherwise()  # If this fails too, Mosaic was not to blame.
    _broken.add(name)
    warn_once(
        f"JAX {jax.__version__} cannot build the 'mosaic' kernel of {name} ({cause}), so such "
        "calls run on 'pallas', which is slower",
        f"Upgrade recurrent-jax, or install JAX {versions.TESTED_JAX}",
        key="mosaic",
    )
    return result


def guarded_backward(name: str, kernels: Backends) -> Backward:
    """The backward kernels of `mosaic`, which give way to those of `pallas` if they do not build.

    A gradient's forward pass is guarded too. It is another kernel, and may be traced much later.
    """
    own, fallback = kernels["mosaic"].backward, kernels["pallas"].backward
    assert own is not None
    assert fallback is not None

    def either(name: str, *runs: Implementation) -> Implementation:
        return lambda *arrays, **options: unless_broken(
            name, *(functools.partial(run, *arrays, **options) for run in runs)
        )

    forward = either(name, kernels["mosaic"].run, kernels["pallas"].run)
    return own._replace(
        run=either(f"{name}'s gradient", own.run, fallback.run),
        forward=lambda _, *arrays, **options: own.forward(forward, *arrays, **options),
    )


def _depth_of_caller() -> int:
    """The `stacklevel`, from the function that calls this, of the first frame outside the ops.

    JAX's frames do not count either, since it calls a derivative's rule, through `contextlib`.
    """
    frames = traceback.walk_stack(sys._getframe(1))
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    inner = "recurrent_jax.ops", "jax.", "contextlib"
    return 1 + len(list(itertools.takewhile(lambda name: name.startswith(inner), modules)))
