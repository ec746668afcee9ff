"""The delta rule's prefill: chunks are prepared side by side, then scanned from slot to slot.

With S₀ the state that enters a chunk, and the pieces of `Prepared`:

    E = (I + M)⁻¹·(V − (k̂·exp Γ) S₀ᵀ)
    O = scale·((q̂·exp Γ) S₀ᵀ + scores·E)
    S = S₀·diag(exp Γ_last) + Eᵀ (β·k̂·exp(Γ_last − Γ))

A row of E is a token's error, v − S k̂.
Rows of the state are independent, so a program takes one slice of them.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch import Batch
from pallas_kernels.checkpoint import scan_and_store
from pallas_kernels.delta.chunks import Chunking, Prepared
from pallas_kernels.delta.inputs import Inputs, Rule
from pallas_kernels.delta.precision import at_enough_precision
from pallas_kernels.delta.prepare import prepare
from pallas_kernels.delta.scan import Config, Scan, Step, scan_grid
from pallas_kernels.device import current_device
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import dot
from pallas_kernels.schedule import fill_rows, for_each
from pallas_kernels.tiles import load, load_f32, store, tile_size


def choose_config(inputs: Inputs, batch: Batch, rule: Rule) -> Config:
    (_, heads, value_dim), device = inputs.v.shape, current_device()
    width = tile_size(inputs.k.shape[-1], 16)
    # With few requests, time goes by the number of steps, so chunks are long and slices thin.
    rows_per_core = batch.requests * heads * value_dim / device.cores
    if rule.wide:
        stages = 2 if inputs.v.dtype == jnp.float32 else 3
        is_thin = rows_per_core < 48 or width > 128
        return Config(
            chunk=16, rows=16 if is_thin else 64, warps=1 if is_thin else 4, stages=stages
        )
    if inputs.per_channel and not rule.bounds_decay:  # It is slow to prepare in longer chunks.
        best = Config(chunk=16, rows=128, warps=4, stages=3)
        if rows_per_core < 160 or width > 128:
            best = Config(chunk=16, rows=32, warps=2, stages=4)
    elif rows_per_core < 48:
        best = Config(chunk=32, rows=32, warps=4, stages=5 if inputs.per_channel else 4)
    elif rows_per_core < 160 or not inputs.per_channel or width > 128:
        best = Config(chunk=32, rows=64, warps=4, stages=3)
    else:
        best = Config(chunk=16, rows=128, warps=4, stages=3)
    stage_bytes = 2 * best.chunk * (3 * width + best.rows + 2 * best.chunk)
    room = (device.shared_bytes - 2 * best.rows * (width + best.chunk)) // stage_bytes
    return dataclasses.replace(best, stages=max(1, min(best.stages, room)))


def prefill(
    inputs: Inputs,
    pool: Float[Array, "slots heads value_dim key_dim"],
    batch: Batch,
    *,
    rule: Rule,
) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "slots heads value_dim key_dim"]]:
    return at_enough_precision(
        lambda rule: scan_chunks(inputs, pool, batch, rule), inputs, batch, rule
    )


def scan_chunks(inputs: Inputs, pool: Array, batch: Batch, rule: Rule) -> tuple[Array, Array]:
    """`prefill`, once `Rule.wide` is settled."""
    config = choose_config(inputs, batch, rule)
    chunking, grid = Chunking.of(batch, config.chunk), scan_grid(pool, batch, config)
    tokens, dtype = len(inputs.v), rule.operand_dtype

    def kernel(
        program: Array, inputs: Inputs, batch: Batch, prepared: Prepared, o: Ref, pool: Ref
    ) -> None:
        lane, tile = grid.locate(program, least_columns=16)
        head, dims, _ = tile

        def advance(step: Step, state: Array) -> Array:
            entering = state.astype(dtype)
            output = step.q.read(entering)
            error = step.error(entering, load(inputs.v, step.rows, head, dims))
            output += dot(error.astype(dtype), step.scores.T)
            store(o, step.rows, head, dims, value=(rule.scale * output).astype(o.dtype).T)
            return state * step.decay + step.k_last.write(error)

        def run(item: Array) -> None:
            request = batch.count - 1 - item  # Schedulers put the long requests last.
            (start, end), slots = batch.rows(request), batch.slots(request)

            @pl.when(slots.live)
            def _() -> None:
                state = load_f32(pool, slots.source, *tile, where=slots.resumes)
                scan = Scan(inputs, prepared, batch, chunking, request, tile)
                forwards = functools.partial(scan.run, advance)
                scan_and_store(forwards, state, (start, end), batch, request, pool, tile)

            blank = batch.blank(request)
            fill_rows(o, start, jnp.where(slots.live, start, end), head, dims, value=blank)

        for_each(lane, grid.lanes, batch.count, run)
        fill_rows(o, batch.tokens, tokens, head, dims, lane=lane, lanes=grid.lanes)

    prepared = prepare(inputs, batch, chunking, rule)
    results = launch(
        kernel,
        name="delta_scan",
        inputs={"inputs": inputs, "batch": batch, "prepared": prepared},
        outputs={"o": jax.ShapeDtypeStruct(inputs.v.shape, inputs.v.dtype), "pool": pool},
        programs=grid.programs,
        warps=config.warps,
        stages=config.stages,
    )
    return results["o"], results["pool"]
