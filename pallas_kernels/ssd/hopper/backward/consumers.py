"""The backward kernel's two consumers. A square tile's rows are s, and its columns t."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.maths import exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    broadcast_column,
    column_numbers,
    filled,
    optimization_barrier,
    row_numbers,
    widen,
)
from pallas_kernels.mosaic_lib.gmem import store_gmem_rows
from pallas_kernels.mosaic_lib.mma import Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_column, load_row
from pallas_kernels.mosaic_lib.sync import end_basic_block, proxy_fence, sync_warpgroup
from pallas_kernels.mosaic_lib.wgmma import Columns, by_strips, wgmma, wgmma_wait
from pallas_kernels.ssd.hopper.backward.smem import (
    DELTA,
    SKIP,
    SUMS,
    UNTIL,
    GradientStage,
    GroupChunk,
    Work,
)

# This keeps the decay finite where s > t, so that the zero scores there mask it. A mask of its own
# would spill registers.
_LARGEST_EXPONENT = 127


def within(work: Work) -> None:
    """Stores dx and the shares of `Within`, and hands each unit's d(B·Cᵀ) to `across`."""
    smem, gmem = work.smem, work.gmem
    scratch = smem.d_scores.buffers.at[0]
    # Row r of a product with this on the left sums over s < r.
    earlier = jnp.where(_is_ordered(), jnp.float32(0), 1).astype(jnp.bfloat16)
    (earlier,) = optimization_barrier(earlier)

    def run_unit(unit: GroupChunk) -> None:
        keys_slot, keys = work.await_keys(unit)
        (scores,) = wgmma_wait(0, _start_product(keys.b, keys.c))
        scores = jnp.where(_is_ordered(), scores, 0)
        smem.d_scores.reserve(unit.number)

        def add_stage(i: Array, total: Array) -> Array:
            slot, stage = work.await_stage(unit, i)
            d_products = _start_product(stage.x, stage.dy)
            from_state = _start_product(keys.b, stage.d_state)
            delta, sums = _spread(stage, DELTA), stage.vectors.at[SUMS]
            decay = exp2(jnp.minimum(load_row(sums) - _spread(stage, SUMS), _LARGEST_EXPONENT))
            (d_products,) = wgmma_wait(1, d_products)

            mixed, weighted = scores * decay, d_products * delta
            mma.store(scratch.at[0], Place(), mixed * weighted)  # dyₜ·(what xₛ adds to yₜ)
            total, d_delta, mixed = optimization_barrier(
                total + weighted * decay,
                jnp.sum(mixed * d_products, axis=1),
                mixed.astype(jnp.bfloat16),
            )
            end_basic_block(i)  # Or ptxas would put the sum off, and spill its terms.
            (from_state,) = wgmma_wait(0, from_state)
            from_state *= _spread(stage, UNTIL)
            leaving = jnp.sum(from_state * _load(stage.x), axis=1)
            from_state, leaving = optimization_barrier(from_state, leaving)
            proxy_fence()
            sync_warpgroup()

            flow = wgmma(None, [(earlier, scratch)])
            d_weighted = wgmma(from_state, [(mixed, stage.dy)])  # The cotangent of Δₛ·xₛ.
            (flow,) = wgmma_wait(1, flow)
            crossing = jnp.sum(jnp.where(_is_ordered(), flow, 0), axis=1)
            (d_weighted,) = wgmma_wait(0, d_weighted)
            d_x = d_weighted * delta + load_row(stage.vectors.at[SKIP]) * _load(stage.dy)
            proxy_fence()
            smem.stages.release(slot)
            sync_warpgroup()  # Every warp's product has read the scratch.

            shares = d_delta + leaving, leaving, crossing
            for ref, share in zip(gmem.within, shares, strict=True):
                work.store_share(ref, unit, i, share)
            column = work.strip(unit, i) * STRIP
            store_gmem_rows(gmem.d_x, unit.rows(), d_x.astype(gmem.d_x.dtype), column)
            return total

        total = lax.fori_loop(
            jnp.int32(0), jnp.int32(work.tiling.tiles), add_stage, filled(0, ROWS)
        )
        mma.store(scratch.at[0], Place(), jnp.where(_is_ordered(), total, 0))
        proxy_fence()
        smem.d_scores.publish(0)
        smem.units.release(keys_slot)

    smem.d_scores.drain(work.each_unit(run_unit))


def across(work: Work) -> None:
    """Stores dB, dC, and the shares of `Across` and of dD."""
    smem, gmem, width = work.smem, work.gmem, work.tiling.state_size
    dtype = gmem.d_x.dtype

    def run_unit(unit: GroupChunk) -> None:
        keys_slot, keys = work.await_keys(unit)

        def add_stage(i: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
            slot, stage = work.await_stage(unit, i)
            read = _start_product(keys.c, stage.state)
            shares = [(gmem.across.carried, _row_products(stage.state, stage.d_state, Place()))]
            if gmem.d_skip is not None:
                shares.append((gmem.d_skip, _row_products(stage.x, stage.dy, Place.transpose())))
            (read,) = wgmma_wait(0, read)

            dy = _load(stage.dy) * broadcast_column(exp2(_column(stage, SUMS)), STRIP)
            shares.append((gmem.across.recalled, jnp.sum(read * dy, axis=1)))
            weight = broadcast_column(_column(stage, UNTIL) * _column(stage, DELTA), STRIP)
            x, dy = optimization_barrier((_load(stage.x) * weight).astype(dtype), dy.astype(dtype))
            d_b = wgmma(totals[0], [(x, stage.d_state)])
            totals = wgmma_wait(0, d_b, wgmma(totals[1], [(dy, stage.state)]))
            proxy_fence()
            smem.stages.release(slot)
            for ref, column in shares:
                work.store_share(ref, unit, i, column)
            return totals

        zeros = filled(0, width), filled(0, width)
        d_b, d_c = lax.fori_loop(jnp.int32(0), jnp.int32(work.tiling.tiles), add_stage, zeros)

        smem.d_scores.wait(0)
        d_scores = smem.d_scores.buffers.at[0]
        transposed = mma.load(d_scores.at[0], Place.transpose(), ROWS)
        d_b = wgmma(d_b, [(Columns(d_scores, 0, STRIP), keys.c)])
        totals = wgmma_wait(0, d_b, wgmma(d_c, [(transposed, keys.b)]))
        smem.d_scores.release(0)
        smem.units.release(keys_slot)
        for ref, total in zip(gmem.d_keys, totals, strict=True):
            store_gmem_rows(ref, unit.rows(), total.astype(dtype), unit.group * width)

    work.each_unit(run_unit)


def _is_ordered() -> Array:
    """Masks s ≤ t."""
    t, offset = column_numbers(ROWS)
    return t >= broadcast_column(row_numbers() - offset, ROWS)


def _start_product(left: Ref, right: Ref) -> Array:
    """Starts the wgmma of left·rightᵀ, for two operands in smem."""
    width = STRIP * left.shape[0]
    pairs = zip(by_strips(left, width), by_strips(right, width), strict=True)
    return wgmma(None, list(pairs), transposed=True)


def _row_products(left: Ref, right: Ref, place: Place) -> Array:
    """Returns Σⱼ aᵢⱼ·bᵢⱼ for two operands, or for their transposes, on the tensor cores."""
    return mma.row_products(
        (mma.load(left.at[strip], place, STRIP), mma.load(right.at[strip], place, STRIP))
        for strip in range(left.shape[0])
    )


def _load(operand: Ref) -> Array:
    return widen(mma.load(operand.at[0], Place(), STRIP))


def _column(stage: GradientStage, vector: int) -> Array:
    return load_column(stage.vectors.at[vector])


def _spread(stage: GradientStage, vector: int) -> Array:
    return broadcast_column(_column(stage, vector), ROWS)
