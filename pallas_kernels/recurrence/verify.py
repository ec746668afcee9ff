"""RecoverSSM's verify, for any recurrence: a few tokens' outputs from one read of the state.

The state S₀ is never advanced. With G_t the product of the decays up to token t:

    read(x, n) = S₀ (G_t ⊙ x) + Σ_{s < n} update_s · ⟨key_s ⊙ the decays after s up to t, x⟩
    update_t   = value_t − erase_t · read(key_t, t)
    output_t   = (read(query_t, t + 1) + skip_t) ⊙ gate_t

A first kernel, in `probes`, finds G_t ⊙ x and those inner products, once for each head. The kernel
here can then give each thread many columns of S₀, which leaves few sums to take across threads. Its
program is one warp, which takes some rows of one head through each of its worker's requests.
"""

import functools
from collections.abc import Callable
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
from pallas_kernels.recurrence.probes import StateProbe, StateProbes, by_token, find_probes
from pallas_kernels.recurrence.step import LoadToken, Operands, Step, Token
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

_TILE_ELEMENTS = 1024  # The elements of S₀ that a program works on at a time.
# A tile's columns are cut into slices. Of a state with 128 columns, a warp then covers a slice of
# 32 columns in 4 rows at once.
_SLICES = 4
_FOLDED_ROWS = 4
_BUSY_PROGRAMS_PER_SM = 16  # So many keep an SM busy.
_MOST_PROGRAMS_PER_SM = 128  # This bounds the size of the grid.
_HELD_COLUMNS = 1024  # The probes stay in registers if they have at most so many columns in all.


class _Tiling(NamedTuple):
    slice_columns: int
    tile_rows: int
    program_rows: int

    @classmethod
    def of(cls, requests: int, heads: int, height: int, width: int) -> "_Tiling":
        """Gives a program from 2 to 16 tiles, and few if more would leave SMs idle."""
        most_rows = max(_FOLDED_ROWS, _TILE_ELEMENTS // tile_size(width))
        tile_rows = tile_size(height, least=_FOLDED_ROWS, most=most_rows)
        busy_programs = _BUSY_PROGRAMS_PER_SM * current_device().sm_count
        tiles = tile_size(
            requests * heads * height // (tile_rows * busy_programs), least=2, most=16
        )
        return cls(
            slice_columns=tile_size(width, least=_SLICES) // _SLICES,
            tile_rows=tile_rows,
            program_rows=tile_size(height, least=tile_rows, most=tile_rows * tiles),
        )


class _Tile(NamedTuple):
    """Some rows of S₀, and the tokens' operands for those rows."""

    state: list[Array]  # One array for each slice of the columns.
    tokens: list[Token]


class _Probe(NamedTuple):
    """One token's entries of a `StateProbe`, in registers."""

    vector: list[Array]  # One array for each slice of the columns.
    weights: list[Array]


_GetProbe = Callable[[int], _Probe]  # It takes a token's number.


def _run_tokens(
    tile: _Tile, key_probe: _GetProbe | None, query_probe: _GetProbe
) -> tuple[list[Array], list[Array]]:
    """Returns each token's output and update in one tile's rows, by the formulas above."""
    outputs: list[Array] = []
    updates: list[Array] = []

    def read(get_probe: _GetProbe | None, t: int) -> Array:
        """Multiplies token t's key or query by the state after the updates so far."""
        assert get_probe is not None
        probe = get_probe(t)
        from_state = jnp.sum(_sum_of_products(tile.state, probe.vector), axis=-1)
        return _sum_of_products([from_state, *updates], probe.weights)

    for t, token in enumerate(tile.tokens):
        updates.append(token.update(functools.partial(read, key_probe, t)))
        outputs.append(token.output(read(query_probe, t)))
    return outputs, updates


def _sum_of_products(left: list[Array], right: list[Array]) -> Array:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = fma(a, b, total)
    return total


def verify(
    load_token: LoadToken,
    inputs: Operands,
    pool: Float[Array, "slots heads rows columns"],
    batch: Batch,
    *,
    rule: Any,
) -> tuple[Float[Array, "tokens heads rows"], Step]:
    """Returns the speculative requests' outputs, and each token's record. Unused records are zeros.

    `rule` holds the family's static options. It is passed on to `load_token`, its `family` names
    the kernels, and its `erases` says whether an update depends on the state.
    """
    values, window = inputs.values, batch.speculative_tokens
    _, heads, height, width = pool.shape
    slice_columns, tile_rows, program_rows = _Tiling.of(batch.requests, heads, height, width)
    blocks = pl.cdiv(height, program_rows)
    workers = count_workers(batch.requests, heads * blocks, _MOST_PROGRAMS_PER_SM)
    holds_probes = (2 if rule.erases else 1) * window * width <= _HELD_COLUMNS

    def kernel(
        program: Array,
        inputs: Operands,
        batch: Batch,
        pool: Ref,
        probes: StateProbes,
        y: Ref,
        updates: Ref,
    ) -> None:
        worker, rest = divide(program, heads * blocks)
        head, number = divide(rest, blocks)
        all_rows = block(number, program_rows, height)
        first = number * program_rows
        stop = jnp.minimum((number + 1) * program_rows, height)

        # A warp covers `_FOLDED_ROWS` rows of a slice at once. The rows' indices are reshaped into
        # groups of so many, and each vector is repeated as often. A thread then loads the very
        # entries that it needs, and none pass through smem.
        slices = [block(i, slice_columns, width) for i in range(pl.cdiv(width, slice_columns))]
        folded = _FOLDED_ROWS, slice_columns
        repeated = [rearrange(part, lambda x: jnp.broadcast_to(x, folded)) for part in slices]

        def rows_of(i: Array) -> Axis:
            rows = span(first + i * tile_rows, tile_rows, stop)
            return rearrange(rows, lambda x: x.reshape(-1, _FOLDED_ROWS))

        def run(request: Array) -> None:
            start, end = batch.rows(request)
            slots = batch.slots(request)

            def load_tile(i: Array) -> _Tile:
                rows = rows_of(i)
                state = [
                    load_f32(pool, slots.source, head, rows, columns, where=slots.resumes)
                    for columns in slices
                ]
                tile, tokens = (head, rows, slices[0]), []
                for t in range(window):
                    token = load_token(inputs, start + t, start + t < end, tile, rule)
                    # The probes stand in for the operands that go by column.
                    tokens.append(token._replace(query=None, key=None, decay=None))
                return _Tile(state, tokens)

            def probe_getter(probe: StateProbe, *, sees_own_update: bool) -> _GetProbe:
                """Loads the probes now if they fit in registers, and otherwise at each use."""

                def load_probe(t: int) -> _Probe:
                    shared_head = div(head, heads // probe.vectors.shape[2])
                    vector = [load(probe.vectors, request, t, shared_head, x) for x in repeated]
                    seen = t + 1 if sees_own_update else t
                    weights = [load(probe.weights, request, t, head, s) for s in range(1 + seen)]
                    return _Probe(vector, weights)

                if not holds_probes:
                    return load_probe
                held = [load_probe(t) for t in range(window)]
                return lambda t: held[t]

            key_probe = None
            if probes.key is not None:
                key_probe = probe_getter(probes.key, sees_own_update=False)
            query_probe = probe_getter(probes.query, sees_own_update=True)

            def run_tile(i: Array, tile: _Tile) -> _Tile:
                following = load_tile(i + 1)  # Its loads overlap this tile's arithmetic.
                outputs, tile_updates = _run_tokens(tile, key_probe, query_probe)
                for t in range(window):
                    store(y, start + t, head, rows_of(i), value=outputs[t], where=start + t < end)
                    record = request, t, head, rows_of(i)
                    store(updates, *record, value=jnp.where(start + t < end, tile_updates[t], 0))
                return following

            @pl.when(slots.live)
            def _() -> None:
                zero = jnp.int32(0)
                lax.fori_loop(zero, cdiv(stop - first, tile_rows), run_tile, load_tile(zero))

            @pl.when(~slots.live)
            def _() -> None:
                fill_rows(y, start, end, head, all_rows, value=batch.blank(request))
                for t in range(window):
                    store(updates, request, t, head, all_rows, value=0)

        for_each(worker, workers, batch.requests, run, most=batch.requests)
        fill_rows(y, batch.tokens, len(values), head, all_rows, worker=worker, workers=workers)

    probes, keys, decays = find_probes(load_token, inputs, batch, rule, heads, width)
    results = launch(
        kernel,
        name=f"{rule.family}_verify",
        inputs={"inputs": inputs, "batch": batch, "pool": pool, "probes": probes},
        outputs={
            "y": jax.ShapeDtypeStruct(values.shape, values.dtype),
            "updates": by_token(batch, heads, height),
        },
        programs=workers * heads * blocks,
        warps=1,
    )
    return results["y"], Step(update=results["updates"], key=keys, decay=decays)
