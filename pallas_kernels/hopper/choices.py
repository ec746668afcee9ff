"""Where each Hopper kernel measured faster than its op's others. Importing it needs no Mosaic."""

import importlib
from collections.abc import Callable
from typing import Any

from jax import Array

from pallas_kernels.attention.problem import Inputs
from pallas_kernels.batch import Batch
from pallas_kernels.stepwise import Operands


def lazily(module: str, name: str) -> Callable[..., Any]:
    """A function of this package, imported when it is called."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(f"{__package__}.{module}"), name)(*args, **kwargs)

    return call


def ssd_is_faster(inputs: Operands, _: Array, batch: Batch) -> bool:
    return batch.longest > 1


def delta_is_faster(inputs: Operands, _: Array, batch: Batch) -> bool:
    return batch.longest > 1


def latent_is_faster(inputs: Inputs, batch: Batch) -> bool:
    return len(inputs.q) >= 32
