"""Checks a plan against an op's arrays, and turns it into the `Batch` that backends read."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch import Batch
from recurrent_jax.ops.checks import FLOATS, INTEGERS, Shapes
from recurrent_jax.plans.metadata import integer, is_traced
from recurrent_jax.plans.plan import Plan

Layer: TypeAlias = int | Array | None


class Binding:
    """One call's use of a plan. `shapes` knows the plan's `tokens` and `page_size`."""

    def __init__(self, plan: Plan, layer: Layer = None, *, decode: bool = False) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a Plan from plan_batch, got {type(plan).__name__}")
        self._plan, self._layer = plan, layer
        self.capacity = capacity = plan.capacity
        longest = min(capacity.tokens, capacity.tokens_per_request or capacity.tokens)
        if decode and longest > 1:
            raise ValueError(
                "plan: a decode op needs capacity.tokens_per_request=1, got "
                f"{capacity.tokens_per_request}; the prefill op takes any lengths"
            )
        self.batch = Batch(jnp.asarray(plan._table), longest=longest)
        self.shapes = Shapes()
        self.shapes.fix("tokens", capacity.tokens, "plan.capacity.tokens")

    def pool(self, name: str, pool: Any, dims: str) -> Array:
        """A pool of `[slots, *dims]`, or a stack of them, as one run of slots."""
        if self.capacity.slots is None:
            raise ValueError(f"plan has no slots, which {name} needs: give plan_batch `slots`")
        return self._stack(name, pool, "slots", dims, self.capacity.slots, FLOATS)

    def cache(self, name: str, cache: Any, dims: str, dtypes: Sequence[Any]) -> Array:
        """A cache of `[pages, page_size, *dims]`, or a stack of them, as one run of rows."""
        pages, page_size = self.capacity.pages, self.capacity.page_size
        if pages is None or page_size is None:
            raise ValueError(f"plan has no pages, which {name} needs: give plan_batch `page_table`")
        self.shapes.fix("page_size", page_size, "plan.capacity.page_size")
        array = self._stack(name, cache, "pages", f"page_size {dims}", pages, dtypes)
        rows = integer(f"the number of tokens in {name}", math.prod(array.shape[:2]), 1, 2**31 - 1)
        table = jnp.asarray(self._plan._page_table)
        self.batch = dataclasses.replace(self.batch, page_table=table, page_size=page_size)
        return array.reshape(rows, *array.shape[2:])

    def _stack(
        self, name: str, value: Any, unit: str, dims: str, needed: int, dtypes: Sequence[Any]
    ) -> Array:
        stacked = self._layer is not None
        if not stacked and getattr(value, "ndim", 0) == len(dims.split()) + 2:
            raise ValueError(f"{name} of shape {value.shape} is a stack, so layer must be given")
        array = self.shapes.array(name, value, f"{'layers ' * stacked}{unit} {dims}", dtypes)
        size, layers = self.shapes[unit], self.shapes["layers"] if stacked else 1
        if size < needed:
            raise ValueError(f"{name} has {size} {unit}, but plan.capacity.{unit} is {needed}")
        index = self._layer_index(layers) if stacked else None
        self.batch = dataclasses.replace(self.batch, layer=index, layers=layers, per_layer=size)
        return array.reshape(layers * size, *array.shape[1 + stacked :])

    def _layer_index(self, layers: int) -> Array:
        layer = self._layer
        if getattr(layer, "ndim", None) is not None:
            index = Shapes().array("layer", layer, "", INTEGERS)
            if is_traced(layer):
                return as_int32(index).reshape(1)
            layer = int(layer)  # type: ignore[arg-type]
        return jnp.array([integer("layer", layer, 0, layers - 1)], jnp.int32)


def as_int32(index: Array) -> Array:
    """Narrows indices so that one out of range stays out of range."""
    if jnp.iinfo(index.dtype).max > 2**31:
        index = jnp.clip(index, max(jnp.iinfo(index.dtype).min, -1), 2**31 - 1)
    return index.astype(jnp.int32)
