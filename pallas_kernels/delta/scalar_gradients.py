"""The gradients of q, k, β and a scalar gate, for one block and key head in each program.

A program passes twice over the key head's value heads: for the pairs of tokens within the block,
and for the states around it. Together, the two would not fit in registers. The gradient of gⱼ
gathers the terms that decay across token j. A token's score with itself is not one, and is left
out: under fast decay, it would swamp the rest before it cancelled.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import Batch
from pallas_kernels.delta.blocks import Block, BlockConfig, Swept, Values, column_products
from pallas_kernels.delta.chunks import Chunking
from pallas_kernels.delta.inputs import Inputs, Rule
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import dot, exp2
from pallas_kernels.schedule import fill_rows
from pallas_kernels.tiles import Axis, block, divide, iota, load, store, tile_size

_PAIRS, _STATES = 0, 1


class Gradients(NamedTuple):
    q: Ref
    k: Ref
    g: Ref  # Of the activated g and β, in float32. In the kernel, each pass writes its share.
    beta: Ref


def scalar_gradients(
    inputs: Inputs, batch: Batch, swept: Swept, config: BlockConfig, rule: Rule
) -> Gradients:
    (tokens, key_heads, key_dim), heads = inputs.k.shape, inputs.v.shape[1]
    blocks = Chunking(config.tokens, shifts=False)
    lanes = blocks.lanes(batch, tokens)

    def kernel(program: Array, inputs: Inputs, batch: Batch, swept: Swept, out: Gradients) -> None:
        lane, key_head = divide(program, key_heads)

        def run(item: Array, rows: Axis) -> None:
            _Gradients(inputs, rule, item, rows, swept, config, out, key_head).store()

        blocks.visit(batch, tokens, lane, run)
        columns = block(0, tile_size(key_dim), key_dim)
        for ref in (out.q, out.k):
            fill_rows(ref, batch.tokens, tokens, key_head, columns, lane=lane, lanes=lanes)

    keys = jax.ShapeDtypeStruct(inputs.k.shape, inputs.k.dtype)
    shares = jax.ShapeDtypeStruct((2, heads, tokens), jnp.float32)
    out: Gradients = launch(
        kernel,
        name="delta_scalar_gradients",
        inputs={"inputs": inputs, "batch": batch, "swept": swept},
        outputs={"out": Gradients(keys, keys, shares, shares)},
        programs=lanes * key_heads,
        warps=config.warps,
        stages=config.stages,
    )["out"]
    g, beta = ((x[_PAIRS] + x[_STATES]).T for x in (out.g, out.beta))
    return out._replace(g=g, beta=beta)


@dataclasses.dataclass(frozen=True)
class _Gradients(Block):
    out: Gradients
    key_head: Array

    def store(self) -> None:
        inputs, dtype = self.inputs, self.inputs.v.dtype
        per_key = inputs.v.shape[1] // inputs.k.shape[1]
        heads = self.key_head * per_key, (self.key_head + 1) * per_key
        qs, ks = (self.load_parts(x, self.key_head) for x in (inputs.q, inputs.k))
        q_norm, k_norm = self.inverse_norm(qs), self.inverse_norm(ks)

        zeros = jnp.zeros((self.size, self.size), jnp.float32)
        qk, kk = (
            sum((dot(x, k.T) for x, k in zip(xs, ks, strict=True)), zeros)
            * (norm[:, None] * k_norm[None, :])
            for xs, norm in ((qs, q_norm), (ks, k_norm))
        )
        add_pairs = functools.partial(self._add_pairs, qk, kk)
        d_qk, d_kk = (x.astype(dtype) for x in lax.fori_loop(*heads, add_pairs, (zeros, zeros)))
        d_qs, d_ks = [], []
        for q, k in zip(qs, ks, strict=True):
            q, k = (q * q_norm[:, None]).astype(dtype), (k * k_norm[:, None]).astype(dtype)
            d_qs.append(dot(d_qk, k))
            d_ks.append(dot(d_qk.T, q) + dot(d_kk, k) + dot(d_kk.T, k))

        add_states = functools.partial(self._add_states, q_norm, k_norm)
        d_qs, d_ks = lax.fori_loop(*heads, add_states, (d_qs, d_ks))
        for ref, raw, d_unit in ((self.out.q, inputs.q, d_qs), (self.out.k, inputs.k, d_ks)):
            self.store_through_norm(ref, self.key_head, self.load_parts(raw, self.key_head), d_unit)

    def _add_pairs(
        self, qk: Array, kk: Array, head: Array, sums: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        """Adds one head's share to the cotangents of the undecayed scores q̂ₜ·k̂ₛ and k̂ₜ·k̂ₛ."""
        (t, s), beta, gamma = self.pairs, self.strength(head), self._gamma(head)
        d_qk, d_kk = self.over_values(head)(
            lambda x: [dot(x.d_output, x.error.T), dot(x.d_v, x.error.T)]
        )
        decay = exp2(jnp.where(t >= s, gamma[:, None] - gamma[None, :], 0))
        d_qk = jnp.where(t >= s, self.rule.scale * decay * d_qk, 0)
        d_kk = jnp.where(t > s, -decay * d_kk, 0)
        terms = qk * d_qk + kk * d_kk
        store(self.out.beta, _PAIRS, head, self.rows, value=jnp.sum(terms, axis=0))
        terms = jnp.where(t > s, terms * beta[None, :], 0)
        d_gamma = jnp.sum(terms, axis=1) - jnp.sum(terms, axis=0)
        d_g = jnp.sum(jnp.where(t <= s, d_gamma[None, :], 0), axis=1)
        store(self.out.g, _PAIRS, head, self.rows, value=d_g)
        return sums[0] + d_qk * beta[None, :], sums[1] + d_kk * beta[None, :]

    def _add_states(
        self, q_norm: Array, k_norm: Array, head: Array, sums: tuple[list[Array], list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        """Adds one head's share, through S and D, to the parts of q̂'s and k̂'s gradients."""
        (t, s), beta, gamma = self.pairs, self.strength(head), self._gamma(head)
        last = jnp.sum(jnp.where(iota(self.size) == self.size - 1, gamma, 0))
        from_start, to_end = exp2(gamma), exp2(last - gamma)
        over_values, d_qs, d_ks = self.over_values(head), [], []
        read = written = jnp.zeros(self.size, jnp.float32)
        carried = jnp.float32(0)
        for part, d_q, d_k in zip(self.parts, *sums, strict=True):
            through, of_q, of_reader, of_writer = over_values(
                functools.partial(self._with_states, head, part)
            )
            q, k = (load(x, self.rows, self.key_head, part) for x in (self.inputs.q, self.inputs.k))
            carried += jnp.sum(through)
            read += self.rule.scale * q_norm * jnp.sum(q * of_q, axis=1)
            read -= k_norm * jnp.sum(k * of_reader, axis=1)
            written += k_norm * jnp.sum(k * of_writer, axis=1)
            d_qs.append(d_q + (self.rule.scale * from_start)[:, None] * of_q)
            d_ks.append(
                d_k - from_start[:, None] * of_reader + (beta * to_end)[:, None] * of_writer
            )
        read, d_beta = read * from_start, written * to_end
        across = jnp.where(t <= s, read[None, :], (beta * d_beta)[None, :])
        d_g = jnp.sum(across, axis=1) + carried * exp2(last)
        store(self.out.g, _STATES, head, self.rows, value=d_g)
        store(self.out.beta, _STATES, head, self.rows, value=d_beta)
        return d_qs, d_ks

    def _with_states(self, head: Array, part: Axis, x: Values) -> list[Array]:
        entering, d_leaving = self.states(head, x.dims, part)
        pairs = (x.d_output, entering), (x.d_v, entering), (x.error, d_leaving)
        return [column_products(entering, d_leaving), *(dot(a, b) for a, b in pairs)]

    def _gamma(self, head: Array) -> Array:
        return jnp.cumsum(self.log2_decay(self.inputs.load_gate(self.rows, head, self.part(0))))
