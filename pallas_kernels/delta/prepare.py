"""The delta rule's first prefill kernel: the work on each chunk that needs no state.

With Γ the chunk's running sum of g, and ⟨a, b⟩ₜₛ = Σ_c aₜ_c·bₛ_c·exp(Γₜ_c − Γₛ_c), it finds

    scoresₜₛ = ⟨q̂, k̂⟩ₜₛ·βₛ    for s ≤ t
    Mₜₛ      = ⟨k̂, k̂⟩ₜₛ·βₛ    for s < t

and inverts I + M, as in the chunked delta rule (arXiv:2406.06484). Logarithms are base 2.

A program is one warp, which takes one head of a worker's share of the chunks.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide, iota, tile_size
from pallas_kernels.common.maths import LOG2_E, dot, exp2
from pallas_kernels.delta.chunks import Chunking, Decayed, Prepared
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.within import Chunk, corners, halves, to_middle
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, store

_PART_CHANNELS = 32  # A per-channel gate is taken in parts this wide. More would spill registers.


def prepare(inputs: DeltaInputs, batch: Batch, chunking: Chunking, rule: Rule) -> Prepared:
    """Prepares every chunk of the live requests, for the scans."""
    tokens, heads, _ = inputs.v.shape
    # With a scalar gate, the value heads of one key head share its products, and one program.
    program_heads = heads if inputs.per_channel else inputs.k.shape[1]

    def kernel(program: Array, inputs: DeltaInputs, batch: Batch, out: Prepared) -> None:
        worker, head = divide(program, program_heads)

        def run(item: Array, rows: Axis) -> None:
            chunk = _Preparation(inputs, rule, item, rows, out)
            if inputs.per_channel:
                chunk.with_channel_gate(head)
            else:
                chunk.with_scalar_gate(head)

        chunking.visit(batch, tokens, worker, run)

    results = launch(
        kernel,
        name="delta_prepare",
        inputs={"inputs": inputs, "batch": batch},
        outputs={"out": chunking.workspace(inputs, batch, rule)},
        programs=chunking.workers(batch, tokens) * program_heads,
        warps=1,  # With one warp, the many small products need no barriers.
        stages=3 if inputs.per_channel and not rule.wide else 2,
    )
    return Prepared(*results["out"])


@dataclasses.dataclass(frozen=True)
class _Preparation(Chunk):
    """Writes one chunk's part of `out`."""

    out: Prepared

    def with_scalar_gate(self, key_head: Array) -> None:
        """Multiplies q and k once, and applies each of the key head's value heads' decays."""
        inputs = self.inputs
        t, s = self.pairs
        _, key_heads, key_dim = inputs.k.shape
        heads_per_key = inputs.v.shape[1] // key_heads
        columns = block(0, tile_size(key_dim, 16), key_dim)
        q, k = (load(x, self.rows, key_head, columns) for x in (inputs.q, inputs.k))
        q_norm, k_norm = self.inverse_norm([q]), self.inverse_norm([k])
        qk = dot(q, k.T) * q_norm[:, None] * k_norm[None, :]
        kk = dot(k, k.T) * k_norm[:, None] * k_norm[None, :]

        def value_head(member: Array) -> None:
            head = key_head * heads_per_key + member
            beta = self.strength(head)
            gamma = jnp.cumsum(self.log2_decay(inputs.load_gate(self.rows, head, columns)))
            gamma_last = jnp.sum(jnp.where(iota(self.size) == self.size - 1, gamma, 0))
            factors = Decayed(
                q=q_norm * exp2(gamma),
                k=k_norm * exp2(gamma),
                k_last=beta * k_norm * exp2(gamma_last - gamma),
            )
            for ref, factor in zip(self.out.decayed, factors, strict=True):
                store(ref, head, self.rows, value=factor)
            store(self.out.decay, head, self.item, 0, value=exp2(gamma_last))
            decay = exp2(jnp.where(t >= s, gamma[:, None] - gamma[None, :], 0))
            self._store_matrices(head, beta, qk * decay, kk * decay)

        for_each(0, 1, heads_per_key, value_head)

    def with_channel_gate(self, head: Array) -> None:
        """Puts the decays into q and k, and sums their products over parts of the channels."""
        inputs, rule = self.inputs, self.rule
        key_dim = inputs.k.shape[2]
        key_head = inputs.key_head(head)
        width = tile_size(key_dim, 16, _PART_CHANNELS)
        parts = [block(i, width, key_dim) for i in range(pl.cdiv(key_dim, width))]
        q_parts = [load(inputs.q, self.rows, key_head, part) for part in parts]
        k_parts = [load(inputs.k, self.rows, key_head, part) for part in parts]
        beta = self.strength(head)
        q_norm, k_norm = self.inverse_norm(q_parts), self.inverse_norm(k_parts)
        add_products = self._one_anchor if rule.bounds_decay else self._nested_anchors

        def add_part(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            part = block(i, width, key_dim)
            # Loading q and k again, from the cache, is cheaper than holding them.
            q, k = (load(x, self.rows, key_head, part) for x in (inputs.q, inputs.k))
            g = self.log2_decay(inputs.load_gate(self.rows, head, part)).astype(rule.small_dtype)
            gamma_last = jnp.sum(g.astype(jnp.float32), axis=0)
            q, k = q * q_norm[:, None], k * k_norm[:, None]
            qk, kk, decayed = add_products(q, k, g, gamma_last, *sums)
            decayed = decayed._replace(k_last=decayed.k_last * beta[:, None])
            for ref, tile in zip(self.out.decayed, decayed, strict=True):
                store(ref, head, self.rows, part, value=tile)
            store(self.out.decay, head, self.item, part, value=exp2(gamma_last))
            return qk, kk

        zeros = jnp.zeros((self.size, self.size), jnp.float32)
        qk, kk = lax.fori_loop(jnp.int32(0), jnp.int32(len(parts)), add_part, (zeros, zeros))
        self._store_matrices(head, beta, qk, kk)

    def _one_anchor(
        self, q: Array, k: Array, g: Array, gamma_last: Array, qk: Array, kk: Array
    ) -> tuple[Array, Array, Decayed]:
        """Adds a part's products to `qk` and `kk`, and decays its tiles, for a bounded gate.

        It splits exp(Γₜ − Γₛ) at an *anchor*: half of the lowest Γ that the gate's bound allows.
        Both factors then fit in bfloat16, for up to 32 tokens, and only entries above the diagonal
        can overflow. The anchor is a constant, so no later gate changes how a token is rounded.
        """
        assert self.rule.lower_bound is not None
        t, s = self.pairs
        shift = round(-self.rule.lower_bound * LOG2_E * self.size / 2)
        shifted_gamma = dot((s <= t).astype(jnp.float32).astype(g.dtype), g) + shift
        q_decayed = q * exp2(shifted_gamma)
        k_decayed = k * exp2(shifted_gamma)
        k_undecayed = k * exp2(-shifted_gamma)
        right = k_undecayed.astype(jnp.bfloat16).T
        qk += dot(q_decayed.astype(right.dtype), right)
        kk += dot(k_decayed.astype(right.dtype), right)
        decayed = Decayed(
            q=q_decayed * 2.0**-shift,
            k=k_decayed * 2.0**-shift,
            k_last=k_undecayed * exp2(gamma_last + shift),
        )
        return qk, kk, decayed

    def _nested_anchors(
        self, q: Array, k: Array, g: Array, _: Array, qk: Array, kk: Array
    ) -> tuple[Array, Array, Decayed]:
        """Does the work of `_one_anchor` for any gate.

        It splits exp(Γₜ − Γₛ) where the halving of the chunk parts t from s. Every exponent is then
        a plain sum of g's, so nothing overflows and nothing cancels.
        """
        t, s = self.pairs
        dtype = self.rule.small_dtype if self.rule.normalize else self.rule.operand_dtype

        def decay(summed: Array) -> Array:
            """Returns, for each token t, the decay of the tokens s that `summed` masks."""
            return exp2(dot(summed.astype(jnp.float32).astype(g.dtype), g))

        qk += jnp.where(t == s, jnp.sum(q * k, axis=1)[:, None], 0)
        for half in halves(self.size):
            factor = decay(to_middle(t, s, half))
            q_half, k_half = ((x * factor).astype(dtype) for x in (q, k))
            qk += jnp.where(corners(t, s, half), dot(q_half, k_half.T), 0)
            kk += jnp.where(corners(t, s, half), dot(k_half, k_half.T), 0)
        from_start = decay(s <= t)
        return qk, kk, Decayed(q=q * from_start, k=k * from_start, k_last=k * decay(s > t))

    def _store_matrices(self, head: Array, beta: Array, qk: Array, kk: Array) -> None:
        """Stores the scores and (I + M)⁻¹.

        The inverses of the diagonal blocks double in size at each step, since [[A, 0], [C, B]]⁻¹
        has −B⁻¹·C·A⁻¹ in its corner. A power series would cancel on near-equal keys.
        """
        t, s = self.pairs
        dtype = self.rule.small_dtype
        m = kk * beta[None, :]
        scores = jnp.where(t >= s, qk * beta[None, :], 0)
        inverse = jnp.where(t == s, 1, jnp.where(corners(t, s, 1), -m, 0))
        for half in halves(self.size)[1:]:
            known = inverse.astype(dtype)
            corner = jnp.where(corners(t, s, half), m, 0).astype(dtype)
            inverse -= dot(dot(known, corner).astype(dtype), known)
        columns = block(0, self.size, self.size)
        store(self.out.solve, head, self.rows, columns, value=inverse)
        store(self.out.scores, head, self.rows, columns, value=scores)
