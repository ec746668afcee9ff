"""The loops of the pipeline's roles after the producer, which run until a stage says stop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import ROWS, filled, row_numbers
from pallas_kernels.mosaic_lib.gmem import copy_to_gmem, store_gmem_rows
from pallas_kernels.mosaic_lib.smem import load_matrix, zero_outside
from pallas_kernels.mosaic_lib.sync import proxy_fence, sync_warpgroup
from pallas_kernels.recurrence.hopper.stages import (
    FROM_PIECES,
    FROM_REGISTERS,
    FROM_ZEROS,
    Gmem,
    Recurrence,
    Smem,
    Stage,
    Summary,
)


def convert(recurrence: Recurrence, smem: Smem, converter: Array) -> None:
    """A converter warp does its share of each stage, and passes that to the preparers."""
    wait_for = functools.partial(smem.await_stage, smem.ring.full)

    def run_stage(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        slot, _tokens = carry
        assert recurrence.convert is not None
        recurrence.convert(smem.buffers(slot).own, smem.stage(slot), converter)
        plgpu.barrier_arrive(smem.converted.at[slot])
        return wait_for(slot + 1)

    slot, _ = lax.while_loop(lambda carry: carry[1] >= 0, run_stage, wait_for(jnp.int32(0)))
    plgpu.barrier_arrive(smem.converted.at[slot])


class _Turn(NamedTuple):
    """What a preparer carries from one stage to the next."""

    slot: Array
    tokens: Array
    waits: Array  # With two preparers, 0 if the stage is this one's, and 1 if it is the other's.


def prepare(recurrence: Recurrence, smem: Smem, preparer: Array) -> None:
    """A preparer waits for each stage to arrive, prepares it, and passes it to the consumers.

    Each of two preparers waits and arrives on the other's stages too, so that it misses no phase of
    the mbarriers.
    """
    is_alone = recurrence.consumers == 2
    wait_for = functools.partial(
        smem.await_stage, smem.converted if recurrence.convert else smem.ring.full
    )

    def run_stage(turn: _Turn) -> _Turn:
        @pl.when(is_alone or turn.waits == 0)
        def _() -> None:
            values, own = smem.buffers(turn.slot)
            # TMA fetched 64 rows, and those past the stage's tokens are not its own.
            pl.when(turn.tokens < ROWS)(lambda: zero_outside((values, 0, turn.tokens)))
            recurrence.prepare(own, smem.stage(turn.slot))
            proxy_fence()

        plgpu.barrier_arrive(smem.prepared.at[turn.slot])
        return _Turn(*wait_for(turn.slot + 1), waits=1 - turn.waits)

    first = _Turn(*wait_for(jnp.int32(0)), waits=preparer)
    last = lax.while_loop(lambda turn: turn.tokens >= 0, run_stage, first)
    plgpu.barrier_arrive(smem.prepared.at[last.slot])  # The consumers must see `STOP` too.


def scan(recurrence: Recurrence, smem: Smem, gmem: Gmem, half: Array) -> None:
    """A consumer advances its 64 rows of the state, a float32 tile, through each prepared stage."""
    _, strips, _, width = gmem.sources.shape

    def strip_number(stage: Stage) -> Array:
        """Returns which 64 of a request's rows this consumer has."""
        return stage.unit * recurrence.consumers + half

    def initial_state(stage: Stage) -> Array:
        def load(states: Ref, slot: Array) -> Array:
            return load_matrix(states.at[slot, strip_number(stage)]).astype(jnp.float32)

        def load_stored() -> Array:
            from_pool = functools.partial(load, gmem.sources, stage.source)
            if gmem.split.pieces is None:
                return from_pool()
            from_piece = functools.partial(load, gmem.split.entering, FROM_PIECES - stage.source)
            return jnp.asarray(lax.cond(stage.source >= 0, from_pool, from_piece))

        state = lax.cond(stage.source == FROM_ZEROS, lambda: filled(0, width), load_stored)
        return jnp.asarray(state * recurrence.gain)

    def run_stage(slot: Array, carried: Array) -> Array:
        stage = smem.stage(slot)
        values, own = smem.buffers(slot)

        begin = functools.partial(initial_state, stage)
        state = lax.cond(stage.source == FROM_REGISTERS, lambda: carried, begin)
        if gmem.saved is not None:
            rows = (stage.block * strips + strip_number(stage)) * ROWS + row_numbers()
            saved = (state * (1 / recurrence.gain)).astype(gmem.saved.dtype)
            store_gmem_rows(gmem.saved, rows, saved)
        state = recurrence.advance(own, values, half, stage.tokens, state)

        stage = smem.stage(slot)  # Reading it again frees its registers during `advance`.
        sync_warpgroup()  # Each warp copies outputs that the others have stored.
        copy_to_gmem(values.at[half], gmem.y, stage.row, strip_number(stage) * ROWS, stage.tokens)
        smem.ring.release(slot)

        @pl.when(gmem.pool is not None and stage.target >= 0)
        def _() -> None:
            stored = (state * (1 / recurrence.gain)).astype(gmem.pool.dtype)
            gmem.pool.at[stage.target, strip_number(stage)][...] = stored

        return jnp.asarray(state)

    _consume(smem, run_stage, filled(0, width))


def summarise(summary: Summary, smem: Smem, gmem: Gmem, half: Array) -> None:
    """A consumer takes its part of an effect through each prepared stage of a piece."""

    def run_stage(slot: Array, carried: Any) -> Any:
        stage = smem.stage(slot)
        values, own = smem.buffers(slot)
        state = summary.advance(own, values, half, stage.tokens, carried)
        stage = smem.stage(slot)
        proxy_fence()
        smem.ring.release(slot)

        def finish() -> Any:
            summary.finish(gmem.results, stage, half, state)
            return summary.start(half)

        return lax.cond(stage.target >= 0, finish, lambda: state)

    _consume(smem, run_stage, summary.start(half))


def _consume(smem: Smem, run_stage: Callable[[Array, Any], Any], state: Any) -> None:
    """Passes a state through `run_stage(slot, state)`, which must release the slot."""
    wait_for = functools.partial(smem.await_stage, smem.prepared)

    def step(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        slot, _tokens, state = carry
        state = run_stage(slot, state)
        return *wait_for(slot + 1), state

    slot, *_ = lax.while_loop(lambda carry: carry[1] >= 0, step, (*wait_for(jnp.int32(0)), state))
    smem.ring.release(slot)
