"""What the backward kernels take from each query's scores to rebuild its weights.

    P = 2^((score − shift)·factor − log2_sum)

The LSE gives `log2_sum`, with no shift. But float32 rounds a large LSE by more than a weight can
bear. So for those queries alone, a kernel finds the largest score again, and the sum beside it.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import logits
from pallas_kernels.attention.backward.weights import BackwardInputs, products
from pallas_kernels.attention.call import AttentionCall, KeyBlock, QueryTile
from pallas_kernels.attention.inputs import NO_MAXIMUM
from pallas_kernels.attention.terms import with_tile_terms
from pallas_kernels.batch.schedule import Tiles, count_workers
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.maths import LOG2_E, exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, load, span, store

_LARGE = 1024  # Below this, the LSE in units of log₂ is rounded by at most 2⁻¹⁴.
_TILE = 16  # The queries in a tile, and the keys in a block. Any head size then fits.
_PROGRAMS_PER_SM = 2


class Normalisers(NamedTuple):
    """The vectors are `[heads · tokens]`. A low soft cap rules out shifts, and those are None."""

    log2_sum: Ref  # It is 0 where the LSE is −∞, which would make the weights NaN.
    shift: Ref
    has_shifts: Ref  # [1], in int32: whether any shift may differ from 0.

    @property
    def unshifted(self) -> "Normalisers":
        return Normalisers(self.log2_sum, None, None)

    def tiles(self, usual: Tiles, kv_heads: int) -> Tiles:
        """A Triton kernel for shifts usually has nothing to do, so it gets few programs."""
        if self.has_shifts is None:
            return usual
        workers = count_workers(usual.workers, kv_heads, _PROGRAMS_PER_SM)
        return dataclasses.replace(usual, workers=workers, per_request=0)

    @property
    def is_wanted(self) -> Array | bool:
        """Whether a Triton kernel that is given these has work."""
        return self.has_shifts is None or self.has_shifts[0] != 0


def may_shift(call: AttentionCall) -> bool:
    return call.soft_cap is None or 2 * call.soft_cap * LOG2_E >= _LARGE


def normalisers(
    call: AttentionCall, operands: BackwardInputs, sinks: Array | None, lse: Array, batch: Batch
) -> Normalisers:
    """Finds every query's normaliser, from the LSE as `[heads · tokens]`."""
    log2_sum = lse * LOG2_E
    log2_sum = jnp.where(log2_sum == -jnp.inf, 0, log2_sum)
    if not may_shift(call):
        return Normalisers(log2_sum, None, None)
    has_shifts = jnp.any(jnp.abs(log2_sum) >= _LARGE, keepdims=True).astype(jnp.int32)
    rough = Normalisers(log2_sum, jnp.zeros_like(log2_sum), has_shifts)
    tiles = rough.tiles(Tiles.of(batch, call.tokens, _TILE, call.group), call.kv_heads)
    factor = logits.log2_scale(call, k_scale=None)

    def kernel(
        program: Array,
        operands: BackwardInputs,
        sinks: Ref,
        has_shifts: Ref,
        batch: Batch,
        log2_sum: Ref,
        shift: Ref,
    ) -> None:
        kv_head, worker = divide(program, tiles.workers)
        parts = [span(*part) for part in call.qk_parts]

        def run(request: Array, first: Array) -> None:
            queries = QueryTile.locate(call, batch, request, kv_head, first, _TILE)
            by_head = Axis(queries.head * call.tokens + queries.token, queries.valid)
            is_large = jnp.abs(load(log2_sum, by_head)) >= _LARGE
            low, high = call.mask.visible_range(queries.oldest, queries.newest, queries.keys)
            q = [load(operands.q, queries.rows(call), part) for part in parts]

            def add_block(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                keys = KeyBlock.locate(batch, request, low + i * _TILE, _TILE, low, high)
                k = [load(operands.k, keys.rows, kv_head, part) for part in parts]
                scores = with_tile_terms(call, operands.terms, batch, products(q, k), queries, keys)
                visible = call.mask.sees(queries.position[:, None], keys.position[None, :])
                scores = logits.capped(call, scores, call.scale)
                scores = jnp.where(visible & keys.wanted, scores, -jnp.inf)
                maximum = jnp.maximum(carry[0], jnp.max(scores, axis=1))
                added = jnp.sum(exp2((scores - maximum[:, None]) * factor), axis=1)
                return maximum, carry[1] * exp2((carry[0] - maximum) * factor) + added

            wanted = jnp.max(is_large.astype(jnp.int32))
            empty = jnp.full(_TILE, NO_MAXIMUM, jnp.float32), jnp.zeros(_TILE, jnp.float32)
            blocks = wanted * cdiv(jnp.maximum(high - low, 0), _TILE)
            maximum, total = lax.fori_loop(jnp.int32(0), blocks, add_block, empty)
            refined = is_large & (total > 0)
            if sinks is not None:
                sink = load(sinks, Axis(queries.head, queries.valid)).astype(jnp.float32)
                total += exp2(sink * LOG2_E - maximum * factor)
            log2_sum.finish_reads()
            store(log2_sum, by_head, value=jnp.log2(total), where=refined)
            store(shift, by_head, value=maximum, where=refined)

        pl.when(has_shifts[0] != 0)(lambda: tiles.visit(batch, worker, run))

    results = launch(
        kernel,
        name="attention_normalisers",
        inputs={"operands": operands, "sinks": sinks, "has_shifts": has_shifts, "batch": batch},
        outputs={"log2_sum": log2_sum, "shift": rough.shift},
        programs=tiles.workers * call.kv_heads,
        warps=4,
    )
    return Normalisers(results["log2_sum"], results["shift"], has_shifts)
