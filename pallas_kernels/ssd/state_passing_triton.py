"""State passing between chunks, in Triton. Importing this module needs the `cuda` extra."""

import jax
import triton
import triton.language as tl
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from pallas_kernels.common.indexing import tile_size
from pallas_kernels.triton_lib.call import call

_TILE_ELEMENTS = 1024  # The most elements of a state in one program.
_WARPS = 4
_STAGES = 3  # The depth of Triton's pipeline of loads, in chunks.


@triton.jit
def ssd_state_passing(
    states: tl.tensor,
    sums: tl.tensor,
    owners: tl.tensor,
    initial: tl.tensor,
    out: tl.tensor,
    CHUNKS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    SEQUENCES: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Runs s ← exp(sums[h, c, −1])·s + states[c] over all chunks, for WIDTH elements of a head."""
    blocks = tl.cdiv(SIZE, WIDTH)
    head = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)
    inside = columns < SIZE
    state = tl.zeros([WIDTH], tl.float32)
    previous = -1
    for chunk in tl.range(CHUNKS, num_stages=STAGES):
        place = (tl.cast(chunk, tl.int64) * HEADS + head) * SIZE + columns
        new = tl.load(states + place, mask=inside).to(tl.float32)
        log_decay = tl.load(sums + (head * CHUNKS + chunk + 1) * CHUNK_SIZE - 1).to(tl.float32)
        owner = tl.load(owners + chunk)
        if owner != previous:
            known = inside & (owner >= 0) & (owner < SEQUENCES)
            source = initial + (owner.to(tl.int64) * HEADS + head) * SIZE + columns
            state = tl.load(source, mask=known, other=0.0).to(tl.float32)
            if SEQUENCES > 0:
                state = tl.where(owner < SEQUENCES, state, float("nan"))
        state = tl.exp(log_decay) * state + new
        tl.store(out + place, tl.where(owner >= 0, state, 0.0), mask=inside)
        previous = owner


def state_passing(
    states: Float[Array, "chunks heads size"],
    dA_cumsum: Float[Array, "heads chunks chunk_size"],
    seq_idx: Int[Array, " chunks"],
    initial_state: Float[Array, "sequences heads size"] | None,
    *,
    out_dtype: DTypeLike,
) -> Float[Array, "chunks heads size"]:
    """Does the same as `ssd.state_passing.state_passing`."""
    chunks, heads, size = states.shape
    width = tile_size(size, most=_TILE_ELEMENTS)
    _, (passed,) = call(
        ssd_state_passing,
        name="ssd_state_passing",
        # With no initial states SEQUENCES is 0, and the stand-in is never read.
        inputs=(states, dA_cumsum, seq_idx, states if initial_state is None else initial_state),
        allocated=[jax.ShapeDtypeStruct(states.shape, out_dtype)],
        constants={
            "CHUNKS": chunks,
            "HEADS": heads,
            "SIZE": size,
            "CHUNK_SIZE": dA_cumsum.shape[-1],
            "SEQUENCES": 0 if initial_state is None else len(initial_state),
            "WIDTH": width,
            "STAGES": _STAGES,
        },
        programs=heads * triton.cdiv(size, width),
        warps=_WARPS,
    )
    return passed
