"""The interface of every layer, and the checks of its arguments."""

import abc
import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from recurrent_jax.layers.config import Config
from recurrent_jax.layers.docstrings import LAYERS
from recurrent_jax.layers.forks import Moves, checked_moves, copy_entries
from recurrent_jax.layers.splitting import tie_copies
from recurrent_jax.layers.weights import Arrays, Parameters, along, project
from recurrent_jax.ops.binding import Layer as LayerIndex
from recurrent_jax.ops.checks import FLOATS, FP8, INTEGERS, Shapes, check_array, float_dtype, one_of
from recurrent_jax.ops.dispatch import BACKENDS, Backend
from recurrent_jax.ops.explicit import in_auto_mode, off_batch_axes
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

    A layer of your own is a frozen dataclass that implements `parameters`, `cache_shapes`,
    `mix_dense` and `mix_step`. For `Shards`, its class attribute `head_fields` names the field that
    counts its heads, and then any that counts the KV heads or groups which they share.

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
    copies: int = 1

    head_fields: ClassVar[tuple[str, ...]] = ()
    _FP8_ARRAYS: ClassVar[tuple[str, ...]] = ()  # Those of the cache that may be in fp8.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.copies > 1 and self.heads_axis is None:
            raise ValueError(f"{self._name('copies')} needs a heads_axis; Shards sets both")

    def init_weights(self, key: Array, *, dtype: DTypeLike = jnp.float32) -> dict[str, Array]:
        """Draws random weights to train from.

        Args:
            key: A key from `jax.random.key`.
            dtype: That of the matrices; float32 by default. The other weights are always float32.

        Returns:
            A dictionary of the arrays that the layer's class lists as its weights.
        """
        matrices, parameters = float_dtype("dtype", dtype), self.parameters()
        keys = jax.random.split(key, len(parameters))
        return {
            name: parameter._draw(own).astype(parameter._dtype(matrices))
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
        is_fp8 = dtype == FP8
        if is_fp8 and not self._FP8_ARRAYS:
            raise TypeError(f"dtype is {FP8}, which only Attention and MLA caches can hold")
        rows = jnp.bfloat16 if is_fp8 else float_dtype("dtype", dtype)
        dtypes = dict.fromkeys(self._FP8_ARRAYS if is_fp8 else (), FP8)
        dtypes["state"] = float_dtype("state_dtype", state_dtype)

        def size(dim: int | str) -> int:
            if isinstance(dim, str) and getattr(capacity, dim) is None:
                raise ValueError(f"capacity.{dim} must be set for a {type(self).__name__} cache")
            return getattr(capacity, dim) if isinstance(dim, str) else dim

        return {
            name: jnp.zeros((*stack, *map(size, dims)), dtypes.get(name, rows))
            for name, dims in self.cache_shapes().items()
        }

    @documented(LAYERS)
    def dense(
        self,
        weights: Arrays,
        x: Float[Array, "batch time hidden"],
        *,
        segment_ids: Int[Array, "batch time"] | None = None,
        backend: Backend = "auto",
    ) -> Float[Array, "batch time hidden"]:
        """Runs whole sequences from their start, with no plan or cache. It is differentiable.

        Args:
            $weights
            x: `[batch, time, hidden]`, in bfloat16, float16 or float32: the inputs.
            $segment_ids
                Positions restart in each.
            $backend

        Returns:
            The output, with the shape and dtype of `x`.
        """
        one_of("backend", backend, BACKENDS)  # Some dense calls use no op.
        shapes = Shapes(on_mesh=True)
        weights, x = self._checked(shapes, weights, x, "batch time")
        if segment_ids is not None:
            segment_ids = shapes.array("segment_ids", segment_ids, "batch time", INTEGERS)
        weights = off_batch_axes(weights, x)
        weights = tie_copies(self, weights) if self.copies > 1 else weights

        def mix(weights: Arrays, x: Array, segment_ids: Array | None) -> Array:
            return self.mix_dense(weights, x, segment_ids, backend)

        y: Array = in_auto_mode(mix, jax.typeof(x).sharding.spec, weights, x, segment_ids)
        return y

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
        has_slots = any(dims[0] == "slots" for dims in self.cache_shapes().values())
        if has_slots and plan.capacity.speculative_tokens:
            raise ValueError(
                "plan may hold speculative requests (capacity.speculative_tokens), which step "
                "would skip: call verify and then commit, which a layer with slots must implement"
            )
        return self.mix_step(weights, x, cache, plan, layer, backend)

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

    def fork(
        self,
        cache: Cache,
        *,
        slots: Moves | None = None,
        pages: Moves | None = None,
        conv_pages: Moves | None = None,
    ) -> Cache:
        """Copies slots and pages within the cache, so that another request can go on from them.

        All sources are read before any target is written. A negative source or target is skipped.
        The numbers may be traced; then a target past the cache is skipped too, and one gets NaN if
        its source is past the cache or it has two.

        Args:
            cache: The dictionary of arrays from `init_cache`. In a stack, every layer is copied.
                Donate it to update it in place.
            slots, pages, conv_pages: A pair `(sources, targets)` of equally many integers. None by
                default. Each kind that this layer's cache has is needed, and the others are unused,
                so that all layers of a hybrid model take the same arguments.

        Returns:
            The cache.
        """
        given = {"slots": slots, "pages": pages, "conv_pages": conv_pages}
        shapes = self.cache_shapes()
        self._check_names("cache", cache, shapes)
        forked = {}
        for name, dims in shapes.items():
            check_array(f"cache[{name!r}]", cache[name], (*FLOATS, FP8))
            array, kind = jnp.asarray(cache[name]), str(dims[0])
            if array.ndim - len(dims) not in (0, 1):
                raise ValueError(f"cache[{name!r}] must have shape {list(dims)}, got {array.shape}")
            if any(jax.typeof(array).sharding.spec):
                raise ValueError(
                    f"cache[{name!r}] is split over a mesh: call fork in jax.shard_map"
                )
            if given.get(kind) is None:
                raise ValueError(f"{kind} must be given for this cache; ([], []) copies none")
            moves = checked_moves(kind, given[kind], array.shape[-len(dims)])
            forked[name] = copy_entries(array, *moves, stacked=array.ndim > len(dims))
        return forked

    @abc.abstractmethod
    def parameters(self) -> Parameters:
        """Declares the weights, as a dictionary of a `Parameter` for each name."""

    @abc.abstractmethod
    def cache_shapes(self) -> CacheShapes:
        """Declares the cache, as a dictionary of a shape for each name.

        A string in a shape stands for that field of the capacity, and the first is "slots", "pages"
        or "conv_pages". The array that is named "state" takes `init_cache`'s `state_dtype`.
        """

    @abc.abstractmethod
    @documented(LAYERS)
    def mix_dense(
        self, weights: Arrays, x: Array, segment_ids: Array | None, backend: Backend
    ) -> Array:
        """Computes the result of `dense`, which has checked the arguments.

        Args:
            $weights
            x: `[batch, time, hidden]`: the inputs.
            segment_ids, backend: Those of `dense`, to pass to every op. The ids may be None.
        """

    @abc.abstractmethod
    @documented(LAYERS)
    def mix_step(
        self,
        weights: Arrays,
        x: Array,
        cache: Cache,
        plan: Plan,
        layer: LayerIndex,
        backend: Backend,
    ) -> tuple[Array, Cache]:
        """Computes the results of `step`, which has checked the arguments.

        Args:
            $step_arrays
            layer, backend: The index in a stack and the backend, to pass to every op.
        """

    @documented(LAYERS)
    def project_out(self, weights: Arrays, y: Array) -> Array:
        """Applies the weight `out_proj`, and any `out_proj_bias`. It sums over `heads_axis`.

        Args:
            $weights
            y: `[..., channels]`: the outputs of this device's heads, side by side.

        Returns:
            `[..., hidden]`, in the dtype of `y`.
        """
        if self.heads_axis is None:
            return project(weights, "out_proj", y)
        y = lax.psum(project({"out_proj": weights["out_proj"]}, "out_proj", y), self.heads_axis)
        bias = weights.get("out_proj_bias")
        return y if bias is None else y + along(bias.astype(y.dtype), y)

    def _cache_scale(self, weights: Arrays, cache: Cache, name: str) -> Array | float | None:
        """Returns the scale that the ops take for one array of the cache."""
        is_fp8 = getattr(cache[name], "dtype", None) == FP8
        return weights.get(f"{name}_scale", 1.0) if is_fp8 else None

    def _checked(
        self, shapes: Shapes, weights: Arrays, x: Array, leading: str
    ) -> tuple[dict[str, Array], Array]:
        self._check_weights(weights)
        shapes.fix("hidden", self.hidden, self._name("hidden"))
        arrays = {name: jnp.asarray(array) for name, array in weights.items()}
        return arrays, shapes.array("x", x, f"{leading} hidden")

    def _check_weights(self, weights: Arrays, *, stacked: bool = False) -> None:
        parameters = self.parameters()
        self._check_names("weights", weights, parameters)
        for name, parameter in parameters.items():
            check_array(f"weights[{name!r}]", weights[name], FLOATS)
            if (given := weights[name].shape)[stacked:] != (shape := parameter.shape):
                wanted = f"be a stack of shape {shape}" if stacked else f"have shape {shape}"
                hint = "; pass one layer's, not the stack" * (given[1:] == shape)
                raise ValueError(f"weights[{name!r}] must {wanted}, got {given}{hint}")

    def _checked_step(
        self, weights: Arrays, x: Array, cache: Cache, plan: Plan
    ) -> tuple[Arrays, Array]:
        """Checks a step's arguments, except for the cache's shapes, which the ops check."""
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a Plan from plan_batch, got {type(plan).__name__}")
        self._check_names("cache", cache, self.cache_shapes())
        shapes = Shapes()
        shapes.fix("tokens", plan.capacity.tokens, "plan.capacity.tokens")
        weights, x = self._checked(shapes, weights, x, "tokens")
        for name, dims in self.cache_shapes().items():
            is_wide = getattr(cache[name], "dtype", None) == jnp.float32
            if dims[0] == "pages" and is_wide and x.dtype != jnp.float32:
                warnings.warn(
                    f"This {type(self).__name__}'s cache is float32 and x is {x.dtype}, which "
                    "doubles the cache's memory and rules out the Hopper kernels. Pass "
                    f"dtype=jnp.{x.dtype} to init_cache.",
                    stacklevel=3,
                )
                break
        return weights, x

    def _check_names(self, what: str, given: Any, expected: Collection[str]) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"{what} must be a dictionary, got {type(given).__name__}")
        wrong = {"missing": set(expected) - set(given), "unexpected": set(given) - set(expected)}
        if found := [f"{how} {sorted(names)}" for how, names in wrong.items() if names]:
            raise ValueError(f"wrong {what} for this {type(self).__name__}: {', '.join(found)}")
