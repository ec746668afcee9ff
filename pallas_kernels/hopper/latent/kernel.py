"""A tile is one token's heads, 64 at a time, and its output fills a core's registers at rank 512.

So the latent's columns are split: over two consumers, and at a rank of 1024 over two programs as
well. Each consumer holds its columns of the queries and the output, and the partial scores are
summed through shared memory. A program fetches only its own columns, and fetches them once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.call import Attention
from pallas_kernels.attention.problem import NO_MAXIMUM, Inputs, Mask, key_count
from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device
from pallas_kernels.fp8 import E4M3
from pallas_kernels.hopper import instructions as tc
from pallas_kernels.hopper import blocks, lanes
from pallas_kernels.hopper.blocks import Place
from pallas_kernels.hopper.instructions import ROWS, Columns, across
from pallas_kernels.hopper.latent.exchange import Exchange
from pallas_kernels.hopper.latent.gather import KEYS, Gather
from pallas_kernels.hopper.launch import CONSUMERS, STRIP, Ring, Role, launch, operand
from pallas_kernels.launch import Ref
from pallas_kernels.maths import LOG2_E
from pallas_kernels.schedule import bisect_request
from pallas_kernels.tiles import Index, cdiv, div, divide

_RANKS = 128, 256, 512, 1024
_PROGRAM_RANK, _SLOTS = 512, 4
_LAG = 2  # Blocks on their way. The consumers hold the others.
_SPILLED = 32  # Columns of a consumer's queries for which it has no registers.
_HEADROOM = 8  # Weights may reach 2⁸ before a row's maximum moves, so the output seldom shrinks.
_SEEN, _IS_LAST = 0, 1  # A block's notes: a bit for each key, and whether it ends its tile.

_Carry = TypeVar("_Carry")


class _Shared(NamedTuple):
    keys: Ring
    queries: Ref  # Each consumer's spilled columns, and then its part of the rotary ones.
    exchange: Exchange
    notes: Ref


def obstacle(inputs: Inputs, *_: Any, **__: Any) -> str | None:
    """Why the kernel cannot take these operands, if it cannot."""
    q, cache, rank = inputs.q, inputs.k, inputs.v_dim
    if q.dtype.itemsize != 2 or cache.dtype not in (q.dtype, E4M3):
        return f"it takes 16-bit queries, and a like or fp8 cache; got {q.dtype} and {cache.dtype}"
    if rank not in _RANKS or q.shape[-1] != rank + STRIP:
        return (
            f"it takes a rank in {_RANKS} and a rope_dim of 64, got {rank} and {q.shape[-1] - rank}"
        )
    if (size := cache.shape[-1] * cache.dtype.itemsize) % 16:
        return f"it takes cache rows of a multiple of 16 bytes, got {size}"
    if (rows := q.shape[0] * q.shape[1]) >= 2**31:
        return f"q has {rows} tokens × heads, and the kernel takes fewer than 2³¹"
    return None


def attention(
    inputs: Inputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Array, None]:
    assert not with_lse, "no latent op returns one"
    call, device = Attention.of(inputs, mask, scale), current_device()
    cluster = 2 if call.v_dim > _PROGRAM_RANK and device.is_nvidia else 1
    tiles = call.tokens * pl.cdiv(call.heads, ROWS)
    kernel = _Kernel(call, cluster, tiles, min(tiles, device.cores // cluster))
    flat = dataclasses.replace(inputs, q=inputs.q.reshape(-1, call.qk_dim), k=inputs.k[:, 0])
    results = launch(
        [Role(kernel.consume, CONSUMERS, registers=240), Role(kernel.produce, 1, registers=24)],
        name="hopper_latent",
        inputs={"inputs": flat, "batch": batch},
        outputs={"out": call.outputs().out},
        shared=kernel.shared(),
        programs=kernel.teams * cluster,
        cluster=cluster,
    )
    return results["out"].reshape(call.tokens, call.heads, call.v_dim), None


@dataclasses.dataclass(frozen=True)
class _Kernel:
    call: Attention
    cluster: int
    tiles: int
    teams: int  # Clusters. Neighbours take a token's tiles together, and share its keys in L2.

    @property
    def width(self) -> int:
        """A program's columns of the latent."""
        return self.call.v_dim // self.cluster

    def shared(self) -> _Shared:
        keys = operand(_SLOTS, (KEYS,), self.width + STRIP, self.call.dtype)
        return _Shared(
            Ring.of(keys, _SLOTS, 0),
            operand(CONSUMERS, (ROWS,), STRIP, self.call.dtype),
            Exchange.of(self.cluster, KEYS),
            plgpu.SMEM((_SLOTS, 2), jnp.int32),
        )

    def _each_tile(
        self, team: Array, body: Callable[[Array, Array, _Carry], _Carry], carry: _Carry
    ) -> _Carry:
        """Calls `body(token, first head, carry)`."""

        def run(i: Array, carry: _Carry) -> _Carry:
            token, part = divide(team + i * self.teams, self.tiles // self.call.tokens)
            return body(token, part * ROWS, carry)

        result: _Carry = lax.fori_loop(
            jnp.int32(0), cdiv(self.tiles - team, self.teams), run, carry
        )
        return result

    def produce(
        self, program: Array, _: Array, shared: _Shared, inputs: Inputs, batch: Batch, out: Ref
    ) -> None:
        call, ring = self.call, shared.keys
        team, member = divide(program, self.cluster)
        gather = Gather(inputs.k, member * self.width, self.width, call.v_dim)
        shared.exchange.open(True)

        def publish(number: Array, pending: int) -> None:
            @pl.when(number >= 0)
            def _() -> None:
                slot = ring.slot(number)
                gather.wait(pending)
                gather.widen(ring.buffers.at[slot])
                ring.publish(slot)

        def fetch(token: Array, head: Array, sent: Array) -> Array:
            request, low, high = _visible(call, batch, token)
            count = jnp.maximum(cdiv(high - low, KEYS), 1)

            def send(i: Array, sent: Array) -> Array:
                position = low + i * KEYS + lanes.numbers()
                row, seen = lanes.readable(batch).cache_rows(request, position)
                publish(sent - _LAG, _LAG - 1)
                seen &= position < high
                slot = ring.reserve(sent)
                gather.start(jnp.where(seen, row, -1), ring.buffers.at[slot])
                shared.notes[slot, _SEEN] = lanes.ballot(seen)
                shared.notes[slot, _IS_LAST] = jnp.where(i == count - 1, jnp.int32(1), 0)
                return sent + 1

            rows = min(ROWS, call.heads)
            first = jnp.minimum(token * call.heads + head, len(inputs.q) - rows)
            pl.when(high > low)(lambda: lanes.prefetch(inputs.q.at[pl.ds(first, rows)]))
            return jnp.asarray(lax.fori_loop(jnp.int32(0), count, send, sent))

        sent = self._each_tile(team, fetch, jnp.int32(0))
        lax.fori_loop(sent - _LAG, sent, lambda number, _: publish(number, 0), None)
        ring.drain(sent)

    def consume(
        self, program: Array, consumer: Array, shared: _Shared, inputs: Ref, batch: Batch, out: Ref
    ) -> None:
        call, ring, width = self.call, shared.keys, self.width // CONSUMERS
        (team, member), rope = divide(program, self.cluster), STRIP // (CONSUMERS * self.cluster)
        share, strips = member * CONSUMERS + consumer, width // STRIP
        scale, gain = (
            jnp.float32(1) if x is None else x[0] for x in (inputs.k_scale, inputs.v_scale)
        )
        scale *= call.scale * LOG2_E
        shared.exchange.open(False)

        def attend(token: Array, head: Array, number: Array) -> Array:
            def rows(tokens: Array | int) -> Array:
                heads = head + tc.row_numbers()
                limit = jnp.where(token < tokens, jnp.int32(call.heads), 0)
                return jnp.where(heads < limit, token * call.heads + heads, -1)

            held, queries = width - _SPILLED, shared.queries.at[consumer]
            q, spilled, rope_q = (
                tc.load_rows(inputs.q, rows(batch.tokens), first, size)
                for first, size in (
                    (share * width, held),
                    (share * width + held, _SPILLED),
                    (call.v_dim + share * rope, rope),
                )
            )
            blocks.store(queries.at[0], Place(), spilled)
            blocks.store(queries.at[0], Place(column=_SPILLED), rope_q)
            tc.fence()
            tc.meet()

            def keys(number: Array, first: Index = consumer * strips, count: int = strips) -> Ref:
                return ring.buffers.at[ring.slot(number), pl.ds(first, count)]

            def score(number: Array) -> Array:
                last, rotary = (
                    keys(number, i, 1) for i in ((consumer + 1) * strips - 1, CONSUMERS * strips)
                )
                terms = [
                    (q, Columns(keys(number), 0, held)),
                    (Columns(queries, 0, _SPILLED), Columns(last, STRIP - _SPILLED, _SPILLED)),
                    (Columns(queries, _SPILLED, rope), Columns(rotary, share * rope, rope)),
                ]
                ring.wait(ring.slot(number))
                tc.fence()  # In the producer it would wait for every copy on its way.
                return tc.multiply(None, terms, transposed=True)

            def weigh(number: Array, scores: Array, maximum: Array) -> tuple[Array, Array]:
                scores = shared.exchange.total(number, consumer, scores)
                seen = shared.notes[ring.slot(number), _SEEN]
                scores = lax.cond(seen == -1, lambda x: x, lambda x: _hide(seen, x), scores)
                peak = jnp.max(scores, axis=1) * scale
                peak = jnp.where(peak > maximum + _HEADROOM, peak, maximum)
                return jnp.exp2(scores * scale - across(peak, KEYS)), peak

            def fold(carry: Any) -> Any:
                """A block's values are multiplied while the next one's weights are found."""
                number, _, weights, output, maximum, total = carry
                scores = score(number + 1)
                output = tc.multiply(output, [(weights, keys(number))])
                weights, peak = weigh(number + 1, *tc.finish(1, scores), maximum)
                shrink, moved = jnp.exp2(maximum - peak), tc.any_row(peak != maximum)
                total = total * shrink + jnp.sum(weights, axis=1)
                weights, total = tc.settle(weights, total)
                # ptxas moves a wait to the top of its block, so each branch has one. LLVM would
                # merge the two, but for the idle wait.
                output = lax.cond(
                    moved,
                    lambda x: tc.finish(0, *tc.finish(1, x))[0] * across(shrink, width),
                    lambda x: tc.finish(0, x)[0],
                    output,
                )
                ring.release(ring.slot(number))
                return following(number + 1, weights, output, peak, total)

            def following(number: Array, weights: Array, output: Array, *rest: Array) -> Any:
                is_last = shared.notes[ring.slot(number), _IS_LAST]
                return number, is_last, *tc.settle(weights.astype(call.dtype), output), *rest

            weights, peak = weigh(number, *tc.finish(0, score(number)), tc.filled(NO_MAXIMUM))
            start = following(number, weights, tc.filled(0, width), peak, jnp.sum(weights, axis=1))
            number, _, weights, output, _, total = lax.while_loop(lambda c: c[1] == 0, fold, start)
            (output,) = tc.finish(0, tc.multiply(output, [(weights, keys(number))]))
            ring.release(ring.slot(number))
            output *= across(gain / jnp.where(total == 0, 1, total), width)
            tc.store_rows(out, rows(call.tokens), output.astype(call.dtype), share * width)
            return number + 1

        self._each_tile(team, attend, jnp.int32(0))


def _visible(call: Attention, batch: Batch, token: Array) -> tuple[Array, Array, Array]:
    """A token's request, and the keys [low, high) that it sees. Padding sees none."""
    guess = jnp.minimum(div(token, batch.longest), batch.requests - 1)
    start, end = batch.rows(guess)
    request = lax.cond(
        (start <= token) & (token < end),
        lambda: guess,
        lambda: bisect_request(batch, lambda _, start: start, token),
    )
    (start, end), keys = batch.rows(request), key_count(batch, request)
    low, high = call.mask.reach(keys - (end - token), keys - (end - token), keys)
    return request, low, jnp.where((start <= token) & (token < end), high, low)


def _hide(seen: Array, scores: Array) -> Array:
    column, offset = tc.column_numbers(KEYS)
    return jnp.where((across(seen >> offset, KEYS) >> column) & 1 == 1, scores, -jnp.inf)
