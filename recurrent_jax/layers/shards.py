"""A layer on a mesh, with its heads or its requests split over devices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from recurrent_jax.layers.base import Cache, Layer
from recurrent_jax.layers.docstrings import LAYERS
from recurrent_jax.layers.weights import Arrays
from recurrent_jax.ops.checks import flag
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.docstrings import documented


class Shards:
    """Splits a layer over a mesh: it gives `jax.shard_map` each device's layer, and the specs.

    Args:
        layer: The whole layer.
        mesh: The `jax.sharding.Mesh` to run on.
        heads: The mesh axis that splits the heads. Its size must divide their number, and that of
            the groups, key heads or KV heads. By default they are not split.
        requests: The mesh axis that splits the batch. Each shard has its own slots, pages and plan.
            By default it is not split.

    Attributes:
        local: The layer to call inside `shard_map`. It sums its output over the `heads` axis.
    """

    def __init__(
        self, layer: Layer, mesh: Mesh, *, heads: str | None = None, requests: str | None = None
    ) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"layer must be a Layer, got {type(layer).__name__}")
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
        if layer.heads_axis is not None:
            raise ValueError(f"layer is already a shard along {layer.heads_axis!r}")
        for name, axis in (("heads", heads), ("requests", requests)):
            if axis is not None and axis not in mesh.axis_names:
                raise ValueError(f"{name} must be one of the axes {mesh.axis_names}, got {axis!r}")
        if heads is not None and heads == requests:
            raise ValueError(f"heads and requests must be different axes, got {heads!r} for both")
        self._whole, self._mesh, self._heads, self._requests = layer, mesh, heads, requests
        self._count = 1 if heads is None else mesh.shape[heads]
        self._fused = {} if heads is None else layer._fused_widths()
        sizes: dict[str, Any] = {}
        for field in layer._HEAD_FIELDS:
            sizes[field], rest = divmod(getattr(layer, field), self._count)
            if rest:
                raise ValueError(
                    f"{layer._name(field)} is {getattr(layer, field)}, which the {self._count} "
                    f"devices along {heads!r} do not divide"
                )
        self.local = dataclasses.replace(layer, **sizes, heads_axis=heads)
        # The dimensions to split are those that grow with the heads, even on a lone device.
        doubled: dict[str, Any] = {field: 2 * size for field, size in sizes.items()}
        self._wider = dataclasses.replace(self.local, **doubled)

    @documented(LAYERS)
    def weight_specs(self, *, stacked: bool = False) -> dict[str, PartitionSpec]:
        """Gives the `shard_map` specs of the weights that `place` returns.

        Args:
            $stacked

        Returns:
            A `PartitionSpec` for each weight's name.
        """
        wider, stack = self._wider._parameters(), [None] * flag("stacked", stacked)
        return {
            name: PartitionSpec(*stack, None, self._heads, None)
            if name in self._fused
            else PartitionSpec(*stack, *map(self._axis, wider[name].shape, own.shape))
            for name, own in self.local._parameters().items()
        }

    @documented(LAYERS)
    def cache_specs(self, *, stacked: bool = False) -> dict[str, PartitionSpec]:
        """Gives the `shard_map` specs of the cache that `init_cache` returns.

        Args:
            $stacked

        Returns:
            A `PartitionSpec` for the name of each array of the cache.
        """
        wider, stack = self._wider._cache_shapes(), [None] * flag("stacked", stacked)
        return {
            name: PartitionSpec(*stack, self._requests, *map(self._axis, wider[name][1:], own[1:]))
            for name, own in self.local._cache_shapes().items()
        }

    @documented(LAYERS)
    def place(self, weights: Arrays, *, stacked: bool = False) -> dict[str, Array]:
        """Puts the whole layer's weights on the mesh.

        Args:
            weights: The whole layer's dictionary of arrays.
            $stacked

        Returns:
            The sharded weights. A projection that fuses several, as Inkling's does, becomes
            `[hidden, shards, columns]`.
        """
        self._whole._check_weights(weights, stacked=flag("stacked", stacked))
        placed = {}
        for name, spec in self.weight_specs(stacked=stacked).items():
            array: Any = weights[name]
            if name in self._fused:
                parts = jnp.split(array, np.cumsum(self._fused[name][:-1]), axis=-1)
                array = jnp.concatenate(
                    [x.reshape(*x.shape[:-1], self._count, -1) for x in parts], axis=-1
                )
            placed[name] = jax.device_put(array, NamedSharding(self._mesh, spec))
        return placed

    @documented(LAYERS)
    def collect(self, weights: Arrays, *, stacked: bool = False) -> dict[str, Array]:
        """Undoes `place`, for instance to save the weights.

        Args:
            weights: A dictionary from `place`, or its gradients.
            $stacked

        Returns:
            The arrays in the whole layer's layout. Every device holds the whole of each.
        """
        self._whole._check_names("weights", weights, self._whole._parameters())
        whole = jax.device_put(dict(weights), NamedSharding(self._mesh, PartitionSpec()))
        for name, widths in self._fused.items():
            if whole[name].shape[-2:] != (own := (self._count, sum(widths) // self._count)):
                raise ValueError(
                    f"weights[{name!r}] must come from place, with a shape that ends in {own}; "
                    f"got {whole[name].shape}"
                )
            parts = jnp.split(whole[name], np.cumsum(widths[:-1]) // self._count, axis=-1)
            whole[name] = jnp.concatenate([x.reshape(*x.shape[:-2], -1) for x in parts], axis=-1)
        self._whole._check_weights(whole, stacked=flag("stacked", stacked))
        return dict(whole)

    @documented(LAYERS)
    def init_cache(
        self,
        capacity: Capacity,
        *,
        layers: int | None = None,
        dtype: DTypeLike = jnp.float32,
        state_dtype: DTypeLike = jnp.float32,
    ) -> Cache:
        """Makes the layer's empty cache on the mesh, with each device making its own part.

        Args:
            capacity: That of one shard of the requests. It gives the number of slots, or the number
                and size of the pages.
            $cache_options

        Returns:
            A dictionary of zeros, sharded as `cache_specs` says.
        """
        make = jax.shard_map(
            lambda: self.local.init_cache(
                capacity, layers=layers, dtype=dtype, state_dtype=state_dtype
            ),
            mesh=self._mesh,
            in_specs=(),
            out_specs=self.cache_specs(stacked=layers is not None),
        )
        return dict(jax.jit(make)())

    def _axis(self, wider: int | str, own: int | str) -> str | None:
        return None if wider == own else self._heads
