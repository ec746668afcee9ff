"""The interface of every layer, and the checks of its arguments."""

import abc
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from recurrent_jax.layers.config import Config
from recurrent_jax.layers.weights import Arrays, Parameters, along, project
from recurrent_jax.ops.binding import Layer as LayerIndex
from recurrent_jax.ops.checks import FLOATS, Shapes, check_array, float_dtype, one_of
from recurrent_jax.ops.dispatch import BACKENDS, Backend
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.metadata import Ints, integer
from recurrent_jax.plans.plan import Plan

Cache: TypeAlias = dict[str, Array]
# The shape of each array of a cache. A string stands for that field of the capacity.
CacheShapes: TypeAlias = dict[str, tuple[int | str, ...]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer(Config, abc.ABC):
    """A token mixer, from its input projections to its output projection.

    It holds only sizes and options, and is hashable. Weights and caches are dictionaries of arrays
    that its methods take and return. They compute in the dtype of `x`.

    Attributes:
        hidden: The channels of its input and output.
        heads_axis: Set by `Shards`: the mesh axis along which other devices hold the other heads.
    """

    hidden: int
    heads_axis: str | None = None

    _HEAD_FIELDS: ClassVar[tuple[str, ...]]  # The sizes that `Shards` divides.

    def init_weights(self, key: Array, *, dtype: DTypeLike = jnp.float32) -> dict[str, Array]:
        """Random weights to train from. Matrices take `dtype`, and the rest are float32."""
        matrices, parameters = float_dtype("dtype", dtype), self._parameters()
        keys = jax.random.split(key, len(parameters))
        return {
            name: parameter.draw(own).astype(parameter.dtype(matrices))
            for own, (name, parameter) in zip(keys, parameters.items(), strict=True)
        }

    def init_cache(
        self,
        capacity: Capacity,
        *,
        layers: int | None = None,
        dtype: DTypeLike = jnp.float32,
        state_dtype: DTypeLike = jnp.float32,
    ) -> Cache:
        """Empty pools and pages for plans of this capacity.

        Args:
            layers: Makes a stack for so many layers, which the other methods index by `layer`.
            dtype: That of keys, values and conv histories; usually that of `x`.
            state_dtype: That of a recurrent state.
        """
        if not isinstance(capacity, Capacity):
            raise TypeError(f"capacity must be a Capacity, got {type(capacity).__name__}")
        stack = () if layers is None else (integer("layers", layers, 1),)
        rows, states = float_dtype("dtype", dtype), float_dtype("state_dtype", state_dtype)

        def size(dim: int | str) -> int:
            if isinstance(dim, str) and getattr(capacity, dim) is None:
                raise ValueError(f"capacity.{dim} must be set for a {type(self).__name__} cache")
            return getattr(capacity, dim) if isinstance(dim, str) else dim

        return {
            name: jnp.zeros((*stack, *map(size, dims)), states if name == "state" else rows)
            for name, dims in self._cache_shapes().items()
        }

    def dense(
        self, weights: Arrays, x: Float[Array, "batch time hidden"], *, backend: Backend = "auto"
    ) -> Float[Array, "batch time hidden"]:
        """Whole sequences from their first token, with no plan or cache. It is differentiable."""
        one_of("backend", backend, BACKENDS)  # Some dense calls use no op.
        return self._dense(*self._checked(Shapes(), weights, x, "batch time"), backend)

    def step(
        self,
        weights: Arrays,
        x: Float[Array, "tokens hidden"],
        cache: Cache,
        plan: Plan,
        *,
        layer: LayerIndex = None,
        backend: Backend = "auto",
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        """A prefill, decode or mixed batch. A capacity with `tokens_per_request=1` decodes faster.

        Args:
            weights: This layer's alone, even if the cache is a stack.
            cache: Donate it to update it in place.
            layer: Which cache to use, if it is a stack. It may be traced.

        Returns:
            The output, whose padding rows mean nothing, and the cache.
        """
        weights, x = self._checked_step(weights, x, cache, plan)
        return self._step(weights, x, cache, plan, layer, backend)

    def verify(
        self,
        weights: Arrays,
        x: Float[Array, "tokens hidden"],
        cache: Cache,
        plan: Plan,
        *,
        mixed: bool = True,
        layer: LayerIndex = None,
        backend: Backend = "auto",
    ) -> tuple[Float[Array, "tokens hidden"], Cache, Any]:
        """`step` for a plan with speculative requests, whose states then wait for `commit`.

        The batch's other requests move on at once, as in `step`, so call it once for each step.

        Args:
            mixed: Whether the batch may also hold other requests. False spares a recurrent layer
                its prefill kernels, and gives any such request NaN.

        Returns:
            The output, the cache, and a pytree of records for `commit`. An attention layer needs
            none, since the next step overwrites rejected keys.
        """
        return *self.step(weights, x, cache, plan, layer=layer, backend=backend), {}

    def commit(
        self,
        records: Any,
        cache: Cache,
        plan: Plan,
        accepted: Ints,
        *,
        layer: LayerIndex = None,
        backend: Backend = "auto",
    ) -> Cache:
        """Moves each speculative request past its accepted tokens, as `recoverssm_commit` does.

        Args:
            records: From `verify`. For a stack of caches they are stacked, as `lax.scan` returns
                them, unless `layer` is given.
            accepted: Each request's accepted drafts + 1.
        """
        self._check_names("records", records, ())
        return cache

    @abc.abstractmethod
    def _parameters(self) -> Parameters: ...

    @abc.abstractmethod
    def _cache_shapes(self) -> CacheShapes: ...

    @abc.abstractmethod
    def _dense(self, weights: Arrays, x: Array, backend: Backend) -> Array: ...

    @abc.abstractmethod
    def _step(
        self,
        weights: Arrays,
        x: Array,
        cache: Cache,
        plan: Plan,
        layer: LayerIndex,
        backend: Backend,
    ) -> tuple[Array, Cache]: ...

    def _fused_widths(self) -> dict[str, tuple[int, ...]]:
        """The parts of each matrix whose columns hold several projections side by side."""
        return {}

    def _project_out(self, weights: Arrays, y: Array) -> Array:
        if self.heads_axis is None:
            return project(weights, "out_proj", y)
        y = lax.psum(project({"out_proj": weights["out_proj"]}, "out_proj", y), self.heads_axis)
        bias = weights.get("out_proj_bias")
        return y if bias is None else y + along(bias.astype(y.dtype), y)

    def _checked(
        self, shapes: Shapes, weights: Arrays, x: Array, leading: str
    ) -> tuple[Arrays, Array]:
        self._check_weights(weights)
        shapes.fix("hidden", self.hidden, self._name("hidden"))
        arrays = {name: jnp.asarray(array) for name, array in weights.items()}
        return arrays, shapes.array("x", x, f"{leading} hidden")

    def _check_weights(self, weights: Arrays, *, stacked: bool = False) -> None:
        parameters = self._parameters()
        self._check_names("weights", weights, parameters)
        for name, (_, shape) in parameters.items():
            check_array(f"weights[{name!r}]", weights[name], FLOATS)
            if (given := weights[name].shape)[stacked:] != shape:
                wanted = f"be a stack of shape {shape}" if stacked else f"have shape {shape}"
                hint = "; pass one layer's, not the stack" * (given[1:] == shape)
                raise ValueError(f"weights[{name!r}] must {wanted}, got {given}{hint}")

    def _checked_step(
        self, weights: Arrays, x: Array, cache: Cache, plan: Plan
    ) -> tuple[Arrays, Array]:
        """The ops check the shapes of the cache."""
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a Plan from plan_batch, got {type(plan).__name__}")
        self._check_names("cache", cache, self._cache_shapes())
        shapes = Shapes()
        shapes.fix("tokens", plan.capacity.tokens, "plan.capacity.tokens")
        return self._checked(shapes, weights, x, "tokens")

    def _check_names(self, what: str, given: Any, expected: Collection[str]) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"{what} must be a dictionary, got {type(given).__name__}")
        wrong = {"missing": set(expected) - set(given), "unexpected": set(given) - set(expected)}
        if found := [f"{how} {sorted(names)}" for how, names in wrong.items() if names]:
            raise ValueError(f"wrong {what} for this {type(self).__name__}: {', '.join(found)}")
