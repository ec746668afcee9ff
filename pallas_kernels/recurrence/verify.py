"""RecoverSSM's verify, for any recurrence: a few tokens from one read of the state.

The state is never advanced. With G_t the product of the decays up to token t, and x a key or query:

    S_t x = S₀ (G_t ⊙ x) + Σ_{s ≤ t} update_s · ⟨key_s ⊙ the decays after s up to t, x⟩

A first kernel activates the tokens and finds those overlaps, once for each head. The second can
then give each thread many columns of S₀, which leaves few sums to take across threads.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import cdiv, div, divide, tile_size
from pallas_kernels.common.maths import fma
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.step import LoadToken, Operands, Step, Token, decay_axis
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import (
    Axis,
    block,
    fill_rows,
    load,
    load_f32,
    rearrange,
    span,
    store,
)

_TILE_ELEMENTS = 1024
_SLICES, _FOLD = 4, 4  # A warp covers a slice of 32 columns in 4 rows at once.
_PROGRAMS_PER_SM = 16
_HELD_COLUMNS = 1024  # Of all the probes together: so many fit in registers.


class _Probe(NamedTuple):
    """What reads the states with each token's key, or with its query."""

    vectors: Ref  # [requests, t, heads, columns]: G ⊙ x. With a scalar G, x for each key head.
    overlaps: Ref  # [requests, t, heads, 1 + s]: what is left of G, and then each overlap.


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
    size = tile_size(width, _SLICES) // _SLICES
    step = tile_size(height, _FOLD, max(_FOLD, _TILE_ELEMENTS // tile_size(width)))
    # A program takes several tiles of rows, fetching one ahead, unless that leaves SMs idle.
    tiles = batch.requests * heads * height // (step * _PROGRAMS_PER_SM * current_device().sm_count)
    share = tile_size(height, step, step * tile_size(tiles, 2, 16))
    blocks = pl.cdiv(height, share)
    workers = count_workers(batch.requests, heads * blocks, 128)

    def kernel(
        program: Array,
        inputs: Operands,
        batch: Batch,
        pool: Ref,
        probes: dict[str, _Probe],
        y: Ref,
        updates: Ref,
    ) -> None:
        worker, rest = divide(program, heads * blocks)
        head, number = divide(rest, blocks)
        all_rows = block(number, share, height)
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

            def probe(name: str, t: int) -> tuple[list[Array], list[Array]]:
                vectors, overlaps = probes[name]
                own = div(head, heads // vectors.shape[2])
                return (
                    [load(vectors, request, t, own, part) for part in repeated],
                    [load(overlaps, request, t, head, s) for s in range(t + 1 + (name == "query"))],
                )

            fits = len(probes) * window * width <= _HELD_COLUMNS
            held = {(name, t): probe(name, t) for name in probes for t in range(window) if fits}

            def serve(i: Array, fetched: Any) -> Any:
                following, (states, tokens) = fetch(i + 1), fetched
                outputs: list[Array] = []
                found: list[Array] = []

                def read(name: str, t: int) -> Array:
                    vectors, overlaps = held[name, t] if fits else probe(name, t)
                    return _products([jnp.sum(_products(states, vectors), -1), *found], overlaps)

                for t, token in enumerate(tokens):
                    found.append(token.update(functools.partial(read, "key", t)))
                    outputs.append(token.output(read("query", t)))
                for t, (output, update) in enumerate(zip(outputs, found, strict=True)):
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
                fill_rows(y, start, end, head, all_rows, value=batch.blank(request))
                for t in range(window):
                    store(updates, request, t, head, all_rows, value=0)

        for_each(worker, workers, batch.requests, run, batch.requests)
        fill_rows(y, batch.tokens, len(values), head, all_rows, worker=worker, workers=workers)

    vectors = _activate(load_token, inputs, batch, rule, heads, width)
    results = launch(
        kernel,
        name=f"{rule.family}_verify",
        inputs={"inputs": inputs, "batch": batch, "pool": pool, "probes": vectors["probes"]},
        outputs={
            "y": jax.ShapeDtypeStruct(values.shape, values.dtype),
            "updates": _by_token(batch, heads, height),
        },
        programs=workers * heads * blocks,
        warps=1,
    )
    return results["y"], Step(results["updates"], vectors["key"], vectors["decay"])


def _products(left: list[Array], right: list[Array]) -> Array:
    total = left[0] * right[0]
    for pair in zip(left[1:], right[1:], strict=True):
        total = fma(*pair, total)
    return total


def _activate(
    load_token: LoadToken, inputs: Operands, batch: Batch, rule: Any, heads: int, width: int
) -> dict[str, Any]:
    key_heads, decay_size = inputs.step_sizes
    workers, window = count_workers(batch.requests, heads, 32), batch.speculative_tokens
    probe_heads = key_heads if decay_size == 1 else heads

    def kernel(
        program: Array, inputs: Operands, batch: Batch, key: Ref, decay: Ref, probes: Any
    ) -> None:
        worker, head = divide(program, heads)
        columns = block(0, tile_size(width), width)
        tile = (head, block(0, 1, 1), columns)

        def run(request: Array) -> None:
            def store_once(ref: Ref, t: int, value: Array) -> None:
                own, member = divide(head, heads // ref.shape[2])
                store(ref, request, t, own, columns, value=value, where=member == 0)

            (start, end), live = batch.rows(request), batch.slots(request).live
            real = [live & (start + t < end) for t in range(window)]
            tokens = [
                load_token(inputs, start + t, exists, tile, rule) for t, exists in enumerate(real)
            ]
            total, keys = jnp.float32(1), list[Array]()
            for t, token in enumerate(tokens):
                q, k, g = (jnp.where(real[t], x, 0) for x in (token.query, token.key, token.decay))
                store_once(key, t, k)
                store(decay, request, t, head, decay_axis(tile, decay_size), value=g)
                total, keys = total * g, [*(x * g for x in keys), k]
                inside, outside = (1.0, total) if decay_size == 1 else (total, 1.0)
                if jnp.ndim(outside):  # A gate for each channel, of which there is one.
                    outside = jnp.sum(outside)
                for name, (vectors, overlaps) in probes.items():
                    x, earlier = (q, keys) if name == "query" else (k, keys[:-1])
                    store_once(vectors, t, x * inside)
                    for s, overlap in enumerate([outside, *(jnp.sum(x * y) for y in earlier)]):
                        store(overlaps, request, t, head, s, value=overlap)

        for_each(worker, workers, batch.requests, run, batch.requests)

    probe = _Probe(_by_token(batch, probe_heads, width), _by_token(batch, heads, 1 + window))
    return launch(
        kernel,
        name=f"{rule.family}_activate",
        inputs={"inputs": inputs, "batch": batch},
        outputs={
            "key": _by_token(batch, key_heads, width),
            "decay": _by_token(batch, heads, decay_size),
            "probes": dict.fromkeys(["query", "key"][: 1 + rule.erases], probe),
        },
        programs=workers * heads,
        warps=1,
    )


def _by_token(batch: Batch, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch.requests, batch.speculative_tokens, *shape), jnp.float32)
