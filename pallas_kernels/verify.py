"""RecoverSSM's verify, for any recurrence: a few tokens from one read of the state.

A first kernel activates each token's keys, queries and decays once, for the records. The second can
then give each thread many columns of the state, which leaves few sums to take across threads.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device
from pallas_kernels.launch import Ref, launch
from pallas_kernels.schedule import count_lanes, fill_rows, for_each
from pallas_kernels.stepwise import LoadToken, Operands, Step, Token, advance, decay_axis
from pallas_kernels.tiles import (
    Axis,
    block,
    cdiv,
    div,
    divide,
    load,
    load_f32,
    rearrange,
    span,
    store,
    tile_size,
)

_TILE_ELEMENTS = 1024
_SLICES, _FOLD = 4, 4  # A warp covers a slice of 32 columns in 4 rows at once.
_BUSY_ROWS_PER_CORE = 768


def verify(
    load_token: LoadToken,
    inputs: Operands,
    pool: Float[Array, "slots heads rows columns"],
    batch: Batch,
    *,
    rule: Any,
) -> tuple[Float[Array, "tokens heads rows"], Step]:
    """Each speculative request's outputs, and a record of each token. Unused records are zeros."""
    values, window = inputs.values, batch.speculative_tokens
    _, heads, height, width = pool.shape
    key_heads, decay_size = inputs.step_sizes
    size = tile_size(width, _SLICES) // _SLICES
    step = tile_size(height, _FOLD, max(_FOLD, _TILE_ELEMENTS // tile_size(width)))
    # A program takes several tiles of rows, fetching one ahead, unless that leaves cores idle.
    busy = batch.requests * heads * height >= _BUSY_ROWS_PER_CORE * current_device().cores
    share = tile_size(height, step, step * (8 if busy else 2))
    blocks = pl.cdiv(height, share)
    lanes = count_lanes(batch.requests, heads * blocks, 128)

    def kernel(
        program: Array,
        inputs: Operands,
        batch: Batch,
        pool: Ref,
        vectors: Any,
        y: Ref,
        updates: Ref,
    ) -> None:
        lane, rest = divide(program, heads * blocks)
        head, number = divide(rest, blocks)
        key_head, all_rows = div(head, heads // key_heads), block(number, share, height)
        first, stop = number * share, jnp.minimum((number + 1) * share, height)
        # Rows are folded, and vectors repeated, as a warp lays out a slice. Each thread then loads
        # the very entries that it needs, and none pass through shared memory.
        parts = [block(i, size, width) for i in range(pl.cdiv(width, size))]
        repeated = [rearrange(part, lambda x: jnp.broadcast_to(x, (_FOLD, size))) for part in parts]

        def rows_at(i: Array) -> Axis:
            return rearrange(span(first + i * step, step, stop), lambda x: x.reshape(-1, _FOLD))

        def run(request: Array) -> None:
            (start, end), slots = batch.rows(request), batch.slots(request)

            def fetch(i: Array) -> tuple[list[Array], list[Token]]:
                """Some rows of the state, and the tokens' operands for those rows."""
                tile = (head, rows_at(i), parts[0])
                states = [
                    load_f32(pool, slots.source, *tile[:2], p, where=slots.resumes) for p in parts
                ]
                tokens = (
                    load_token(inputs, start + t, start + t < end, tile, rule)
                    for t in range(window)
                )
                return states, [
                    token._replace(query=None, key=None, decay=None) for token in tokens
                ]

            def sliced(token: Token, t: int) -> list[Token]:
                return [
                    token._replace(
                        query=load(vectors["query"], request, t, key_head, part),
                        key=load(vectors["key"], request, t, key_head, part),
                        decay=load(
                            vectors["decay"], request, t, head, 0 if decay_size == 1 else part
                        ),
                    )
                    for part in repeated
                ]

            def serve(i: Array, fetched: Any) -> Any:
                following, (states, tokens), results = fetch(i + 1), fetched, []
                for t, token in enumerate(tokens):
                    output, update, states = advance(sliced(token, t), states)
                    results.append((output, update))
                for t, (output, update) in enumerate(results):
                    store(y, start + t, head, rows_at(i), value=output, where=start + t < end)
                    store(
                        updates,
                        request,
                        t,
                        head,
                        rows_at(i),
                        value=jnp.where(start + t < end, update, 0),
                    )
                return following

            @pl.when(slots.live)
            def _() -> None:
                lax.fori_loop(jnp.int32(0), cdiv(stop - first, step), serve, fetch(jnp.int32(0)))

            @pl.when(~slots.live)
            def _() -> None:
                fill_rows(y, start, end, head, all_rows)
                for t in range(window):
                    store(updates, request, t, head, all_rows, value=0)

        for_each(lane, lanes, batch.requests, run, batch.requests)
        fill_rows(y, batch.tokens, len(values), head, all_rows, lane=lane, lanes=lanes)

    vectors = _activate(load_token, inputs, batch, rule, heads, width)
    results = launch(
        kernel,
        name=f"{rule.family}_verify",
        inputs={"inputs": inputs, "batch": batch, "pool": pool, "vectors": vectors},
        outputs={
            "y": jax.ShapeDtypeStruct(values.shape, values.dtype),
            "updates": _by_token(batch, heads, height),
        },
        programs=lanes * heads * blocks,
        warps=1,
    )
    return results["y"], Step(results["updates"], vectors["key"], vectors["decay"])


def _activate(
    load_token: LoadToken, inputs: Operands, batch: Batch, rule: Any, heads: int, width: int
) -> dict[str, Array]:
    key_heads, decay_size = inputs.step_sizes
    lanes = count_lanes(batch.requests, heads, 32)

    def kernel(
        program: Array, inputs: Operands, batch: Batch, query: Ref, key: Ref, decay: Ref
    ) -> None:
        lane, head = divide(program, heads)
        key_head, member = divide(head, heads // key_heads)
        columns = block(0, tile_size(width), width)
        tile = (head, block(0, 1, 1), columns)

        def run(request: Array) -> None:
            (start, end), live = batch.rows(request), batch.slots(request).live
            real = [live & (start + t < end) for t in range(batch.speculative_tokens)]
            tokens = [
                load_token(inputs, start + t, exists, tile, rule) for t, exists in enumerate(real)
            ]
            for t, token in enumerate(tokens):
                q, k, g = (jnp.where(real[t], x, 0) for x in (token.query, token.key, token.decay))
                store(query, request, t, key_head, columns, value=q, where=member == 0)
                store(key, request, t, key_head, columns, value=k, where=member == 0)
                store(decay, request, t, head, decay_axis(tile, decay_size), value=g)

        for_each(lane, lanes, batch.requests, run, batch.requests)

    keys = _by_token(batch, key_heads, width)
    return launch(
        kernel,
        name=f"{rule.family}_activate",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"query": keys, "key": keys, "decay": _by_token(batch, heads, decay_size)},
        programs=lanes * heads,
        warps=1,
    )


def _by_token(batch: Batch, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch.requests, batch.speculative_tokens, *shape), jnp.float32)
