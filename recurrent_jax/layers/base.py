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
from recurrent_jax.layers.docstrings import LAYERS
from recurrent_jax.layers.weights import Arrays, Parameters, along, project
from recurrent_jax.ops.binding import Layer as LayerIndex
from recurrent_jax.ops.checks import FLOATS, Shapes, check_array, float_dtype, one_of
from recurrent_jax.ops.dispatch import BACKENDS, Backend
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import Ints, integer
from recurrent_jax.plans.plan import Plan

Cache: TypeAlias = dict[str, Array]
# The shape of each array of a cache. A string stands for that field of the capacity.
CacheShapes: TypeAlias = dict[str, tuple[int | str, ...]]


@documented(LAYERS)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer(Config, abc.ABC):
    """A model's token mixer, from its input projections to its output projection.

    A layer holds only sizes and options, and is hashable. Weights and caches are dictionaries of
    arrays that its methods take and return, and each subclass lists its own. A matrix is
    `[inputs, outputs]`. The methods compute in the dtype of `x`.

    Attributes:
        $hidden

    Example:
        The same weights train through `dense`, and serve through `step`.

        >>> layer = rj.layers.Attention(hidden=8, heads=2, kv_heads=1, dim=4)
        >>> weights, x = layer.init_weights(jax.random.key(0)), jnp.eye(3, 8)
        >>> capacity = rj.Capacity(tokens=3, requests=1, pages=1, page_size=4, pages_per_request=1)
        >>> plan = rj.plan_batch([3], page_table=[[0]], capacity=capacity)
        >>> y, cache = jax.jit(layer.step)(weights, x, layer.init_cache(capacity), plan)
        >>> bool(jnp.allclose(y, jax.jit(layer.dense)(weights, x[None])[0], atol=1e-5))
        True
    """

    hidden: int
    heads_axis: str | None = None

    _HEAD_FIELDS: ClassVar[tuple[str, ...]]  # The sizes that `Shards` divides.

    def init_weights(self, key: Array, *, dtype: DTypeLike = jnp.float32) -> dict[str, Array]:
        """Draws random weights to train from.

        Args:
            key: A key from `jax.random.key`.
            dtype: That of the matrices; float32 by default. The other weights are always float32.

        Returns:
            A dictionary of the arrays that the layer's class lists as its weights.
        """
        matrices, parameters = float_dtype("dtype", dtype), self._parameters()
        keys = jax.random.split(key, len(parameters))
        return {
            name: parameter.draw(own).astype(parameter.dtype(matrices))
            for own, (name, parameter) in zip(keys, parameters.items(), strict=True)
        }

    @documented(LAYERS)
    def init_cache(
        self,
        capacity: Capacity,
        *,
        layers: int | None = None,
        dtype: DTypeLike = jnp.float32,
        state_dtype: DTypeLike = jnp.float32,
    ) -> Cache:
        """Makes the empty pools or paged caches that `step` needs.

        Args:
            capacity: Gives the number of slots, or the number and size of the pages.
            $cache_options

        Returns:
            A dictionary of zeros, with the arrays that the layer's class lists as its cache.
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

    @documented(LAYERS)
    def dense(
        self, weights: Arrays, x: Float[Array, "batch time hidden"], *, backend: Backend = "auto"
    ) -> Float[Array, "batch time hidden"]:
        """Runs whole sequences from their start, with no plan or cache. It is differentiable.

        Args:
            $weights
            x: `[batch, time, hidden]`, in bfloat16, float16 or float32: the inputs.
            $backend

        Returns:
            The output, with the shape and dtype of `x`.
        """
        one_of("backend", backend, BACKENDS)  # Some dense calls use no op.
        return self._dense(*self._checked(Shapes(), weights, x, "batch time"), backend)

    @documented(LAYERS)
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
        """$step

        Args:
            $step_arrays
            $layer
            $backend

        Returns:
            $step_result
        """
        weights, x = self._checked_step(weights, x, cache, plan)
        return self._step(weights, x, cache, plan, layer, backend)

    @documented(LAYERS)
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
        """$verify

        Args:
            $step_arrays
            $mixed
            $layer
            $backend

        Returns:
            $verify_result
        """
        return *self.step(weights, x, cache, plan, layer=layer, backend=backend), {}

    @documented(LAYERS)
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
        """Moves each speculative request's states past its accepted tokens.

        Args:
            records: From `verify`. For a stack of caches they are stacked, as `lax.scan` returns
                them, unless `layer` is given.
            cache: The cache that `verify` returned. Donate it to update it in place.
            plan: The plan that `verify` took.
            $accepted
            layer: An integer, which may be traced: the one layer of a stack to commit. By default
                every layer is committed.
            $backend

        Returns:
            The cache. An attention layer's is unchanged.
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
        """Returns the widths of the parts of each matrix that holds several projections."""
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
        """Checks a step's arguments, except for the cache's shapes, which the ops check."""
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
