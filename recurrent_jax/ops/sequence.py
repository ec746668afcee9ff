"""Runs a recurrence on one sequence that is cut over the devices of a mesh axis, in order.

A part of a recurrence maps the state that enters it to S·transition + own. Such maps compose, so
each device runs its part from zeros, and a prefix scan over the devices finds the entering states.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

AxisName: TypeAlias = str | tuple[str, ...]


class MeshAxis(NamedTuple):
    name: AxisName
    size: int

    @classmethod
    def named(cls, name: AxisName) -> "MeshAxis":
        names = name if isinstance(name, tuple) else (name,)
        if names and all(isinstance(each, str) for each in names):
            with contextlib.suppress(NameError):
                return cls(name, lax.axis_size(name))
        raise ValueError(
            f"sequence_axis must name a mesh axis of an enclosing jax.shard_map, got {name!r}"
        )

    def shift(self, x: Array, otherwise: Array | float = 0, steps: int = 1) -> Array:
        """Receives `x` from the device `steps` earlier, or takes `otherwise` if there is none."""
        pairs = [(i, (i + steps) % self.size) for i in range(self.size)]
        earlier = lax.ppermute(x, self.name, pairs)
        return jnp.where(lax.axis_index(self.name) >= steps, earlier, otherwise)

    def last(self, x: Array) -> Array:
        """Broadcasts the last device's `x` to all of them."""
        is_last = lax.axis_index(self.name) == self.size - 1
        return jnp.asarray(lax.psum(jnp.where(is_last, x, 0), self.name))

    def pass_states(
        self, initial: Array, own: Array, transition: Array, apply: Callable[[Array, Array], Array]
    ) -> tuple[Array, Array]:
        """Returns the state that enters this device's part, and the one that ends the sequence.

        Args:
            initial: The state before the whole sequence.
            own: The state that this device's part leaves if it starts from zeros.
            transition: What this device's part does to an entering state.
            apply: Multiplies a state, or an earlier transition, by a transition.
        """
        is_first = lax.axis_index(self.name) == 0
        leaving = own + apply(jnp.where(is_first, initial, 0), transition)
        for doubling in range((self.size - 1).bit_length()):
            steps = 1 << doubling
            leaving += apply(self.shift(leaving, steps=steps), transition)
            transition = apply(self.shift(transition, steps=steps), transition)
        return self.shift(leaving, initial), self.last(leaving)
