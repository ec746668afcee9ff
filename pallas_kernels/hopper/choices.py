"""Where each Hopper kernel measured faster than its op's others. Importing it needs no Mosaic."""

import importlib
import math
from collections.abc import Callable
from typing import Any

from jax import Array

from pallas_kernels.attention.problem import Inputs, Mask
from pallas_kernels.batch import Batch
from pallas_kernels.delta.inputs import Rule
from pallas_kernels.delta.precision import is_always_wide
from pallas_kernels.device import current_device
from pallas_kernels.stepwise import Operands

PROGRAM_RANK = 512  # The columns of a latent that one program holds.
_TILE, _LONG_TOKENS, _MOST_KEYS, _LEAST_SHARE = 64, 1024, 8192, 0.42


def lazily(module: str, name: str) -> Callable[..., Any]:
    """A function of this package, imported when it is called."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(f"{__package__}.{module}"), name)(*args, **kwargs)

    return call


def ssd_is_faster(inputs: Operands, _: Array, batch: Batch, **__: Any) -> bool:
    """Within one chunk, its three roles have nothing to overlap."""
    return batch.longest > 1 and len(inputs.values) > _TILE


def delta_is_faster(inputs: Any, _: Array, batch: Batch, *, rule: Rule) -> bool:
    """A core prepares only what it scans. With a gate by channel, that is most of the work, so a
    few heads of long requests are better spread over all the cores."""
    tokens, heads, value_dim = inputs.v.shape
    is_narrow = batch.requests * heads * value_dim // _TILE <= current_device().cores // 4
    is_long = tokens >= _LONG_TOKENS * batch.requests
    is_spread = inputs.per_channel and is_narrow and is_long
    return batch.longest > 1 and not is_spread and not is_always_wide(inputs, rule)


def latent_is_faster(inputs: Inputs, batch: Batch, *, mask: Mask, **_: Any) -> bool:
    """It never splits a token's keys. So it needs many tokens, and no decode may be very long."""
    tokens, heads, _width = inputs.q.shape
    programs = tokens * math.ceil(heads / _TILE) * math.ceil(inputs.v_dim / PROGRAM_RANK)
    keys = mask.span(1, batch.pages_per_request * batch.page_size)
    is_even = batch.longest > 1 or keys <= _MOST_KEYS
    return is_even and programs >= _LEAST_SHARE * current_device().cores
