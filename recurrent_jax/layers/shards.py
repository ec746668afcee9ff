"""A layer on a mesh, with its heads or its requests split over devices."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from recurrent_jax.layers.base import Cache, Layer
from recurrent_jax.layers.docstrings import LAYERS
from recurrent_jax.layers.splitting import doubled, splits
from recurrent_jax.layers.weights import Arrays
from recurrent_jax.ops.checks import flag
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.docstrings import documented


class Shards:
    """Splits a layer over a mesh: it gives `jax.shard_map` each device's layer, and the specs.

    Args:
        layer: The whole layer.
        mesh: The `jax.sharding.Mesh` to run on.
        heads: The mesh axis that splits the heads. Its size must divide their number. It must also
            divide that of the groups, key heads or KV heads, or be a multiple of it: then each is
            copied to the devices whose heads share it. By default the heads are not split.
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
        self.local = _local_layer(layer, heads, self._count)
        whole, own = layer.parameters(), self.local.parameters()
        self._by_shard = {name for name, x in own.items() if len(x.shape) > len(whole[name].shape)}
        self._splits = {} if heads is None else splits(self.local)

    @documented(LAYERS)
    def weight_specs(self, *, stacked: bool = False) -> dict[str, PartitionSpec]:
        """Gives the `shard_map` specs of the weights that `place` returns.

        Args:
            $stacked

        Returns:
            A `PartitionSpec` for each weight's name.
        """
        stack, specs = [None] * flag("stacked", stacked), {}
        for name, parameter in self.local.parameters().items():
            axes: list[str | None] = [None] * len(parameter.shape)
            if split := self._splits.get(name):
                axes[split.axis - (name in self._by_shard)] = self._heads
            specs[name] = PartitionSpec(*stack, *axes)
        return specs

    @documented(LAYERS)
    def cache_specs(self, *, stacked: bool = False) -> dict[str, PartitionSpec]:
        """Gives the `shard_map` specs of the cache that `init_cache` returns.

        Args:
            $stacked

        Returns:
            A `PartitionSpec` for the name of each array of the cache.
        """
        wider = doubled(self.local, self.local.head_fields).cache_shapes()
        stack = [None] * flag("stacked", stacked)
        return {
            name: PartitionSpec(*stack, self._requests, *map(self._axis, wider[name][1:], own[1:]))
            for name, own in self.local.cache_shapes().items()
        }

    @documented(LAYERS)
    def place(self, weights: Arrays, *, stacked: bool = False) -> dict[str, Array]:
        """Puts the whole layer's weights on the mesh.

        Args:
            weights: The whole layer's dictionary of arrays.
            $stacked

        Returns:
            The sharded weights. A fused projection has its columns in another order, and Inkling's
            becomes `[hidden, shards, columns]`. A copied KV head or group appears once for each
            device, and through `dense` each copy gets the gradient of all of them.
        """
        self._whole._check_weights(weights, stacked=flag("stacked", stacked))
        placed = {}
        for name, spec in self.weight_specs(stacked=stacked).items():
            array: Any = weights[name]
            if (split := self._splits.get(name)) and sum(split.copies) > 1:
                parts = zip(split.parts(array, self._count), split.copies, strict=True)
                by_device = [
                    jnp.repeat(_unfold(x, split.axis, self._count // n), n, split.axis - 1)
                    for x, n in parts
                ]
                array = jnp.concatenate(by_device, split.axis)
                array = array if name in self._by_shard else _fold(array, split.axis)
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
        self._whole._check_names("weights", weights, self._whole.parameters())
        whole = jax.device_put(dict(weights), NamedSharding(self._mesh, PartitionSpec()))
        for name, split in self._splits.items():
            array, own = whole[name], (self._count, sum(split.widths))
            axis, has_axis = array.ndim + split.axis, name in self._by_shard
            placed = own if has_axis else (math.prod(own),)
            if array.shape[axis - has_axis : axis + 1] != placed:
                raise ValueError(
                    f"weights[{name!r}] must come from place, which gives it the sizes {placed}; "
                    f"got {array.shape}"
                )
            array = array if has_axis else _unfold(array, split.axis, self._count)
            parts = zip(split.parts(array), split.copies, strict=True)
            firsts = (lax.slice_in_dim(x, 0, None, n, x.ndim + split.axis - 1) for x, n in parts)
            whole[name] = jnp.concatenate([_fold(x, split.axis) for x in firsts], split.axis)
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


def _local_layer(layer: Layer, axis: str | None, devices: int) -> Layer:
    """Divides a layer's heads among the devices."""
    if axis is not None and not layer.head_fields:
        raise ValueError(f"{type(layer).__name__} has no head_fields, so heads cannot split it")
    sizes: dict[str, Any] = {}
    for i, field in enumerate(layer.head_fields):
        size = getattr(layer, field)
        if size % devices == 0:
            sizes[field] = size // devices
        elif i == 1 and devices % size == 0:
            sizes |= {field: 1, "copies": devices // size}
        else:
            raise ValueError(
                f"{layer._name(field)} is {size}, which the {devices} devices along {axis!r} do "
                f"not divide{', nor are they a multiple of it' * (i == 1)}"
            )
    return dataclasses.replace(layer, **sizes, heads_axis=axis)


def _unfold(x: Array, axis: int, count: int) -> Array:
    """Cuts an axis, counted from the end, into `count` runs along a new axis before it."""
    axis += x.ndim
    return x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])


def _fold(x: Array, axis: int) -> Array:
    """Undoes `_unfold`."""
    axis += x.ndim
    return lax.collapse(x, axis - 1, axis + 1)
