"""How one device's weights lie within the whole layer's, when a mesh axis splits the heads.

With more devices than KV heads or groups, several neighbours hold copies of the same one.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from recurrent_jax.layers.weights import Parameter

if TYPE_CHECKING:
    from recurrent_jax.layers.base import Layer


class Split(NamedTuple):
    """The axis along which a device holds its share of a weight.

    Attributes:
        widths: The device's size of each part along that axis. Only a fused matrix has several.
        copies: For each part, how many devices hold the same values.
    """

    axis: int
    widths: tuple[int, ...]
    copies: tuple[int, ...]

    def parts(self, array: Any, devices: int | None = None) -> list[Array]:
        """Cuts up a device's array, or the whole layer's if the `devices` are given."""
        sizes = self.widths
        if devices is not None:
            sizes = tuple(w * devices // c for w, c in zip(sizes, self.copies, strict=True))
        return jnp.split(array, np.cumsum(sizes[:-1]), self.axis) if sizes[1:] else [array]


def doubled(layer: "Layer", fields: tuple[str, ...]) -> "Layer":
    sizes: dict[str, Any] = {field: 2 * getattr(layer, field) for field in fields}
    return dataclasses.replace(layer, **sizes)


def splits(local: "Layer") -> dict[str, Split]:
    """Finds the weights to split, which are those that grow with the heads."""
    wider = doubled(local, local.head_fields).parameters()
    more_heads = doubled(local, local.head_fields[:1]).parameters()

    def widths(parameter: Parameter, axis: int) -> tuple[int, ...]:
        return (
            tuple(parameter.parts) if parameter.parts and axis == -1 else (parameter.shape[axis],)
        )

    found = {}
    for name, parameter in local.parameters().items():
        shape = parameter.shape
        grown = np.flatnonzero(np.subtract(wider[name].shape, shape)) - len(shape)
        if len(grown) > 1:
            raise ValueError(f"weights[{name!r}] cannot be split: several axes grow with the heads")
        for axis in grown.tolist():
            own = widths(parameter, axis)
            is_shared = np.equal(own, widths(more_heads[name], axis))
            found[name] = Split(axis, own, tuple(np.where(is_shared, local.copies, 1).tolist()))
    return found


def sum_copies(x: Array, axis: str, copies: int) -> Array:
    """Sums over the devices that hold copies of one KV head or group.

    `shard_map` cannot check a sum over part of an axis, so each set of devices fills its own row.
    """
    row = lax.axis_index(axis) // copies
    rows = lax.broadcasted_iota(row.dtype, (lax.axis_size(axis) // copies, *x.shape), 0)
    return jnp.asarray(lax.psum(jnp.where(rows == row, x[None], 0), axis))[row]


def tie_copies(local: "Layer", weights: dict[str, Array]) -> dict[str, Array]:
    """Returns the same weights, such that each copy gets the gradient of all of them."""
    tied = dict(weights)
    for name, split in splits(local).items():
        parts = zip(split.parts(weights[name]), split.copies, strict=True)
        tied[name] = jnp.concatenate(
            [_tied(x, local.heads_axis, copies) if copies > 1 else x for x, copies in parts],
            split.axis,
        )
    return tied


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _tied(weight: Array, axis: str | None, copies: int) -> Array:
    return weight


_tied.defvjp(
    lambda weight, axis, copies: (weight, None),
    lambda axis, copies, _, d_weight: (sum_copies(d_weight, axis, copies),),
)
