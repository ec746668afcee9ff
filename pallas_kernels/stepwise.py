"""Any recurrence a token at a time, inside a kernel; and the decode kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.batch import Batch
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import fma
from pallas_kernels.schedule import fill_rows
from pallas_kernels.state_grid import StateGrid, Tile
from pallas_kernels.tiles import Axis, block, load_f32, store, store_vector

_MAX_WINDOW = 16  # Verify and commit are unrolled, and their compile time grows steeply.


class Step(NamedTuple):
    """What one token does to a state, whatever its family: S ← S·diag(decay) + update·keyᵀ.

    As records, the fields are float32 `[requests, tokens, heads, size]`. `key` may have fewer
    heads, and `decay` a size of 1.
    """

    update: Any
    key: Any
    decay: Any

    def replay(self, state: Array) -> Array:
        update, key, decay = (jnp.asarray(x) for x in self)
        return state * decay[..., None, :] + update[..., :, None] * key[..., None, :]


class Operands(Protocol):
    """A recurrence's arrays, as a pytree."""

    @property
    def values(self) -> Array:
        """The operand whose shape and dtype the output takes."""

    @property
    def step_sizes(self) -> tuple[int, int]:
        """A `Step`'s number of key heads, and the size of its decay."""

    def map_tokens(self, fn: Callable[[Array], Array]) -> Any:
        """Applies `fn` to the operands that have token axes."""


class Token(NamedTuple):
    """One token's activated operands for a tile of a state S. With S decayed:

    update = value − erase·(S key),  S ← S + update·keyᵀ,  output = (S query + skip) ⊙ gate
    """

    query: Any  # By column, like `key`, and `decay` unless it is a scalar.
    key: Any
    decay: Any
    value: Array  # By row, like `skip` and `gate`.
    erase: Array | None = None  # A scalar.
    skip: Array | None = None
    gate: Array | None = None

    def update(self, read_key: Callable[[], Array]) -> Array:
        return self.value if self.erase is None else self.value - self.erase * read_key()

    def output(self, read: Array) -> Array:
        read = read if self.skip is None else read + self.skip
        return read if self.gate is None else read * self.gate


# Loads a token, given (inputs, row, whether it exists, tile, rule).
LoadToken: TypeAlias = Callable[[Any, Array, Array, Tile, Any], Token]


def window_obstacle(batch: Batch) -> str | None:
    if batch.speculative_tokens > _MAX_WINDOW:
        return (
            f"speculative_tokens is {batch.speculative_tokens}, and the kernel takes {_MAX_WINDOW}"
        )
    return None


def decode(
    load_token: LoadToken,
    inputs: Operands,
    pool: Float[Array, "slots heads rows columns"],
    batch: Batch,
    *,
    rule: Any,
) -> tuple[Float[Array, "tokens heads rows"], Float[Array, "slots heads rows columns"]]:
    """One token for each request, in place in the pool."""
    values = inputs.values
    grid = StateGrid.of(batch, *pool.shape[1:])

    def kernel(program: Array, inputs: Operands, batch: Batch, y: Ref, pool: Ref) -> None:
        lane, tile = grid.locate(program)

        def run(request: Array) -> None:
            (row, end), slots = batch.rows(request), batch.slots(request)
            state = load_f32(pool, slots.source, *tile, where=slots.resumes)
            token = load_token(inputs, row, slots.live, tile, rule)
            decayed = state * token.decay
            update = token.update(lambda: jnp.sum(decayed * token.key, axis=-1))
            state = fma(update[:, None], token.key, decayed)
            pool.finish_reads()
            store(pool, slots.target, *tile, value=state, where=slots.live)
            output = token.output(jnp.sum(state * token.query, axis=-1))
            output = jnp.where(slots.live, output, slots.blank)
            store_vector(
                y, row, tile[0], first=grid.first_row(program), value=output, where=end > row
            )

        grid.for_each_request(lane, batch, run)
        fill_rows(y, batch.tokens, len(values), *tile[:2], lane=lane, lanes=grid.lanes)

    results = launch(
        kernel,
        name=f"{rule.family}_decode",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"y": jax.ShapeDtypeStruct(values.shape, values.dtype), "pool": pool},
        programs=grid.programs,
        warps=grid.warps,
    )
    return results["y"], results["pool"]


def decay_axis(tile: Tile, size: int) -> Axis:
    return block(0, 1, 1) if size == 1 else tile[2]
