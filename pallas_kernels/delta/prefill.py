"""The delta rule's prefill: chunks are prepared side by side, then scanned from slot to slot.

This is the chunked delta rule (arXiv:2406.06484) with a gate. With S₀ the state that enters a
chunk, and the pieces of `Prepared`:

    E = (I + M)⁻¹·(V − (k̂·exp Γ) S₀ᵀ)
    O = scale·((q̂·exp Γ) S₀ᵀ + scores·E)
    S = S₀·diag(exp Γ_last) + Eᵀ (β·k̂·exp(Γ_last − Γ))

A row of E is a token's error, v − S k̂. Rows of the state are independent, so a program takes one
slice of one head's rows, for a worker's share of the requests. A long request is cut into pieces
first (`delta.summary`).
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import tile_size
from pallas_kernels.common.maths import dot
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.chunks import Chunking, Prepared
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.precision import at_enough_precision
from pallas_kernels.delta.prepare import prepare
from pallas_kernels.delta.scan import PreparedChunk, Scan, ScanTiling, scan_grid
from pallas_kernels.delta.summary import cut_for_scan, summarise
from pallas_kernels.recurrence.checkpoint import scan_and_store
from pallas_kernels.recurrence.split.join import Split, join
from pallas_kernels.recurrence.split.pieces import FORWARDS, count_spans, find_span, most_spans
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import fill_rows, load, store

# With few rows of state for each SM, time goes by the number of steps, so chunks are long and
# slices thin. These are the rows at which the slices widen.
_FEW_ROWS_PER_SM = 48
_MANY_ROWS_PER_SM = 160
_LONG_TOKENS = 2048  # Pieces of so many tokens count as requests there.


def choose_tiling(inputs: DeltaInputs, batch: Batch, rule: Rule) -> ScanTiling:
    """Picks the scan's tuning for these sizes, with no more stages than fit in smem."""
    _, heads, value_dim = inputs.v.shape
    device = current_device()
    width = tile_size(inputs.k.shape[-1], 16)
    rows_per_sm = batch.requests * heads * value_dim / device.sm_count
    if len(inputs.v) * heads * value_dim >= _LONG_TOKENS * _FEW_ROWS_PER_SM * device.sm_count:
        rows_per_sm = max(rows_per_sm, _FEW_ROWS_PER_SM)
    if rule.wide:
        stages = 2 if inputs.v.dtype == jnp.float32 else 3
        if rows_per_sm < _FEW_ROWS_PER_SM or width > 128:
            return ScanTiling(chunk=16, rows=16, warps=1, stages=stages)
        return ScanTiling(chunk=16, rows=64, warps=4, stages=stages)
    if inputs.per_channel and not rule.bounds_decay:  # It is slow to prepare in longer chunks.
        best = ScanTiling(chunk=16, rows=128, warps=4, stages=3)
        if rows_per_sm < _MANY_ROWS_PER_SM or width > 128:
            best = ScanTiling(chunk=16, rows=32, warps=2, stages=4)
    elif rows_per_sm < _FEW_ROWS_PER_SM:
        best = ScanTiling(chunk=32, rows=32, warps=4, stages=5 if inputs.per_channel else 4)
    elif rows_per_sm < _MANY_ROWS_PER_SM or not inputs.per_channel or width > 128:
        best = ScanTiling(chunk=32, rows=64, warps=4, stages=3)
    else:
        best = ScanTiling(chunk=16, rows=128, warps=4, stages=3)
    # A stage holds a chunk's three decayed tiles, its values and its two matrices, in 16 bits.
    stage_bytes = 2 * best.chunk * (3 * width + best.rows + 2 * best.chunk)
    room = (device.shared_bytes - 2 * best.rows * (width + best.chunk)) // stage_bytes
    return dataclasses.replace(best, stages=max(1, min(best.stages, room)))


def prefill(
    inputs: DeltaInputs,
    pool: Float[Array, "slots heads value_dim key_dim"],
    batch: Batch,
    *,
    rule: Rule,
) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "slots heads value_dim key_dim"]]:
    """Returns the outputs, and the pool with each request's state advanced in place."""
    return at_enough_precision(
        lambda rule: scan_chunks(inputs, pool, batch, rule), inputs, batch, rule
    )


def scan_chunks(inputs: DeltaInputs, pool: Array, batch: Batch, rule: Rule) -> tuple[Array, Array]:
    """Launches the kernels of `prefill`, once `Rule.wide` is decided."""
    tiling = choose_tiling(inputs, batch, rule)
    chunking = Chunking.of(batch, tiling.chunk)
    prepared, split = prepare(inputs, batch, chunking, rule), Split()
    if pieces := cut_for_scan(inputs, batch):
        effects = summarise(inputs, prepared, pool, batch, chunking, tiling, pieces, FORWARDS)
        split = join(effects, pool, batch, pieces, wide=rule.wide)
    grid = scan_grid(pool, most_spans(batch, pieces), tiling)
    tokens = len(inputs.v)
    dtype = rule.operand_dtype

    def kernel(
        program: Array,
        inputs: DeltaInputs,
        batch: Batch,
        prepared: Prepared,
        split: Split,
        o: Ref,
        pool: Ref,
    ) -> None:
        worker, tile = grid.locate(program, least_columns=16)
        head, dims, _ = tile
        spans = count_spans(batch, split.pieces)

        def advance(chunk: PreparedChunk, state: Array) -> Array:
            entering = state.astype(dtype)
            output = chunk.q.read(entering)
            error = chunk.error(entering, load(inputs.v, chunk.rows, head, dims))
            output += dot(error.astype(dtype), chunk.scores.T)
            store(o, chunk.rows, head, dims, value=(rule.scale * output).astype(o.dtype).T)
            return state * chunk.decay + chunk.k_last.write(error)

        def run(item: Array) -> None:
            own = find_span(batch, split.pieces, spans, item)
            request, start, end = own[:3]
            slots = batch.slots(request)

            @pl.when(slots.live & (start < end))
            def _() -> None:
                state = split.load_state(batch, own, pool, tile)
                scan = Scan(inputs, prepared, batch, chunking, request, tile)
                forwards = functools.partial(scan.run, advance)
                scan_and_store(forwards, state, (start, end), batch, request, pool, tile)

            # A request that is not live gets blank outputs: zeros, or NaN if it has failed.
            blank = batch.blank(request)
            fill_rows(o, start, jnp.where(slots.live, start, end), head, dims, value=blank)

        for_each(worker, grid.workers, spans, run)
        fill_rows(o, batch.tokens, tokens, head, dims, worker=worker, workers=grid.workers)

    results = launch(
        kernel,
        name="delta_scan",
        inputs={"inputs": inputs, "batch": batch, "prepared": prepared, "split": split},
        outputs={"o": jax.ShapeDtypeStruct(inputs.v.shape, inputs.v.dtype), "pool": pool},
        programs=grid.programs,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return results["o"], results["pool"]
