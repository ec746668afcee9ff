"""The gradients of q, k, β and a scalar gate, for one block and head in each program.

With Γ the block's running sum of g, the gradient of gⱼ gathers those of the Γₜ with t ≥ j. Terms
that do not decay at all, such as a token's score with itself, are left out: under fast decay, they
would swamp the rest before they cancelled.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta.blocks import Block, Values, column_products, diagonal
from pallas_kernels.delta.within import row_products
from pallas_kernels.maths import dot, exp2, fma
from pallas_kernels.tiles import Axis, iota, load, store


@dataclasses.dataclass(frozen=True)
class ScalarGradients(Block):
    def store(self, _: None) -> None:
        inputs, head, dtype, (s, t) = self.inputs, self.head, self.inputs.v.dtype, self.pairs
        scale, key_head, beta = self.rule.scale, inputs.key_head(head), self.strength(head)
        gamma = jnp.cumsum(self.log2_decay(inputs.load_gate(self.rows, head, self.part(0))))
        is_last = iota(self.size) == self.size - 1
        last = jnp.sum(jnp.where(is_last, gamma, 0))
        from_start, to_end = exp2(gamma), exp2(last - gamma)
        qs, ks = self.load_parts(inputs.q), self.load_parts(inputs.k)

        # Pairs of tokens: s writes, and t reads.
        qq, kq, kk = (
            functools.reduce(jnp.add, (dot(a, b.T) for a, b in zip(*pair, strict=True)))
            for pair in ((qs, qs), (ks, qs), (ks, ks))
        )
        q_norm, k_norm = (self.rule.inverse_norm(diagonal(x)) for x in (qq, kk))
        over_values = self.over_values()
        d_kq, d_kk = over_values(lambda x: [dot(x.error, x.d_output.T), dot(x.error, x.d_v.T)])
        decay = exp2(jnp.where(s <= t, gamma[None, :] - gamma[:, None], -jnp.inf))
        d_kq, d_kk = scale * decay * d_kq, jnp.where(s < t, -decay * d_kk, 0)
        terms = fma(kq * q_norm[None, :], d_kq, kk * k_norm[None, :] * d_kk)
        d_beta = k_norm * jnp.sum(terms, axis=1)
        terms = jnp.where(s < t, terms * (beta * k_norm)[:, None], 0)
        d_gamma = jnp.sum(terms, axis=0) - jnp.sum(terms, axis=1)
        # The matrices take the norms, so that q and k are operands as they are. But a small key's
        # inverse norm is too large for float16.
        folds = dtype != jnp.float16
        q_factor, k_factor = (x if folds else jnp.ones_like(x) for x in (q_norm, k_norm))
        d_kq, d_kk = d_kq * beta[:, None], d_kk * beta[:, None]
        q_from_k, k_from_q = (
            (d_kq * x).astype(dtype) for x in (k_factor[:, None], q_factor[None, :])
        )
        later, earlier = ((d_kk * x).astype(dtype) for x in (k_factor[None, :], k_factor[:, None]))
        k_from_k = jnp.where(s < t, later, earlier.T)

        def gradients(part: Axis) -> list[Array]:
            q, k = (load(x, self.rows, key_head, part) for x in (inputs.q, inputs.k))
            carried, of_q, of_reader, of_writer = over_values(
                functools.partial(self._with_states, part)
            )
            sums = [row_products([x], [d]) for x, d in ((q, of_q), (k, of_reader), (k, of_writer))]
            if not folds:
                q, k = ((x * n[:, None]).astype(dtype) for x, n in ((q, q_norm), (k, k_norm)))
            d_q = (scale * from_start)[:, None] * of_q + dot(q_from_k.T, k)
            self.add_share(self.out.q, self.rows, part, d_q)
            d_k = fma((beta * to_end)[:, None], of_writer, -from_start[:, None] * of_reader)
            self.add_share(self.out.k, self.rows, part, d_k + dot(k_from_q, q) + dot(k_from_k, k))
            return [carried, *sums]

        carried, of_q, of_reader, of_writer = self.over_parts(gradients)
        read = from_start * (scale * q_norm * of_q - k_norm * of_reader)
        written = to_end * k_norm * of_writer
        d_gamma += read - jnp.where(is_last, 0, beta * written)
        first = jnp.sum(read) + jnp.sum(carried) * exp2(last)
        store(self.out.gate, self.rows, head, value=first + (d_gamma - jnp.cumsum(d_gamma)))
        store(self.out.beta, self.rows, head, value=d_beta + written)

    def _with_states(self, part: Axis, x: Values) -> list[Array]:
        entering, d_leaving = self.states(x.dims, part)
        pairs = (x.d_output, entering), (x.d_v, entering), (x.error, d_leaving)
        return [column_products(entering, d_leaving), *(dot(a, b) for a, b in pairs)]
