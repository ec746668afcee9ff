"""Merges the pieces into which `schedule` has split the keys of some requests.

With Oᵢ, mᵢ and lᵢ the normalised output, the maximum and the total of piece i:

    wᵢ = lᵢ·exp(scale·(mᵢ − maxⱼ mⱼ))        O = Σ wᵢ·Oᵢ / Σ wᵢ

An item is a few (token, head) rows of one request.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import logits
from pallas_kernels.attention.call import Outputs
from pallas_kernels.attention.inputs import AttentionInputs
from pallas_kernels.attention.results import write_rows
from pallas_kernels.attention.schedule import (
    FEW_PIECES,
    MERGE_ITEMS,
    REQUESTS,
    Cut,
    MergeTile,
    Partials,
    Schedule,
)
from pallas_kernels.attention.softmax import RunningSoftmax
from pallas_kernels.batch.schedule import Lanes, count_workers, search
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide, iota
from pallas_kernels.common.maths import exp2
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load

_PROGRAMS_PER_SM = 5


def merge(
    cut: Cut,
    inputs: AttentionInputs,
    batch: Batch,
    schedule: Schedule,
    partials: Partials,
    outputs: Outputs,
) -> Outputs:
    """Writes the rows of the split requests into `outputs`, in place."""
    call, (tall, deep) = cut.call, cut.merge_tiles
    most_items = pl.cdiv(min(call.tokens * call.heads, len(partials.total) // 2), deep.rows)
    programs = count_workers(most_items, 1, _PROGRAMS_PER_SM)

    def kernel(
        program: Array,
        inputs: AttentionInputs,
        batch: Batch,
        schedule: Schedule,
        partials: Partials,
        outputs: Outputs,
    ) -> None:
        scale = logits.log2_scale(call, inputs.k_scale)
        columns = block(0, call.v_width, call.v_dim)

        def owner(item: Array) -> tuple[Array, Array]:
            """An item's request, and that request's first item."""
            requests, lanes = schedule.counts[REQUESTS], Lanes.of_tile(batch.requests)
            return search(schedule.first_merge_item, requests, item, lanes)

        def run(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            item, request, first = carry
            # All that both branches need is fetched in one trip.
            found = *batch.rows(request), schedule.pieces[request], schedule.first_token[request]
            merge_as = functools.partial(merge_rows, item - first, *found)
            lax.cond(found[2] <= FEW_PIECES, lambda: merge_as(tall), lambda: merge_as(deep))
            return item + programs, *owner(item + programs)

        def merge_rows(
            number: Array, start: Array, end: Array, pieces: Array, token: Array, tile: MergeTile
        ) -> None:
            (step, size), piece_rows = tile, (end - start) * call.heads
            row = number * size + iota(size)
            valid = row < piece_rows
            first_rows = token * call.heads + row

            def add_pieces(i: Array, softmax: RunningSoftmax) -> RunningSoftmax:
                piece = (i * step + iota(step))[:, None]
                some = Axis(first_rows[None, :] + piece * piece_rows, (piece < pieces) & valid)
                maxima = load(partials.maximum, some, other=-jnp.inf)
                totals = load(partials.total, some)
                outs = load(partials.out, some, columns)
                maximum = jnp.maximum(softmax.maximum, jnp.max(maxima, axis=0))
                weights = totals * exp2((maxima - maximum) * scale)
                shrink = exp2((softmax.maximum - maximum) * scale)
                output = softmax.output * shrink[:, None]
                output += jnp.sum(weights[:, :, None] * outs, axis=0)
                total = softmax.total * shrink + jnp.sum(weights, axis=0)
                return RunningSoftmax(output, maximum, total)

            empty = RunningSoftmax.empty(size, call.v_width)
            softmax = lax.fori_loop(jnp.int32(0), cdiv(pieces, step), add_pieces, empty)
            token, head = divide(row, call.heads)
            write_rows(call, inputs, outputs, start + token, head, valid, softmax.normalised())

        # The tables have left L2, so the first search does not wait to see whether it is needed.
        items = schedule.counts[MERGE_ITEMS]
        lax.while_loop(lambda carry: carry[0] < items, run, (program, *owner(program)))

    unread: dict[str, Any] = dict.fromkeys(
        ("q", "k", "v", "v_scale", "shared_k", "rel", "rel_proj")
    )
    results = launch(
        kernel,
        name="attention_merge",
        inputs={
            "inputs": dataclasses.replace(inputs, **unread),
            "batch": batch,
            "schedule": schedule,
            "partials": partials,
        },
        outputs={"outputs": outputs},
        programs=programs,
        warps=4,
    )
    return Outputs(*results["outputs"])
