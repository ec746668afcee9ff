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

HOPPER_STAGE = (
    64  # The tokens that the Hopper pipeline takes at a time, and a consumer's state rows.
)
_HOPPER_COLUMNS = 64, 128
_MAX_WINDOW = 16  # Verify and commit are unrolled, and their compile time grows steeply.


def window_obstacle(batch: Batch) -> str | None:
    if (window := batch.speculative_tokens) > _MAX_WINDOW:
        return f"speculative_tokens is {window}, and the kernel takes {_MAX_WINDOW}"
    return None


def pipeline_obstacle(values: Array, columns: int) -> str | None:
    """Says why the Hopper pipeline cannot take these values, with a state of so many columns."""
    if values.dtype != jnp.bfloat16:
        return f"it takes bfloat16, got {values.dtype}"
    if columns not in _HOPPER_COLUMNS:
        return f"it takes states of {' or '.join(map(str, _HOPPER_COLUMNS))} columns, got {columns}"
    return None


def decode_backends(load_token: LoadToken, obstacle: Obstacle) -> Backends:
    """A family's decode, from how it loads a token and from its own limits."""
    return {"pallas": Kernels(partial(decode, load_token), obstacle)}


def verify_backends(load_token: LoadToken, obstacle: Obstacle) -> Backends:
    """A family's verify, from the same."""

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
