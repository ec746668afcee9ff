"""The products of each chunk's queries and keys, in the preparer of the Hopper scans.

A scalar gate's decays multiply the products afterwards. A gate for each channel must go into the
operands. Then q·exp Γ and k·exp Γ replace q and k in smem, `DeltaStageSmem.written_keys` replace
the gate, and `by_channel` takes each chunk's exp Γ_last. Logarithms are base 2.
"""

import os
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.indexing import divide
from pallas_kernels.common.maths import LOG2_DECAY_FLOOR, LOG2_E, exp2, reciprocal
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.gate import LOG2_SHIFT, log2_softplus
from pallas_kernels.delta.hopper.smem import OFFSETS, SLOPE, DeltaStageSmem
from pallas_kernels.delta.inputs import Rule
from pallas_kernels.delta.within import corners, to_middle
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import broadcast_column, filled, row_numbers, widen
from pallas_kernels.mosaic_lib.mma import BLOCK, HALF, LOWER, UPPER, Place
from pallas_kernels.mosaic_lib.operands import STRIP
from pallas_kernels.mosaic_lib.smem import load_row

_INNER_HALVES = 1, 2, 4  # The halvings of a chunk that part tokens of the same eight.


class Operands(NamedTuple):
    """A stage, as TMA has fetched it."""

    smem: DeltaStageSmem
    tokens: Array
    rule: Rule
    gate_dtype: Any
    is_roomy: bool  # Whether the preparer has registers for wide parts of the channels.

    @property
    def key_dim(self) -> int:
        return int(self.smem.keys_queries.shape[0]) * STRIP


class Products(NamedTuple):
    """Of a stage's keys or its queries x, before any normalisation."""

    by_keys: Array  # Each chunk's x·kᵀ, where only s ≤ t has a meaning; for keys, only s < t.
    squares: Array  # Each token's |x|².


def find_products(operands: Operands) -> list[Products]:
    """Returns the products of the keys, and then of any queries."""
    if operands.smem.gate is None:
        return _plain_products(operands)
    return (_nested_anchors if operands.rule.lower_bound is None else _one_anchor)(operands)


class _Part(NamedTuple):
    """So many of a stage's channels, from the `first`."""

    smem: DeltaStageSmem
    first: Array
    width: int

    def load_readers(self) -> list[Array]:
        """Loads the keys, and any queries."""
        tiles = self.smem.keys_queries
        return [mma.load(*self._locate(tiles, place), self.width) for place in self.smem.places]

    def load_gate(self) -> Array:
        return mma.load(*self._locate(self.smem.gate, Place()), self.width)

    def load_offsets(self) -> Array:
        return load_row(self.smem.by_channel.at[OFFSETS], self.first, self.width)

    def store(self, readers: list[Array], written_keys: Array, decay: Array) -> None:
        """Replaces what was loaded. The last row of `decay` is exp Γ_last."""
        mma.store_row(self.smem.by_channel, self.first, decay, BLOCK - 1)
        for place, tile in zip(self.smem.places, readers, strict=True):
            mma.store(*self._locate(self.smem.keys_queries, place), tile)
        mma.store(*self._locate(self.smem.gate, Place()), written_keys)

    def _locate(self, operand: Ref, place: Place) -> tuple[Ref, Place]:
        strip, column = divide(self.first, STRIP)
        return operand.at[strip], place._replace(column=column if self.width < STRIP else 0)


def _plain_products(operands: Operands) -> list[Products]:
    """Multiplies the tiles as they are, for a scalar gate."""
    smem = operands.smem
    by_keys, qq = [filled(0, BLOCK) for _ in smem.places], filled(0, BLOCK)
    for strip in range(operands.key_dim // STRIP):
        tiles = [mma.load(smem.keys_queries.at[strip], place, STRIP) for place in smem.places]
        by_keys = [mma.matmul_transposed(x, tiles[0], p) for x, p in zip(tiles, by_keys, strict=True)]
        for q in tiles[1:]:
            qq = mma.matmul_transposed(q, q, qq)
    return [Products(x, mma.diagonal(own)) for x, own in zip(by_keys, (by_keys[0], qq), strict=False)]


def _one_anchor(operands: Operands) -> list[Products]:
    """Splits exp(Γₜ − Γₛ) into exp Γₜ·exp(−Γₛ), both of which a bounded gate keeps finite.

    The tiles that it leaves have Γ shifted by `LOG2_SHIFT`.
    """
    smem, tokens, rule, _, is_roomy = operands
    assert rule.lower_bound is not None
    width = STRIP if is_roomy else STRIP // 2
    t, s = mma.block_indices()
    slope, running_sum = smem.by_channel[SLOPE, 0], mma.ones_where(s <= t)
    real = row_numbers() < tokens
    bound = broadcast_column(jnp.where(real, jnp.float32(rule.lower_bound * LOG2_E), 0), width)

    def add_part(number: Array, sums: list[Products]) -> list[Products]:
        part = _Part(smem, number * width, width)
        exponent = widen(part.load_gate()) * slope + part.load_offsets()
        tiles = [widen(x) for x in part.load_readers()]
        g = bound * reciprocal(1 + exp2(exponent))
        decay = exp2(mma.matmul(running_sum, g.astype(jnp.float16), LOG2_SHIFT))
        decayed = [(x * decay).astype(jnp.bfloat16) for x in tiles]
        undecayed = (tiles[0] * reciprocal(decay)).astype(jnp.bfloat16)
        sums = [
            Products(mma.matmul_transposed(own, undecayed, by_keys), squares + jnp.sum(x * x, axis=1))
            for x, own, (by_keys, squares) in zip(tiles, decayed, sums, strict=True)
        ]
        part.store(decayed, undecayed, decay * 2.0**-LOG2_SHIFT)
        return sums

    zeros = [Products(filled(0, BLOCK), filled(0)) for _ in smem.places]
    return list(lax.fori_loop(0, operands.key_dim // width, add_part, zeros))


class _NestedSums(NamedTuple):
    """The sums of `_nested_anchors`, in which a product of k and one of q share a tile.

    In `own` and `inner`, each half of the columns has the keys of one half of the chunk. The upper
    rows are that half's keys, and the lower rows its queries.
    """

    own: Array  # With no decay, for the diagonal.
    inner: list[Array]  # For each of `_INNER_HALVES`.
    across: Array  # The chunk's later keys, above its later queries, by its earlier keys.
    qq: Array


def _nested_anchors(operands: Operands) -> list[Products]:
    """Splits exp(Γₜ − Γₛ) where the halving of the chunk parts t from s, as `delta.prepare` does.

    Every exponent is then a plain sum of g's, so for any gate nothing overflows or cancels.
    """
    smem, tokens, rule, gate_dtype, is_roomy = operands
    width = int(os.environ.get("X_WIDTH", 32)) if is_roomy else BLOCK
    t, s = mma.block_indices()
    to_middles = {half: mma.ones_where(to_middle(t, s, half)) for half in (*_INNER_HALVES, HALF)}
    from_start, to_end = mma.ones_where(s <= t), mma.ones_where(s > t)
    # The gates of absent rows have been zeroed, so their activations are finite.
    slope = smem.by_channel[SLOPE, 0] if rule.activate_gate else jnp.float32(LOG2_E)
    slope = broadcast_column(jnp.where(row_numbers() < tokens, slope, 0), width)

    def log2_decay(part: _Part) -> Array:
        gate = widen(lax.bitcast_convert_type(part.load_gate(), gate_dtype))
        if rule.activate_gate:
            gate = log2_softplus(LOG2_E * gate + part.load_offsets())
        return jnp.maximum(slope * gate, LOG2_DECAY_FLOOR).astype(jnp.float16)

    def within_halves(k: Array, q: Array, total: Array) -> Array:
        left = mma.stack((k, UPPER), (q, UPPER)), mma.stack((k, LOWER), (q, LOWER))
        return mma.matmul_transposed(left, k, total)

    def add_part(number: Array, sums: _NestedSums) -> _NestedSums:
        part = _Part(smem, number * width, width)
        g, tiles = mma.by_columns(log2_decay(part)), part.load_readers()

        def scaled(half: int) -> tuple[Array, Array]:
            """Without queries, the keys stand in for them."""
            factor = exp2(mma.matmul(to_middles[half], g)).astype(jnp.bfloat16)
            products = [x * factor for x in tiles]
            return products[0], products[-1]

        own = within_halves(tiles[0], tiles[-1], sums.own)
        qq = mma.matmul_transposed(tiles[1], tiles[1], sums.qq) if tiles[1:] else sums.qq
        inner = [within_halves(*scaled(h), x) for h, x in zip(_INNER_HALVES, sums.inner, strict=True)]
        k, q = scaled(HALF)
        across = mma.matmul_transposed((mma.stack((k, LOWER), (q, LOWER)), None), k, sums.across)

        decay, wide = exp2(mma.matmul(from_start, g)), [widen(x) for x in tiles]
        part.store([x * decay for x in wide], wide[0] * exp2(mma.matmul(to_end, g)), decay)
        return _NestedSums(own, inner, across, qq)

    zero = filled(0, BLOCK)
    zeros = _NestedSums(zero, [zero] * len(_INNER_HALVES), zero, zero)
    sums = lax.fori_loop(0, operands.key_dim // width, add_part, zeros, unroll=int(os.environ.get("X_UNROLL", 1)))

    def unpacked(rows: int) -> Array:
        """Gathers each entry of x·kᵀ from its own sum, for the x that has these rows of them."""
        product, *inner, across = (
            mma.stack((x, rows), (x, rows)) for x in (sums.own, *sums.inner, sums.across)
        )
        for half, x in zip((*_INNER_HALVES, HALF), (*inner, across), strict=True):
            product = jnp.where(corners(t, s, half), x, product)
        return product

    kk = unpacked(UPPER)
    queries = [Products(unpacked(LOWER), mma.diagonal(sums.qq))] if smem.places[1:] else []
    return [Products(kk, mma.diagonal(kk)), *queries]
