"""Merges the pieces into which `decode` has split the keys of long requests.

With Oᵢ, mᵢ and lᵢ the normalised output, the maximum and the total of piece i:

    wᵢ = lᵢ·2^(mᵢ − maxⱼ mⱼ)        O = Σ wᵢ·Oᵢ / Σ wᵢ

A program takes some heads of each of its worker's requests.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.results import write_rows
from pallas_kernels.attention.softmax import RunningSoftmax
from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.maths import exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, load, span

_PIECES_PER_STEP = 16
_TILE_ELEMENTS = 256  # A program takes as many heads as have so many output elements.
_PROGRAMS_PER_SM = 8


class Pieces(NamedTuple):
    """The workspace: each worker's piece of a split request, and which pieces each request has."""

    out: Ref  # [pieces, heads, v_dim]
    # These two are not joined into one LSE, in which a large maximum would swamp the total.
    maximum: Ref  # [pieces, heads]
    total: Ref  # [pieces, heads]
    first: Ref  # [requests]: the request's first piece.
    counts: Ref  # [requests]: its number of pieces, or 0 if it was not split.

    @classmethod
    def of(cls, call: AttentionCall, pieces: int, requests: int) -> "Pieces":
        """Describes the workspace, for a launch to allocate."""
        return cls(
            out=jax.ShapeDtypeStruct((pieces, call.heads, call.v_dim), jnp.float32),
            maximum=jax.ShapeDtypeStruct((pieces, call.heads), jnp.float32),
            total=jax.ShapeDtypeStruct((pieces, call.heads), jnp.float32),
            first=jax.ShapeDtypeStruct((requests,), jnp.int32),
            counts=jax.ShapeDtypeStruct((requests,), jnp.int32),
        )

    @staticmethod
    def capacity(call: AttentionCall, requests: int, budget_bytes: int) -> int:
        """How many pieces fit in a budget, with 1 KiB to spare."""
        piece_bytes = 4 * call.heads * (call.v_dim + 2)
        return (budget_bytes - 8 * requests - 1024) // piece_bytes


def merge(call: AttentionCall, batch: Batch, pieces: Pieces, outputs: Outputs) -> Outputs:
    """Writes the rows of the split requests into `outputs`, in place."""
    tile_heads = max(1, _TILE_ELEMENTS // call.v_width)
    tiles = pl.cdiv(call.heads, tile_heads)
    workers = count_workers(batch.requests, tiles, _PROGRAMS_PER_SM)

    def kernel(program: Array, batch: Batch, pieces: Pieces, outputs: Outputs) -> None:
        worker, tile = divide(program, tiles)
        heads = block(tile, tile_heads, call.heads)
        columns = block(0, call.v_width, call.v_dim)

        def run(request: Array) -> None:
            first, count = pieces.first[request], pieces.counts[request]

            def add_pieces(i: Array, softmax: RunningSoftmax) -> RunningSoftmax:
                some = span(first + i * _PIECES_PER_STEP, _PIECES_PER_STEP, first + count)
                maxima = load(pieces.maximum, some, heads, other=-jnp.inf)
                totals = load(pieces.total, some, heads)
                outs = load(pieces.out, some, heads, columns)
                maximum = jnp.maximum(softmax.maximum, jnp.max(maxima, axis=0))
                weights = totals * exp2(maxima - maximum)
                shrink = exp2(softmax.maximum - maximum)
                output = softmax.output * shrink[:, None]
                output += jnp.sum(weights[:, :, None] * outs, axis=0)
                total = softmax.total * shrink + jnp.sum(weights, axis=0)
                return RunningSoftmax(output, maximum, total)

            @pl.when(count > 0)
            def _() -> None:
                empty = RunningSoftmax.empty(tile_heads, call.v_width)
                steps = cdiv(count, _PIECES_PER_STEP)
                softmax = lax.fori_loop(jnp.int32(0), steps, add_pieces, empty)
                token, _ = batch.rows(request)
                valid = heads.index < call.heads
                write_rows(call, outputs, token, heads.index, valid, softmax.normalised())

        for_each(worker, workers, batch.count, run)

    results = launch(
        kernel,
        name="attention_merge",
        inputs={"batch": batch, "pieces": pieces},
        outputs={"outputs": outputs},
        programs=workers * tiles,
        warps=4,
    )
    return Outputs(*results["outputs"])
