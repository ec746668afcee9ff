"""The backends of the ops that all recurrences share: their limits, and when each is preferred."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.backends import Backends, Kernels, Obstacle
from pallas_kernels.recurrence.commit import commit
from pallas_kernels.recurrence.decode import decode
from pallas_kernels.recurrence.export import ExportInputs, ExportSizes, export
from pallas_kernels.recurrence.step import LoadToken
from pallas_kernels.recurrence.verify import verify

# The Hopper pipeline takes this many tokens at a time, and a consumer holds as many rows of a
# state.
HOPPER_STAGE = 64
_MAX_WINDOW = 16  # In tokens. Commit, and the convolution's verify, are unrolled over them.


def window_obstacle(batch: Batch) -> str | None:
    """Says why the kernels cannot take the batch's speculative window, if they cannot."""
    if (window := batch.speculative_tokens) > _MAX_WINDOW:
        return f"speculative_tokens is {window}, and the kernel takes {_MAX_WINDOW}"
    return None


def pipeline_obstacle(values: Array, columns: int, widths: tuple[int, ...]) -> str | None:
    """Says why the Hopper pipeline cannot take these values, with a state of so many columns.

    `widths` are the columns that the family's part in it takes.
    """
    if values.dtype != jnp.bfloat16:
        return f"it takes bfloat16, got {values.dtype}"
    if columns not in widths:
        return f"it takes states of {' or '.join(map(str, widths))} columns, got {columns}"
    return None


def decode_backends(load_token: LoadToken, obstacle: Obstacle) -> Backends:
    """Lists a family's decode backends, given how it loads a token and its own limits."""
    return {"pallas": Kernels(partial(decode, load_token), obstacle)}


def verify_backends(load_token: LoadToken, obstacle: Obstacle) -> Backends:
    """Lists a family's verify backends, which add a limit on the window to its own."""

    def limits(inputs: Any, pool: Array, batch: Batch, **options: Any) -> str | None:
        return obstacle(inputs, pool, batch, **options) or window_obstacle(batch)

    return {"pallas": Kernels(partial(verify, load_token), limits)}


def _triton_export(inputs: ExportInputs, *pools: Array, sizes: ExportSizes) -> tuple[Array, Array]:
    from pallas_kernels.recurrence import export_triton

    return export_triton.export(inputs, *pools, sizes=sizes)


COMMIT: Backends = {
    "pallas": Kernels(commit, lambda _states, _windows, batch, _accepted: window_obstacle(batch))
}
EXPORT: Backends = {"pallas": Kernels(export), "triton": Kernels(_triton_export)}
