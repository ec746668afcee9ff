"""The delta rule's first prefill kernel: the work on each chunk that needs no state.

With Γ the chunk's running sum of g, and ⟨a, b⟩ₜₛ = Σ_c aₜ_c·bₛ_c·exp(Γₜ_c − Γₛ_c), it finds the
scores ⟨q̂, k̂⟩ and solves for (I + M)⁻¹, where Mₜₛ = ⟨k̂, k̂⟩ₜₛ·βₛ below the diagonal. Logs are base 2.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide, iota, tile_size
from pallas_kernels.common.maths import LOG2_E, dot, exp2
from pallas_kernels.delta.chunks import Chunking, Prepared
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.within import Chunk, halves, to_middle
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, store

_CHANNELS = 32  # Of a per-channel gate, at a time. More would spill registers.


def prepare(inputs: DeltaInputs, batch: Batch, chunking: Chunking, rule: Rule) -> Prepared:
    tokens, heads, _ = inputs.v.shape
    # With a scalar gate, the value heads of one key head share its products, and one program.
    width = heads if inputs.per_channel else inputs.k.shape[1]

    def kernel(program: Array, inputs: DeltaInputs, batch: Batch, out: Prepared) -> None:
        worker, head = divide(program, width)

        def run(item: Array, rows: Axis) -> None:
            chunk = _Preparation(inputs, rule, item, rows, out)
            (chunk.per_channel if inputs.per_channel else chunk.scalar)(head)

        chunking.visit(batch, tokens, worker, run)

    results = launch(
        kernel,
        name="delta_prepare",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"out": chunking.workspace(inputs, batch, rule)},
        programs=chunking.workers(batch, tokens) * width,
        warps=1,  # With one warp, the many small products need no barriers.
        stages=3 if inputs.per_channel and not rule.wide else 2,
    )
    return Prepared(*results["out"])


@dataclasses.dataclass(frozen=True)
class _Preparation(Chunk):
    out: Prepared

    def scalar(self, key_head: Array) -> None:
        inputs, (t, s) = self.inputs, self.pairs
        key_dim, per_key = inputs.k.shape[2], inputs.v.shape[1] // inputs.k.shape[1]
        columns = block(0, tile_size(key_dim, 16), key_dim)
        q, k = (load(x, self.rows, key_head, columns) for x in (inputs.q, inputs.k))
        q_norm, k_norm = self.inverse_norm([q]), self.inverse_norm([k])
        qk = dot(q, k.T) * q_norm[:, None] * k_norm[None, :]
        kk = dot(k, k.T) * k_norm[:, None] * k_norm[None, :]

        def value_head(member: Array) -> None:
            head = key_head * per_key + member
            beta = self.strength(head)
            sums = jnp.cumsum(self.log2_decay(inputs.load_gate(self.rows, head, columns)))
            last = jnp.sum(jnp.where(iota(self.size) == self.size - 1, sums, 0))
            factors = q_norm * exp2(sums), k_norm * exp2(sums), beta * k_norm * exp2(last - sums)
            for ref, factor in zip(self.out.decayed, factors, strict=True):
                store(ref, head, self.rows, value=factor)
            store(self.out.decay, head, self.item, 0, value=exp2(last))
            decay = exp2(jnp.where(t >= s, sums[:, None] - sums[None, :], 0))
            self._finish(head, beta, qk * decay, kk * decay)

        for_each(0, 1, per_key, value_head)

    def per_channel(self, head: Array) -> None:
        inputs, rule = self.inputs, self.rule
        key_dim, key_head = inputs.k.shape[2], inputs.key_head(head)
        width = tile_size(key_dim, 16, _CHANNELS)
        parts = [block(i, width, key_dim) for i in range(pl.cdiv(key_dim, width))]
        qs, ks = (
            [load(x, self.rows, key_head, part) for part in parts] for x in (inputs.q, inputs.k)
        )
        beta = self.strength(head)
        q_norm, k_norm = self.inverse_norm(qs), self.inverse_norm(ks)
        products = self._one_anchor if rule.bounds_decay else self._nested_anchors

        def add(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            """Loading q and k again, from the cache, is cheaper than holding them."""
            part = block(i, width, key_dim)
            q, k = (load(x, self.rows, key_head, part) for x in (inputs.q, inputs.k))
            g = self.log2_decay(inputs.load_gate(self.rows, head, part)).astype(self.small)
            total = jnp.sum(g.astype(jnp.float32), axis=0)
            qk, kk, decayed = products(q * q_norm[:, None], k * k_norm[:, None], g, total, *sums)
            decayed[2] *= beta[:, None]
            for ref, tile in zip(self.out.decayed, decayed, strict=True):
                store(ref, head, self.rows, part, value=tile)
            store(self.out.decay, head, self.item, part, value=exp2(total))
            return qk, kk

        zeros = jnp.zeros((self.size, self.size), jnp.float32)
        qk, kk = lax.fori_loop(jnp.int32(0), jnp.int32(len(parts)), add, (zeros, zeros))
        self._finish(head, beta, qk, kk)

    def _one_anchor(
        self, q: Array, k: Array, g: Array, total: Array, qk: Array, kk: Array
    ) -> tuple[Array, Array, list[Array]]:
        """Splits exp(Γₜ − Γₛ) at half of the lowest Γ that the gate's bound allows.

        Both factors then fit in bfloat16, for up to 32 tokens, and only entries above the diagonal
        can overflow. The anchor is a constant, so no later gate changes how a token is rounded.
        """
        assert self.rule.lower_bound is not None
        (t, s), shift = self.pairs, round(-self.rule.lower_bound * LOG2_E * self.size / 2)
        level = dot((s <= t).astype(jnp.float32).astype(g.dtype), g) + shift
        q, k, inverse = q * exp2(level), k * exp2(level), k * exp2(-level)
        right = inverse.astype(jnp.bfloat16).T
        qk, kk = qk + dot(q.astype(right.dtype), right), kk + dot(k.astype(right.dtype), right)
        return qk, kk, [q * 2.0**-shift, k * 2.0**-shift, inverse * exp2(total + shift)]

    def _nested_anchors(
        self, q: Array, k: Array, g: Array, total: Array, qk: Array, kk: Array
    ) -> tuple[Array, Array, list[Array]]:
        """Splits exp(Γₜ − Γₛ) where the halving of the chunk parts t from s, for any gate.

        Every exponent is then a plain sum of g's, so nothing overflows and nothing cancels.
        """
        t, s = self.pairs
        dtype = self.small if self.rule.normalize else self.rule.operand_dtype

        def decay(summed: Array) -> Array:
            return exp2(dot(summed.astype(jnp.float32).astype(g.dtype), g))

        qk += jnp.where(t == s, jnp.sum(q * k, axis=1)[:, None], 0)
        for half in halves(self.size):
            factor = decay(to_middle(t, s, half))
            q_half, k_half = ((x * factor).astype(dtype) for x in (q, k))
            qk += jnp.where(self.parted(half), dot(q_half, k_half.T), 0)
            kk += jnp.where(self.parted(half), dot(k_half, k_half.T), 0)
        from_start = decay(s <= t)
        return qk, kk, [q * from_start, k * from_start, k * decay(s > t)]

    def _finish(self, head: Array, beta: Array, qk: Array, kk: Array) -> None:
        """Inverts I + M by doubling blocks. A power series would cancel on near-equal keys."""
        t, s = self.pairs
        m, scores = kk * beta[None, :], jnp.where(t >= s, qk * beta[None, :], 0)
        inverse = jnp.where(t == s, 1, jnp.where(self.parted(1), -m, 0))
        for half in halves(self.size)[1:]:
            known, corner = inverse.astype(self.small), jnp.where(self.parted(half), m, 0)
            inverse -= dot(dot(known, corner.astype(self.small)).astype(self.small), known)
        columns = block(0, self.size, self.size)
        store(self.out.solve, head, self.rows, columns, value=inverse)
        store(self.out.scores, head, self.rows, columns, value=scores)
