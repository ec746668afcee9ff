"""The products of each chunk's queries and keys, in the preparer of the Hopper scans.

A scalar gate's decays multiply the products afterwards. A gate for each channel must go into the
operands. Then q·exp Γ and k·exp Γ replace q and k in smem, `DeltaStageSmem.written_keys` replace
the gate, and `by_channel` takes each chunk's exp Γ_last. Logarithms are base 2.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.indexing import divide
from pallas_kernels.common.maths import exp2, reciprocal
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.hopper.gate import LOG2_SHIFT
from pallas_kernels.delta.hopper.smem import DeltaStageSmem
from pallas_kernels.delta.within import corners, to_middle
from pallas_kernels.mosaic_lib import mma
from pallas_kernels.mosaic_lib.fragments import filled, widen
from pallas_kernels.mosaic_lib.mma import BLOCK, HALF, LOWER, UPPER, ByColumns, Place
from pallas_kernels.mosaic_lib.operands import STRIP

_PART = 32  # The channels that `_nested_anchors` takes at a time. More would spill registers.
_INNER_HALVES = 1, 2, 4  # The halvings of a chunk that part tokens of the same eight.


class Products(NamedTuple):
    """Of a stage's keys or its queries x, before any normalisation."""

    by_keys: Array  # Each chunk's x·kᵀ, where only s ≤ t has a meaning; for keys, only s < t.
    squares: Array  # Each token's |x|².


def find_products(smem: DeltaStageSmem, *, is_bounded: bool) -> list[Products]:
    """Returns the products of the keys, and then of any queries."""
    if smem.gate is None:
        return _plain_products(smem)
    return (_one_anchor if is_bounded else _nested_anchors)(smem)


class _Part(NamedTuple):
    """So many of a stage's channels, from the `first`."""

    smem: DeltaStageSmem
    first: Array
    width: int

    def load_readers(self) -> list[Array]:
        """Loads the keys, and any queries."""
        tiles = self.smem.keys_queries
        return [mma.load(*self._locate(tiles, place), self.width) for place in self.smem.places]

    def load_g(self) -> ByColumns:
        bits = mma.load_by_columns(*self._locate(self.smem.gate, Place()), self.width)
        return ByColumns(lax.bitcast_convert_type(bits.registers, jnp.float16))

    def store(self, readers: list[Array], written_keys: Array, decay: Array) -> None:
        """Replaces what was loaded. The last row of `decay` is exp Γ_last."""
        mma.store_row(self.smem.by_channel, self.first, decay, BLOCK - 1)
        for place, tile in zip(self.smem.places, readers, strict=True):
            mma.store(*self._locate(self.smem.keys_queries, place), tile)
        mma.store(*self._locate(self.smem.gate, Place()), written_keys)

    def _locate(self, operand: Ref, place: Place) -> tuple[Ref, Place]:
        strip, column = divide(self.first, STRIP)
        return operand.at[strip], place._replace(column=column if self.width < STRIP else 0)


def _plain_products(smem: DeltaStageSmem) -> list[Products]:
    """Multiplies the tiles as they are, for a scalar gate."""
    by_keys, qq = [filled(0, BLOCK) for _ in smem.places], filled(0, BLOCK)
    for strip in range(smem.keys_queries.shape[0]):
        tiles = [mma.load(smem.keys_queries.at[strip], place, STRIP) for place in smem.places]
        by_keys = [
            mma.matmul_transposed(x, tiles[0], p) for x, p in zip(tiles, by_keys, strict=True)
        ]
        for q in tiles[1:]:
            qq = mma.matmul_transposed(q, q, qq)
    return [
        Products(x, mma.diagonal(own)) for x, own in zip(by_keys, (by_keys[0], qq), strict=False)
    ]


def _one_anchor(smem: DeltaStageSmem) -> list[Products]:
    """Splits exp(Γₜ − Γₛ) into exp Γₜ·exp(−Γₛ), both of which a bounded gate keeps finite.

    The tiles that it leaves have Γ shifted by `LOG2_SHIFT`.
    """
    t, s = mma.block_indices()
    running_sum = mma.ones_where(s <= t)

    def add_strip(number: Array, sums: list[Products]) -> list[Products]:
        part = _Part(smem, number * STRIP, STRIP)
        decay = exp2(mma.matmul(running_sum, part.load_g(), LOG2_SHIFT))
        tiles = [widen(x) for x in part.load_readers()]
        decayed = [(x * decay).astype(jnp.bfloat16) for x in tiles]
        undecayed = (tiles[0] * reciprocal(decay)).astype(jnp.bfloat16)
        sums = [
            Products(
                mma.matmul_transposed(own, undecayed, by_keys), squares + jnp.sum(x * x, axis=1)
            )
            for x, own, (by_keys, squares) in zip(tiles, decayed, sums, strict=True)
        ]
        part.store(decayed, undecayed, decay * 2.0**-LOG2_SHIFT)
        return sums

    zeros = [Products(filled(0, BLOCK), filled(0)) for _ in smem.places]
    return list(lax.fori_loop(0, smem.keys_queries.shape[0], add_strip, zeros))


class _NestedSums(NamedTuple):
    """The sums of `_nested_anchors`, in which a product of k shares a tile with any of q.

    In `own` and `inner` then, each half of the columns has the keys of one half of the chunk. The
    upper rows are that half's keys, and the lower rows its queries.
    """

    own: Array  # With no decay, for the diagonal.
    inner: list[Array]  # For each of `_INNER_HALVES`.
    across: Array  # The chunk's later keys, above its later queries, by its earlier keys.
    qq: Array


def _nested_anchors(smem: DeltaStageSmem) -> list[Products]:
    """Splits exp(Γₜ − Γₛ) where the halving of the chunk parts t from s, as `delta.prepare` does.

    Every exponent is then a plain sum of g's, so for any gate nothing overflows or cancels.
    """
    has_queries = len(smem.places) > 1
    t, s = mma.block_indices()
    masks = [to_middle(t, s, half) for half in _INNER_HALVES]
    masks += [((t ^ s) < HALF) & x for x in (s <= t, s > t)]

    def within_halves(k: Array, q: Array, total: Array) -> Array:
        left: Array | tuple[Array, Array] = k
        if has_queries:
            left = mma.stack((k, UPPER), (q, UPPER)), mma.stack((k, LOWER), (q, LOWER))
        return mma.matmul_transposed(left, k, total)

    def add_part(number: Array, sums: _NestedSums) -> _NestedSums:
        part = _Part(smem, number * _PART, _PART)
        g, tiles = part.load_g(), part.load_readers()

        # The last two are the decays from the start of a token's half, and to its end.
        *factors, before, after = map(exp2, mma.sums_within_halves(masks, g))

        def scaled(factor: Array) -> tuple[Array, Array]:
            products = [x * factor.astype(jnp.bfloat16) for x in tiles]
            return products[0], products[-1]

        own = within_halves(tiles[0], tiles[-1], sums.own)
        qq = mma.matmul_transposed(tiles[1], tiles[1], sums.qq) if has_queries else sums.qq
        inner = [within_halves(*scaled(f), x) for f, x in zip(factors, sums.inner, strict=True)]
        k, q = scaled(mma.stack((after, UPPER), (before, LOWER)))
        later = mma.stack((k, LOWER), (q, LOWER)) if has_queries else k
        across = mma.matmul_transposed((later, None), k, sums.across)

        # Multiplying in the other half's whole decay is faster than another exponential.
        whole = before * after
        other = mma.stack((whole, LOWER), (whole, UPPER))
        decay = mma.stack((before, UPPER), (before * other, LOWER))
        to_end = mma.stack((after * other, UPPER), (after, LOWER))
        wide = [widen(x) for x in tiles]
        part.store([x * decay for x in wide], wide[0] * to_end, decay)
        return _NestedSums(own, inner, across, qq)

    zero = filled(0, BLOCK)
    zeros = _NestedSums(zero, [zero] * len(_INNER_HALVES), zero, zero)
    sums = lax.fori_loop(0, smem.keys_queries.shape[0] * STRIP // _PART, add_part, zeros)

    def unpacked(rows: int) -> Array:
        """Gathers each entry of x·kᵀ from its own sum, for the x that has these rows of them."""
        product, *inner, across = (
            mma.stack((x, rows), (x, rows)) if has_queries else x
            for x in (sums.own, *sums.inner, sums.across)
        )
        for half, x in zip((*_INNER_HALVES, HALF), (*inner, across), strict=True):
            product = mma.where(corners(t, s, half), x, product)
        return product

    kk = unpacked(UPPER)
    queries = [Products(unpacked(LOWER), mma.diagonal(sums.qq))] if has_queries else []
    return [Products(kk, mma.diagonal(kk)), *queries]
