"""The effects of the pieces of a long request (`recurrence.split`), from its prepared chunks.

Z is the state that a piece leaves from zero, and Φ what it leaves from the identity if all values
are zero. So both are scans of `delta.prefill` without outputs, and a program takes rows of either.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.delta.chunks import Chunking, Prepared
from pallas_kernels.delta.inputs import DeltaInputs
from pallas_kernels.delta.scan import PreparedChunk, Scan, ScanTiling
from pallas_kernels.recurrence.split.join import Effects
from pallas_kernels.recurrence.split.pieces import BOTH_WAYS, Pieces, Ways, cut
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, load, span, store

_ROWS_PER_SM = 64  # With so many rows of states, a Triton scan keeps an SM busy.


def cut_requests(
    inputs: DeltaInputs, batch: Batch, *, lanes: float, effort: float, ways: Ways = BOTH_WAYS
) -> Pieces | None:
    """Plans for the effects that `Effects.of` allocates for the same `ways`."""
    key_dim, value_dim = inputs.k.shape[-1], inputs.v.shape[-1]
    floats = (value_dim + key_dim) * key_dim
    return cut(
        batch,
        inputs.v,
        lanes=lanes,
        effort=effort,
        effect_floats=floats,
        spared_floats=0 if ways.backwards else key_dim**2,
        tails=not ways.backwards,
    )


def cut_for_scan(inputs: DeltaInputs, batch: Batch) -> Pieces | None:
    """Cuts the requests that are too long for the Triton scans to fill the GPU."""
    _, heads, value_dim = inputs.v.shape
    lanes = current_device().sm_count * _ROWS_PER_SM / (heads * value_dim)
    effort = 0.7 * (1 + inputs.k.shape[-1] / value_dim)
    return cut_requests(inputs, batch, lanes=lanes, effort=effort)


def summarise(
    inputs: DeltaInputs,
    prepared: Prepared,
    pool: Array,
    batch: Batch,
    chunking: Chunking,
    tiling: ScanTiling,
    pieces: Pieces,
    ways: Ways,
) -> Effects:
    """Finds the effects that scans need which go these ways."""
    _, heads, value_dim, key_dim = pool.shape
    height = tile_size(value_dim, 16, tiling.rows)
    state_blocks = pl.cdiv(value_dim, height)
    blocks = state_blocks + pl.cdiv(key_dim, height)

    def kernel(
        program: Array,
        inputs: DeltaInputs,
        batch: Batch,
        prepared: Prepared,
        pieces: Pieces,
        effects: Effects,
    ) -> None:
        rest, number = divide(program, blocks)
        piece, head = divide(rest, heads)
        request, start, end = pieces.summarised(batch, piece, ways)[:3]
        columns = block(0, tile_size(key_dim, 16), key_dim)
        # One of these two has no row that exists.
        of_state = span(number * height, height, value_dim)
        is_state = number < state_blocks
        of_transition = span(
            jnp.where(is_state, key_dim, (number - state_blocks) * height), height, key_dim
        )

        def advance(chunk: PreparedChunk, state: Array) -> Array:
            v = load(inputs.v, chunk.rows, head, of_state)
            error = chunk.error(state.astype(chunk.solve.dtype), v)
            return state * chunk.decay + chunk.k_last.write(error)

        @pl.when((start < end) & batch.slots(request).live)
        def _() -> None:
            is_one = (of_transition.index[:, None] == columns.index[None, :]) & ~is_state
            scan = Scan(inputs, prepared, batch, chunking, request, (head, of_state, columns))
            state = scan.run(advance, is_one.astype(jnp.float32), (start, end))
            store(effects.states, piece, head, of_state, columns, value=state)
            store(effects.transitions, piece, head, of_transition, columns, value=state)

    results = launch(
        kernel,
        name="delta_summarise",
        inputs={"inputs": inputs, "batch": batch, "prepared": prepared, "pieces": pieces},
        outputs={"effects": Effects.of(pieces, pool, is_scalar=False)},
        programs=pieces.most * heads * blocks,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return Effects(*results["effects"])
