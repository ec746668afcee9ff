"""Checkpoint export: copies saved states, and the conv inputs before them, into pool slots."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.batch.table import in_stack
from pallas_kernels.common.indexing import Index, divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, load, store

TILE = 2048  # The elements that one program copies.


class ExportInputs(NamedTuple):
    """What an export reads.

    Attributes:
        raw: The packed inputs of the convolution.
        checkpoint: Each request's saved state, flattened.
        starts: Each request's first row of `raw`, and then the last one's end.
        offsets: After how many of its tokens each request's state was saved.
        slots: The slot that each request exports to.
        layer: The layer within a stack of pools, or None for a lone pool.
    """

    raw: Float[Array, "tokens channels"]
    checkpoint: Float[Array, "requests size"]
    starts: Int[Array, " requests+1"]
    offsets: Int[Array, " requests"]
    slots: Int[Array, " requests"]
    layer: Int[Array, " 1"] | None


@dataclasses.dataclass(frozen=True)
class ExportSizes:
    """The static sizes of an export."""

    history: int  # The rows of a conv slot that are written.
    null_slot: int  # A request with this slot exports nothing.
    layers: int
    per_layer: int  # The slots in each layer.
    keep_stale_history: bool  # Whether a history that a request's tokens do not cover is skipped.

    def locate(self, inputs: ExportInputs, request: Index) -> tuple[Array, Array, Array, Array]:
        """Returns a request's pool row, its first row of `raw`, and which copies it makes.

        The two flags are for its state and for its history. With too few tokens before the
        checkpoint, the history to write is NaN.
        """
        slot, offset, start = inputs.slots[request], inputs.offsets[request], inputs.starts[request]
        row, valid = in_stack(slot, self.per_layer, inputs.layer, self.layers)
        inside = within_request(offset, start, inputs.starts[request + 1], inputs.raw.shape[0])
        saves = valid & (slot != self.null_slot) & inside
        saves_history = saves & (offset >= self.history) if self.keep_stale_history else saves
        return row, start + offset - self.history, saves, saves_history


def within_request(offset: Array, start: Array, end: Array, tokens: int) -> Array:
    """Returns whether a checkpoint lies within its request, whose rows are [start, end)."""
    rows = jnp.minimum(jnp.maximum(end, 0), tokens) - start
    return (start >= 0) & (offset > 0) & (offset <= rows)


def export(
    inputs: ExportInputs,
    conv_pool: Float[Array, "slots width channels"],
    pool: Float[Array, "slots size"],
    *,
    sizes: ExportSizes,
) -> tuple[Float[Array, "slots width channels"], Float[Array, "slots size"]]:
    """Updates both pools. A request's programs take its state's tiles, and then its history's."""
    (requests, size), channels = inputs.checkpoint.shape, inputs.raw.shape[1]
    state_blocks, conv_blocks = pl.cdiv(size, TILE), pl.cdiv(channels, TILE)
    blocks = state_blocks + sizes.history * conv_blocks

    def kernel(program: Array, inputs: ExportInputs, conv_pool: Ref, pool: Ref) -> None:
        request, number = divide(program, blocks)
        slot, first, saves_state, saves_history = sizes.locate(inputs, request)

        @pl.when(saves_state & (number < state_blocks))
        def _() -> None:
            columns = block(number, TILE, size)
            store(pool, slot, columns, value=load(inputs.checkpoint, request, columns))

        @pl.when(saves_history & (number >= state_blocks))
        def _() -> None:
            row, part = divide(jnp.maximum(number - state_blocks, 0), conv_blocks)
            columns = block(part, TILE, channels)
            covered = inputs.offsets[request] >= sizes.history
            history = load(inputs.raw, first + row, columns, where=covered)
            store(conv_pool, slot, row, columns, value=jnp.where(covered, history, jnp.nan))

    results = launch(
        kernel,
        name="checkpoint_export",
        inputs={"inputs": inputs},
        outputs={"conv_pool": conv_pool, "pool": pool},
        programs=requests * blocks,
        warps=4,
    )
    return results["conv_pool"], results["pool"]
