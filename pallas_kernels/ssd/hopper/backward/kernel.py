"""Launches the Hopper kernel of Mamba-2's gradients, and has its producer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import div
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.launch import Role, in_one_warp, launch
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.ssd.backward.tiling import (
    Across,
    Boundaries,
    ByChunks,
    ChunkTiling,
    StepSizes,
    Within,
)
from pallas_kernels.ssd.hopper.backward import consumers
from pallas_kernels.ssd.hopper.backward.smem import (
    DELTA,
    SKIP,
    SUMS,
    UNTIL,
    GradientGmem,
    GradientSmem,
    GroupChunk,
    Keys,
    Work,
    in_slot,
)
from pallas_kernels.ssd.inputs import SSDInputs


def vjp(
    tiling: ChunkTiling,
    inputs: SSDInputs,
    dy: Array,
    batch: Batch,
    steps: StepSizes,
    edges: Boundaries,
) -> ByChunks:
    """Takes every chunk. The tiling must have chunks and tiles of 64, and a state in one slice."""
    programs, (tokens, heads, dim) = current_device().sm_count, inputs.x.shape
    x, dy, b, c = (x.reshape(tokens, -1) for x in (inputs.x, dy, inputs.B, inputs.C))
    skip = jnp.zeros((heads, 1)) if inputs.D is None else inputs.D.reshape(heads, -1)
    share = tiling.share(ROWS)
    flat_share: Any = jax.ShapeDtypeStruct((share.size,), share.dtype)

    def role(run: Callable[[Work], None], registers: int) -> Role:
        def start(program: Array, _: Array, smem: GradientSmem, **refs: Any) -> None:
            run(Work(tiling, smem, GradientGmem(**refs), program, programs))

        return Role(start, warpgroups=1, registers=registers)

    results = launch(
        [
            role(consumers.within, 232),
            role(consumers.across, 232),
            role(lambda work: in_one_warp(lambda: _produce(work)), 40),
        ],
        name="hopper_ssd_gradients",
        inputs={
            "x": x,
            "dy": dy,
            "keys": Keys(b, c),
            "skip": jnp.broadcast_to(skip.astype(jnp.float32), (heads, dim)).ravel(),
            "steps": jax.tree.map(jnp.ravel, steps),
            "edges": jax.tree.map(lambda x: x.reshape(-1, tiling.state_size), edges),
            "batch": batch,
        },
        outputs={
            "d_x": jax.ShapeDtypeStruct(x.shape, x.dtype),
            "d_keys": Keys(*[jax.ShapeDtypeStruct(b.shape, b.dtype)] * 2),
            "d_skip": None if inputs.D is None else flat_share,
            "within": Within(*[flat_share] * 3),
            "across": Across(*[flat_share] * 2),
        },
        smem=GradientSmem.of(tiling.state_size),
        programs=programs,
    )
    shares = results["d_skip"], results["within"], results["across"]
    d_b, d_c = (x.reshape(inputs.B.shape) for x in results["d_keys"])
    d_x = results["d_x"].reshape(inputs.x.shape)
    return ByChunks(d_x, d_b, d_c, *jax.tree.map(lambda x: x.reshape(share.shape), shares))


def _produce(work: Work) -> None:
    """Fetches every stage of the program's units, then zeroes its share of the padding rows."""
    tiling, (units, stages, _), gmem = work.tiling, work.smem, work.gmem

    def send_unit(unit: GroupChunk) -> None:
        rows = (pl.ds(unit.row, ROWS),)
        slot = units.reserve(unit.number)
        for source, target in zip(gmem.keys, in_slot(units, slot), strict=True):
            units.copy_strips(slot, source, rows, unit.group * tiling.state_size, target)
        units.publish(slot)

        def send_stage(i: Array, _: None) -> None:
            strip, place = work.strip(unit, i), work.place(unit, i)
            by_head = (unit.chunk * tiling.heads + div(strip, tiling.blocks)) * ROWS
            slot = stages.reserve(unit.number * tiling.tiles + i)
            stage = in_slot(stages, slot)
            for source, target in ((gmem.x, stage.x), (gmem.dy, stage.dy)):
                stages.copy_strips(slot, source, rows, strip * STRIP, target)
            for source, target in zip(gmem.edges, (stage.state, stage.d_state), strict=True):
                stages.copy_strips(slot, source, (pl.ds(place, ROWS),), 0, target)
            for vector, source, first in (
                (DELTA, gmem.steps.delta, by_head),
                (SUMS, gmem.steps.a, by_head),
                (UNTIL, gmem.steps.until, by_head),
                (SKIP, gmem.skip, strip * STRIP),
            ):
                stages.copy(slot, source.at[pl.ds(first, ROWS)], stage.vectors.at[vector])
            stages.publish(slot)

        lax.fori_loop(jnp.int32(0), jnp.int32(tiling.tiles), send_stage, None)

    sent = work.each_unit(send_unit)
    warp.zero_padding(gmem.batch, work.program, work.programs, gmem.d_x, *gmem.d_keys)
    units.drain(sent)
    stages.drain(sent * tiling.tiles)
