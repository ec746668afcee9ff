"""The gradients of q, k, β and a scalar gate, for one block and head in each program.

In the terms of `blocks`, with Γ the block's running sum of g and Lₜₛ = exp(Γₜ − Γₛ):

    dQK = scale·L∘(dO Eᵀ) for s ≤ t        dKK = −L∘(dV Eᵀ) for s < t
    dq̂ = scale·exp Γ·dO S + dQK (β·k̂)
    dk̂ = −exp Γ·dV S + dKK (β·k̂) + β·(exp(Γ_last − Γ)·E D + dQKᵀ q̂ + dKKᵀ k̂)

The gradient of gⱼ gathers those of the Γₜ with t ≥ j. Terms that do not decay at all, such as a
token's score with itself, are left out: under fast decay, they would swamp the rest before they
cancelled.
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
    """What a block's pairs of tokens add to the gradients, and the inverse norms of q and k.

    The matrix `x_from_y` multiplies a raw tile of y, to give a term of x̂'s gradient.
    """

    q_from_k: Array
    k_from_q: Array
    k_from_k: Array
    d_gamma: Array
    d_beta: Array
    q_norm: Array
    k_norm: Array


@dataclasses.dataclass(frozen=True)
class ScalarGradients(Block):
    """Finds one block's gradients. Those of q and k are this head's share of dq̂ and dk̂."""

    def store(self) -> None:
        inputs, head, scale = self.inputs, self.head, self.rule.scale
        beta = self.strength(head)
        gate = inputs.load_gate(self.rows, head, self.part(0))
        qs, ks = self.load_parts(inputs.q), self.load_parts(inputs.k)
        over_values = self.over_values()
        gamma = jnp.cumsum(self.log2_decay(gate))
        is_last = iota(self.size) == self.size - 1
        gamma_last = jnp.sum(jnp.where(is_last, gamma, 0))
        from_start, to_end = exp2(gamma), exp2(gamma_last - gamma)
        pairs = self._pairs(qs, ks, over_values, beta, gamma)

        def gradients(part: Axis) -> list[Array]:
            """Stores a part of dq̂ and dk̂, and returns its terms of the gradients of Γ and β.

            It takes one product at a time, since registers hold few of their results.
            """
            q, k = (load(x, self.rows, inputs.key_head(head), part) for x in (inputs.q, inputs.k))
            with_states = self.with_states(over_values, part)
            (carried,) = with_states(lambda _, S, D: [column_products(S, D)])

            (of_q,) = with_states(lambda x, S, _: [dot(x.d_output, S)])
            along_q = row_products([q], [of_q])
            d_q = (scale * from_start)[:, None] * of_q + dot(pairs.q_from_k, k)
            store(self.out.q, self.rows, head, part, value=d_q)

            (of_reader,) = with_states(lambda x, S, _: [dot(x.d_v, S)])
            along_reader = row_products([k], [of_reader])
            d_k = -from_start[:, None] * of_reader + dot(pairs.k_from_k, k)
            (of_writer,) = with_states(lambda x, _, D: [dot(x.error, D)])
            along_writer = row_products([k], [of_writer])
            d_k = fma((beta * to_end)[:, None], of_writer, d_k) + dot(pairs.k_from_q, q)
            store(self.out.k, self.rows, head, part, value=d_k)
            return [carried, along_q, along_reader, along_writer]

        carried, along_q, along_reader, along_writer = self.over_parts(gradients)
        read = from_start * (scale * pairs.q_norm * along_q - pairs.k_norm * along_reader)
        written = to_end * pairs.k_norm * along_writer
        d_gamma = pairs.d_gamma + read - jnp.where(is_last, 0, beta * written)
        # The first g decays just the paths from S. Each later one loses the Γ's before it.
        d_first_g = jnp.sum(read) + jnp.sum(carried) * exp2(gamma_last)
        d_g = d_first_g + (d_gamma - jnp.cumsum(d_gamma))
        store(self.out.gate, self.rows, head, value=d_g)
        store(self.out.beta, self.rows, head, value=pairs.d_beta + written)

    def _pairs(
        self, qs: list[Array], ks: list[Array], over_values: OverValues, beta: Array, gamma: Array
    ) -> _Pairs:
        """Makes dQK and dKK, and their transposes.

        A transpose is a product of its own, since Triton would repeat all that led to the matrix.
        """
        dtype, scale = self.inputs.v.dtype, self.rule.scale
        row, column = self.pairs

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
        terms = kk * (d_kk * k_norm[None, :])
        k_from_later_k = operand(d_kk * beta[:, None], k_norm)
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
        k_from_k = jnp.where(row > column, operand(-decay * d_kk, k_norm), k_from_later_k)
        (d_qk,) = over_values(lambda x: [dot(x.d_output, x.error.T)])
        q_from_k = operand(jnp.where(row >= column, scale * decay * d_qk, 0), k_norm)
        return _Pairs(q_from_k, k_from_q, k_from_k, d_gamma, d_beta, q_norm, k_norm)
