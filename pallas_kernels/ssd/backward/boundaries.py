"""The state and its cotangent at the edges of every chunk: two scans, in opposite directions.

    S   = exp(a_last)·S₀ + Σₛ exp(a_last − aₛ)·Δₛ·xₛ Bₛᵀ
    dS₀ = exp(a_last)·dS + Σₜ exp(aₜ)·dyₜ Cₜᵀ

Neither needs the other, so they share a launch. A program takes one slice of one tile through one
request, or one piece of a long one (`recurrence.split`), in one direction.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import first_tile
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import cdiv, div, divide
from pallas_kernels.common.maths import exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.split.join import Effects, Split, join
from pallas_kernels.recurrence.split.pieces import (
    Pieces,
    Span,
    Ways,
    count_spans,
    cut,
    find_span,
    most_spans,
)
from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.ssd.backward.tiling import Boundaries, ChunkTiling, StepSizes
from pallas_kernels.ssd.chunk import outer_sum
from pallas_kernels.ssd.inputs import SSDInputs
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import load, span, store

_DIRECTIONS = False, True  # Whether each goes backwards.
_RESIDENT_PROGRAMS = 2  # So many on each SM keep the memory busy.


class _Operands(NamedTuple):
    inputs: SSDInputs
    dy: Ref
    batch: Batch
    steps: StepSizes


def scan(
    tiling: ChunkTiling,
    inputs: SSDInputs,
    dy: Array,
    ends: tuple[Array, Array],
    batch: Batch,
    steps: StepSizes,
) -> tuple[Boundaries, Array]:
    """Returns the states at the chunks' edges, and the cotangent of the initial states.

    `ends` holds each request's initial state, and the cotangent of its final one.
    """
    initial, d_final = ends
    operands, splits = _Operands(inputs, dy, batch, steps), [Split(), Split()]
    lanes = _RESIDENT_PROGRAMS * current_device().sm_count / _programs_per_span(tiling)
    floats = 2 * (tiling.dim * tiling.state_size + 1)
    if pieces := cut(batch, inputs.x, lanes=lanes, effort=0.7, effect_floats=floats):
        both = zip(_summarise(tiling, operands, initial, pieces), ends, _DIRECTIONS, strict=True)
        splits = [
            join(x, end, (batch, batch.backwards)[backwards], pieces, backwards=backwards)
            for x, end, backwards in both
        ]

    def kernel(
        program: Array,
        operands: _Operands,
        initial: Ref,
        splits: list[Split],
        boundaries: Boundaries,
        d_states: Ref,
    ) -> None:
        batch, pieces = operands.batch, splits[0].pieces
        item, direction, tile = _locate(tiling, program)
        spans = count_spans(batch, pieces)

        def run(backwards: bool) -> None:
            own = find_span(batch, pieces, spans, item)
            view, states = (batch.backwards, d_states) if backwards else (batch, initial)

            @pl.when(own.start < own.end)
            def _() -> None:
                state = splits[backwards].load_state(view, own, states, tile)
                state, _ = _walk(
                    tiling, operands, own, tile, state, backwards, boundaries[backwards]
                )
                if backwards:
                    d_states.finish_reads()
                    target = view.slots(own.request).target
                    wanted = view.unless_scratch(target, own.is_first(batch))
                    store(d_states, target, *tile, value=state, where=wanted)

        for backwards in _DIRECTIONS:
            pl.when((direction == backwards) & (item < spans))(functools.partial(run, backwards))

    states = jax.ShapeDtypeStruct((tiling.chunks, *initial.shape[1:]), inputs.x.dtype)
    results = launch(
        kernel,
        name="ssd_boundaries",
        inputs={"operands": operands, "initial": initial, "splits": splits},
        outputs={"boundaries": Boundaries(entering=states, d_leaving=states), "d_states": d_final},
        programs=most_spans(batch, pieces) * _programs_per_span(tiling),
        warps=4,
        stages=tiling.stages,
    )
    return results["boundaries"], results["d_states"]


def _summarise(
    tiling: ChunkTiling, operands: _Operands, states: Array, pieces: Pieces
) -> list[Effects]:
    """Returns the pieces' effects in each direction."""

    def kernel(program: Array, operands: _Operands, pieces: Pieces, effects: list[Effects]) -> None:
        piece, direction, tile = _locate(tiling, program)

        def run(backwards: bool) -> None:
            own = pieces.summarised(operands.batch, piece, Ways(not backwards, backwards))

            @pl.when(own.start < own.end)
            def _() -> None:
                zeros = jnp.zeros((tiling.height, tiling.width), jnp.float32)
                state, decay = _walk(tiling, operands, own, tile, zeros, backwards)
                store(effects[backwards].states, piece, *tile, value=state)
                store(effects[backwards].transitions, piece, tile[0], value=decay)

        for backwards in _DIRECTIONS:
            pl.when(direction == backwards)(functools.partial(run, backwards))

    results = launch(
        kernel,
        name="ssd_summarise_boundaries",
        inputs={"operands": operands, "pieces": pieces},
        outputs={"effects": [Effects.of(pieces, states, is_scalar=True) for _ in _DIRECTIONS]},
        programs=pieces.most * _programs_per_span(tiling),
        warps=4,
        stages=tiling.stages,
    )
    return list(results["effects"])


def _programs_per_span(tiling: ChunkTiling) -> int:
    return len(_DIRECTIONS) * tiling.heads * tiling.blocks * tiling.slices


def _locate(tiling: ChunkTiling, program: Array) -> tuple[Array, Array, Tile]:
    """Returns a program's item, its direction and its tile."""
    rest, slice_number = divide(program, tiling.slices)
    rest, number = divide(rest, tiling.heads * tiling.blocks)
    head, _, dims = tiling.tile(0, number)
    return *divide(rest, len(_DIRECTIONS)), (head, dims, tiling.columns(slice_number))


def _walk(
    tiling: ChunkTiling,
    operands: _Operands,
    own: Span,
    tile: Tile,
    state: Array,
    backwards: bool,
    edges: Ref = None,
) -> tuple[Array, Array]:
    """Scans S forwards or dS backwards. Returns that, and log₂ of the span's whole decay.

    Before each chunk's step, it stores the state to any `edges`.
    """
    (inputs, dy, batch, steps), (head, dims, columns) = operands, tile
    row_ref, key_ref = (dy, inputs.C) if backwards else (inputs.x, inputs.B)
    group, (origin, _) = div(head, tiling.heads // tiling.groups), batch.rows(own.request)
    base = first_tile(own.request, origin, tiling.chunk) + div(own.start - origin, tiling.chunk)
    count = cdiv(own.end - own.start, tiling.chunk)

    def locate(i: Array) -> Array:
        """Returns the span's chunk at step i. A step past the end repeats the last."""
        return jnp.maximum(count - 1 - i, 0) if backwards else jnp.minimum(i, count - 1)

    def load_steps(i: Array) -> tuple[Array, Array, Array]:
        """Loads a, Δ and a_last for step i."""
        place = base + locate(i), head
        a, delta = (load(ref, *place, tiling.steps) for ref in (steps.a, steps.delta))
        return a, delta, load(steps.a, *place, tiling.chunk - 1)

    def advance(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        state, decay, a, delta, last = carry
        following = load_steps(i + 1)  # Triton pipelines only the loads that feed a dot.
        tokens = span(own.start + locate(i) * tiling.chunk, tiling.chunk, own.end)
        if edges is not None:
            store(edges, base + locate(i), *tile, value=state)
        rows = load(row_ref, tokens, head, dims)
        keys = load(key_ref, tokens, group, columns)
        weight = exp2(a) if backwards else exp2(last - a) * delta
        return exp2(last) * state + outer_sum(rows, weight, keys), decay + last, *following

    zero = jnp.int32(0)
    state, decay, *_ = lax.fori_loop(
        zero, count, advance, (state, jnp.float32(0), *load_steps(zero))
    )
    return state, decay
