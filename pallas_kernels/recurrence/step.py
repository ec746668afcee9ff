"""What a family supplies so that decode, verify and commit can run it, a token at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
from jax import Array

from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.triton_lib.tiles import Axis, block


class Step(NamedTuple):
    """What one token does to a state, whatever its family: S ← S·diag(decay) + update·keyᵀ.

    As records, the fields are float32 `[requests, tokens, heads, size]`. `key` may have fewer
    heads, and `decay` a size of 1.
    """

    update: Any
    key: Any
    decay: Any

    def replay(self, state: Array) -> Array:
        """Returns the state after this step."""
        update, key, decay = (jnp.asarray(x) for x in self)
        return state * decay[..., None, :] + update[..., :, None] * key[..., None, :]


class Operands(Protocol):
    """A recurrence's arrays, as a pytree."""

    @property
    def values(self) -> Array:
        """The operand whose shape and dtype the output takes."""

    @property
    def record_sizes(self) -> tuple[int, int]:
        """The number of key heads in a `Step`, and the size of its decay."""

    def map_tokens(self, fn: Callable[[Array], Array]) -> Any:
        """Applies `fn` to the operands that have token axes."""


class Token(NamedTuple):
    """One token's activated operands, for a tile of a state S.

    With S already decayed:

        update = value − erase·(S key)
        S ← S + update·keyᵀ
        output = (S query + skip) ⊙ gate
    """

    query: Any  # It has an entry for each column, as do `key` and a `decay` that is no scalar.
    key: Any
    decay: Any
    value: Array  # It has an entry for each row, as do `skip` and `gate`.
    erase: Array | None = None  # A scalar.
    skip: Array | None = None
    gate: Array | None = None

    def update(self, read_key: Callable[[], Array]) -> Array:
        """Returns the update. `read_key` computes S key, and is called only if the rule erases."""
        return self.value if self.erase is None else self.value - self.erase * read_key()

    def output(self, read: Array) -> Array:
        """Returns the output, given S query."""
        read = read if self.skip is None else read + self.skip
        return read if self.gate is None else read * self.gate


# A family's function that loads a token, given (inputs, its row, whether it exists, tile, rule).
LoadToken: TypeAlias = Callable[[Any, Array, Array, Tile, Any], Token]


def decay_axis(tile: Tile, size: int) -> Axis:
    """Returns the entries of a decay of this size that a tile needs: its columns, or the one."""
    _head, _rows, columns = tile
    return block(0, 1, 1) if size == 1 else columns
