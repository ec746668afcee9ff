"""Kernels that take any recurrence a token at a time: decode, and RecoverSSM's verify."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch import Batch
from pallas_kernels.launch import Ref, launch
from pallas_kernels.schedule import fill_rows, for_each
from pallas_kernels.state_grid import StateGrid, Tile
from pallas_kernels.tiles import Axis, block, divide, finish_reads, load_f32, store

_MAX_WINDOW = 16  # Verify and commit are unrolled.


class Step(NamedTuple):
    """What one token does to a state, whatever its family: S ← S·diag(decay) + update·keyᵀ.

    As records, the fields are float32 `[requests, tokens, heads, size]`. `key` may have fewer heads,
    and `decay` a size of 1.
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


# Takes a state to the token's output and the new state, and says how.
Advance: TypeAlias = Callable[[Array], tuple[Array, Array, Step]]
# Loads a token, given (inputs, row, whether it exists, tile) and the recurrence's `rule`.
LoadToken: TypeAlias = Callable[..., Advance]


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
    grid: Any = None,
) -> tuple[Float[Array, "tokens heads rows"], Float[Array, "slots heads rows columns"]]:
    """One token for each request, in place in the pool."""
    values = inputs.values
    grid = StateGrid.of(batch, *pool.shape[1:], **(grid or {}))

    def kernel(program: Array, inputs: Operands, batch: Batch, y: Ref, pool: Ref) -> None:
        lane, tile = grid.locate(program)

        def run(request: Array) -> None:
            (row, end), slots = batch.rows(request), batch.slots(request)
            state = load_f32(pool, slots.source, *tile, where=slots.resumes)
            output, state, _ = load_token(inputs, row, slots.live, tile, rule)(state)
            finish_reads()
            store(pool, slots.target, *tile, value=state, where=slots.live)
            store(y, row, *tile[:2], value=jnp.where(slots.live, output, 0), where=end > row)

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


def verify(
    load_token: LoadToken,
    inputs: Operands,
    pool: Float[Array, "slots heads rows columns"],
    batch: Batch,
    *,
    rule: Any,
    grid: Any = None,
) -> tuple[Float[Array, "tokens heads rows"], Step]:
    """Each speculative request's outputs, and a record of each token. Unused records are zeros."""
    values, window = inputs.values, batch.speculative_tokens
    _, heads, height, width = pool.shape
    key_heads, decay_size = inputs.step_sizes
    grid = StateGrid.of(batch, heads, height, width, **(grid or {}))

    def kernel(
        program: Array, inputs: Operands, batch: Batch, pool: Ref, y: Ref, records: Step
    ) -> None:
        lane, tile = grid.locate(program)
        head, rows, columns = tile
        key_head, member = divide(head, heads // key_heads)
        leads = grid.is_first_block(program)

        def record(request: Array, t: int, step: Step) -> None:
            store(records.update, request, t, head, rows, value=step.update)
            store(
                records.key,
                request,
                t,
                key_head,
                columns,
                value=step.key,
                where=leads & (member == 0),
            )
            store(
                records.decay,
                request,
                t,
                head,
                decay_axis(tile, decay_size),
                value=step.decay,
                where=leads,
            )

        def run(request: Array) -> None:
            (start, end), slots = batch.rows(request), batch.slots(request)

            @pl.when(slots.live)
            def _() -> None:
                state = load_f32(pool, slots.source, *tile, where=slots.resumes)
                # Every load comes before the first store, so that they are all in flight at once.
                tokens = [
                    load_token(inputs, start + t, start + t < end, tile, rule)
                    for t in range(window)
                ]
                for t, advance in enumerate(tokens):
                    output, state, step = advance(state)
                    real = start + t < end
                    store(y, start + t, head, rows, value=output, where=real)
                    record(request, t, Step(*(jnp.where(real, x, 0) for x in step)))

            @pl.when(~slots.live)
            def _() -> None:
                fill_rows(y, start, end, head, rows)
                for t in range(window):
                    record(request, t, Step(0.0, 0.0, 0.0))

        for_each(lane, grid.lanes, batch.requests, run)
        fill_rows(y, batch.tokens, len(values), head, rows, lane=lane, lanes=grid.lanes)

    sizes = (heads, height), (key_heads, width), (heads, decay_size)
    records = Step(
        *(jax.ShapeDtypeStruct((batch.requests, window, *s), jnp.float32) for s in sizes)
    )
    results = launch(
        kernel,
        name=f"{rule.family}_verify",
        inputs={"inputs": inputs, "batch": batch, "pool": pool},
        outputs={"y": jax.ShapeDtypeStruct(values.shape, values.dtype), "records": records},
        programs=grid.programs,
        warps=grid.warps,
    )
    return results["y"], results["records"]


def decay_axis(tile: Tile, size: int) -> Axis:
    return block(0, 1, 1) if size == 1 else tile[2]
