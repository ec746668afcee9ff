"""The gradients of q, k, β and a per-channel gate, for one block and head in each program.

Every decay that the block uses is the exponential of a plain sum of g's: from its start, to its
end, or to the middle of the half, quarter, … that parts two tokens. None overflows. The gradient of
each sum goes to just the g's in it, so no terms have to cancel, however fast the decay.

Tiles are `[channels, tokens]`. They are left operands, and stay in registers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import Batch
from pallas_kernels.delta.blocks import (
    Block,
    BlockConfig,
    Swept,
    Values,
    column_products,
    diagonal,
)
from pallas_kernels.delta.chunks import Chunking
from pallas_kernels.delta.inputs import Inputs, Rule
from pallas_kernels.launch import launch
from pallas_kernels.maths import dot, exp2, sigmoid
from pallas_kernels.schedule import fill_rows
from pallas_kernels.tiles import Axis, block, divide, iota, load, store, tile_size


def channel_gradients(
    inputs: Inputs, batch: Batch, swept: Swept, config: BlockConfig, rule: Rule
) -> Inputs:
    """The gradients of all but v. That of beta is still the activated β's, in float32."""
    (tokens, heads, key_dim), key_heads = inputs.gate.shape, inputs.k.shape[1]
    blocks = Chunking(config.tokens, shifts=False)
    lanes = blocks.lanes(batch, tokens)

    def kernel(program: Array, inputs: Inputs, batch: Batch, swept: Swept, out: Inputs) -> None:
        lane, head = divide(program, heads)

        def run(item: Array, rows: Axis) -> None:
            _Gradients(inputs, rule, item, rows, swept, config).store(out, head)

        blocks.visit(batch, tokens, lane, run)
        columns = block(0, tile_size(key_dim), key_dim)
        for ref in (out.q, out.k, out.gate):
            fill_rows(ref, batch.tokens, tokens, head, columns, lane=lane, lanes=lanes)

    # Each value head writes its share of a key head's gradient, and each block of a parameter's.
    shares = jax.ShapeDtypeStruct(
        inputs.gate.shape, inputs.k.dtype if heads == key_heads else jnp.float32
    )
    sums = jnp.zeros((blocks.capacity(batch, tokens), heads, key_dim), jnp.float32)
    wanted = {
        "q": shares,
        "k": shares,
        "v": None,
        "gate": jax.ShapeDtypeStruct(inputs.gate.shape, inputs.gate.dtype),
        "beta": jax.ShapeDtypeStruct(inputs.beta.shape, jnp.float32),
        "A_log": None if inputs.A_log is None else sums,
        "dt_bias": None if inputs.dt_bias is None else sums,
    }
    out: Inputs = launch(
        kernel,
        name="delta_channel_gradients",
        inputs={"inputs": inputs, "batch": batch, "swept": swept},
        outputs={"out": inputs._replace(**wanted)},
        programs=lanes * heads,
        warps=config.warps,
        stages=config.stages,
    )["out"]
    if heads != key_heads:
        q, k = (x.reshape(tokens, key_heads, -1, key_dim).sum(2) for x in (out.q, out.k))
        out = out._replace(q=q, k=k)
    return out._replace(
        A_log=None if out.A_log is None else out.A_log.sum(0).sum(1),
        dt_bias=None if out.dt_bias is None else out.dt_bias.sum(0),
    )


class _Roles(NamedTuple):
    """A tile for each use of a token's query and key."""

    q: Array
    reader: Array  # k̂, where it reads the state.
    writer: Array  # β·k̂, where it writes.


@dataclasses.dataclass(frozen=True)
class _Gradients(Block):
    def store(self, out: Inputs, head: Array) -> None:
        inputs, dtype, (t, s) = self.inputs, self.inputs.v.dtype, self.pairs
        key_head, beta = inputs.key_head(head), self.strength(head)[None, :]
        q_norm, k_norm = (
            self.inverse_norm(self.load_parts(x, key_head))[None, :] for x in (inputs.q, inputs.k)
        )
        over_values = self.over_values(head)

        # The cotangents of each pair's two scores, mirrored so that one product serves both tokens.
        d_qk, d_kk = over_values(lambda x: [dot(x.d_output, x.error.T), dot(x.d_v, x.error.T)])
        d_own = self.rule.scale * diagonal(d_qk)[None, :]
        lower = (self.rule.scale * d_qk).astype(dtype), (-d_kk).astype(dtype)
        mirrored = [jnp.where(t > s, x, x.T) for x in lower]
        halvings = {
            half: [jnp.where(self.apart(half), x, 0) for x in mirrored] for half in self.halves
        }

        def add(number: Array, carry: tuple[list[Array], list[Array], Array]) -> object:
            part = self.part(number)
            q, k = (load(x, self.rows, key_head, part).T for x in (inputs.q, inputs.k))
            units = _Roles(q * q_norm, k * k_norm, k * k_norm * beta)
            gate = inputs.load_gate(self.rows, head, part)
            g = self.log2_decay(gate)
            narrow = g.astype(self.small).T
            products = over_values(functools.partial(self._with_states, head, part))
            d, d_g = self._through_states(units, narrow, *products)
            d = _Roles(d.q + d_own * units.writer, d.reader, d.writer + d_own * units.q)
            for half, matrices in halvings.items():
                d, d_g = self._across_halves(units, narrow, half, matrices, d, d_g)
            self._store_gate(out, head, part, gate, g, d_g.T)
            # The norms' gradients need every part, so the parts queue up in registers.
            d_qs, d_ks, d_beta = carry
            d_q, d_k = d.q.T, (d.reader + beta * d.writer).T
            d_beta += jnp.sum(units.reader * d.writer, axis=0)
            return [*d_qs[1:], d_q], [*d_ks[1:], d_k], d_beta

        queue = [jnp.zeros((self.size, len(part.index)), jnp.float32) for part in self.parts]
        start = queue, queue, jnp.zeros(self.size, jnp.float32)
        d_qs, d_ks, d_beta = lax.fori_loop(jnp.int32(0), jnp.int32(len(queue)), add, start)
        self.store_through_norm(out.q, head, self.load_parts(inputs.q, key_head), d_qs)
        self.store_through_norm(out.k, head, self.load_parts(inputs.k, key_head), d_ks)
        store(out.beta, self.rows, head, value=d_beta)

    def _with_states(self, head: Array, part: Axis, x: Values) -> list[Array]:
        entering, d_leaving = self.states(head, x.dims, part)
        pairs = (entering, x.d_output), (entering, x.d_v), (d_leaving, x.error)
        return [column_products(entering, d_leaving), *(dot(a.T, b.T) for a, b in pairs)]

    def _through_states(
        self,
        units: _Roles,
        g: Array,
        carried: Array,
        of_q: Array,
        of_reader: Array,
        of_writer: Array,
    ) -> tuple[_Roles, Array]:
        """The gradients from reading S, from writing the state that leaves, and from carrying S."""
        from_start, pull_start = self._decay(g, lambda t, s: s <= t)
        to_end, pull_end = self._decay(g, lambda t, s: s > t)
        d = _Roles(self.rule.scale * of_q * from_start, -of_reader * from_start, of_writer * to_end)
        d_g = (carried * exp2(jnp.sum(g.astype(jnp.float32), axis=1)))[:, None]
        d_g += pull_start(units.q * d.q + units.reader * d.reader)
        return d, d_g + pull_end(units.writer * d.writer)

    def _across_halves(
        self, units: _Roles, g: Array, half: int, matrices: list[Array], d: _Roles, d_g: Array
    ) -> tuple[_Roles, Array]:
        """Adds the gradients from the writes in one half that the next half reads."""
        decay, pull = self._decay(g, functools.partial(self.to_middle, half=half))
        reads = (iota(self.size) & half > 0)[None, :]
        q, k = (decay * jnp.where(reads, x, units.writer) for x in (units.q, units.reader))
        of_q, of_k = (dot(x.astype(m.dtype), m) for x, m in zip((q, k), matrices, strict=True))
        d = _Roles(
            jnp.where(reads, d.q + decay * of_q, d.q),
            jnp.where(reads, d.reader + decay * of_k, d.reader),
            jnp.where(reads, d.writer, d.writer + decay * (of_q + of_k)),
        )
        return d, d_g + pull(q * of_q + k * of_k)

    def _decay(
        self, g: Array, includes: Callable[[Array, Array], Array]
    ) -> tuple[Array, Callable[[Array], Array]]:
        """For each t, exp Σ gₛ over the s it includes; and the transpose of that sum."""
        (row, column), dtype = self.pairs, self.inputs.v.dtype
        decay = exp2(dot(g, includes(column, row).astype(jnp.float32).astype(g.dtype)))
        spread = includes(row, column).astype(jnp.float32).astype(dtype)
        return decay, lambda d_sum: dot(d_sum.astype(dtype), spread)

    def _store_gate(
        self,
        out: Inputs,
        head: Array,
        part: Axis,
        gate: tuple[Array, Array | None, Array | None],
        log2_g: Array,
        d_g: Array,
    ) -> None:
        """Takes g's gradient back through `Rule.log_decay`."""
        (raw, a_log, bias), bound = gate, self.rule.lower_bound
        d_raw = d_g = jnp.where(self.valid[:, None], d_g, 0)
        if self.rule.activate_gate:
            raw = raw if bias is None else raw + bias
            rate = 1.0 if a_log is None else jnp.exp(a_log)
            if bound is None:
                d_raw, d_a_log = -rate * sigmoid(raw) * d_g, math.log(2) * log2_g * d_g
            else:
                level = sigmoid(rate * raw)
                d_raw = bound * rate * level * (1 - level) * d_g
                d_a_log = raw * d_raw
            for ref, terms in ((out.A_log, d_a_log), (out.dt_bias, d_raw)):
                if ref is not None:
                    store(ref, self.item, head, part, value=jnp.sum(terms, axis=0))
        store(out.gate, self.rows, head, part, value=d_raw)
