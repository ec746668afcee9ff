"""Checks a plan against an op's arrays, and turns it into the `Batch` that backends read."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from recurrent_jax.ops.checks import FLOATS, INTEGERS, Shapes
from recurrent_jax.plans.commit import require_speculation
from recurrent_jax.plans.metadata import as_int32, integer, is_traced, window_size
from recurrent_jax.plans.plan import Plan, batch_of

Layer: TypeAlias = int | Array | None


class Stacks:
    """Checks one call's pools or caches, each of which is a stack if `layer` is given."""

    def __init__(self, shapes: Shapes, layer: Layer, *, stacked: bool = False) -> None:
        self._shapes, self._layer = shapes, layer
        self._stacked = stacked or layer is not None

    @property
    def layers(self) -> int:
        return self._shapes["layers"] if self._stacked else 1

    def merge(self, name: str, value: Any, dims: str, dtypes: Sequence[Any] = FLOATS) -> Array:
        """Checks a pool or cache, and lays its layers end to end along the first of `dims`."""
        if not self._stacked and getattr(value, "ndim", 0) == len(dims.split()) + 1:
            raise ValueError(f"{name} of shape {value.shape} is a stack, so layer must be given")
        array = self._shapes.array(name, value, "layers " * self._stacked + dims, dtypes)
        return array.reshape(-1, *array.shape[1 + self._stacked :])

    def index(self) -> Array | None:
        """Returns the layer's number as int32 `[1]`, or None if no layer was given."""
        layer: Any = self._layer
        if layer is None:
            return None
        if hasattr(layer, "ndim"):
            array = Shapes().array("layer", layer, "", INTEGERS)
            if is_traced(layer):
                return as_int32(array).reshape(1)
            layer = int(layer)
        return jnp.array([integer("layer", layer, 0, self.layers - 1)], jnp.int32)


class Binding:
    """Ties a plan to one call: it checks the call's pools and caches, and notes them in `batch`.

    `shapes` starts out knowing the plan's `tokens`.
    """

    def __init__(
        self,
        plan: Plan,
        layer: Layer = None,
        *,
        decode: bool = False,
        speculative: bool = False,
        stacked: bool = False,
        backend: object = None,
    ) -> None:
        self.batch = batch_of(plan)
        self.capacity = plan.capacity
        if decode and self.batch.longest > 1:
            raise ValueError(
                "plan: a decode op needs capacity.tokens_per_request=1, got "
                f"{plan.capacity.tokens_per_request}; the prefill op takes any lengths"
            )
        if speculative:
            require_speculation(plan)
            self.batch = self.batch.speculative
        self.shapes = Shapes(backend=backend)
        self.shapes.fix("tokens", plan.capacity.tokens, "plan.capacity.tokens")
        self._stacks = Stacks(self.shapes, layer, stacked=stacked)

    def states(self, initial_state: Any, dims: str, dtype: Any) -> Array:
        """Checks a state for each request, in place of a pool. The default is zeros of `dtype`."""
        self.shapes.fix("requests", self.capacity.requests, "plan.capacity.requests")
        self.batch = self.batch.with_own_slots()
        return self.shapes.or_zeros("initial_state", initial_state, f"requests {dims}", dtype)

    def pool(self, name: str, pool: Any, dims: str) -> Array:
        """Checks a pool of `[slots, *dims]`, or a stack, and flattens it to one axis of slots."""
        if self.capacity.slots is None:
            raise ValueError(f"plan has no slots, which {name} needs: give plan_batch `slots`")
        array = self._stacks.merge(name, pool, f"slots {dims}")
        self._place(name, "slots", self.capacity.slots)
        return array

    def cache(
        self, name: str, cache: Any, dims: str, dtypes: Sequence[Any], stride: int | None = None
    ) -> Array:
        """Checks a cache of `[pages, stride or page_size, *dims]`, or a stack, and flattens it.

        The result has one row for each token's place.
        """
        pages, page_size = self.capacity.pages, self.capacity.page_size
        if pages is None or page_size is None:
            raise ValueError(f"plan has no pages, which {name} needs: give plan_batch `page_table`")
        self.shapes.fix("page_size", page_size, "plan.capacity.page_size")
        if stride is not None:
            stride = integer("page_stride", stride, page_size)
            self.shapes.fix("page_size", stride, "page_stride")
        array = self._stacks.merge(name, cache, f"pages page_size {dims}", dtypes)
        self._place(name, "pages", pages)
        rows = integer(f"the number of tokens in {name}", math.prod(array.shape[:2]), 1, 2**31 - 1)
        self.batch = dataclasses.replace(self.batch, page_size=page_size, page_stride=stride or 0)
        return array.reshape(rows, *array.shape[2:])

    def check_window(self, window: int | None) -> None:
        """Refuses attention that reaches further back than the plan has kept the pages."""
        kept, size = window_size(self.capacity.window), window_size(window)
        if kept is not None and (size is None or size > kept):
            raise ValueError(
                f"window must be at most plan.capacity.window={kept}, since the pages behind that "
                f"may have been written again; got {window}"
            )

    def _place(self, name: str, unit: str, needed: int) -> None:
        size, stacks = self.shapes[unit], self._stacks
        if size < needed:
            raise ValueError(f"{name} has {size} {unit}, but plan.capacity.{unit} is {needed}")
        self.batch = dataclasses.replace(
            self.batch, layer=stacks.index(), layers=stacks.layers, per_layer=size
        )
