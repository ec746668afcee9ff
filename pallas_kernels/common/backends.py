"""How a family describes its kernels to the dispatcher, in its `backends.py`.

Every function here takes a call's pytrees of arrays by position, and its options by keyword.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

Implementation: TypeAlias = Callable[..., Any]
Obstacle: TypeAlias = Callable[..., str | None]  # It says why kernels cannot take a call, if so.


def _keep_nothing(run: Implementation, *arrays: Any, **options: Any) -> tuple[Any, None]:
    return run(*arrays, **options), None


class Backward(NamedTuple):
    """The kernels of an op's vector-Jacobian product.

    Attributes:
        run: (arrays, kept, the results' cotangents, **options) → the arrays' cotangents, with None
            for integers. A parameter's is in float32, and has a leading axis to sum over: that of
            the `RowSums` which packed kernels take as `sums`.
        obstacle: The limits that these kernels add to those of the forward ones.
        forward: (`Kernels.run`, *arrays, **options) → (results, kept), where `kept` is what `run`
            needs beside the arrays.
    """

    run: Implementation
    obstacle: Obstacle = lambda *_, **__: None
    forward: Implementation = _keep_nothing


class Kernels(NamedTuple):
    """One op on one kernel backend.

    Attributes:
        run: Launches the kernels. It imports Mosaic or Triton, if it needs them, only when called.
        obstacle: Their limits on shapes, dtypes and options. The dispatcher checks the device.
        is_preferred: Whether they measured faster than the backends listed after them.
        backward: Without it, the op is differentiated through its formula in `jax.numpy`.
    """

    run: Implementation
    obstacle: Obstacle = lambda *_, **__: None
    is_preferred: Callable[..., bool] = lambda *_, **__: True
    backward: Backward | None = None


# By backend: "mosaic", "pallas" or "triton". "auto" takes the first that is preferred for a call
# and can take it, and otherwise the first that can take it.
Backends: TypeAlias = Mapping[str, Kernels]
