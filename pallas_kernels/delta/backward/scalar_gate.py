"""The gradients of q, k, β and a scalar gate, for one block and head in each program.

With Γ the block's running sum of g, the gradient of gⱼ gathers those of the Γₜ with t ≥ j. Terms
that do not decay at all, such as a token's score with itself, are left out: under fast decay, they
would swamp the rest before they cancelled.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import dot, exp2, fma
from pallas_kernels.delta.backward.blocks import Block, OverValues, column_products, diagonal
from pallas_kernels.delta.within import row_products
from pallas_kernels.triton_lib.tiles import Axis, load, store


class _Pairs(NamedTuple):
    """What a block's pairs of tokens give. A matrix takes a tile of q or k to one of a gradient."""

    q_from_k: Array
    k_from_q: Array
    k_from_k: Array
    d_gamma: Array
    d_beta: Array
    q_norm: Array
    k_norm: Array


@dataclasses.dataclass(frozen=True)
class ScalarGradients(Block):
    def store(self, _: None) -> None:
        inputs, head, scale = self.inputs, self.head, self.rule.scale
        beta, gate = self.strength(head), inputs.load_gate(self.rows, head, self.part(0))
        qs, ks, over_values = *map(self.load_parts, inputs[:2]), self.over_values()
        gamma, is_last = jnp.cumsum(self.log2_decay(gate)), iota(self.size) == self.size - 1
        last = jnp.sum(jnp.where(is_last, gamma, 0))
        from_start, to_end = exp2(gamma), exp2(last - gamma)
        pairs = self._pairs(qs, ks, over_values, beta, gamma)

        def gradients(part: Axis) -> list[Array]:
            """One product at a time, since registers hold few of their results."""
            q, k = (load(x, self.rows, inputs.key_head(head), part) for x in inputs[:2])
            with_states = self.with_states(over_values, part)
            (carried,) = with_states(lambda _, S, D: [column_products(S, D)])

            (of_q,) = with_states(lambda x, S, _: [dot(x.d_output, S)])
            sums = [carried, row_products([q], [of_q])]
            d_q = (scale * from_start)[:, None] * of_q + dot(pairs.q_from_k, k)
            store(self.out.q, self.rows, head, part, value=d_q)

            (of_reader,) = with_states(lambda x, S, _: [dot(x.d_v, S)])
            sums.append(row_products([k], [of_reader]))
            d_k = -from_start[:, None] * of_reader + dot(pairs.k_from_k, k)
            (of_writer,) = with_states(lambda x, _, D: [dot(x.error, D)])
            sums.append(row_products([k], [of_writer]))
            d_k = fma((beta * to_end)[:, None], of_writer, d_k) + dot(pairs.k_from_q, q)
            store(self.out.k, self.rows, head, part, value=d_k)
            return sums

        carried, of_q, of_reader, of_writer = self.over_parts(gradients)
        read = from_start * (scale * pairs.q_norm * of_q - pairs.k_norm * of_reader)
        written = to_end * pairs.k_norm * of_writer
        d_gamma = pairs.d_gamma + read - jnp.where(is_last, 0, beta * written)
        first = jnp.sum(read) + jnp.sum(carried) * exp2(last)
        store(self.out.gate, self.rows, head, value=first + (d_gamma - jnp.cumsum(d_gamma)))
        store(self.out.beta, self.rows, head, value=pairs.d_beta + written)

    def _pairs(
        self, qs: list[Array], ks: list[Array], over_values: OverValues, beta: Array, gamma: Array
    ) -> _Pairs:
        """A matrix's transpose is a product of its own: Triton would repeat all that led to it."""
        dtype, scale, (row, column) = self.inputs.v.dtype, self.rule.scale, self.pairs

        def scores(left: list[Array], right: list[Array]) -> Array:
            products = (dot(a, b.T) for a, b in zip(left, right, strict=True))
            return functools.reduce(jnp.add, products)

        q_norm = self.rule.inverse_norm(diagonal(scores(qs, qs)))
        kk = scores(ks, ks)
        k_norm = self.rule.inverse_norm(diagonal(kk))
        steps = gamma[None, :] - gamma[:, None]
        decay = exp2(jnp.where(row < column, steps, -steps))

        def operand(matrix: Array, norm: Array) -> Array:
            return (matrix * norm[None, :]).astype(dtype)

        # Above the diagonal, a row's token writes and a column's reads.
        (d_kk,) = over_values(lambda x: [dot(x.error, x.d_v.T)])
        d_kk = jnp.where(row < column, -decay * d_kk, 0)
        terms, later = kk * (d_kk * k_norm[None, :]), operand(d_kk * beta[:, None], k_norm)
        (d_kq,) = over_values(lambda x: [dot(x.error, x.d_output.T)])
        d_kq = jnp.where(row <= column, scale * decay * d_kq, 0)
        k_from_q = operand(d_kq * beta[:, None], q_norm)
        terms = fma(scores(ks, qs), d_kq * q_norm[None, :], terms)
        d_beta = k_norm * jnp.sum(terms, axis=1)
        terms = jnp.where(row < column, terms * (beta * k_norm)[:, None], 0)
        d_gamma = jnp.sum(terms, axis=0) - jnp.sum(terms, axis=1)

        # Below it, they change places.
        decay *= beta[None, :]
        (d_kk,) = over_values(lambda x: [dot(x.d_v, x.error.T)])
        k_from_k = jnp.where(row > column, operand(-decay * d_kk, k_norm), later)
        (d_qk,) = over_values(lambda x: [dot(x.d_output, x.error.T)])
        q_from_k = operand(jnp.where(row >= column, scale * decay * d_qk, 0), k_norm)
        return _Pairs(q_from_k, k_from_q, k_from_k, d_gamma, d_beta, q_norm, k_norm)
